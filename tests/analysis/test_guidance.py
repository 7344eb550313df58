"""What guides the search for a culprit: likeness and a first guess. Neither may make an innocent step guilty."""

import pytest

from langgraph_multiverse import UsageError
from tests.support.bookings import Desk, cancelled
from tests.support.models import ScriptedModel
from tests.support.worlds import Chain, Scripted, Slip, Slope, is_right, quoting_agent

FILLER = "the-agent goes on with much the same words as ever"


def attributed(world, seed=0, **options):
    chain = Chain(world, repeats=False, seed=seed).record()
    return chain.mv.attribute(chain.run, chain.verifier(), concurrency=1, **options)


def test_a_slip_that_reads_like_the_right_answer_is_still_found():
    def decide(earlier, rng):
        is_wrong = rng.random() < 0.3 if len(earlier) == 2 else "slip" in earlier
        return f"{'slip' if is_wrong else 'fine'} {FILLER}"

    recorded = [f"{word} {FILLER}" for word in ["fine"] * 2 + ["slip"] * 4]
    found = attributed(Scripted(recorded, decide, lambda decisions: "slip" not in decisions))
    assert found.culprit.node == "step2"


@pytest.mark.parametrize("guess", [2, 7])
def test_a_wrong_guess_changes_no_verdict(guess):
    found = attributed(Slip(8, 4, again=0.3), guess=guess)
    assert found.culprit.node == "step4" and found.p_value <= 0.05


def test_a_guess_must_be_a_decision():
    with pytest.raises(UsageError, match="guess names 0"):
        attributed(Slip(4, 1), guess=0)


@pytest.mark.parametrize("hint", ["assistant", "passing"])
def test_the_search_starts_at_the_first_guess(tmp_path, hint):
    assistant = ScriptedModel(lambda request: f"It refunded.\nSTEP: {desk.slip_step}")
    desk = Desk(tmp_path, **({"assistant": assistant} if hint == "assistant" else {}))
    desk.agent.slip = 0
    desk.production.write_bytes(desk.sandbox.backup.read_bytes())
    passing = [desk.talk("good")] if hint == "passing" else []
    found = desk.mv.attribute(desk.run, cancelled, policy=desk.policy, passing=passing, budget=12, concurrency=2)
    # Passing runs point at the strange call and at the decision before it, which is looked at first.
    assert desk.slip_step - 2 * (hint == "passing") in [point.step for point in found.curve]
    assert assistant.live_calls == (hint == "assistant")


def test_progress_shows_the_best_guess_as_a_guess():
    seen = []
    found = attributed(Slip(6, 2, again=0.2), progress=seen.append)
    assert any(each.guess == found.culprit.index and "best guess" in each.phase for each in seen)


def test_a_run_that_was_lost_little_by_little_gets_a_stretch_and_a_passing_rollout():
    found = attributed(Slope(8))
    first, last = found.stretch
    assert (found.verdict, found.effect.low > 0) == ("diffuse", True)
    assert 1 <= first < last <= 8 and found.passing is not None


def test_a_run_that_seldom_passes_says_so_and_its_inputs_are_not_searched():
    found = attributed(Slope(6, start=0.2), seed=1)
    assert (found.verdict, found.causes) == ("never_likely", ())
    assert found.passing is not None and "seldom passes" in found.summary


def test_inputs_that_the_agent_ignores_are_only_screened():
    calls = {}
    for thorough in (None, True):
        mv, run, _ = quoting_agent(bad=(), needed=(), lookups=8, sure=0)
        calls[thorough] = mv.attribute(run, is_right, search_inputs=thorough, concurrency=1).cost.model_calls
    assert calls[None] < 0.7 * calls[True]
