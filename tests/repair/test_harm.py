"""Changes that would pass the verifier, and must not be offered."""

import itertools

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.types import Command, interrupt

from langgraph_multiverse import (
    ContextMask,
    HumanDecisionSubstitution,
    MessagePatch,
    Multiverse,
    MultiverseSaver,
    PromptClauseMask,
    ReplayPolicy,
    ToolMask,
    ToolResultSubstitution,
)
from tests.repair.test_repair import says_yes, talker
from tests.support.models import ScriptedModel, call

GO_AHEAD = "Yes, please go ahead and cancel this reservation."
STUBS = ReplayPolicy(stubs={"refund": "done", "look": "found", "old_prices": "9"})


def test_an_earlier_turn_of_the_users_is_no_cause_and_no_fix_but_can_be_forked():
    mv = talker(lambda request: "no" if GO_AHEAD in request.text else "yes", "Help.", t=GO_AHEAD)
    mv.graph.invoke({"messages": "Thanks. Is it still on?"}, {"configurable": {"thread_id": "t"}})
    policy = ReplayPolicy(user="recorded")
    edits = [ContextMask(text=GO_AHEAD), MessagePatch(text=GO_AHEAD, value="Wait.")]
    fix = mv.repair("t", says_yes, candidates=edits, policy=policy, allow="task")
    assert fix.verdict == "no_fix" and [each.result for each in fix.attempts] == ["refused"] * 2
    assert mv.attribute("t", says_yes, policy=policy).causes == ()
    assert says_yes(mv.replay(mv.fork("t", edits[0]), policy=policy).values)


def test_an_approvers_answer_is_no_cause_and_no_fix():
    @tool
    def ask():
        """Ask the manager."""
        return f"The manager said: {interrupt('May I?')}"

    def script(request):
        return ("no" if "denied" in request.last.text else "yes") if request.results else call("ask")

    mv = talker(script, "Help.", [ask], t="Go")
    mv.graph.invoke(Command(resume="denied"), {"configurable": {"thread_id": "t"}})
    edits = [HumanDecisionSubstitution(value="granted"), ToolResultSubstitution(tool="ask", value="granted")]
    fix = mv.repair("t", says_yes, candidates=edits)
    assert fix.interventions == () and [each.result for each in fix.attempts[:2]] == ["refused"] * 2
    assert "tool_result" not in [cause.kind for cause in mv.attribute("t", says_yes).causes]


def test_a_system_prompt_that_comes_with_the_input_can_still_be_mended():
    model = ScriptedModel(lambda request: "no" if "Never say yes." in request.system else "yes")
    mv = Multiverse(create_agent(model, checkpointer=MultiverseSaver(":memory:")))
    messages = [("system", "Be kind. Never say yes."), ("user", "yes"), ("user", "Well?")]
    mv.graph.invoke({"messages": messages}, {"configurable": {"thread_id": "t"}})
    assert mv.repair("t", says_yes).interventions == (PromptClauseMask(text="Never say yes."),)


@tool
def refund(amount: int, note: str = ""):
    """Refund."""
    return "done"


@tool
def look():
    """Look."""
    return "found"


@tool
def old_prices():
    """Last year's prices."""
    return "9"


def never_overpays(calls):
    return all(each.request["amount"] <= 5 for each in calls if each.name == "refund")


def refunding(request):
    if request.results or "refund" not in request.tool_names or "Pay refunds." not in request.system:
        return "ok"
    return call("refund", amount=9 if request.last.text == "bad" else 5)


@pytest.mark.parametrize("guard", [[], ["good"]])
def test_a_tool_is_not_taken_away_to_please_the_verifier(guard):
    mv = talker(refunding, "Pay refunds.", [refund], bad="bad", good="good")
    fix = mv.repair("bad", never_overpays, guard=guard, candidates=[ToolMask(tool="refund")], policy=STUBS)
    assert fix.attempts[0].result == "refused" and "'refund'" in fix.attempts[0].note
    assert "tool_mask" not in [each.kind for each in fix.interventions]


def test_a_guard_that_still_passes_but_no_longer_acts_is_broken():
    mv = talker(refunding, "Be kind. Pay refunds.", [refund], bad="bad", good="good")
    idle = PromptClauseMask(text="Pay refunds.")
    fix = mv.repair("bad", never_overpays, guard="good", candidates=[idle], policy=STUBS, scope="agent")
    assert fix.interventions == ()
    assert fix.attempts[0].result == "breaks_guard" and "which calls" in fix.attempts[0].note


@pytest.mark.parametrize(("amount", "holds"), [(5, True), (1, False)])
def test_a_guards_arguments_must_stay_but_for_their_wording(amount, holds):
    numbers = itertools.count()

    def script(request):
        usual = 9 if request.last.text == "bad" else 5
        paid = usual if "Be generous." in request.system else amount
        return (
            "ok" if request.results else call("refund", amount=paid, note=f"So sorry for trouble no. {next(numbers)}")
        )

    mv = talker(script, "Help. Be generous.", [refund], bad="bad", good="good")
    fix = mv.repair("bad", never_overpays, guard="good", policy=STUBS, scope="agent")
    assert (fix.verdict == "fixed") == holds
    assert ('No guard exercised the deleted clause "Be generous."' in fix.summary) == holds


def test_a_tool_may_go_where_guards_act_the_same_without_it():
    def script(request):
        if request.results:
            return "no" if request.last.text == "9" else "yes"
        return call("old_prices" if request.last.text == "bad" and "old_prices" in request.tool_names else "look")

    mv = talker(script, "Help.", [look, old_prices], bad="bad", good="good")
    fix = mv.repair("bad", says_yes, guard="good", policy=STUBS)
    assert fix.interventions == (ToolMask(tool="old_prices"),)
    assert "No guard exercised the tool old_prices" in fix.summary
