"""Runs in which one of several parallel steps failed."""

import asyncio
import threading
import time

import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableLambda
from langgraph.graph import START, StateGraph
from langgraph.types import Send

from langgraph_multiverse import Multiverse, ReplayPolicy
from tests.support.models import call
from tests.support.shapes import Log, Turn, World, chain, delegating, play
from tests.support.waiting import PATIENCE

FAILING = Turn({"log": []}, raises=ConnectionError)


def fan_out(world, broken):
    fare = world.tool()

    def quote(city):
        if city == broken:
            raise ConnectionError(city)
        time.sleep(0.02)
        return {"log": [fare.invoke(city)]}

    builder = StateGraph(Log).add_node(quote)
    builder.add_conditional_edges(START, lambda _: [Send("quote", str(city)) for city in range(100)])
    return builder.compile(world.saver).with_config(max_concurrency=4)


@pytest.mark.parametrize("mode", ["invoke", "ainvoke", "durability exit"])
def test_steps_that_a_failure_kept_from_starting_do_not_run_in_a_replay(mode):
    world = World()
    mv = Multiverse(fan_out(world, "5"))
    if mode == "ainvoke":
        # On a loop of its own, whose end waits for the threads of the nodes that were cancelled.
        with pytest.raises(ConnectionError):
            asyncio.run(mv.graph.ainvoke(FAILING.input, {"configurable": {"thread_id": "t"}}))
    else:
        play(mv.graph, [FAILING], mode)
    run, made = mv.run("t"), len(world.live)
    for replay in (mv.replay(run), mv.replay(mv.fork(run))):
        assert (replay.status, replay.error, replay.root_hash) == ("failed", run.error, run.root_hash)
    assert len(world.live) == made


def test_they_do_run_once_the_failure_is_mended():
    world = World()
    _, run = world.record(fan_out(world, "5"), FAILING)
    mv = Multiverse(fan_out(world, None), policy=ReplayPolicy(stubs={"get_fare": "stubbed"}))
    mended = mv.replay(mv.fork(run))
    assert (mended.status, len(mended.values["log"])) == ("completed", 100)


def failing_once(text):
    outages = [ConnectionError(text)]

    def fail(*_):
        if outages:
            raise outages.pop()

    return fail


def test_a_resume_serves_what_a_subgraph_had_done_in_a_later_superstep():
    world, fail = World(), failing_once("the mail server is down")
    fare, model = world.tool(), world.model()
    subgraph = chain(
        ("plan", lambda state: {"log": [model.invoke("plan").text]}),
        ("book", lambda state: {"log": [fare.invoke("Oslo"), fail()]}),
    )
    mv, run = world.record(world.chain(("trip", subgraph)), FAILING)
    assert mv.resume(run).status == "completed"
    assert world.live == ["model", "get_fare(Oslo)"]


def test_after_a_served_sub_agent_the_next_one_goes_on_from_its_own_checkpoint():
    world, fail = World(), failing_once("the provider is down")
    first = delegating(world, create_agent(world.model(call("seat", city="Oslo")), [world.tool("seat")]))
    second = delegating(world, create_agent(world.model(script=fail), []))
    graph = world.chain(("trip", lambda state: {"log": [first.invoke("first"), second.invoke("second")]}))
    mv, run = world.record(graph, FAILING)
    answers = mv.resume(run).values["log"]
    assert [answer.split(" | ")[0] for answer in answers] == ["first", "second"]
    assert world.live == ["model", "seat(Oslo)", "model", "model", "model"]


@pytest.mark.parametrize("wrap", [lambda node: node, RunnableLambda], ids=["function", "runnable"])
def test_a_resume_does_not_repeat_what_a_cancelled_node_went_on_to_do_in_its_thread(wrap):
    world, fail = World(), failing_once("the provider is down")
    fare, started, ended, booked = world.tool(), threading.Event(), threading.Event(), threading.Event()

    def book(state):
        started.set()
        ended.wait(PATIENCE)
        receipt = fare.invoke("Oslo")
        booked.set()
        return {"log": [receipt]}

    def notify(state):
        started.wait(PATIENCE)
        fail()

    builder = StateGraph(Log).add_node("book", wrap(book)).add_node(notify)
    builder.add_edge(START, "book").add_edge(START, "notify")
    mv, _ = world.record(builder.compile(world.saver), FAILING, mode="ainvoke")
    ended.set()
    assert booked.wait(PATIENCE)
    assert mv.resume("t").status == "completed" and world.live == ["get_fare(Oslo)"]
