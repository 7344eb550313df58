"""The adaptive search for the decision that lost a run. It sees only numbers, and runs nothing.

Decisions are numbered 0 to n - 1. Fork j keeps the decisions before j and redoes the rest.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from langgraph_multiverse.analysis.stats.betting import Bets
from langgraph_multiverse.analysis.stats.curves import Floats, sample_curves
from langgraph_multiverse.analysis.stats.statistics import ALPHA, Passed, contrast, tally
from langgraph_multiverse.records.analysis import Estimate, Tally

CURVES = 1000
FUTURES = 4
THRIFTY = 4
"""Asked for more rollouts at a time than this, the search puts time before calls and leaves no slot empty."""
OPENING = 40
"""Otherwise so many rollouts are searched with two at a time: each still changes much about where to look next."""
FLAT = 0.12
"""A curve that falls by less than this is one that redoing does not help."""

# Posterior probabilities. A suspect is named at the first, and from the last on only its two forks are drawn.
WORTH_NAMING, WORTH_KEEPING, WORTH_EVERY_ROLLOUT = 0.68, 0.25, 0.8
SURE_DIFFUSE, SURE_SYSTEMATIC = 0.96, 0.985
PRIOR_SYSTEMATIC, PRIOR_SYSTEMATIC_IF_GREEDY = 0.25, 0.99

Verdict = Literal["culprit", "systematic", "diffuse", "inconclusive"]


class Sample(NamedTuple):
    """One rollout: where it started, where it left the run, and how it ended."""

    fork: int
    departed: int
    """The first decision that came out differently from the run's; n if none did."""
    passed: Passed


def reached(samples: Sequence[Sample], fork: int) -> Tally:
    """Of the rollouts that started at this fork, or got to it by repeating the run."""
    return tally(sample.passed for sample in samples if sample.fork <= fork <= sample.departed)


class Belief(NamedTuple):
    """Success curves that could have given the samples so far, and the verdict that each would mean."""

    curves: Floats
    labels: NDArray[np.intp]
    """What each curve would mean: the culprit's number, n for diffuse or n + 1 for systematic."""
    fits: NDArray[np.bool_]
    """Whether each label describes each curve fairly. Near a boundary, two labels do."""

    @property
    def support(self) -> Floats:
        return np.asarray(self.fits.mean(axis=0))

    @property
    def leader(self) -> int:
        return int(self.support.argmax())

    def is_settled(self, rollouts: int) -> bool:
        """A few lucky rollouts make a decline look like one drop, and a true drop that shows so soon is cheap to check.

        So a culprit must be all but certain at first, and less so as certainty gets dearer. It must win its bets too.
        """
        n, doubt = self.curves.shape[1] - 1, min(max((rollouts / 175) ** 2, 0.005), 0.15)
        return bool(self.support.max() >= {n: SURE_DIFFUSE, n + 1: SURE_SYSTEMATIC}.get(self.leader, 1 - doubt))


class Search:
    """Chooses the forks to roll out next, and settles on a verdict. Call `plan` and `observe` in turn."""

    def __init__(self, prices: Sequence[float], *, seed: int = 0, greedy: bool = False) -> None:
        """`prices` gives the expected live calls of each fork, 0 to n. `greedy` means temperature 0."""
        self.n = len(prices) - 1
        self.samples: list[Sample] = []
        self.verdict: Verdict = "inconclusive"
        self._bets = Bets(self.n)
        # Priced by its calls alone, a search sticks to the cheap late forks.
        self._prices = np.asarray(prices) + max(prices[0], 1) / 2
        self._greedy = greedy
        self._rng = np.random.default_rng(seed)

    @property
    def suspect(self) -> int | None:
        return self._bets.suspect

    def plan(self, width: int) -> list[int]:
        """At most `width` forks to roll out next. None once `verdict` is final."""
        if not self.samples:
            return [0] * (width if width > THRIFTY else min(width, 2))
        beliefs = self.beliefs()
        if len(beliefs) > 1 and self._undecidable(*beliefs):
            return []
        leader = beliefs[0].leader
        bar = WORTH_KEEPING if leader == self.suspect else WORTH_NAMING
        likely = all(belief.leader == leader and belief.support[leader] >= bar for belief in beliefs)
        self._bets.name(leader if likely and leader < self.n else None)
        doubtful = [belief for belief in beliefs if not belief.is_settled(len(self.samples))]
        if self.suspect is not None and not self._confirmed(leader):
            self._place_bet(leader, beliefs[-1])
            if not doubtful or width > THRIFTY or beliefs[-1].support[leader] >= WORTH_EVERY_ROLLOUT:
                return self._confirming_forks(leader, width)
        if doubtful:
            is_opening = width <= THRIFTY and len(self.samples) < OPENING
            return self._telling_forks(doubtful[0], min(width, 2) if is_opening else width)
        self.verdict = "culprit" if leader < self.n else "diffuse" if leader == self.n else "systematic"
        return []

    def observe(self, samples: Sequence[Sample]) -> None:
        """Take the results of the last plan, in its order."""
        self.samples.extend(samples)
        for sample in samples:
            self._bets.observe(*sample)

    def p_value(self, decision: int) -> float:
        return 1 / max(self._bets.wealth(decision), 1.0)

    def tally(self, fork: int) -> Tally:
        return reached(self.samples, fork)

    def likeliest(self) -> list[int]:
        """The few decisions with the largest expected drop, counting undecided rollouts as passes."""
        if not any(sample.passed is not False for sample in self.samples):
            return []
        drops = -np.diff(self._belief(True).curves).mean(axis=0)
        return [int(j) for j in np.argsort(-drops)[:3] if drops[j] >= max(0.03, drops.max() / 3)]

    def effect(self, decision: int) -> Estimate:
        return contrast(self.tally(decision), self.tally(decision + 1))

    def beliefs(self) -> list[Belief]:
        """With the undecided rollouts as passes and, if there are any, as failures."""
        undecided = any(sample.passed is None for sample in self.samples)
        return [self._belief(reading) for reading in ((True, False) if undecided else (True,))]

    def _belief(self, undecided_pass: bool) -> Belief:
        counts = np.zeros((self.n + 1, 3), dtype=np.int64)
        for fork, departed, passed in self.samples:
            counts[fork:departed, 0] += 1
            counts[departed, 1 if (undecided_pass if passed is None else passed) else 2] += 1
        # Providers vary even at temperature 0, so it is believed only while every rollout repeats the run.
        deterministic = self._greedy and not counts[:-1, 1:].any()
        prior = PRIOR_SYSTEMATIC_IF_GREEDY if deterministic else PRIOR_SYSTEMATIC
        curves = sample_curves(counts, CURVES, self._rng, prior)
        drops = curves[:, :-1] - curves[:, 1:]
        largest, fall = drops.max(axis=1), curves.max(axis=1) - curves[:, -1]
        sharpest = np.where(largest < 0.49 * fall, self.n, drops.argmax(axis=1))
        culprits = drops >= np.maximum(np.maximum(0.8 * largest, 0.46 * fall), 0.09)[:, None]
        fits = np.column_stack([culprits, (largest < 0.53 * fall) & (fall > 0.09), fall < FLAT + 0.05])
        return Belief(curves, np.where(fall < FLAT, self.n + 1, sharpest), fits)

    def _undecidable(self, hopeful: Belief, gloomy: Belief) -> bool:
        """Whether the verdict hangs on the undecided rollouts, so that more of the same would not help."""
        counts = tally(sample.passed for sample in self.samples)
        if counts.undecided >= 6 and counts.undecided == counts.total:
            return True
        if hopeful.is_settled(counts.total) and hopeful.leader != gloomy.leader:
            return gloomy.is_settled(counts.total) or (counts.passes == 0 and counts.undecided >= 4)
        return False

    def _confirmed(self, decision: int) -> bool:
        return self.p_value(decision) <= ALPHA and self.effect(decision).low > 0

    def _repeat_rate(self, decision: int) -> float:
        repeated = [s.departed > decision for s in self.samples if s.fork <= decision <= s.departed]
        return sum(repeated) / (len(repeated) + 1)

    def _place_bet(self, decision: int, belief: Belief) -> None:
        repeat = self._repeat_rate(decision)
        redone, kept = belief.curves[belief.fits[:, decision], decision : decision + 2].mean(axis=0).tolist()
        self._bets.named[decision].bet = min(max((redone - repeat * kept) / (1 - repeat), 0.1), 0.97), max(kept, 0.01)

    def _confirming_forks(self, decision: int, width: int) -> list[int]:
        """About as many rollouts as would win the bet."""
        test, repeat = self._bets.named[decision], self._repeat_rate(decision)
        pairs = self._bets.pairs_to_win(decision)
        # A redo that repeats the decision is a rollout of the kept arm.
        forks: list[int] = []
        arms = [float(len(test.waiting)), float(len(test.waiting_controls))]
        while len(forks) < width and (width > THRIFTY or min(arms) < pairs):
            keep = arms[0] > arms[1]
            forks.append(decision + keep)
            arms = [arms[0], arms[1] + 1] if keep else [arms[0] + 1 - repeat, arms[1] + repeat]
        return forks

    def _telling_forks(self, belief: Belief, width: int) -> list[int]:
        """One by one, the forks that add most to what the others will say about the verdict, for their price."""
        curves = np.clip(belief.curves, 0.004, 0.996)
        labels = np.where(belief.fits[:, belief.leader], belief.leader, belief.labels)
        if belief.support[belief.leader] > 0.5:
            labels = labels == belief.leader
        members = np.unique(labels)[:, None] == labels
        # One row of weights for each way in which the forks chosen so far may come out.
        weights = np.full((1, len(curves)), 1 / len(curves))
        forks = []
        for _ in range(width):
            weighted = members[:, None] * weights
            mass = weighted.sum(axis=2)
            passing = (weighted.reshape(-1, len(curves)) @ curves).reshape(*mass.shape, -1)
            information = _uncertainty(passing.sum(axis=0), mass.sum(axis=0)) - _uncertainty(passing, mass)
            forks.append(fork := int((information / self._prices).argmax()))
            weights = np.concatenate([weights * curves[:, fork], weights * (1 - curves[:, fork])])
            if len(weights) > FUTURES:
                chance = weights.sum(axis=1)
                picked = self._rng.choice(len(weights), FUTURES, p=chance / chance.sum())
                weights = weights[picked] / chance[picked, None]
        return forks


def _uncertainty(passing: Floats, mass: Floats) -> Floats:
    """The entropy of each fork's result, summed over groups of curves by their weight."""
    rates = passing / mass[..., None]
    entropy = mass[..., None] * (entr(rates) + entr(1 - rates))
    return np.asarray(entropy.reshape(-1, rates.shape[-1]).sum(axis=0))
