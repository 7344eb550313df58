"""`step=`: a rollout redoes one step and ends."""

import pytest
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_multiverse import Case, MultiverseSaver, PromptClauseMask, ReplayPolicy, UsageError
from tests.repair.test_repair import failed, talker
from tests.support.faults import booked_right, booking_step
from tests.support.models import ScriptedModel, call
from tests.support.worlds import recorded

NO_STUBS = ReplayPolicy(stubs={})
GENEROUS = PromptClauseMask(text="Be generous.")


@tool
def refund(amount: int):
    """Refund."""
    return "done"


def asks_for_five(outputs):
    return [each["args"] for each in getattr(outputs["messages"][-1], "tool_calls", ())] == [{"amount": 5}]


def refunding(request):
    if request.last.text != "Refund me":
        return "ok"
    return call("refund", amount=9 if "Be generous." in request.system else 5)


def conversation(*thread_ids):
    """Its refund is decided at step 3, in the second of three turns."""
    mv = talker(refunding, "Help. Be generous.", [refund])
    for thread_id in thread_ids:
        for said in ("Hello", "Refund me", "Bye"):
            mv.graph.invoke({"messages": said}, {"configurable": {"thread_id": thread_id}})
    return mv


def test_one_bad_clause_of_24_takes_at_most_80_calls_with_whole_rollouts_too():
    world, run = failed("clause", clauses=24)
    fix = world.mv.repair(run, booked_right, step=booking_step(run))
    assert (fix.verdict, fix.interventions) == ("fixed", (PromptClauseMask(text=world.planted[0]),))
    assert world.model.live_calls <= 80 and fix.whole.passes == fix.whole.total > 0
    assert fix.passing.values["messages"][-1].text.endswith("is booked.")


@pytest.mark.parametrize("kind", ["tool_result", "chunk", "slip"])
def test_a_fault_from_before_the_step_or_in_it_is_mended_with_no_stub_for_its_tool(kind):
    world, run = failed(kind, clauses=3, strength=0.6 if kind == "slip" else 1.0)

    def does_not_overbook(outputs):
        return booked_right(outputs) or "get_live_quote" in str(outputs["messages"][-1].tool_calls)

    fix = world.mv.repair(run, does_not_overbook, step=booking_step(run), policy=NO_STUBS, concurrency=1)
    assert (fix.verdict, fix.scope) == ("fixed", "agent" if kind == "chunk" else "run")
    assert fix.whole is None and len(world.bookings) == 1


def test_a_conversation_needs_no_user_and_its_fix_is_validated_on_the_same_decision():
    mv = conversation("t", "other")
    fix = mv.repair("t", asks_for_five, step=3)
    assert (fix.verdict, fix.interventions, fix.step) == ("fixed", (GENEROUS,), 3)
    assert "Only the decision at step 3" in fix.summary and fix.branch.interventions == (GENEROUS,)
    assert asks_for_five(fix.passing.values)
    found = mv.validate(fix, asks_for_five, [Case(name="other", run="other")], step=3, repeats=6)
    assert (found.verdict, found.step, found.cost.model_calls) == ("better", 3, 12)


def test_a_new_input_is_rolled_out_up_to_the_step():
    mv = talker(refunding, "Help. Be generous.", [refund], t="Refund me")
    fix = mv.repair("t", asks_for_five, step=1)
    found = mv.validate(fix, asks_for_five, [Case(name="new", inputs={"messages": "Refund me"})], step=1, repeats=6)
    assert (found.verdict, found.cost.model_calls) == ("better", 12)


def test_an_experiments_rollout_is_one_call():
    spec = {"base_run_id": "t", "hypotheses": [GENEROUS], "repetitions": 6}
    found = conversation("t").experiment(spec, asks_for_five, step=3)
    assert (found.verdict, found.cost.model_calls, found.undecided) == ("better", 12, 0)
    assert "Only the decision at step 3" in found.summary


def test_a_verifier_of_the_decision_alone_does_not_lose_the_fix_on_whole_rollouts():
    mv = talker(refunding, "Help. Be generous.", [refund], t="Refund me")
    fix = mv.repair("t", asks_for_five, step=1, policy=ReplayPolicy(stubs={"refund": "done"}))
    assert fix.verdict == "fixed" and f"0 of {fix.whole.total} whole rollouts" in fix.summary


def test_a_fix_of_the_decision_that_spoils_the_rest_of_the_run_is_turned_down():
    def script(request):
        return refunding(request) if not request.results or "Be generous." in request.system else "Go away."

    def verifier(outputs):
        messages = outputs["messages"]
        return messages[1].tool_calls[0]["args"] == {"amount": 5} and messages[-1].text != "Go away."

    mv = talker(script, "Help. Be generous.", [refund], t="Refund me")
    fix = mv.repair("t", verifier, step=1, policy=ReplayPolicy(stubs={"refund": "done"}), scope="agent")
    assert fix.interventions == () and "whole rollouts" in fix.attempts[0].note


def test_a_node_that_calls_the_tool_itself_ends_before_that():
    model = ScriptedModel(refunding)

    def act(state):
        answer = model.invoke([("system", "Be generous."), *state["messages"]])
        return {"messages": [answer, refund.invoke(answer.tool_calls[0])]}

    builder = StateGraph(MessagesState).add_node(act).add_edge(START, "act")
    mv, _ = recorded(builder.compile(checkpointer=MultiverseSaver(":memory:")), {"messages": "Refund me"}, "t")

    def verifier(calls):
        return calls[0].response["tool_calls"][0]["args"] == {"amount": 5}

    found = mv.experiment({"base_run_id": "t", "hypotheses": [GENEROUS], "repetitions": 6}, verifier, step=1)
    assert (found.verdict, found.undecided) == ("better", 0)


@pytest.mark.parametrize("step", [0, 99, "3"])
def test_a_step_that_is_no_decision_is_refused(step):
    with pytest.raises(UsageError, match="steps that called a model"):
        conversation("t").repair("t", asks_for_five, step=step)
