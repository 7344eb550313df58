"""The adaptive search for the decision that lost a run. It sees only numbers, and runs nothing.

Decisions are numbered 0 to n - 1. Fork j keeps the decisions before j and redoes the rest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from langgraph_multiverse.analysis.curves import Floats, sample_curves
from langgraph_multiverse.analysis.statistics import ALPHA, Passed, contrast, pair_evidence, tally
from langgraph_multiverse.records.analysis import Estimate, Tally

CURVES = 1000
FUTURES = 4
THRIFTY = 4
"""Asked for more rollouts at a time than this, the search puts time before calls and leaves no slot empty."""
FLAT = 0.12
"""A curve that falls by less than this is one that redoing does not help."""

# Posterior probabilities. A culprit needs less than the other verdicts, because it must pass a test as well.
WORTH_CONFIRMING, WORTH_KEEPING = 0.55, 0.35
SURE_CULPRIT, SURE_DIFFUSE, SURE_SYSTEMATIC = 0.95, 0.97, 0.985
PRIOR_SYSTEMATIC, PRIOR_SYSTEMATIC_IF_GREEDY = 0.25, 0.99
STAKE = 0.9
"""The part of the purse that a new suspect gets."""

Verdict = Literal["culprit", "systematic", "diffuse", "inconclusive"]


class Sample(NamedTuple):
    fork: int
    departed: int
    """The first decision that came out differently from the run's; n if none did."""
    passed: Passed


def reached(samples: Sequence[Sample], fork: int) -> Tally:
    """Of the rollouts that started at this fork, or got to it by repeating the run."""
    return tally(sample.passed for sample in samples if sample.fork <= fork <= sample.departed)


class Belief(NamedTuple):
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

    @property
    def settled(self) -> bool:
        n = self.curves.shape[1] - 1
        return bool(self.support.max() >= {n: SURE_DIFFUSE, n + 1: SURE_SYSTEMATIC}.get(self.leader, SURE_CULPRIT))


@dataclass
class Confirmation:
    """A test by betting, on rollouts drawn after the suspect was named, that deciding otherwise beats keeping it.

    All suspects are staked from one purse of 1, and a dropped suspect returns no more than its stake. So the
    chance that any innocent one's wealth ever reaches 1/alpha is at most alpha.
    """

    stake: float = 0.0
    wealth: float = 0.0
    bet: tuple[float, float] = (0.5, 0.5)
    otherwise: list[Passed] = field(default_factory=list)
    kept: list[Passed] = field(default_factory=list)
    """Both hold the rollouts that still wait for a partner."""

    @property
    def p_value(self) -> float:
        return 1 / max(self.wealth, 1.0)

    def fund(self, amount: float) -> None:
        self.stake += amount
        self.wealth += amount

    def settle(self) -> None:
        while self.otherwise and self.kept:
            self.wealth *= pair_evidence(self.otherwise.pop(0), self.kept.pop(0), *self.bet)


class Search:
    def __init__(self, prices: Sequence[float], *, seed: int = 0, greedy: bool = False) -> None:
        """`prices` gives the expected live calls of each fork, 0 to n. `greedy` means temperature 0."""
        self.n = len(prices) - 1
        self.samples: list[Sample] = []
        self.verdict: Verdict = "inconclusive"
        self.suspect: int | None = None
        self.confirmations: dict[int, Confirmation] = {}
        self._confirming = False
        self._purse = 1.0
        # Priced by its calls alone, a search sticks to the cheap late forks.
        self._prices = np.asarray(prices) + max(prices[0], 1) / 2
        self._greedy = greedy
        self._rng = np.random.default_rng(seed)

    def plan(self, width: int) -> list[int]:
        """At most `width` forks to roll out next. None once `verdict` is final."""
        if not self.samples:
            return [0] * (width if width > THRIFTY else min(width, 2))
        beliefs = self.beliefs()
        if len(beliefs) > 1 and self._undecidable(*beliefs):
            return []
        leader = beliefs[0].leader
        bar = WORTH_KEEPING if leader == self.suspect else WORTH_CONFIRMING
        likely = all(belief.leader == leader and belief.support[leader] >= bar for belief in beliefs)
        self._suspect(leader if likely and leader < self.n else None)
        self._confirming = self.suspect is not None and not self._confirmed(leader)
        if self._confirming:
            return self._confirming_forks(leader, beliefs[-1], width)
        if doubtful := [belief for belief in beliefs if not belief.settled]:
            return self._telling_forks(doubtful[0], width)
        self.verdict = "culprit" if leader < self.n else "diffuse" if leader == self.n else "systematic"
        return []

    def observe(self, samples: Sequence[Sample]) -> None:
        """Take the results of the last plan, in its order."""
        self.samples.extend(samples)
        if self._confirming and self.suspect is not None:
            test = self.confirmations[self.suspect]
            for sample in samples:
                (test.otherwise if sample.departed == self.suspect else test.kept).append(sample.passed)
            test.settle()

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
        if hopeful.settled and hopeful.leader != gloomy.leader:
            return gloomy.settled or (counts.passes == 0 and counts.undecided >= 4)
        return False

    def _suspect(self, decision: int | None) -> None:
        if decision is not None and decision != self.suspect:
            for dropped in self.confirmations.values():
                refund = STAKE * min(dropped.stake, dropped.wealth)
                dropped.fund(-refund)
                self._purse += refund
            self.confirmations.setdefault(decision, Confirmation()).fund(STAKE * self._purse)
            self._purse *= 1 - STAKE
        self.suspect = decision

    def _confirmed(self, decision: int) -> bool:
        return self.confirmations[decision].p_value <= ALPHA and self.effect(decision).low > 0

    def _confirming_forks(self, decision: int, belief: Belief, width: int) -> list[int]:
        """Place the next bet, and ask for about as many rollouts as would win it."""
        test = self.confirmations[decision]
        reached = [s.departed > decision for s in self.samples if s.fork <= decision <= s.departed]
        repeat = sum(reached) / (len(reached) + 1)
        redone, kept = belief.curves[belief.fits[:, decision], decision : decision + 2].mean(axis=0).tolist()
        test.bet = min(max((redone - repeat * kept) / (1 - repeat), 0.1), 0.97), max(kept, 0.01)
        missing = -math.log(ALPHA * max(test.wealth, 1e-9))
        pairs = max(1, math.ceil(missing / max(math.log(pair_evidence(True, False, *test.bet)), 0.01)))
        # A redo that repeats the decision is a rollout of the kept arm.
        forks: list[int] = []
        arms = [float(len(test.otherwise)), float(len(test.kept))]
        while len(forks) < width and (width > THRIFTY or min(arms) < pairs):
            keep = arms[0] > arms[1]
            forks.append(decision + keep)
            arms = [arms[0], arms[1] + 1] if keep else [arms[0] + 1 - repeat, arms[1] + repeat]
        return forks

    def _telling_forks(self, belief: Belief, width: int) -> list[int]:
        """One by one, the forks that add most to what the others will say about the verdict, for their price."""
        curves = np.clip(belief.curves, 0.004, 0.996)
        labels = np.where(belief.fits[:, belief.leader], belief.leader, belief.labels)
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
