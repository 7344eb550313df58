"""Work that ran side by side finishes in a replay as it did in the run. Naps only set the recorded order."""

import asyncio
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

NAPS = [0.18, 0.02, 0.1]


@tool
def fetch(nap: float) -> str:
    """Answer after a while."""
    time.sleep(nap)
    return str(nap)


@effect
async def afetch(nap):
    await asyncio.sleep(nap)
    return str(nap)


def in_threads(state):
    with ContextThreadPoolExecutor(3) as pool:
        pending = [pool.submit(fetch.invoke, {"nap": nap}) for nap in NAPS]
        return {"log": [each.result() for each in futures.as_completed(pending)]}


def in_tasks(state):
    work = task(lambda nap: fetch.invoke({"nap": nap}), name="work")
    return {"log": [each.result() for each in futures.as_completed([work(nap) for nap in NAPS])]}


async def on_the_loop(state):
    return {"log": [await each for each in asyncio.as_completed([afetch(nap) for nap in NAPS])]}


async def first_only(state):
    racing = [asyncio.create_task(afetch(nap)) for nap in NAPS]
    done, _ = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait(racing)
    return {"log": [each.result() for each in done]}


async def losers_cancelled(state):
    racing = [asyncio.create_task(afetch(0.02)), asyncio.create_task(fetch.ainvoke({"nap": 0.2}))]
    done, losers = await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
    for each in losers:
        each.cancel()
    return {"log": [each.result() for each in done]}


@pytest.mark.parametrize("node", [in_threads, in_tasks, on_the_loop, first_only, losers_cancelled])
def test_results_that_are_taken_as_they_come_replay_in_that_order(node):
    world = World()
    mv, run = world.record(world.chain(node), mode="ainvoke" if asyncio.iscoroutinefunction(node) else "invoke")
    assert run.values["log"][0] == "0.02"
    for _ in range(2):
        assert_reproduces(replay := mv.replay(run), run)
        assert replay.trust.faithful


def test_calls_that_lost_a_race_do_not_use_up_the_threads_of_later_replays(monkeypatch):
    monkeypatch.setattr("langgraph_multiverse.replay.state.step._PATIENCE", 30)
    world = World()
    mv, run = world.record(world.chain(losers_cancelled), mode="ainvoke")

    async def replays():
        asyncio.get_running_loop().set_default_executor(futures.ThreadPoolExecutor(3))
        return [(await mv.areplay(run)).trust.faithful for _ in range(3)]

    assert all(asyncio.run(replays()))


def test_code_that_now_makes_its_calls_in_turn_is_not_held_up_for_ever():
    world = World()
    _, run = world.record(world.chain(("n", in_threads)))
    today = world.chain(("n", lambda state: {"log": [fetch.invoke({"nap": nap}) for nap in NAPS]}))
    assert Multiverse(today).replay(run).values["log"] == list(map(str, NAPS))


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("naps", [(0.04, 0), (0, 0.04)])
def test_two_tools_that_interrupt_in_one_node_get_the_recorded_answers(naps, awaited):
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
