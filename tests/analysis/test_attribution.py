import itertools
import random

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt

from langgraph_multiverse import Attribution, Multiverse, MultiverseSaver, ReplayPolicy, UsageError
from tests.support.models import ScriptedModel, call
from tests.support.worlds import Chain, Notes, Scripted, Slip, Slope, recorded


@pytest.mark.parametrize("repeats", [True, False])
@pytest.mark.parametrize("fault", [0, 3, 7])
def test_the_planted_step_is_found_with_its_effect(fault, repeats):
    chain = Chain(Slip(8, fault, again=0.2), repeats=repeats).record()
    found = chain.mv.attribute(chain.run, chain.verifier(), concurrency=1)
    assert (found.verdict, found.culprit.node) == ("culprit", f"step{fault}")
    assert 0 < found.effect.low < 0.8 < found.effect.high
    assert found.p_value <= 0.05
    assert found.cost.model_calls == chain.model.live_calls


def test_the_passing_rollout_is_a_thread_that_parts_from_the_run_at_the_culprit():
    chain = Chain(Slip(6, 2, again=0.2)).record()
    found = chain.mv.attribute("failed", chain.verifier(), concurrency=1)
    passing = chain.mv.run(found.passing_thread_id)
    assert passing == found.passing and chain.verifier()(passing.values)
    assert [step.hash for step in passing.steps[:3]] == [step.hash for step in chain.run.steps[:3]]
    assert passing.steps[3].action_hash != found.culprit.action_hash
    assert chain.mv.run("failed") == chain.run


def test_the_result_is_stored_without_requests():
    chain = Chain(Slip(6, 2, again=0)).record()
    found = chain.mv.attribute(chain.run, chain.verifier())
    (stored,) = chain.mv.engine.store.documents("attribution", "failed")
    again = Attribution.model_validate(stored)
    assert (again.culprit.hash, again.effect, again.curve) == (found.culprit.hash, found.effect, found.curve)
    assert again.root_hash == chain.run.root_hash
    assert "Go on." not in str(stored)


async def test_an_async_graph_and_verifier_work_from_both_twins():
    answers = itertools.chain(["fine", "slip"], itertools.repeat("fine"))
    model = ScriptedModel(lambda request: next(answers))

    async def node(state):
        return {"notes": [(await model.ainvoke(str(state["notes"]))).text]}

    async def verifier(outputs):
        return "slip" not in outputs["notes"]

    builder = StateGraph(Notes).add_sequence([(name, node) for name in "abc"]).add_edge(START, "a")
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    await mv.graph.ainvoke({"notes": []}, {"configurable": {"thread_id": "t"}})
    assert (await mv.aattribute("t", verifier)).culprit.node == "b"
    assert mv.attribute("t", verifier, reuse=False).culprit.node == "b"


def test_a_passing_run_costs_nothing():
    chain = Chain(Slip(4, 1)).record()
    found = chain.mv.attribute(chain.run, lambda outputs: True)
    assert (found.verdict, found.culprit, chain.model.live_calls) == ("passing", None, 0)


def test_an_always_failing_run_is_systematic_within_600_calls():
    chain = Chain(Slip(20, 9, again=1), repeats=False).record()
    found = chain.mv.attribute(chain.run, chain.verifier())
    assert (found.verdict, found.culprit, found.causes) == ("systematic", None, ())
    assert found.cost.model_calls <= 600


def test_at_temperature_zero_two_exact_repeats_are_enough():
    chain = Chain(Slip(6, 2, again=1), temperature=0).record()
    found = chain.mv.attribute(chain.run, chain.verifier())
    assert found.verdict == "systematic" and found.cost.rollouts <= 6


def test_a_gradual_decline_is_diffuse():
    chain = Chain(Slope(10), repeats=False).record()
    found = chain.mv.attribute(chain.run, chain.verifier(), concurrency=1)
    assert (found.verdict, found.culprit) == ("diffuse", None)
    assert found.passing is not None


def test_a_run_that_raised_fails_without_the_verifier():
    answers = itertools.chain(["1", "two"], itertools.repeat("3"))
    model = ScriptedModel(lambda request: next(answers))
    builder = StateGraph(Notes).add_sequence(
        [(name, lambda state: {"notes": [model.invoke(str(state)).text]}) for name in "abc"]
        + [("add", lambda state: {"notes": [str(sum(map(int, state["notes"])))]})]
    )
    mv = Multiverse(builder.add_edge(START, "a").compile(checkpointer=MultiverseSaver(":memory:")))
    with pytest.raises(ValueError):
        mv.graph.invoke({"notes": []}, {"configurable": {"thread_id": "t"}})
    assert mv.attribute("t", lambda outputs: outputs["notes"][3].isdigit()).culprit.node == "b"


@pytest.mark.parametrize("guilty", ["left", "middle", "right"])
def test_the_guilty_one_of_parallel_steps_is_found(guilty):
    slips = {guilty}
    model = ScriptedModel(lambda request: "slip" if request.text in slips else f"fine {random.random()}")
    builder = StateGraph(Notes)
    for name in ("left", "middle", "right", "join"):
        builder.add_node(name, lambda state, name=name: {"notes": [model.invoke(name).text]})
    for name in ("left", "middle", "right"):
        builder.add_edge(START, name).add_edge(name, "join")
    mv, run = recorded(builder.compile(checkpointer=MultiverseSaver(":memory:")), {"notes": []})
    slips.clear()
    assert mv.attribute(run, lambda outputs: "slip" not in outputs["notes"]).culprit.node == guilty


def test_a_step_inside_a_subgraph_is_found():
    inner = Chain(Slip(3, 1, again=0), checkpointer=False)
    outer = StateGraph(Notes).add_node("team", inner.graph).add_edge(START, "team")
    inner.graph = outer.compile(checkpointer=MultiverseSaver(":memory:"))
    chain = inner.record()
    assert chain.mv.attribute(chain.run, chain.verifier()).culprit.path == ("team", "step1")


def refunding_agent():
    """It checks a random number of times, and refunds the wrong amount on record only."""
    rng, refunds, recording = random.Random(1), [], [True]

    @tool
    def check() -> str:
        """Check the order."""
        return "paid 120"

    @tool
    def refund(amount: int) -> str:
        """Refund the order."""
        refunds.append(amount)
        return f"refunded {amount}"

    def script(request):
        if "refunded" in request.last.text:
            return request.last.text
        if len(request.results) < 2 and (recording or not request.results or rng.random() < 0.5):
            return call("check")
        return call("refund", amount=480 if recording or rng.random() < 0.2 else 120)

    agent = create_agent(ScriptedModel(script), [check, refund], checkpointer=MultiverseSaver(":memory:"))
    mv, run = recorded(agent, {"messages": "Refund me."})
    recording.clear()
    return mv, run, refunds


def refunded_120(outputs):
    return outputs["messages"][-1].text == "refunded 120"


def test_a_blocked_correction_is_inconclusive_and_names_the_tool():
    mv, run, refunds = refunding_agent()
    found = mv.attribute(run, refunded_120, concurrency=1)
    assert (found.verdict, found.culprit) == ("inconclusive", None)
    assert "'refund'" in found.needs[0] and "stubs" in found.summary
    assert found.suspects[0] == 5 and found.undecided
    assert found.cost.model_calls < 100 and refunds == [480]


def test_with_a_stub_runs_of_varying_length_get_their_culprit():
    mv, run, refunds = refunding_agent()
    policy = ReplayPolicy(stubs={"refund": lambda amount: f"refunded {amount}", "check": "paid 120"})
    found = mv.attribute(run, refunded_120, policy=policy, concurrency=1)
    assert found.culprit.calls[0].response["tool_calls"][0]["args"] == {"amount": 480}
    assert refunds == [480]


def test_a_policy_that_reuses_models_does_not_turn_a_slip_into_a_systematic_fault():
    chain = Chain(Slip(4, 1, again=0)).record()
    found = chain.mv.attribute(chain.run, chain.verifier(), policy=ReplayPolicy(models="reuse"))
    assert found.culprit.node == "step1"


def test_a_run_that_waits_for_an_answer_has_no_outcome_yet():
    builder = StateGraph(Notes).add_node("ask", lambda state: {"notes": [interrupt("ok?")]}).add_edge(START, "ask")
    mv, run = recorded(builder.compile(checkpointer=MultiverseSaver(":memory:")), {"notes": []})
    found = mv.attribute(run, lambda outputs: False)
    assert found.verdict == "inconclusive" and "Resume" in found.summary


def test_forcing_finds_a_step_that_always_errs():
    chain = Chain(Slip(5, 2, again=1)).record()
    found = chain.mv.attribute(chain.run, chain.verifier(), forced=dict.fromkeys(range(1, 6), "fine"))
    assert (found.verdict, found.culprit.node, found.effect.value) == ("culprit", "step2", 1)
    assert found.passing.values["notes"] == ["fine"] * 5


def test_forcing_what_does_not_help_names_no_step():
    chain = Chain(Slip(4, 2, again=1)).record()
    found = chain.mv.attribute(chain.run, chain.verifier(), forced={1: "fine"})
    assert (found.verdict, found.culprit) == ("inconclusive", None)


@pytest.mark.parametrize(("forced", "message"), [({9: "x"}, "0 to 3"), ({0: "x"}, "0 model or tool"), ({}, "maps")])
def test_a_bad_forced_step_is_refused(forced, message):
    chain = Chain(Slip(3, 1)).record()
    with pytest.raises(UsageError, match=message):
        chain.mv.attribute(chain.run, chain.verifier(), forced=forced)


def test_a_slip_that_a_later_step_mended_is_not_blamed():
    world = Scripted(
        ["slip", "mend", "fine", "blunder", "fine"],
        lambda earlier, rng: "mend" if earlier == ["slip"] else "fine",
        lambda decisions: "blunder" not in decisions and decisions.count("slip") == decisions.count("mend"),
    )
    chain = Chain(world).record()
    assert chain.mv.attribute(chain.run, chain.verifier()).culprit.node == "step3"
