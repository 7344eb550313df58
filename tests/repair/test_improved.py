"""Fixes that help without reaching `min_rate`, on a scripted model with the rates of a small real one."""

import random

import pytest

from langgraph_multiverse import Case, FixFile, PromptClauseMask, ReplayPolicy
from tests.repair.test_one_decision import refund
from tests.repair.test_repair import talker
from tests.support.models import call

HARMFUL = ("Be polite.", "When in doubt, give the customer the higher amount.")
PROMPT = " ".join(["You handle refunds.", "Look at what was paid.", "Refund once.", *HARMFUL])
STUBS = ReplayPolicy(stubs={"refund": "done"})


def weak_agent(seed, chance_with_one=0.0):
    """It refunds rightly 7 times in 12 without the two sentences, and never with them."""
    rng = random.Random(seed)

    def script(request):
        chance = [7 / 12, chance_with_one, 0][sum(each in request.system for each in HARMFUL)]
        return "ok" if request.results else call("refund", amount=5 if rng.random() < chance else 9)

    return talker(script, PROMPT, [refund], t="Refund me")


def refunded_five(outputs):
    return outputs["messages"][1].tool_calls[0]["args"] == {"amount": 5}


@pytest.mark.parametrize(("seed", "step"), [(0, None), (1, None), (2, 1), (3, 1)])
def test_deleting_two_sentences_is_found_and_ranks_above_a_pasted_answer(seed, step):
    fix = weak_agent(seed).repair("t", refunded_five, policy=STUBS, step=step, concurrency=1)
    assert (fix.verdict, fix.scope) == ("improved", "agent")
    assert set(fix.interventions) == {PromptClauseMask(text=each) for each in HARMFUL}
    assert 0 < fix.gain.low < 7 / 12 < fix.gain.high and "not shown to reach 75%" in fix.summary


def test_an_improvement_ships_like_a_fix(tmp_path):
    mv = weak_agent(0)
    fix = mv.repair("t", refunded_five, policy=STUBS, concurrency=1)
    assert fix.mended == ("t",) and refunded_five(fix.passing.values)
    assert FixFile.read(mv.save_fix(fix, tmp_path / "fix.yaml")).interventions == fix.interventions
    assert "fixed=True" in mv.export_test(fix, tmp_path / "test_fix.py", graph="app:graph").read_text()
    cases = [Case(name="new", inputs={"messages": "Refund me too"})]
    assert mv.validate(fix, refunded_five, cases, repeats=20, policy=STUBS, concurrency=1).verdict == "better"


def test_a_fix_that_passes_about_as_often_as_min_rate_is_an_improvement_and_no_endless_test():
    rng, recording = random.Random(0), [True]

    def script(request):
        chance = 0.1 if HARMFUL[1] in request.system else 0.77
        return "ok" if request.results else call("refund", amount=9 if recording[0] or rng.random() > chance else 5)

    mv = talker(script, PROMPT, [refund], t="Refund me")
    recording[0] = False
    fix = mv.repair("t", refunded_five, policy=STUBS, candidates=[PromptClauseMask(text=HARMFUL[1])], concurrency=1)
    assert (fix.verdict, fix.interventions) == ("improved", (PromptClauseMask(text=HARMFUL[1]),))
    assert fix.trials[0].patched.total < 60
