"""Work that ran side by side finishes in a replay as it did in the run."""

import asyncio
import threading
import time
from concurrent import futures

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables.config import ContextThreadPoolExecutor
from langchain_core.tools import tool
from langgraph.func import task
from langgraph.graph import MessagesState
from langgraph.prebuilt import ToolNode
from langgraph.types import Command, interrupt

from langgraph_multiverse import Multiverse, effect
from tests.support.models import ScriptedModel, call
from tests.support.shapes import World, assert_reproduces, run_async
from tests.support.waiting import PATIENCE

STARTED, FINISHED = "abc", "bca"
BEGUN, MAY_END = ({name: threading.Event() for name in STARTED} for _ in range(2))


@pytest.fixture
def race():
    """A recorded call ends only once its node has taken the result before it. Losers end with the test."""
    for event in (*BEGUN.values(), *MAY_END.values()):
        event.clear()
    MAY_END[FINISHED[0]].set()
    yield
    for event in MAY_END.values():
        event.set()


@pytest.fixture
def patient(monkeypatch):
    """A replay cannot see a result reach the code that waits for it, and allows some time. Here that is ample."""
    for name, seconds in {"_PATIENCE": PATIENCE, "_SHORTEST_LEAD": 0.25, "_LONGEST_LEAD": 0.25}.items():
        monkeypatch.setattr(f"langgraph_multiverse.replay.state.finishing_order.{name}", seconds)


def in_its_turn(name):
    BEGUN[name].set()
    assert BEGUN[FINISHED[1]].wait(PATIENCE) and MAY_END[name].wait(PATIENCE)
    return name


def take(name):
    for following in FINISHED.partition(name)[2][:1]:
        MAY_END[following].set()
    return name


@tool
def fetch(name: str) -> str:
    """Answer in its turn."""
    return in_its_turn(name)


@effect
async def afetch(name):
    return await asyncio.to_thread(in_its_turn, name)


def in_threads(state):
    with ContextThreadPoolExecutor(3) as pool:
        pending = [pool.submit(fetch.invoke, name) for name in STARTED]
        return {"log": [take(each.result()) for each in futures.as_completed(pending)]}


def in_tasks(state):
    work = task(lambda name: fetch.invoke(name), name="work")
    return {"log": [take(each.result()) for each in futures.as_completed([work(name) for name in STARTED])]}


async def on_the_loop(state):
    return {"log": [take(await each) for each in asyncio.as_completed([afetch(name) for name in STARTED])]}


async def first_only(state):
    racing = [asyncio.create_task(afetch(name)) for name in STARTED]
    done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
    for name in FINISHED:
        take(name)
    await asyncio.wait(racing)
    return {"log": [each.result() for each in done]}


async def losers_cancelled(state):
    racing = [asyncio.create_task(afetch("b")), asyncio.create_task(fetch.ainvoke("c"))]
    done, losers = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
    for each in losers:
        each.cancel()
    return {"log": [each.result() for each in done]}


@pytest.mark.parametrize("node", [in_threads, in_tasks, on_the_loop, first_only, losers_cancelled])
def test_results_that_are_taken_as_they_come_replay_in_that_order(node, race, patient):
    world = World()
    mv, run = world.record(world.chain(node), mode="ainvoke" if asyncio.iscoroutinefunction(node) else "invoke")
    assert "".join(run.values["log"]) == ("b" if node in (first_only, losers_cancelled) else FINISHED)
    for _ in range(2):
        assert_reproduces(replay := mv.replay(run), run)
        assert replay.trust.faithful


def test_calls_that_lost_a_race_do_not_use_up_the_threads_of_later_replays(monkeypatch, race, patient):
    monkeypatch.setattr("langgraph_multiverse.replay.state.step._PATIENCE", PATIENCE)
    world = World()
    mv, run = world.record(world.chain(losers_cancelled), mode="ainvoke")

    async def replays():
        asyncio.get_running_loop().set_default_executor(futures.ThreadPoolExecutor(3))
        return [(await mv.areplay(run)).trust.faithful for _ in range(3)]

    assert all(asyncio.run(replays()))


def test_code_that_now_makes_its_calls_in_turn_is_not_held_up_for_ever(race):
    world = World()
    _, run = world.record(world.chain(("n", in_threads)))
    today = world.chain(("n", lambda state: {"log": [fetch.invoke(name) for name in STARTED]}))
    assert Multiverse(today).replay(run).values["log"] == list(STARTED)


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("naps", [(0.04, 0), (0, 0.04)])
def test_two_tools_that_interrupt_in_one_node_get_the_recorded_answers(naps, awaited):
    """The naps only make each order likely. Whichever is recorded must replay."""

    @tool
    def approve(what: str, nap: float) -> str:
        """Ask a person."""
        time.sleep(nap)
        answer = interrupt(what)
        time.sleep(0.08 - 2 * nap)
        return f"{what}: {answer}"

    mv = Multiverse(World().chain(("tools", ToolNode([approve])), state=MessagesState))
    config, calls = (
        {"configurable": {"thread_id": "t"}},
        [call("approve", what=w, nap=n) for w, n in zip("ab", naps, strict=True)],
    )
    for fed in ({"messages": [AIMessage("", tool_calls=calls)]}, Command(resume="yes"), Command(resume="no")):
        run_async(mv.graph.ainvoke(fed, config)) if awaited else mv.graph.invoke(fed, config)
    run = mv.run("t")
    assert run.status == "completed"
    for _ in range(2):
        assert mv.replay(run).trust.faithful


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
@pytest.mark.parametrize("parallel", [False, True])
def test_a_supervisors_two_hand_offs_in_one_message_replay(mode, parallel):
    from langchain.agents import create_agent
    from langgraph_supervisor import create_supervisor

    def lead(request):
        return "done" if request.results else [call("transfer_to_a"), call("transfer_to_b")]

    for _ in range(3):
        world = World()
        agents = [create_agent(ScriptedModel(lambda request, name=name: name), name=name) for name in "ab"]
        builder = create_supervisor(agents, model=ScriptedModel(lead), parallel_tool_calls=parallel)
        mv, run = world.record(builder.compile(checkpointer=world.saver), {"messages": [("user", "go")]}, mode=mode)
        for _ in range(3):
            replay = mv.replay(run)
            assert replay.trust.faithful and not replay.trust.served_nodes
