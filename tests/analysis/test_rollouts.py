import asyncio
import itertools
import threading
from types import SimpleNamespace

import pytest
from langchain.agents import create_agent

from langgraph_multiverse import MultiverseError, MultiverseSaver, UsageError
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.sync_async import run_sync
from tests.support.providers import Provider
from tests.support.worlds import Chain, Scripted, Slip, is_right, recorded


def hard_chain(**options):
    return Chain(Slip(10, 2, again=0.3), repeats=False, **options).record()


def failing_sometimes(error, fails):
    """A chain whose provider raises on the live calls for which `fails(number)` holds."""
    chain = Chain(Slip(4, 1, again=0)).record()
    script = chain.model.script

    def flaky(request):
        if fails(chain.model.live_calls):
            raise error
        return script(request)

    chain.model.script = flaky
    return chain


async def test_a_cancelled_analysis_leaves_no_task_running():
    chain = hard_chain()
    started, before = asyncio.Event(), asyncio.all_tasks()
    task = asyncio.create_task(chain.mv.aattribute(chain.run, chain.verifier(), progress=lambda _: started.set()))
    await started.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert asyncio.all_tasks() == before


def test_rollouts_run_side_by_side():
    together = threading.Barrier(3, timeout=120)
    chain = Chain(Scripted(["slip"], lambda earlier, rng: f"fine{together.wait()}", lambda notes: False)).record()
    rollouts = Rollouts(chain.mv.engine, chain.verifier(), task="test", concurrency=3)
    run_sync(rollouts.check(chain.run))
    outcomes = run_sync(rollouts.draw([rollouts.arm(chain.run)] * 3))
    assert sorted(outcome.run.values["notes"][0] for outcome in outcomes) == ["fine0", "fine1", "fine2"]


def test_progress_counts_up_to_the_final_cost():
    chain, seen = Chain(Slip(4, 1, again=0)).record(), []
    found = chain.mv.attribute(chain.run, chain.verifier(), progress=seen.append)
    assert [progress.cost.rollouts for progress in seen] == list(range(1, found.cost.rollouts + 1))
    assert seen[-1].phase == "confirming; best guess so far: step 2" and seen[-1].budget.calls == 1000


class RateLimitError(Exception):
    response = SimpleNamespace(status_code=429, headers={"retry-after": "0"})


def test_rate_limits_are_retried_and_counted():
    chain = failing_sometimes(RateLimitError(), lambda number: number % 3 == 0)
    found = chain.mv.attribute(chain.run, chain.verifier(), concurrency=1)
    assert (found.culprit.node, found.undecided) == ("step1", 0)
    assert found.cost.model_calls == chain.model.live_calls


def test_an_outage_is_not_mistaken_for_a_systematic_fault_nor_remembered():
    down = [True]
    chain = failing_sometimes(ConnectionError("no route"), lambda number: down)
    found = chain.mv.attribute(chain.run, chain.verifier())
    assert found.verdict == "inconclusive" and "no route" in found.needs[0] and chain.model.live_calls < 20
    down.clear()
    assert chain.mv.attribute(chain.run, chain.verifier()).culprit.node == "step1"


def test_one_failed_call_does_not_spoil_a_clear_verdict():
    chain = failing_sometimes(ConnectionError("reset"), lambda number: number == 2)
    found = chain.mv.attribute(chain.run, chain.verifier(), concurrency=1)
    assert (found.culprit.node, found.undecided) == ("step1", 1)


def test_a_verifier_that_raises_on_the_good_rollouts_is_inconclusive():
    chain = Chain(Slip(4, 1, again=0.2)).record()
    found = chain.mv.attribute(chain.run, lambda outputs: outputs["notes"].index("slip") < 0, concurrency=1)
    assert found.verdict == "inconclusive" and "ValueError" in found.needs[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": -1}, "budget"),
        ({"budget": {"call": 5}}, "'calls'"),
        ({"concurrency": 0}, "concurrency"),
        ({"concurency": 2}, "'concurrency'"),
        ({"threshold": 2}, "threshold"),
        ({"executor": "dask"}, "Executor"),
        ({"progress": True}, "function"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    chain = Chain(Slip(2, 1)).record()
    with pytest.raises(UsageError, match=message):
        chain.mv.attribute(chain.run, chain.verifier(), **options)


def test_an_unknown_thread_is_an_error_of_ours():
    chain = Chain(Slip(2, 1)).record()
    with pytest.raises(MultiverseError, match="nope"):
        chain.mv.attribute("nope", chain.verifier())


def test_a_real_clients_rate_limit_is_retried():
    answers = itertools.chain(["wrong"], itertools.repeat("right"))
    with Provider(lambda request: next(answers)) as provider:
        agent = create_agent(provider.openai(max_retries=0), checkpointer=MultiverseSaver(":memory:"))
        mv, run = recorded(agent, {"messages": "Well?"})
        provider.failures.append(429)
        found = mv.attribute(run, is_right, concurrency=1)
        assert (found.verdict, found.undecided, len(provider.failures)) == ("culprit", 0, 0)
        assert mv.attribute(run, is_right, concurrency=1).reused
