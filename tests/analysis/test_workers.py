import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

from langgraph_multiverse import ReplayPolicy, UsageError
from tests.support import remote
from tests.support.worlds import Chain, Slip


def process_pool():
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def processes():
    with process_pool() as pool:
        yield pool


async def test_a_thread_pool_needs_no_importable_graph():
    chain = Chain(Slip(5, 2, again=0)).record()
    with ThreadPoolExecutor(2) as pool:
        found = await chain.mv.aattribute(chain.run, chain.verifier(), executor=pool)
    assert (found.culprit.node, found.cost.model_calls) == ("step2", chain.model.live_calls)


def test_processes_import_the_graph_and_report_the_true_cost(processes, tmp_path):
    mv, run = remote.record(tmp_path)
    found = mv.attribute(run, lambda outputs: remote.no_slip(outputs), executor=processes)
    callers = remote.callers(tmp_path)
    assert (found.culprit.node, found.cost.model_calls) == ("step2", len(callers))
    assert callers.count(os.getpid()) == 3, "only the rollout that is kept runs here"
    assert remote.no_slip(found.passing.values)


@pytest.mark.parametrize("budget", [4, 23])
def test_processes_share_one_budget(processes, tmp_path, budget):
    mv, run = remote.record(tmp_path)
    found = mv.attribute(run, remote.no_slip, executor=processes, budget=budget)
    assert found.verdict == "inconclusive"
    assert found.cost.model_calls == len(remote.callers(tmp_path)) <= budget


def test_what_cannot_reach_a_process_is_named(processes, tmp_path):
    chain = Chain(Slip(3, 1)).record()
    with pytest.raises(UsageError, match="no module holds it"):
        chain.mv.attribute(chain.run, chain.verifier(), executor=processes)
    mv, run = remote.record(tmp_path)
    with pytest.raises(UsageError, match="picklable"):
        mv.attribute(run, remote.no_slip, executor=processes, policy=ReplayPolicy(stubs={"refund": lambda: "ok"}))


def test_a_broken_pool_is_inconclusive(tmp_path):
    mv, run = remote.record(tmp_path)
    (tmp_path / "die").touch()
    with process_pool() as pool:
        found = mv.attribute(run, remote.no_slip, executor=pool)
    assert found.verdict == "inconclusive" and "lost its workers" in found.needs[0]
