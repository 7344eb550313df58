"""A replay that lacks the run's runtime context says so, and blames the context for nothing else."""

from dataclasses import dataclass

import pytest

from langgraph_multiverse import StatePatch, UsageError
from tests.support.shapes import Turn, World, assert_reproduces


@dataclass
class Caller:
    user: str


def by_attribute(state, runtime):
    return {"log": [runtime.context.user]}


def wrapped(state, runtime):
    try:
        return by_attribute(state, runtime)
    except AttributeError as error:
        raise LookupError("Nobody is signed in.") from error


def recorded(node, *topics):
    world = World()
    options = {"context": Caller("ada")}
    turns = [Turn({"topic": topic}, raises=() if topic else AttributeError, options=options) for topic in topics]
    return world.record(world.chain(("node", node)), *turns)


@pytest.mark.parametrize("node", [by_attribute, wrapped])
def test_a_graph_that_uses_the_missing_context_is_asked_for_it(node):
    mv, run = recorded(node, "fares")
    with pytest.raises(UsageError, match="context="):
        mv.replay(run)


def test_it_is_asked_for_even_if_an_earlier_turn_failed_on_another_none():
    def node(state, runtime):
        return {"log": [state["topic"].upper(), runtime.context.user]}

    mv, run = recorded(node, None, "fares")
    with pytest.raises(UsageError, match="context="):
        mv.replay(run)


def test_a_failure_on_none_that_the_run_had_too_is_replayed():
    mv, run = recorded(lambda state: {"log": [state["topic"].upper()]}, None)
    assert run.status == "failed"
    assert_reproduces(mv.replay(run), run)


def test_the_graphs_own_error_is_its_outcome_whatever_its_text():
    def node(state):
        if state["topic"] != "fares":
            raise ValueError("Expected a topic, and got 'NoneType'.")
        return {"log": ["ok"]}

    mv, run = recorded(node, "fares")
    replay = mv.replay(mv.fork(run, StatePatch(target={"node": "node", "pointer": "/topic"}, value="other")))
    assert replay.status == "failed" and "Expected a topic" in replay.error
