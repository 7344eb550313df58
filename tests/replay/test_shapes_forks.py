"""Graphs of every shape fork at any step or call."""

from itertools import cycle

import pytest

from langgraph_multiverse import (
    BlockedCallError,
    ModelResponseSubstitution,
    PromptPatch,
    ReplayPolicy,
    StatePatch,
    ToolResultSubstitution,
)
from langgraph_multiverse.replay.rollouts import open_runner
from langgraph_multiverse.sync_async import run_sync
from langgraph_multiverse.values.hashing import canonical
from tests.support.shapes import SHAPES, assert_reproduces, record_shape


@pytest.mark.parametrize(("name", "mode"), list(zip(SHAPES, cycle(["invoke", "durability exit"]))))
def test_an_unpatched_fork_at_any_step_or_call_reproduces_the_base(name, mode):
    world, mv, run = record_shape(name, mode)
    world.live.clear()
    # A fork at a step's first call is a fork at the step.
    calls = [call for step in run.steps for call in step.calls[1:] if not call.parent]
    for point in (*run.steps, *calls):
        assert_reproduces(mv.replay(mv.fork(run, at=point)), run)
    assert world.live == []
    assert mv.run("t") == run and canonical(mv.run("t").values) == canonical(run.values)


@pytest.mark.parametrize("mode", ["invoke", "durability sync", "durability exit"])
def test_edits_in_place_survive_in_forks_and_in_an_analysis_rollouts(mode):
    world, mv, run = record_shape("edits_in_place", mode)
    world.live.clear()
    runner = run_sync(open_runner(mv.engine, run))
    for step in run.steps:
        assert mv.replay(mv.fork(run, at=step)).values["profile"] == {"visits": 6}
        assert run_sync(runner.rollout(at=step.index, policy={"models": "reuse"})).root_hash == run.root_hash
    assert world.live == []


@pytest.mark.parametrize("name", SHAPES)
def test_another_answer_at_any_model_call_takes_effect_and_repeats_no_tool(name):
    world, mv, run = record_shape(name)
    world.live.clear()
    stubs = {call.name: "stubbed" for call in run.calls if call.kind in ("tool", "effect")}
    policy = ReplayPolicy(stubs=stubs, human=lambda question: "yes")
    for call in run.calls:
        if call.kind == "model" and not call.error and not call.parent:
            branch = mv.fork(run, ModelResponseSubstitution(call=call.id, value="model: another answer"))
            replay = mv.replay(branch, policy=policy)
            assert replay.trust.fired == (0,)
            assert [c.response["content"] for c in replay.calls if (c.kind, c.source) == ("model", "patched")] == [
                "model: another answer"
            ]
            assert replay.root_hash != run.root_hash
    assert set(world.live) <= {"model", "retriever"}


@pytest.mark.parametrize("name", ["sub_agent_in_a_tool", "sub_agents_two_deep"])
def test_a_patch_inside_a_sub_agent_reaches_the_outer_agent(name):
    world, mv, run = record_shape(name)
    world.live.clear()
    replay = mv.replay(mv.fork(run, ToolResultSubstitution(tool="get_fare", value="99 EUR")))
    assert replay.status == "completed"
    assert "99 EUR" in replay.values["messages"][2].text
    assert set(world.live) == {"model"}


def test_a_patch_at_one_call_of_a_sub_agent_leaves_its_sibling_as_recorded():
    _, mv, run = record_shape("sub_agent_in_a_tool")
    second = [call for call in run.calls if call.name == "get_fare"][1]
    replay = mv.replay(mv.fork(run, ToolResultSubstitution(call=second.id, value="99 EUR")))
    assert replay.values["messages"][2].text == run.values["messages"][2].text
    assert "99 EUR" in replay.values["messages"][3].text


def test_a_fork_inside_a_node_serves_the_calls_before_it():
    world, mv, run = record_shape("direct_calls_in_nodes_and_routers")
    world.live.clear()
    replay = mv.replay(mv.fork(run, ToolResultSubstitution(tool="get_fare", occurrence=1, value="1 EUR")))
    assert canonical(replay.values["log"][:3]) == canonical([*run.values["log"][:2], "1 EUR"])
    assert world.live == []


@pytest.mark.parametrize("mode", ["inherited", "own", "no"])
def test_resampling_from_inside_a_subgraph_keeps_the_steps_before(mode):
    world, mv, run = record_shape(f"subgraph_with_{mode}_checkpoints")
    world.live.clear()
    last = [step for step in run.steps if step.node == "second"][-1]
    replay = mv.replay(mv.fork(run, at=last, policy=ReplayPolicy(models="resample")))
    assert [call.source == "live" for call in replay.calls[-2:]] == [True, True]
    assert [call.response_hash for call in replay.calls[:-2]] == [call.response_hash for call in run.calls[:-2]]
    assert world.live == ["model", "model"]


@pytest.mark.parametrize("mode", ["inherited", "own", "no"])
def test_a_state_patch_inside_a_subgraph_takes_effect(mode):
    _, mv, run = record_shape(f"subgraph_with_{mode}_checkpoints")
    replay = mv.replay(mv.fork(run, StatePatch(node="second", occurrence=0, pointer="/log", value=["patched"])))
    second = next(step for step in replay.steps if step.node == "second")
    assert second.calls[0].request["messages"][0]["content"] == "['patched']"


def test_a_branch_of_a_branch_keeps_both_changes():
    _, mv, run = record_shape("agent")
    first = mv.replay(mv.fork(run, ToolResultSubstitution(tool="get_fare", occurrence=0, value="one")))
    second = mv.replay(mv.fork(first, ToolResultSubstitution(tool="get_fare", occurrence=1, value="two")))
    assert [m.text for m in second.values["messages"] if m.type == "tool"] == ["one", "two"]


def test_a_patched_branch_replays_from_its_own_record():
    world, mv, run = record_shape("agent")
    other = mv.replay(mv.fork(run, PromptPatch(value="Be brief.")))
    assert other.calls[0].request["messages"][0]["content"] == "Be brief."
    world.live.clear()
    assert mv.replay(other).root_hash == other.root_hash
    assert world.live == []


def test_a_patch_inside_a_tool_that_is_no_sub_agent_needs_leave_to_run_it():
    world, mv, run = record_shape("tool_that_calls_a_model_and_a_tool")
    world.live.clear()
    branch = mv.fork(run, ToolResultSubstitution(tool="get_fare", value="99 EUR"))
    with pytest.raises(BlockedCallError, match="advise"):
        mv.replay(branch)
    assert world.live == []
    assert mv.replay(branch, policy=ReplayPolicy(live_tools=["advise"])).trust.fired == (0,)
    assert world.live == ["advise", "model", "model"]


@pytest.mark.parametrize("mode", ["invoke", "durability exit"])
@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_can_be_analysed_and_replayed_however_often_it_saved(name, mode):
    world, mv, run = record_shape(name, mode)
    world.live.clear()
    runner = run_sync(open_runner(mv.engine, run))
    assert run_sync(runner.rollout(at=len(run.steps) // 2, policy={"models": "reuse"})).root_hash == run.root_hash
    assert_reproduces(mv.replay(mv.replay(run)), run)
    assert world.live == []
