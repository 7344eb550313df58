"""Edits of values that are more than plain data: a tool's `Command`, and the containers that state may hold."""

from collections import deque
from enum import Enum
from typing import Annotated, Any, NamedTuple

import numpy
import pytest
from langchain.agents import AgentState, create_agent
from langchain_core.messages import ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.graph import START, StateGraph
from langgraph.types import Command
from typing_extensions import TypedDict

import langgraph_multiverse as lm
from tests.support.models import ScriptedModel, call

CONFIG = {"configurable": {"thread_id": "t"}}


class Filed(AgentState):
    files: dict


@pytest.fixture
def delegating():
    ran = []

    @tool
    def task(id: Annotated[str, InjectedToolCallId]):
        """Hand the work over."""
        ran.append(id)
        return Command(update={"files": {"a.txt": "480"}, "messages": [ToolMessage("It is 480.", tool_call_id=id)]})

    model = ScriptedModel(lambda request: f"Heard: {request.last.text}" if request.results else call("task"))
    mv = lm.Multiverse(create_agent(model, [task], state_schema=Filed, checkpointer=lm.MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": "Go"}, CONFIG)
    yield mv
    assert len(ran) == 1


@pytest.mark.parametrize("models", ["reuse", "resample"])
@pytest.mark.parametrize(
    "edit",
    [
        {"value": "It is 120."},
        {"value": "It is 120.", "text": "480"},
        {"ops": {"op": "replace_text", "old": "480", "new": "120"}},
    ],
    ids=str,
)
def test_editing_what_a_command_tells_the_model_keeps_its_update(delegating, edit, models):
    branch = delegating.fork("t", lm.ToolResultSubstitution(tool="task", **edit), at=1)
    values = delegating.replay(branch, policy=lm.ReplayPolicy(models=models)).values
    assert (values["messages"][-1].text, values["files"]) == ("Heard: It is 120.", {"a.txt": "480"})


def test_a_command_is_edited_in_the_form_that_the_record_shows(delegating):
    (recorded,) = [each for each in delegating.run("t").calls if each.kind == "tool"]
    (message,) = recorded.response["update"]["messages"]
    value = {"update": {"files": {"b.txt": "120"}, "messages": [{**message, "content": "It is 120."}]}}
    values = delegating.replay(delegating.fork("t", lm.ToolResultSubstitution(call=recorded.id, value=value))).values
    assert (values["messages"][-1].text, values["files"]) == ("Heard: It is 120.", {"b.txt": "120"})


class Side(Enum):
    LEFT = "left"
    RIGHT = 2


class Point(NamedTuple):
    x: int
    y: int


class Holder(TypedDict):
    held: Any


def seen_after(value, edit):
    seen = []
    builder = StateGraph(Holder).add_node("make", lambda _: {"held": value})
    builder.add_node("read", lambda state: seen.append(state["held"])).add_edge(START, "make").add_edge("make", "read")
    mv = lm.Multiverse(builder.compile(checkpointer=lm.MultiverseSaver(":memory:")))
    mv.graph.invoke({"held": None}, CONFIG)
    before = repr(value)
    mv.replay(mv.fork("t", edit))
    assert repr(value) == before
    return seen[-1]


@pytest.mark.parametrize(
    ("value", "pointer", "expected"),
    [
        ({Side.LEFT: 1, Side.RIGHT: 2}, "/left", {Side.LEFT: 9, Side.RIGHT: 2}),
        ({Side.LEFT: 1, Side.RIGHT: 2}, "/2", {Side.LEFT: 1, Side.RIGHT: 9}),
        (numpy.array([[1, 2], [3, 4]], "int8"), "/1/0", numpy.array([[1, 2], [9, 4]], "int8")),
        (deque([1, 2], maxlen=2), "/1", deque([1, 9], maxlen=2)),
        (Point(1, 2), "/y", Point(1, 9)),
    ],
    ids=repr,
)
def test_a_pointer_reaches_whatever_the_record_shows(value, pointer, expected):
    by_pointer = lm.StatePatch(node="read", pointer=f"/held{pointer}", value=9)
    by_ops = lm.StatePatch(node="read", pointer="/held", ops={"op": "replace", "path": pointer, "value": 9})
    assert repr(seen_after(value, by_pointer)) == repr(seen_after(value, by_ops)) == repr(expected)


def test_a_mask_keeps_an_array_and_a_deque():
    masked = seen_after([numpy.array([1.5]), deque(["a"], maxlen=3)], lm.StateMask(node="read", pointer="/held"))
    assert repr(masked) == repr([numpy.array([0.0]), deque([""], maxlen=3)])


def test_an_array_refuses_a_value_that_it_would_change():
    with pytest.raises(lm.InterventionError, match="an array of int64 cannot hold"):
        seen_after(numpy.array([1, 2], "int64"), lm.StatePatch(node="read", pointer="/held/0", value=1.5))
