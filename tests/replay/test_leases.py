"""A resume never works beside a running turn or another resume, and a dead process is in nobody's way."""

import asyncio
import os
import subprocess
import sys
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psycopg
import pytest

from langgraph_multiverse import Multiverse, MultiverseSaver, UsageError, effect
from langgraph_multiverse.store.db import postgres_locks
from tests.support import postgres
from tests.support.shapes import chain
from tests.support.waiting import PATIENCE

CONFIG = {"configurable": {"thread_id": "t"}}


@pytest.fixture(params=["sqlite", "postgres", "pooler"])
def location(request, tmp_path):
    if request.param == "pooler":
        with postgres.server().pooled(postgres.new_database()) as url:
            yield url
    else:
        yield str(tmp_path / "runs.db") if request.param == "sqlite" else postgres.new_database()


@contextmanager
def shop(location, pay):
    """A graph that reserves, which is on record from then on, and then calls `pay` as an effect."""
    reserve, charge = effect(name="reserve")(lambda: "reserved"), effect(name="pay")(lambda: pay())
    with MultiverseSaver(location) as saver:
        yield Multiverse(chain(("buy", lambda state: {"log": [reserve(), charge()]}), checkpointer=saver))


def fail():
    raise ConnectionError("down")


def hold(location):
    """In another process: a turn, and then a resume, each of which waits in its payment for a line of input."""
    postgres_locks.LAPSE_SECONDS, postgres_locks.RENEW_SECONDS = 3, 0.1

    def pay():
        print("paying", flush=True)
        if input() == "fork":
            if os.fork() == 0:
                sys.stdin.read()
                os._exit(0)
            pay()
        fail()

    with shop(location, pay) as mv:
        with pytest.raises(ConnectionError):
            mv.graph.invoke({"log": []}, CONFIG)
        print("failed", flush=True)
        input()
        mv.resume("t")


def test_another_processs_turn_or_resume_refuses_a_resume_until_it_is_killed(location):
    payments, environment = [], {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with (
        shop(location, lambda: payments.append(1)) as mv,
        subprocess.Popen([sys.executable, __file__, location], env=environment, **pipes) as other,
    ):
        # Its last step is to fork a child, which outlives it.
        for said, status, answer in [
            ("paying", "running", ""),
            ("failed", "failed", ""),
            ("paying", "running", "fork"),
        ]:
            assert other.stdout.readline().strip() == said
            assert mv.run("t").status == status
            if status == "running":
                with pytest.raises(UsageError, match="still running"):
                    mv.resume("t")
            print(answer, file=other.stdin)
        assert other.stdout.readline().strip() == "paying" and payments == []
        other.kill()
        other.wait()
        assert mv.resume("t").status == "completed" and payments == [1]


def test_of_several_resumes_at_once_one_pays(location):
    payments, go, together = [], threading.Event(), threading.Barrier(3)

    def resume(mv):
        together.wait(PATIENCE)
        return mv.resume("t")

    with ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        with pytest.raises(ConnectionError):
            stack.enter_context(shop(location, fail)).graph.invoke({"log": []}, CONFIG)
        shops = [stack.enter_context(shop(location, lambda: go.wait(PATIENCE) and payments.append(1))) for _ in "abc"]
        waiting = {pool.submit(resume, mv) for mv in shops}
        while len(waiting) > 1:
            refused, waiting = wait(waiting, return_when=FIRST_COMPLETED)
            assert all(isinstance(each.exception(), UsageError) for each in refused)
        assert shops[0].run("t").status == "running"
        go.set()
        assert waiting.pop().result().status == "completed" and payments == [1]


async def test_a_turn_that_is_cancelled_or_closed_gives_its_lease_back(location):
    began = asyncio.Event()

    async def slow(state):
        began.set()
        await asyncio.Event().wait()

    with MultiverseSaver(location) as saver, MultiverseSaver(location) as another:
        mv = Multiverse(chain(("first", lambda state: {"log": ["a"]}), slow, checkpointer=saver))
        turn = asyncio.create_task(mv.graph.ainvoke({"log": []}, CONFIG, durability="sync"))
        await began.wait()
        assert (mv.run("t").status, mv.run("t").error) == ("running", None) and another.store.is_running("t")
        assert not another.store.is_running("other")
        turn.cancel()
        await asyncio.wait([turn])
        assert mv.run("t").status == "stopped" and not another.store.is_running("t")

        stream = mv.graph.stream({"log": []}, CONFIG)
        next(stream)
        assert another.store.is_running("t")
        stream.close()
        assert not another.store.is_running("t")


def test_leases_are_taken_again_after_their_connection_is_lost():
    url = postgres.new_database()
    with MultiverseSaver(url) as saver, MultiverseSaver(url) as another, psycopg.connect(url) as admin:
        first = saver.store.lease("first")
        admin.execute("SELECT pg_terminate_backend(pid, 10000) FROM pg_locks WHERE locktype = 'advisory'")
        saver.store.lease("second")()
        assert another.store.is_running("first") and not another.store.is_running("second")
        first()
        assert not another.store.is_running("first")


if __name__ == "__main__":
    hold(sys.argv[1])
