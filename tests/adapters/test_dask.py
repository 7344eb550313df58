import os
from concurrent.futures import BrokenExecutor

import pytest
from distributed import Client, LocalCluster
from langgraph_multiverse.adapters.dask import DaskExecutor

from langgraph_multiverse import UsageError
from tests.support import remote
from tests.support.bookings import Desk, cancelled, status
from tests.support.waiting import PATIENCE


@pytest.fixture(scope="module")
def client():
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(n_workers=2, threads_per_worker=2, **loopback) as cluster, Client(cluster) as client:
        yield client


def test_rollouts_run_on_both_workers(client, tmp_path):
    mv, run = remote.record(tmp_path)
    with DaskExecutor(client.scheduler.address, "tests.support.remote:graph") as executor:
        found = mv.attribute(run, remote.no_slip, executor=executor)
    callers = remote.callers(tmp_path)
    assert (found.culprit.node, found.cost.model_calls) == ("step2", len(callers))
    assert len(set(callers) - {os.getpid()}) == 2
    assert not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.extensions["events"]._events))


def test_each_worker_opens_its_own_sandboxes_and_shows_them_to_the_verifier(client, tmp_path):
    desk = Desk(tmp_path)
    with DaskExecutor(client, "tests.support.bookings:build_graph") as executor:
        found = desk.mv.drift(desk.run, cancelled, policy=desk.policy, executor=executor, repeats=6)
    assert found.undecided == 0 and sum(point.tally.passes for point in found.points) > 0
    assert (desk.model.live_calls, desk.sandbox.opened, status(desk.production)) == (0, 1, "refunded")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["backup.db", "production.db"]


def test_a_graph_that_the_workers_cannot_import_is_named(client, tmp_path):
    mv, run = remote.record(tmp_path)
    with DaskExecutor(client, "tests.support.remote:grahp") as executor, pytest.raises(UsageError, match="grahp"):
        mv.attribute(run, remote.no_slip, executor=executor)
    with pytest.raises(UsageError, match="import path"):
        DaskExecutor(client, "graph")


def test_dasks_own_executor_is_refused(client, tmp_path):
    mv, run = remote.record(tmp_path)
    with client.get_executor() as executor, pytest.raises(UsageError, match="DaskExecutor"):
        mv.attribute(run, remote.no_slip, executor=executor)


def test_a_worker_killed_midway_loses_no_rollout_and_hides_no_call(client, tmp_path):
    mv, run = remote.record(tmp_path)
    (tmp_path / "die").touch()
    with DaskExecutor(client) as executor:
        found = mv.attribute(run, remote.no_slip, executor=executor, budget=600)
    assert not (tmp_path / "die").exists()
    assert (found.culprit.node, found.undecided) == ("step2", 0)
    assert len(remote.callers(tmp_path)) < found.cost.model_calls <= 600


def test_a_result_that_is_lost_before_it_is_fetched_is_an_error_and_not_an_endless_wait(client, monkeypatch):
    async def lost(*args, **kwargs):
        raise BrokenExecutor("a Dask worker died during a rollout")

    monkeypatch.setattr(client, "_gather", lost)
    with DaskExecutor(client) as executor:
        assert isinstance(executor.submit(abs, -1).exception(PATIENCE), BrokenExecutor)
