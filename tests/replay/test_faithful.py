"""A replay that is called faithful ends in the recorded state, and nothing in it ran live."""

import asyncio
import threading
from typing import Annotated

import numpy
import pandas
import pytest
from langchain.agents import AgentState
from langchain.tools import ToolRuntime
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tools import tool
from langgraph.graph import MessagesState
from langgraph.prebuilt import InjectedState
from langgraph_multiverse.adapters.regression import Regression, check

from langgraph_multiverse import BlockedCallError, DivergenceError, Multiverse, effect
from langgraph_multiverse.replay.rollouts import open_runner
from langgraph_multiverse.sync_async import run_sync
from tests.support.models import ScriptedModel, call
from tests.support.shapes import World, assert_reproduces

TALK = {"messages": [("user", "first"), ("assistant", "second"), ("user", "third")]}


def assert_refused_everywhere(mv, run, tmp_path, shown):
    replay = mv.replay(run)
    assert replay.root_hash == run.root_hash
    assert not replay.trust.faithful
    assert not mv.diff(run, replay).identical
    with pytest.raises(DivergenceError, match=f"(?s)ends in another state.*{shown}"):
        run_sync(open_runner(mv.engine, run))
    # So an analysis does not use the run as it is, and says why.
    found = mv.attribute(run, lambda outputs: False)
    assert list(found.rebased.values()) == [run.thread_id]
    assert "The final 'messages' differs" in found.summary and '"content": ' in found.summary
    mv.export(run, tmp_path / "run.json")
    with pytest.raises(Regression, match=f"(?s)different states.*{shown}"):
        check(mv, tmp_path / "run.json")


@pytest.mark.parametrize(
    "then, now",
    [
        (lambda said: RemoveMessage(id=said[0].id), lambda said: RemoveMessage(id=said[-1].id)),
        (lambda said: AIMessage("new"), lambda said: AIMessage("new", id=said[-1].id)),
        (lambda said: AIMessage("new", id=said[-1].id), lambda said: AIMessage("new")),
    ],
    ids=["removes the last and not the first", "replaces and does not append", "appends and does not replace"],
)
def test_the_same_writes_to_other_messages_are_not_faithful(then, now, tmp_path):
    world = World()

    def graph(write):
        return world.chain(("edit", lambda state: {"messages": [write(state["messages"])]}), state=MessagesState)

    mv, run = world.record(graph(then), TALK)
    assert_reproduces(mv.replay(run), run)
    assert_refused_everywhere(Multiverse(graph(now)), run, tmp_path, "third")


CHANGES = {
    "appends": lambda basket: basket["items"].append("nails"),
    "removes": lambda basket: basket["items"].remove("glue"),
    "sets a key": lambda basket: basket.update(paid=True),
    "deletes a key": lambda basket: basket.pop("items"),
}


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("through", ["a field", "the runtime"])
def test_a_served_tool_changes_the_state_in_place_as_it_did(through, change, mode):
    class Shop(AgentState):
        basket: dict

    @tool("shop")
    def by_field(basket: Annotated[dict, InjectedState("basket")]) -> str:
        """Change the basket."""
        change(basket)
        return world.touch("shop")

    @tool("shop")
    def by_runtime(runtime: ToolRuntime) -> str:
        """Change the basket."""
        return by_field.func(runtime.state["basket"])

    world = World()
    graph = world.agent(
        world.model(call("shop")), [by_field if through == "a field" else by_runtime], state_schema=Shop
    )
    mv, run = world.record(graph, {"messages": "buy", "basket": {"items": ["glue"]}}, mode=mode)
    assert run.values["basket"] != {"items": ["glue"]}
    assert_reproduces(replay := mv.replay(run), run)
    assert replay.trust.faithful and world.live.count("shop") == 1


def test_a_live_call_that_happens_to_give_the_recorded_answer_is_not_faithful():
    world, model = World(), ScriptedModel(lambda request: "always this")
    mv, run = world.record(world.chain(("ask", lambda state: {"log": [model.invoke("hi").text]})))
    replay = mv.replay(run, policy={"models": "resample"})
    assert (replay.root_hash, replay.trust.faithful, len(replay.trust.live)) == (run.root_hash, False, 1)


class Invoice:
    def __init__(self, amount):
        self._lines = {"kettle": {amount, "EUR"}}
        self.itself = self

    def __repr__(self):
        return "<Invoice>"


def middle(number):
    return [*range(50), number, *range(50)]


OBJECTS = {
    "table": lambda number: pandas.DataFrame({"price": middle(number)}),
    "table of lists": lambda number: pandas.DataFrame({"prices": [[each] for each in middle(number)]}),
    "series": lambda number: pandas.Series(middle(number)),
    "array": lambda number: numpy.array(middle(number) * 20),
    "masked array": lambda number: numpy.ma.array([0] * 600 + [number] + [0] * 600),
    "short repr": Invoice,
    "nested": lambda number: {"invoices": [Invoice(number)]},
}


@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_an_effect_is_not_served_for_an_object_that_only_prints_alike(make):
    world = World()
    upload = effect(lambda data: world.touch("upload"), name="upload")

    def graph(number):
        return world.chain(("send", lambda state: {"log": [upload(make(number))]}))

    mv, run = world.record(graph(1))
    assert_reproduces(mv.replay(run), run)
    with pytest.raises(BlockedCallError, match="upload"):
        Multiverse(graph(2)).replay(run)
    assert world.live == ["upload"]


def test_a_tool_is_not_served_for_another_object_that_has_no_text_of_its_own():
    class Order:
        def __init__(self, amount):
            self.amount = amount

    @tool
    def refund(order: object) -> str:
        """Refund an order."""
        return world.touch("refund")

    def graph(amount):
        return world.chain(("pay", lambda state: {"log": [refund.invoke({"order": Order(amount)})]}))

    world = World()
    mv, run = world.record(graph(480))
    assert_reproduces(mv.replay(run), run)
    with pytest.raises(BlockedCallError, match="refund"):
        Multiverse(graph(120)).replay(run)


def test_a_client_counts_by_its_text_however_its_insides_change():
    class Client:
        def __init__(self):
            self.lock, self.requests = threading.Lock(), 0

        def __repr__(self):
            return "<Client of the shop>"

    @effect
    def fetch(client):
        client.requests += 1
        return client.requests

    world, client = World(), Client()
    mv, run = world.record(world.chain(("get", lambda state: {"log": [fetch(client)]})))
    assert_reproduces(mv.replay(run), run)


@pytest.mark.parametrize("awaited", [False, True])
def test_a_model_that_langchain_calls_in_another_way_is_stopped_before_it_runs(awaited, monkeypatch):
    world = World()
    model = world.model()

    async def ask(state):
        return {"log": [(await model.ainvoke("hi")).text]}

    node = ask if awaited else lambda state: {"log": [model.invoke("hi").text]}
    mv, run = world.record(world.chain(("ask", node)), mode="ainvoke" if awaited else "invoke")
    assert mv.replay(run).trust.faithful
    for name in ("_generate_with_cache", "_agenerate_with_cache"):
        monkeypatch.setattr(BaseChatModel, name, getattr(BaseChatModel, name).__wrapped__)
    with pytest.raises(DivergenceError, match="stopped before it sent anything") as stopped:
        asyncio.run(mv.areplay(run)) if awaited else mv.replay(run)
    assert world.live == ["model"]
    assert not stopped.value.run.trust.faithful
    assert "recorded" not in [each.source for each in stopped.value.run.calls]
