"""An analysis of a run that today's code does not replay works on its rebase, and says so."""

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import before_model

from langgraph_multiverse import Case, DivergenceError, Multiverse, MultiverseSaver, UsageError, listing
from tests.support.models import ScriptedModel

PROMPT = "You add numbers.\nAlways round up."
UNROUNDED = {"kind": "prompt_patch", "target": {"text": "Always round up."}, "value": ""}


@before_model
def idle(state, runtime):
    return None


def exact(outputs):
    return outputs["messages"][-1].text == "2.5"


@pytest.fixture
def build():
    saver = MultiverseSaver(":memory:")
    model = ScriptedModel(lambda request: "3" if "round up" in request.messages[0].text else "2.5")

    def build(prompt, *middleware):
        return Multiverse(create_agent(model, [], system_prompt=prompt, middleware=middleware, checkpointer=saver))

    build(PROMPT).graph.invoke({"messages": "1 + 1.5?"}, {"configurable": {"thread_id": "t"}})
    build.model = model
    return build


def test_an_analysis_rebases_says_what_differs_and_reuses_its_rollouts(build):
    mv = build(PROMPT + "\nBe brief.")
    first, second = mv.attribute("t", exact), mv.drift("t", exact)
    assert first.verdict == "systematic"
    assert first.rebased == second.rebased == {mv.rebase("t").thread_id: "t"}
    assert "was rebased" in first.summary
    assert "Be brief." in first.summary
    assert second.reused
    assert {found.id for found in listing.results(mv, "t")} == {first.id, second.id}


def test_a_rebased_run_has_the_default_budget_of_one_run(build):
    for _ in range(7):
        build(PROMPT).graph.invoke({"messages": "1 + 1.5?"}, {"configurable": {"thread_id": "t"}})
    mv, reports = build(PROMPT + "\nBe brief."), []
    assert mv.shapley("t", exact, among=[1], repeats=1, progress=reports.append).rebased
    assert reports[-1].budget.calls == mv.preflight("t", exact).budget.calls == 8 * 150


def test_a_fix_is_found_and_validated_on_rebased_runs(build):
    mv = build(PROMPT, idle)
    fix = mv.repair("t", exact)
    assert (fix.verdict, fix.mended) == ("fixed", ("t",))
    assert "idle.before_model" in fix.summary
    validation = mv.validate(fix, exact, [Case(name="same", run="t")])
    assert (validation.mended, "was rebased" in validation.summary) == (("same",), True)


def test_an_experiment_rebases_unless_its_step_numbers_have_moved(build):
    mv, spec = build(PROMPT, idle), {"base_run_id": "t", "hypotheses": [{"interventions": [UNROUNDED]}]}
    assert "was rebased" in mv.experiment(spec, exact).summary
    with pytest.raises(UsageError, match="Aim at its rebase"):
        mv.experiment({**spec, "hypotheses": [{"interventions": [UNROUNDED], "at": 1}]}, exact)
    with pytest.raises(UsageError, match="Aim at its rebase"):
        mv.attribute("t", exact, forced={1: "2.5"})


def test_a_run_that_cannot_be_rebased_is_refused_before_any_live_call(build):
    @before_model
    def screen(state, runtime):
        build.model.invoke("Is this safe?")

    with pytest.raises(DivergenceError, match="cannot be rebased"):
        build(PROMPT, screen).attribute("t", exact)
    assert build.model.live_calls == 1
