"""The adaptive search for the decision that lost a run. It sees only numbers, and runs nothing.

Decisions are numbered 0 to n - 1. Fork j keeps the decisions before j and redoes the rest. A first guess and the
likeness of rollouts choose where to look. Only rollouts that reach a decision exactly as the run did confirm it.
"""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from langgraph_multiverse.analysis.stats.beliefs import Belief
from langgraph_multiverse.analysis.stats.betting import Bets
from langgraph_multiverse.analysis.stats.curves import sample_curves
from langgraph_multiverse.analysis.stats.samples import Sample, left_at, misleading, reached
from langgraph_multiverse.analysis.stats.statistics import ALPHA, contrast, tally
from langgraph_multiverse.records.analysis import Estimate, Tally

CURVES = 1000
THRIFTY = 4
"""Asked for more rollouts at a time than this, the search puts time before calls and leaves no slot empty."""
OPENING = 40
"""Otherwise so many rollouts are searched with two at a time: each still changes much about where to look next."""
PATIENCE = 40, 140
"""Between these numbers of rollouts, the support that a suspect needs for the search to go on rises from 0 to 1."""
DETOUR = 20
"""Rollouts that a wrong first guess may waste. They do not count against that patience."""
FEWEST_FROM_THE_START = 12
"""Before `systematic`. A run that passes 30% of the time fails so many rollouts 1.4% of the time."""
PRICE_FLOOR = 0.3
"""Priced by its calls alone, a search sticks to the cheap late forks. So each costs this much of the dearest more."""

# Posterior probabilities. A suspect is named at the first, and from the last on only its two forks are drawn.
WORTH_NAMING, WORTH_KEEPING, WORTH_EVERY_ROLLOUT = 0.5, 0.25, 0.7
SURE_CULPRIT, SURE_NO_CULPRIT, SURE_SYSTEMATIC, SURE_LOW = 0.93, 0.96, 0.985, 0.7
PRIOR_SYSTEMATIC, PRIOR_SYSTEMATIC_IF_GREEDY = 0.25, 0.99

Verdict = Literal["culprit", "systematic", "diffuse", "never_likely", "inconclusive"]


class Search:
    """Chooses the forks to roll out next, and settles on a verdict. Call `plan` and `observe` in turn."""

    def __init__(
        self,
        prices: Sequence[float],
        *,
        seed: int = 0,
        greedy: bool = False,
        odds: Sequence[float] | None = None,
        patience: float = 1.0,
    ) -> None:
        """`prices` gives the expected live calls of each fork, 0 to n. `greedy` means temperature 0.

        `odds` is a first guess: how many times likelier than the others each decision is to be the culprit.
        `patience` multiplies the number of rollouts after which the search makes do with a stretch.
        """
        self.n = len(prices) - 1
        self.samples: list[Sample] = []
        self.verdict: Verdict = "inconclusive"
        self.stretch: tuple[int, int] | None = None
        """Without a culprit: the first and the last decision of those in which the run was lost."""
        self.guess: int | None = None
        """The likeliest culprit so far."""
        self._bets = Bets(self.n)
        self._prices = np.asarray(prices) + max(prices[0], 1) * PRICE_FLOOR
        self._greedy, self._odds = greedy, odds
        self._patience = patience * max(1, math.log(self.n + 1, 20))
        self._misleads = np.zeros(self.n, dtype=bool)
        self._rng = np.random.default_rng(seed)

    @property
    def suspect(self) -> int | None:
        return self._bets.suspect

    def plan(self, width: int) -> list[int]:
        """At most `width` forks to roll out next. None once `verdict` is final."""
        if not self.samples:
            first = int(np.argmax(self._odds)) if self._odds else 0
            return [0, first, *[0] * width][: width if width > THRIFTY else min(width, 2)]
        beliefs = self._beliefs()
        if len(beliefs) > 1 and self._undecidable(*beliefs):
            return []
        guided = [belief.given(self._odds, self._rng) for belief in beliefs] if self._odds else beliefs
        leader = guided[0].leader
        self.guess = leader if leader < self.n else None
        bar = WORTH_KEEPING if leader == self.suspect else WORTH_NAMING
        likely = all(belief.leader == leader and belief.support[leader] >= bar for belief in guided)
        self._bets.name(self.guess if likely else None)
        doubtful = [each for each, belief in zip(guided, beliefs, strict=True) if not self._is_settled(belief, leader)]
        missing = 0 if self._is_deterministic else FEWEST_FROM_THE_START - self.tally(0).total
        if not doubtful and leader > self.n and missing > 0:
            return [0] * min(width, missing)
        if not doubtful and (leader > self.n or (leader < self.n and self._is_confirmed(leader))):
            self.verdict = "culprit" if leader < self.n else "systematic"
            return []
        if (leader == self.n and not doubtful) or self._is_out_of_patience(beliefs[-1]):
            return self._without_culprit(beliefs, width)
        if self.suspect is not None and not self._is_confirmed(leader):
            self._place_bet(leader, guided[-1])
            if not doubtful or width > THRIFTY or guided[-1].support[leader] >= WORTH_EVERY_ROLLOUT:
                return self._confirming_forks(leader, width)
        is_opening = width <= THRIFTY and len(self.samples) < OPENING
        return (doubtful or guided)[0].telling_forks(self._prices, min(width, 2) if is_opening else width, self._rng)

    def observe(self, samples: Sequence[Sample]) -> None:
        """Take the results of the last plan, in its order."""
        for sample in samples:
            self._bets.observe(sample, is_reworded=left_at(sample, self._misleads) > sample.departed)
        self.samples.extend(samples)
        self._misleads = misleading(self.samples, self.n)

    def p_value(self, decision: int) -> float:
        return 1 / max(self._bets.wealth(decision), 1.0)

    def tally(self, fork: int) -> Tally:
        return reached(self.samples, fork)

    def likeliest(self) -> list[int]:
        """The few decisions with the largest expected drop, counting undecided rollouts as passes."""
        if all(sample.passed is False for sample in self.samples):
            return []
        drops = -np.diff(self._belief(True).curves).mean(axis=0)
        return [int(j) for j in np.argsort(-drops)[:3] if drops[j] >= max(0.03, drops.max() / 3)]

    def effect(self, first: int, last: int | None = None) -> Estimate:
        """Of one decision, or of a stretch."""
        return contrast(self.tally(first), self.tally((first if last is None else last) + 1))

    @property
    def _is_deterministic(self) -> bool:
        """Providers vary even at temperature 0, so it is believed only while every rollout repeats the run."""
        return self._greedy and all(sample.departed == self.n for sample in self.samples)

    def _beliefs(self) -> list[Belief]:
        """With the undecided rollouts as passes and, if there are any, as failures."""
        undecided = any(sample.passed is None for sample in self.samples)
        return [self._belief(reading) for reading in ((True, False) if undecided else (True,))]

    def _belief(self, undecided_pass: bool) -> Belief:
        counts = np.zeros((self.n + 1, 3), dtype=np.int64)
        for sample in self.samples:
            left = left_at(sample, self._misleads)
            counts[sample.fork : left, 0] += 1
            counts[left, 1 if (undecided_pass if sample.passed is None else sample.passed) else 2] += 1
        prior = PRIOR_SYSTEMATIC_IF_GREEDY if self._is_deterministic else PRIOR_SYSTEMATIC
        return Belief.of(sample_curves(counts, CURVES, self._rng, prior))

    def _is_settled(self, belief: Belief, label: int) -> bool:
        sure = {self.n: SURE_NO_CULPRIT, self.n + 1: SURE_SYSTEMATIC}.get(label, SURE_CULPRIT)
        return bool(belief.support[label] >= sure)

    def _is_out_of_patience(self, belief: Belief) -> bool:
        """Whether no culprit is likely enough to be worth more rollouts. A stretch needs a pass to show it."""
        start, end = (self._patience * rollouts for rollouts in PATIENCE)
        needed = (len(self.samples) - DETOUR * bool(self._odds) - start) / (end - start)
        return any(sample.passed for sample in self.samples) and belief.support[: self.n].max() < needed

    def _without_culprit(self, beliefs: Sequence[Belief], width: int) -> list[int]:
        """Settle on a run that seldom passes or on a stretch, or give the forks that would show the stretch."""
        if all(belief.chance_of_low >= SURE_LOW for belief in beliefs):
            is_flat = all(belief.support[-1] >= SURE_LOW for belief in beliefs)
            self.verdict = "systematic" if is_flat else "never_likely"
            return []
        first, last = beliefs[0].stretch()
        if self.effect(first, last).low > 0:
            self.verdict, self.stretch = "diffuse", (first, last)
            return []
        ends = sorted((first, last + 1), key=lambda fork: self.tally(fork).total)
        return [ends[0], *ends, ends[0]][:width] if width <= THRIFTY else (ends * width)[:width]

    def _undecidable(self, hopeful: Belief, gloomy: Belief) -> bool:
        """Whether the verdict hangs on the undecided rollouts, so that more of the same would not help."""
        counts = tally(sample.passed for sample in self.samples)
        if counts.undecided >= 6 and counts.undecided == counts.total:
            return True
        if self._is_settled(hopeful, hopeful.leader) and hopeful.leader != gloomy.leader:
            return self._is_settled(gloomy, gloomy.leader) or (counts.passes == 0 and counts.undecided >= 4)
        return False

    def _is_confirmed(self, decision: int) -> bool:
        return self.p_value(decision) <= ALPHA and self.effect(decision).low > 0

    def _repeat_rate(self, decision: int) -> float:
        there = (sample for sample in self.samples if sample.fork <= decision <= left_at(sample, self._misleads))
        repeated = [left_at(sample, self._misleads) > decision for sample in there]
        return sum(repeated) / (len(repeated) + 1)

    def _place_bet(self, decision: int, belief: Belief) -> None:
        repeat = self._repeat_rate(decision)
        redone, kept = belief.curves[belief.fits[:, decision], decision : decision + 2].mean(axis=0).tolist()
        self._bets.named[decision].bet = min(max((redone - repeat * kept) / (1 - repeat), 0.1), 0.97), max(kept, 0.01)

    def _confirming_forks(self, decision: int, width: int) -> list[int]:
        """About as many rollouts as would win the bet."""
        test, repeat = self._bets.named[decision], self._repeat_rate(decision)
        there = [sample.departed > decision for sample in self.samples if sample.fork <= decision <= sample.departed]
        exact, pairs = sum(there) / (len(there) + 1), self._bets.pairs_to_win(decision)
        if self.p_value(decision) <= ALPHA:  # Only the effect's interval is still too wide.
            return [decision + (self.tally(decision).total > self.tally(decision + 1).total)] * min(width, 2)
        # A redo that repeats the decision exactly is a rollout of the kept arm.
        forks: list[int] = []
        arms = [float(len(test.waiting)), float(len(test.waiting_controls))]
        while len(forks) < width and (width > THRIFTY or min(arms) < pairs):
            keep = arms[0] > arms[1]
            forks.append(decision + keep)
            arms = [arms[0], arms[1] + 1] if keep else [arms[0] + 1 - repeat, arms[1] + exact]
        return forks
