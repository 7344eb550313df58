"""The quality of the search, on simulated worlds. `benchmarks/attribution.py` measures it on real graphs."""

import random

import pytest

from langgraph_multiverse.analysis.stats.samples import Sample
from langgraph_multiverse.analysis.stats.search import Search
from tests.support.worlds import Decline, Slip, Slope, simulate


def searches(kind, n, trials, **options):
    for seed in range(trials):
        rng = random.Random(seed)
        world = kind.drawn(n, rng)
        yield world, *simulate(world, rng, **options)


@pytest.mark.parametrize(("repeats", "calls"), [(True, 170), (False, 350)])
def test_the_fault_is_found_and_its_interval_covers_its_effect(repeats, calls):
    results = list(searches(Slip, 10, 100, repeats=repeats))
    named = [(world, search) for world, search, _ in results if search.verdict == "culprit"]
    right = [(world, search.effect(world.fault)) for world, search in named if search.suspect == world.fault]
    assert len(right) >= 92 and len(named) - len(right) <= 3
    assert sum(spent for *_, spent in results) / 100 <= calls
    covered = sum(e.low <= w.success(w.fault) - w.success(w.fault + 1) <= e.high for w, e in right)
    assert covered >= 0.93 * len(right)


@pytest.mark.parametrize("kind", [Decline, Slope])
def test_a_gradual_decline_seldom_gets_a_culprit(kind):
    verdicts = [search.verdict for _, search, _ in searches(kind, 20, 20, repeats=False)]
    assert verdicts.count("culprit") <= 1 and verdicts.count("diffuse") >= 17


def test_a_noisy_verifier_on_a_doomed_run_gets_no_culprit():
    rng, verdicts = random.Random(0), []
    for seed in range(10):
        search = Search(range(10, -1, -1), seed=seed)
        while len(search.samples) < 300 and (forks := search.plan(4)):
            search.observe([Sample(fork, fork, rng.random() < 0.05) for fork in forks])
        verdicts.append(search.verdict)
    assert "culprit" not in verdicts and verdicts.count("systematic") >= 8


def test_a_run_of_300_decisions_is_searched_too():
    search, _ = simulate(Slip(300, 211, again=0.2), random.Random(0), repeats=False)
    assert (search.verdict, search.suspect) == ("culprit", 211)


def test_a_run_is_not_called_systematic_on_a_few_unlucky_rollouts():
    search, _ = simulate(Slip(3, 1, again=1), random.Random(0), repeats=True)
    assert (search.verdict, search.tally(0).fails >= 12) == ("systematic", True)
