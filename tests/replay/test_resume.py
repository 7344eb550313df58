"""After a crash or an exception, a resume makes each call exactly once."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
import uuid
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import pytest
import requests
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.store.memory import InMemoryStore
from langgraph.types import interrupt

from langgraph_multiverse import BlockedCallError, Multiverse, MultiverseSaver, NotFoundError, UsageError, effect, uuid4
from tests.support.models import call
from tests.support.providers import LoopbackServer
from tests.support.shapes import FARE, HELLO, Turn, World, assert_reproduces, delegating, run_async, tag


class Journal(World):
    """A world whose live calls are listed in a file, and which can end the process in the middle of one."""

    def __init__(self, folder, fatal=None, end=None):
        super().__init__(MultiverseSaver(folder / "runs.db"))
        self.file, self.fatal, self.end = folder / "journal", fatal, end

    def touch(self, what):
        if len(self.entries()) == self.fatal:
            self.end()
        entry = f"{what}:{tag()}"
        with self.file.open("a") as file:
            print(entry, file=file)
        return entry

    def entries(self):
        return self.file.read_text().splitlines() if self.file.exists() else []


def booking(world):
    model, fare = world.model(), world.tool()
    specialist = create_agent(world.model(call("seat", city="Oslo")), [world.tool("seat")])
    delegate = delegating(world, specialist)

    @effect
    def charge(key):
        return world.touch("charge")

    @tool
    def confirm() -> str:
        """Charge the fee and send the confirmation."""
        return f"{charge('fee')} {world.touch('confirm')}"

    def plan(state):
        return {"log": [model.invoke("plan").text]}

    def book(state):
        paid = [
            fare.invoke("Oslo"),
            charge(str(uuid4())),
            model.invoke("same").text,
            model.invoke("same").text,
        ]
        return {"log": [*paid, delegate.invoke("seat?"), confirm.invoke({})]}

    return world.chain(plan, book, ("thank", plan))


EXPECTED = ["model", "get_fare(Oslo)", "charge", "model", "model", "model", "seat(Oslo)", "model"]
EXPECTED += ["charge", "confirm", "model"]


def assert_resumes(folder, resume=Multiverse.resume):
    world = Journal(folder)
    with world.saver:
        mv = Multiverse(booking(world))
        assert mv.run("t").status != "completed"
        run = resume(mv, mv.run("t"))
        assert (run.status, run.thread_id) == ("completed", "t")
        assert [entry.partition(":")[0] for entry in world.entries()] == EXPECTED
        final = str(mv.graph.get_state({"configurable": {"thread_id": "t"}}).values)
        # The specialist's first answer is a tool call, which leaves no text.
        assert [entry in final for entry in world.entries()].count(False) == 1
        assert_reproduces(mv.replay(run), run)
        assert len(world.entries()) == len(EXPECTED)


class Kill(NamedTuple):
    """LangGraph saves in the background, so a crash can find any number of checkpoints and writes still unsaved."""

    call: int
    mode: str = "invoke"
    checkpoints: int | None = None
    writes: int | None = None


KILLS = [
    Kill(0, "durability sync"),
    Kill(2),
    Kill(4, "ainvoke"),
    Kill(7),
    Kill(9, "durability sync"),
    Kill(10, "durability exit"),
    Kill(0, checkpoints=1, writes=0),
    *(Kill(4, checkpoints=checkpoints, writes=writes) for checkpoints in range(4) for writes in range(3)),
]
TOO_SOON = Kill(0, checkpoints=0, writes=0)


def lagging(method, count, landed):
    """The saver's method, of which only the first calls get through."""
    numbers = itertools.count()

    def limited(config, *args, **kwargs):
        if next(numbers) >= count:
            return config
        result = method(config, *args, **kwargs)
        landed.release()
        return result

    return limited


def crash(folder, case):
    landed = threading.Semaphore(0)

    def end():
        for _ in range((case.checkpoints or 0) + (case.writes or 0)):
            landed.acquire()
        os.kill(os.getpid(), signal.SIGKILL)

    world = Journal(folder, case.call, end)
    if case.checkpoints is not None:
        world.saver.put = lagging(world.saver.put, case.checkpoints, landed)
        world.saver.put_writes = lagging(world.saver.put_writes, case.writes, landed)
    world.record(booking(world), mode=case.mode)


def crash_each(root):
    """Runs in a fresh interpreter, which forks one victim for each case so as to import LangGraph once."""
    for number, case in enumerate([*KILLS, TOO_SOON]):
        (folder := root / str(number)).mkdir()
        if (victim := os.fork()) == 0:
            try:
                crash(folder, case)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1]) == -signal.SIGKILL


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    root = tmp_path_factory.mktemp("crashed")
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    subprocess.run([sys.executable, __file__, root], env=environment, check=True)
    return root


@pytest.mark.parametrize("number", range(len(KILLS)), ids=[str(tuple(case)) for case in KILLS])
def test_after_kill_9_each_call_has_run_exactly_once(crashed, number):
    assert_resumes(crashed / str(number))


def test_a_run_killed_before_any_call_or_write_had_finished_leaves_nothing_and_is_started_again(crashed):
    world = Journal(crashed / str(len(KILLS)))
    with world.saver:
        with pytest.raises(NotFoundError):
            Multiverse(booking(world)).resume("t")
        world.record(booking(world))
    assert [entry.partition(":")[0] for entry in world.entries()] == EXPECTED


def fail():
    raise ConnectionError("the network went away")


@pytest.mark.parametrize("fatal", range(len(EXPECTED)))
def test_after_an_exception_the_failed_call_runs_again_and_no_other(tmp_path, fatal):
    world = Journal(tmp_path, fatal, fail)
    with world.saver:
        world.record(booking(world), Turn({"log": []}, raises=ConnectionError))
    assert_resumes(tmp_path, lambda mv, run: run_async(mv.aresume(run)) if fatal % 2 else mv.resume(run))


def test_a_resume_that_fails_can_be_resumed(tmp_path):
    world = Journal(tmp_path, 3, fail)
    with world.saver:
        mv, run = world.record(booking(world), Turn({"log": []}, raises=ConnectionError))
        world.fatal = 9
        assert mv.resume(run).status == "failed"
    assert_resumes(tmp_path)


def test_resuming_a_finished_or_waiting_run_runs_nothing():
    world = World()
    model = world.model()
    mv, done = world.record(world.agent(model, []), HELLO)
    assert mv.resume(done) == done
    graph = world.chain(("ask", lambda state: {"log": [interrupt(model.invoke("q").text)]}))
    mv, waiting = world.record(graph, thread="waiting")
    with pytest.raises(UsageError, match="waiting for an answer"):
        mv.resume(waiting)
    assert model.live_calls == 2


def test_a_resume_writes_to_the_real_store_and_may_use_the_network():
    world, store, broken = World(), InMemoryStore(), [True]

    def save(state, *, store):
        visits = store.get(("site",), "visits")
        store.put(("site",), "visits", {"count": visits.value["count"] + 1 if visits else 1})
        if broken:
            fail()
        store.put(("site",), "page", requests.get(server.url).json())

    with LoopbackServer() as server:
        mv, run = world.record(world.chain(save, store=store), Turn({"log": []}, raises=ConnectionError))
        broken.clear()
        assert mv.resume(run).status == "completed"
    assert store.get(("site",), "visits").value == {"count": 1}
    assert store.get(("site",), "page") and server.live_calls == 1


def resumable(world, work):
    """A run that fails once, after `work` has been done."""
    broken = [True]

    def node(state):
        result = work(state)
        if broken and broken.pop():
            fail()
        return {"log": [result]}

    return world.record(world.chain(node), Turn({"log": []}, raises=ConnectionError))


def test_a_finished_call_is_served_although_its_request_holds_a_new_id_or_time():
    world = World()
    fare, model = world.tool(), world.model()
    mv, run = resumable(world, lambda state: [model.invoke(f"{datetime.now()}").text, fare.invoke(str(uuid.uuid4()))])
    assert mv.resume(run).status == "completed" and len(world.live) == 2


def test_a_resume_refuses_to_make_a_finished_tool_call_again_with_other_arguments():
    world, cities = World(), iter(["Oslo", "Rome"])
    fare = world.tool()
    mv, run = resumable(world, lambda state: fare.invoke(next(cities)))
    with pytest.raises(BlockedCallError, match=r"(?s)Rome.*Oslo"):
        mv.resume(run)
    assert world.live == ["get_fare(Oslo)"]


def timing_out(world, times):
    """An effect that acts, and then raises the first few times."""

    @effect
    def charge():
        receipt = world.touch("charge")
        if len(world.live) <= times:
            raise TimeoutError("no answer")
        return receipt

    return charge


def test_an_effect_that_acted_raised_and_was_caught_does_not_run_again():
    world, outages = World(), [1, 2]
    charge = timing_out(world, 1)

    def notify():
        if outages and outages.pop():
            fail()

    def pay(state):
        try:
            return {"log": [charge()]}
        except TimeoutError as error:
            notify()
            return {"log": [str(error)]}

    mv, run = world.record(world.chain(pay), Turn({"log": []}, raises=ConnectionError))
    assert mv.resume(run).status == "failed"
    run = mv.resume(run)
    assert (run.values["log"], world.live) == (["no answer"], ["charge"])


def test_of_a_nodes_own_tries_only_the_one_that_it_failed_with_runs_again():
    world = World()
    charge = timing_out(world, 2)

    def pay(state):
        try:
            return {"log": [charge()]}
        except TimeoutError:
            return {"log": ["second try", charge()]}

    mv, run = world.record(world.chain(pay), Turn({"log": []}, raises=TimeoutError))
    assert mv.resume(run).values["log"][0] == "second try" and len(world.live) == 3


@pytest.mark.parametrize("with_cause", [True, False])
def test_an_effect_whose_error_the_node_passed_on_as_its_own_runs_again(with_cause):
    world = World()
    charge = timing_out(world, 1)

    def pay(state):
        try:
            return {"log": [charge()]}
        except TimeoutError as error:
            raise ValueError("not paid") from (error if with_cause else None)

    mv, run = world.record(world.chain(pay), Turn({"log": []}, raises=ValueError))
    assert mv.resume(run).status == "completed" and len(world.live) == 2


def test_of_parallel_tool_calls_only_the_unfinished_one_runs_again():
    world, broken = World(), [True]

    @tool
    def shaky() -> str:
        """Interrupted once its sibling is done."""
        while broken and len(world.live) < 2:
            time.sleep(0.01)
        if broken and broken.pop():
            raise KeyboardInterrupt
        return world.touch("shaky")

    graph = world.agent(world.model([FARE, call("shaky")]), [world.tool(), shaky])
    mv, run = world.record(graph, Turn(HELLO, raises=KeyboardInterrupt))
    assert mv.resume(run).status == "completed"
    assert world.live == ["model", "get_fare(Oslo)", "shaky", "model"]


if __name__ == "__main__":
    crash_each(Path(sys.argv[1]))
