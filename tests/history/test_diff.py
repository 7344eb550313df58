"""Where two runs first differ, and how their steps are paired."""

import json
from itertools import groupby

import jsonpatch
import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool

from langgraph_multiverse import Multiverse, MultiverseSaver, PromptPatch, Reader, ToolResultSubstitution
from langgraph_multiverse.values.hashing import canonical
from tests.support.fares import STUBS, Fares, answer
from tests.support.models import ScriptedModel, call
from tests.support.shapes import SHAPES, World, chain, record_shape
from tests.support.transcripts import Player, conversations


def kinds(diff):
    return [step.kind for step in diff.steps]


def test_runs_that_did_the_same_are_identical():
    fares = Fares()
    diff = fares.mv.diff(fares.ask("a"), fares.ask("b"))
    assert (diff.identical, diff.first_divergence, diff.changed, diff.state_patch) == (True, None, [], [])
    assert "did the same" in str(diff)


def test_another_tool_result_is_the_same_decision_with_another_observation():
    fares = Fares(prompt="Refund fares.")
    run = fares.ask()
    other = fares.mv.replay(fares.mv.fork(run, ToolResultSubstitution(tool="get_fare", value="120 USD"), policy=STUBS))
    diff = fares.mv.diff(run, other)
    assert diff.first_divergence == run.steps[2]
    assert kinds(diff) == ["same", "same", "observation", "decision", "decision", "decision"]
    assert "get_fare result: [-480-]{+120+} USD" in str(diff)
    assert "refund arguments /amount: [-480-]{+120+}" in str(diff)
    assert {"op": "replace", "path": "/messages/2/content", "value": "120 USD"} in diff.state_patch
    assert jsonpatch.apply_patch(canonical(run.values), diff.state_patch) == canonical(other.values)


def test_an_inserted_step_does_not_mark_those_after_it():
    def looks_twice(request):
        return call("get_fare", city="Rome") if len(request.results) == 1 else answer(request)

    first, second = Fares(), Fares(script=looks_twice)
    a, b = first.ask(), second.ask()
    diff = first.mv.diff(a, b)
    assert kinds(diff) == ["same"] * 3 + ["added"] * 2 + ["same"] * 3
    assert diff.first_divergence == a.steps[3]
    assert 'Only the second called: get_fare({"city": "Rome"})' in str(diff) and "Only the first" not in str(diff)
    assert [change["op"] for change in diff.state_patch] == ["add", "add"]
    assert diff.tokens == sum(c.tokens for c in b.calls) - sum(c.tokens for c in a.calls) > 0
    assert kinds(first.mv.diff(b, a)).count("removed") == 2


def test_a_changed_prompt_is_shown_where_it_is_first_sent():
    fares = Fares()
    run = fares.ask()
    patch = PromptPatch(ops=[{"op": "replace_text", "old": "Always", "new": "Please"}])
    diff = fares.mv.diff(run, fares.mv.replay(fares.mv.fork(run, patch)))
    assert [(step.a.index, step.kind) for step in diff.changed] == [(1, "decision")]
    assert "[-Always-]{+Please+} round up." in str(diff)
    assert diff.steps[-1].request_changes[0].path == "/messages/0/content"


def test_a_run_that_goes_on_diverges_at_the_last_step_of_the_shorter():
    fares = Fares()
    short, long = fares.ask(), fares.ask()
    diff = fares.mv.diff(short, long)
    assert (diff.first_divergence, diff.divergence.b) == (short.steps[-1], long.steps[len(short.steps)])


def delegating(fare, question="to Oslo"):
    @tool
    def delegate(task: str) -> str:
        """Ask the fare agent."""
        return inner.invoke({"messages": [("user", task)]})["messages"][-1].text

    inner = Fares(prompt="Refund.", fare=fare).graph.copy({"checkpointer": None})
    model = ScriptedModel(lambda request: request.last.text if request.results else call("delegate", task=question))
    mv = Multiverse(create_agent(model, [delegate], checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": "t"}})
    return mv, mv.run("t")


def test_the_first_divergence_is_the_innermost_step_that_differs():
    (mv, a), (_, b) = delegating("480 USD"), delegating("120 USD")
    diff = mv.diff(a, b)
    assert diff.first_divergence.path == ("tools", "tools")
    assert diff.first_divergence.calls[0].name == "get_fare"
    assert "tools: changed inside" in str(diff)


def test_an_enclosing_step_that_had_already_gone_its_own_way_is_the_first_divergence():
    def recorded(word):
        world, model = World(), ScriptedModel(lambda request: word)
        inner = chain(("echo", lambda state: {"log": [state["topic"]]}))
        graph = world.chain(("outer", lambda state: inner.invoke({"topic": model.invoke("Pick.").text})))
        return world.record(graph)

    (mv, a), (_, b) = recorded("tea"), recorded("coffee")
    assert mv.diff(a, b).first_divergence.path == ("outer",)


@pytest.mark.parametrize("name", list(SHAPES)[::3])
def test_every_step_of_any_two_runs_stands_once_in_their_diff(name):
    (_, mv, a), (_, _, b) = record_shape(name), record_shape(name)
    diff = mv.diff(a, b)
    assert sorted(step.a.index for step in diff.steps if step.a) == list(range(len(a.steps)))
    assert sorted(step.b.index for step in diff.steps if step.b) == list(range(len(b.steps)))
    assert (diff.first_divergence is None) == (a.root_hash == b.root_hash)
    assert json.loads(diff.model_dump_json())["counts"] == diff.counts
    assert diff.describe(None).startswith("Runs 't' and 't'")


def test_a_store_names_the_actions_whose_outcome_varies(tmp_path):
    for thread_id, fare in [("monday", "480 USD"), ("tuesday", "480 USD"), ("friday", "490 USD")]:
        fares = Fares(tmp_path / "runs.db", fare=fare)
        run = fares.ask(thread_id)
    fares.mv.replay(fares.mv.fork(run, ToolResultSubstitution(tool="refund", value="no")))
    fares.graph.invoke({"messages": "to Rome"}, {"configurable": {"thread_id": "unrecorded"}})
    reader = Reader.open(tmp_path / "runs.db")
    [found] = reader.unstable_actions()
    assert (found.calls, found.action_hash) == (("get_fare",), run.steps[2].action_hash)
    assert [(each.thread_id, each.step) for each in found.sightings] == [("monday", 2), ("tuesday", 2), ("friday", 2)]
    assert reader.unstable_actions(run.steps[2]) == [found]
    assert reader.unstable_actions(run.steps[1]) == reader.unstable_actions(runs=["monday", "tuesday"]) == []


def test_real_conversations_that_passed_and_failed_are_told_apart():
    tasks = [list(group) for _, group in groupby(conversations(), lambda each: each["id"].rpartition("-")[0])]
    pairs = [pair for pair in tasks if len({each["reward"] for each in pair}) == 2]
    assert len(pairs) == 26
    saver = MultiverseSaver(":memory:")
    for pair in pairs[:3]:
        for conversation in pair:
            mv = Multiverse((player := Player(conversation, saver)).graph)
            player.play(graph=mv.graph)
        diff = mv.diff(*(each["id"] for each in pair))
        assert jsonpatch.apply_patch(canonical(diff.a.values), diff.state_patch) == canonical(diff.b.values)
        assert not diff.identical and len(str(diff).splitlines()) < 100
