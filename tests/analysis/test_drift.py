import pytest

from langgraph_multiverse import UsageError
from tests.support.worlds import Chain, Scripted, Slip


def sinking():
    notes = ["fine", "sloppy", "sloppy", "slip", "fine"]
    return Chain(Scripted(notes, lambda earlier, rng: "fine", lambda notes: "slip" not in notes)).record()


def test_each_point_has_its_success_rate_and_entropy():
    chain = Chain(Slip(4, 2, again=0.5), repeats=False).record()
    found = chain.mv.drift(chain.run, chain.verifier(), repeats=24, concurrency=1)
    assert (found.verdict, found.lost_at, found.silent_decay) == ("lost", 3, False)
    assert [point.node for point in found.points] == ["step0", "step1", "step2", "step3", ""]
    assert all(point.success.low < 0.5 < point.success.high and point.entropy > 0.8 for point in found.points[:3])
    assert [(point.success.value, point.entropy) for point in found.points[3:]] == [(0, 0), (0, 0)]


def test_health_that_falls_before_the_outcome_is_silent_decay():
    chain = sinking()
    found = chain.mv.drift(
        chain.run, chain.verifier(), repeats=4, state_scorer=lambda state: 1 - state["notes"].count("sloppy") / 4
    )
    assert [point.health for point in found.points] == [1, 1, 0.75, 0.5, 0.5, 0.5]
    assert (found.silent_decay, found.decay_at, found.lost_at) == (True, 2, 4)


def test_health_that_falls_with_the_outcome_is_not():
    chain = sinking()
    found = chain.mv.drift(chain.run, chain.verifier(), repeats=4, state_scorer=lambda s: "slip" not in s["notes"])
    assert (found.silent_decay, found.decay_at, found.lost_at) == (False, 4, 4)


def test_a_passing_run_held_and_a_doomed_one_was_never_likely():
    chain = sinking()
    assert chain.mv.drift(chain.run, lambda outputs: True, repeats=4).verdict == "held"
    assert chain.mv.drift(chain.run, lambda outputs: False, repeats=4).verdict == "never_likely"


def test_a_short_budget_is_inconclusive():
    chain = sinking()
    found = chain.mv.drift(chain.run, chain.verifier(), budget=20)
    assert (found.verdict, found.lost_at) == ("inconclusive", None) and chain.model.live_calls <= 20


def test_a_scorer_that_raises_is_refused_before_any_live_call():
    chain = sinking()
    with pytest.raises(UsageError, match="before step 1"):
        chain.mv.drift(chain.run, chain.verifier(), state_scorer=lambda state: state["notes"][0] == "fine")
    assert chain.model.live_calls == 0
