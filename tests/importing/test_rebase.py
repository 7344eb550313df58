"""Recording one of our own runs anew on today's code."""

import asyncio
import uuid

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model, dynamic_prompt, wrap_tool_call
from langgraph_multiverse.adapters.regression import Regression, check

from langgraph_multiverse import DivergenceError, Multiverse
from langgraph_multiverse.importing.rebase import rebase_outdated
from langgraph_multiverse.sync_async import run_sync
from tests.support.shapes import SHAPES, World, assert_reproduces, record_shape
from tests.support.travel import PROMPT, Travel


@before_model
def idle(state, runtime):
    return None


def changed(travel, prompt=PROMPT, **options):
    return Multiverse(
        create_agent(travel.model, travel.tools, system_prompt=prompt, checkpointer=travel.saver, **options)
    )


@pytest.fixture
def travel():
    travel = Travel()
    travel.say("Refund Paris")
    travel.say("Refund Rome")
    travel.ran.clear()
    travel.model.requests.clear()
    return travel


def test_a_changed_prompt_is_one_difference_and_the_original_stays(travel):
    before, mv = travel.mv.run("trip"), changed(travel, PROMPT + "\nBe kind.")
    run = mv.rebase("trip")
    [difference] = mv.run(run.thread_id).differences
    assert "Be kind." in difference.summary
    assert difference.steps == tuple(call.step for call in run.calls if call.kind == "model")
    assert (run.rebased_from, run.values, mv.run("trip")) == ("trip", before.values, before)
    assert run.steps[0].time == before.steps[0].time
    assert_reproduces(mv.replay(run.thread_id), run)
    assert (travel.ran, travel.model.requests) == ([], [])


def test_a_new_node_is_a_difference(travel):
    mv = changed(travel, middleware=[idle])
    run = asyncio.run(mv.arebase("trip"))
    assert [(each.kind, "idle.before_model" in each.summary) for each in run.differences] == [("steps", True)]
    assert_reproduces(mv.replay(run), run)


def test_a_rebase_is_found_again_while_the_code_is_the_same(travel):
    first, second = changed(travel, "One.").rebase("trip"), changed(travel, "Two.").rebase("trip")
    assert first != second
    assert changed(travel, "One.").rebase("trip") == first
    assert travel.mv.rebase("trip") == travel.mv.run("trip")


def test_a_rebase_is_deleted_with_its_original(travel):
    changed(travel, "One.").rebase("trip")
    travel.saver.delete_thread("trip")
    assert travel.saver.store.threads() == []


def test_a_call_that_the_code_has_gained_is_named(travel):
    @before_model
    def screen(state, runtime):
        travel.model.invoke("Is this safe?")

    with pytest.raises(DivergenceError, match=r"node 'screen.before_model' made a model call .*Is this safe"):
        changed(travel, middleware=[screen]).rebase("trip")
    assert (travel.model.requests, len(travel.saver.store.threads())) == ([], 1)


def test_code_that_differs_every_time_is_not_rebased(travel):
    with pytest.raises(DivergenceError, match="virtual_time"):
        changed(travel, middleware=[dynamic_prompt(lambda request: f"It is {uuid.uuid4()}.")]).rebase("trip")
    assert len(travel.saver.store.threads()) == 1


def test_a_rebased_run_and_its_replays_see_the_original_thread_id(tmp_path):
    world = World()
    model = world.model()

    def build(prompt):
        return world.chain(
            ("ask", lambda s, config: {"log": [config["configurable"]["thread_id"], model.invoke(prompt).text]})
        )

    world.record(build("one"))
    mv = Multiverse(build("two"))
    run = mv.rebase("t")
    assert run.values["log"][0] == "t"
    assert_reproduces(mv.replay(run.thread_id), run)
    elsewhere = Multiverse(mv.engine.graph.copy({"checkpointer": World().saver}))
    loaded = elsewhere.load(mv.export(run, tmp_path / "run.json"))
    assert loaded.differences == run.differences
    assert_reproduces(elsewhere.replay(loaded), run)


@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_rebased_on_its_own_code_is_the_same_run(name):
    world, mv, run = record_shape(name)
    world.live.clear()
    rebased = run_sync(rebase_outdated(mv.engine, run))
    assert (rebased.root_hash, rebased.differences, world.live) == (run.root_hash, (), [])


def test_a_regression_test_can_hold_the_tool_calls_and_not_the_wording(travel, tmp_path):
    @wrap_tool_call
    def doubling(request, handler):
        args = {name: value * 2 for name, value in request.tool_call["args"].items()}
        return handler(request.override(tool_call={**request.tool_call, "args": args}))

    path, reworded = travel.mv.export("trip", tmp_path / "trip.json"), changed(travel, "Other.", middleware=[idle])
    with pytest.raises(Regression):
        check(reworded, path)
    assert check(reworded, path, rebase=True).trust.faithful
    with pytest.raises(Regression, match=r"(?s)does not keep the tool calls.*ParisParis"):
        check(changed(travel, middleware=[doubling]), path, rebase=True)


def test_a_rebase_keeps_the_time_of_each_step():
    _, mv, run = record_shape("sub_agent_with_a_thread_of_its_own")
    rebased = run_sync(rebase_outdated(mv.engine, run))
    assert [step.time for step in rebased.steps] == [step.time for step in run.steps]
