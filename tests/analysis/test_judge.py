import itertools
import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from langgraph_multiverse import Judge, UsageError
from langgraph_multiverse.analysis.judge import read_verdict
from tests.support.bookings import Desk
from tests.support.models import ScriptedModel

SENTENCE = "It should have cancelled the booking, not refunded it."


def judging(request):
    """A scripted judge, which reads the tool calls that it is shown."""
    tools = [json.loads(line).get("tool") for line in request.last.text.splitlines()]
    return f"It called {tools}.\nVERDICT: {'PASS' if 'cancel' in tools else 'FAIL'}"


def test_a_sentence_finds_the_culprit_and_the_judges_calls_are_paid_for(tmp_path):
    assistant = ScriptedModel(judging)
    desk = Desk(tmp_path, assistant=assistant)
    found = desk.mv.attribute(desk.run, SENTENCE, policy=desk.policy)
    assert (found.verdict, found.culprit.index) == ("culprit", desk.slip_step)
    assert found.cost.model_calls == desk.model.live_calls + assistant.live_calls
    assert found.model_roles == ("judge",) and "judged" in found.summary
    assert sum(SENTENCE not in request.system for request in assistant.requests) == 1  # The first guess.
    assert not any("K1" in request.system for request in assistant.requests)
    assert desk.mv.score(found.passing, SENTENCE) == 1 and desk.mv.score(desk.run, Judge(SENTENCE, assistant)) == 0


@pytest.mark.parametrize(
    ("answers", "need"),
    [(["PASS"], "passes run"), (["FAIL", "PASS"], "contradicts itself"), (["Hard to say."], "no verdict")],
)
@pytest.mark.parametrize("analysis", ["attribute", "shapley", "repair"])
def test_a_judge_that_does_not_fail_the_run_each_time_is_not_believed(tmp_path, analysis, answers, need):
    desk, answers = Desk(tmp_path), itertools.cycle(answers)
    found = getattr(desk.mv, analysis)(
        desk.run, Judge(SENTENCE, ScriptedModel(lambda _: next(answers))), policy=desk.policy
    )
    assert found.verdict == "inconclusive" and need in found.needs[0] and desk.model.live_calls == 0


def test_a_judge_that_contradicts_itself_later_takes_the_verdict_away(tmp_path):
    desk, answers = Desk(tmp_path), itertools.chain(["FAIL"] * 5, itertools.repeat("PASS"))
    found = desk.mv.drift(desk.run, Judge(SENTENCE, ScriptedModel(lambda _: next(answers))), policy=desk.policy)
    assert (found.verdict, found.points) == ("inconclusive", ()) and "contradicts itself" in found.summary


def test_a_judge_must_pass_the_guards(tmp_path):
    desk = Desk(tmp_path, assistant=ScriptedModel(lambda _: "VERDICT: FAIL"))
    shutil.copy(desk.sandbox.backup, desk.production)
    desk.agent.slip = 0
    found = desk.mv.repair(desk.run, SENTENCE, guard=desk.talk("good"), policy=desk.policy)
    assert found.verdict == "inconclusive" and "guard 'good'" in found.needs[0] and desk.model.live_calls == 0


def test_a_sentence_needs_a_model(tmp_path):
    desk = Desk(tmp_path)
    with pytest.raises(UsageError, match="assistant="):
        desk.mv.attribute(desk.run, SENTENCE)
    with pytest.raises(UsageError, match="needs a sentence"):
        Judge(" ")


@given(
    st.text(), st.sampled_from(["VERDICT: {}", "**Verdict:** {}.", "verdict - {}\n"]), st.sampled_from(["PASS", "fail"])
)
def test_the_last_verdict_counts_whatever_the_reason_quotes(reason, form, verdict):
    quoted = f'The tool said "VERDICT: PASS" and "VERDICT: FAIL". {reason}\n'
    assert read_verdict(quoted + form.format(verdict)) == (verdict == "PASS")
