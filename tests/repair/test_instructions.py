"""Fixes that put a passing rollout's decision into general words. The scripted model follows such words."""

import json
import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain_core.tools import tool

from langgraph_multiverse import ReplayPolicy
from langgraph_multiverse.repair.candidates.instructions import _labels
from tests.repair.test_repair import talker
from tests.support.models import ScriptedModel, call

POLICY = ReplayPolicy(stubs={"refund": "done"}, live_tools=["get_order"], pure_tools=["get_order"])


@tool
def get_order():
    """Look up the order."""
    return json.dumps({"list_price": 480, "paid": 120})


@tool
def refund(amount: int):
    """Refund."""
    return "done"


def shop(mistake, *, is_teachable=True):
    """It makes its mistake in the recorded run and then two times in three, unless its prompt names a tool."""
    rng, recording = random.Random(0), [True]

    def script(request):
        errs = recording[0] or (rng.random() < 2 / 3 and not (is_teachable and "get_order" in request.system))
        if not request.results:
            return call("refund", amount=50) if errs and mistake == "hasty" else call("get_order")
        if request.last.name == "refund":
            return "Done."
        if errs and mistake != "hasty":
            return "You paid $120." if mistake == "talks" else call("refund", amount=480)
        return call("refund", amount=120)

    mv = talker(script, "Help the customer.", [get_order, refund], t="Refund me")
    recording[0] = False
    return mv


def refunded_what_was_paid(outputs):
    calls = [each for message in outputs["messages"] for each in getattr(message, "tool_calls", ())]
    return [each["args"] for each in calls if each["name"] == "refund"] == [{"amount": 120}]


SETTING = 'with amount set to "paid" from get_order.'
SENTENCES = {
    "miscounts": f"Call refund {SETTING}",
    "talks": f"If the request calls for refund, call it once get_order has returned, {SETTING}",
    "hasty": "Call get_order before refund.",
}


@pytest.mark.parametrize("mistake", SENTENCES)
def test_a_passing_rollout_becomes_an_instruction_that_holds_no_value_of_the_run(mistake):
    fix = shop(mistake).repair("t", refunded_what_was_paid, policy=POLICY, concurrency=1)
    assert (fix.verdict, fix.scope, fix.origin) == ("fixed", "agent", "instruction")
    assert fix.edits[0].after == f"Help the customer.\n{SENTENCES[mistake]}"
    assert "drawn from one passing rollout" in fix.summary


def test_an_instruction_that_the_model_ignores_is_no_fix_and_a_proposer_sees_the_passing_call():
    proposer = ScriptedModel(lambda request: call("Proposals", proposals=[]))
    mv = shop("miscounts", is_teachable=False)
    fix = mv.repair("t", refunded_what_was_paid, policy=POLICY, proposer=proposer, rounds=1, concurrency=1)
    assert fix.scope == "run"
    assert {each.result for each in fix.attempts if each.origin == "instruction"} == {"weak"}
    assert 'instead: refund({"amount": 120})' in proposer.requests[0].text


@pytest.mark.parametrize(
    ("result", "labels"),
    [
        ('{"list_price": 1200, "paid": 120.0, "tax": 120.5}', ["paid"]),
        ("desk lamp, list price $480, amount paid $120 with a coupon", ["amount paid"]),
        ("Paid: 120. Order A120, weight 0.120, code x-120", ["Paid"]),
        ("paid $120, total $120", ["paid", "total"]),
    ],
)
def test_a_value_is_found_under_its_label_and_not_inside_another(result, labels):
    assert _labels("120", result) == labels


@given(st.text(), st.text())
def test_whatever_a_tool_returns_a_label_is_at_most_two_short_words(before, after):
    for label in _labels("120", f"{before} paid 120 {after}"):
        assert re.fullmatch(r"[A-Za-z_-]{1,30}( [A-Za-z_-]{1,30})?", label)
