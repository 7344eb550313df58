"""A halted replay logs no traceback for the steps that outlast it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from langgraph.graph import START, StateGraph
from langgraph.pregel._runner import PregelRunner

from langgraph_multiverse import BlockedCallError
from tests.support.shapes import Log, World


def test_a_step_that_is_saved_after_a_halt_beside_it_logs_no_traceback(monkeypatch, caplog):
    world, city, refused = World(), ["Oslo"], []
    fare, commit, shutdown = world.tool(), PregelRunner.commit, ThreadPoolExecutor.shutdown
    both_running, closed = threading.Barrier(2, timeout=60), threading.Event()

    def buy(state):
        both_running.wait()
        return {"log": [fare.invoke(city[0])]}

    def aside(state):
        both_running.wait()
        return {"log": ["aside"]}

    def noted_shutdown(pool, *args, **kwargs):
        shutdown(pool, wait=False)
        closed.set()
        shutdown(pool, *args, **kwargs)

    def late_commit(runner, task, exception):
        if task.name == "aside":
            closed.wait(60)
        try:
            commit(runner, task, exception)
        except RuntimeError as error:
            refused.append(str(error))
            raise

    # Steps start in the order of their names, so `aside` is being watched by the time that `buy` runs.
    builder = StateGraph(Log).add_node(buy).add_node(aside).add_edge(START, "aside").add_edge(START, "buy")
    mv, run = world.record(builder.compile(world.saver))
    city[0] = "Rome"
    monkeypatch.setattr(PregelRunner, "commit", late_commit)
    monkeypatch.setattr(ThreadPoolExecutor, "shutdown", noted_shutdown)
    with pytest.raises(BlockedCallError):
        mv.replay(run, policy={"live_nodes": ["aside"]})
    assert refused
    assert "cannot schedule" not in caplog.text
