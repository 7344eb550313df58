"""The search for the inputs whose masking helps a run. It sees only numbers, and runs nothing.

Inputs are numbered from 0, and a group is the inputs that one rollout masks. Every rollout, whatever its group, says
something about every input in it and about luck. So all are explained at once, by a `_Worlds` sample of the
posterior, and no group is tested by itself.
"""

from collections.abc import Collection, Sequence
from itertools import combinations
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from langgraph_multiverse.analysis.stats.groups import Group
from langgraph_multiverse.analysis.stats.matrices import product

Floats: TypeAlias = NDArray[np.floating]

WORLDS = 600
ROUNDS = 5
"""Of mixing, after a result that was expected. With five times the worlds, simulated searches did no better."""
CANDIDATES = 120
"""Groups among which the next is chosen."""
CAUSES: dict[float, float] = {0: 0.25, 1: 0.42, 2: 0.27, 3: 0.06}
"""The prior weight of each number of causes. The tables below are weights too."""
LUCK = {0.005: 0.2, 0.05: 0.16, 0.12: 0.15, 0.2: 0.12, 0.3: 0.11, 0.4: 0.09, 0.5: 0.07, 0.62: 0.06, 0.75: 0.04}
"""How often the run passes when it is only redone."""
MENDED = {0.985: 0.33, 0.92: 0.17, 0.75: 0.17, 0.55: 0.17, 0.4: 0.16}
"""The share of its failures that masking all causes prevents."""
PARTLY = {0.0: 0.55, 0.8: 0.45}
"""How much of its share of that a cause gives when it is masked without the others."""
WITHOUT_A_NEEDED, WITHOUT_A_HELPFUL, HELPFUL = 0.01, 0.55, 0.04
"""What masking such an input multiplies the pass rate by, and the prior chance that one is helpful but not needed."""
LEAST_GAIN = 0.3
"""A smaller rise in the pass rate takes hundreds of rollouts to confirm."""
SUSPECTS = 6
"""A lead is made from so many of the likeliest causes."""
PRICE_OF_A_MASK = 0.05
"""A lead has one more member only if that is expected to raise the pass rate by more."""

_COUNT, _LUCK, _MENDED, _PARTLY, _PICKS = 0, 1, 2, 3, slice(4, 7)
_SETTINGS = 7


class Lead(NamedTuple):
    """The best group to mask, by what is known so far."""

    group: Group
    rate: float
    """The pass rate that is expected with it masked."""
    gain: float
    """The same, less the rate without."""
    doubt: float
    """The chance that its least likely member is no cause, or that it lacks one."""


class _Worlds(NamedTuple):
    """Possible truths about a run, one a row."""

    causes: Floats
    """1 for each input that misleads the agent."""
    harms: Floats
    """For each input, the log of what masking it multiplies the pass rate by."""
    luck: Floats
    mended: Floats
    partly: Floats

    @property
    def gains(self) -> NDArray[np.bool_]:
        """Whether masking its causes would raise the pass rate by enough to be shown."""
        return np.asarray(self.causes.any(axis=1) & ((1 - self.luck) * self.mended > LEAST_GAIN)[:, 0])

    def rates(self, groups: Floats) -> Floats:
        """The pass rate of each group, one a column."""
        share = product(self.causes, groups.T) / np.maximum(self.causes.sum(axis=1, keepdims=True), 1)
        gain = np.where(share < 1, self.partly * share, 1) * self.mended
        return np.asarray((self.luck + (1 - self.luck) * gain) * np.exp(product(self.harms, groups.T)) + 1e-4)


class MaskSearch:
    """Chooses the groups to roll out, and says which inputs seem to mislead the agent. It claims nothing.

    It is a particle filter. Each world is made from a row of uniform numbers. After a result, worlds are kept in
    proportion to how well they foresaw it. Then a few numbers of each are drawn again, and the change is accepted by
    Metropolis's rule, so that the sample does not thin out.
    """

    def __init__(self, needed: Sequence[float], seed: int = 0) -> None:
        """`needed` gives each input's prior chance of being needed for success. Equal chances make a kind."""
        self._rng = np.random.default_rng(seed)
        self._priors, self._kinds = np.unique(needed, return_inverse=True)
        chances = ((1 - self._priors) ** 2 / np.sqrt(np.bincount(self._kinds)))[self._kinds]
        self._cumulative = np.cumsum(chances / chances.sum())
        self._numbers = self._rng.random((WORLDS, _SETTINGS + len(self._priors) + len(needed)))
        self._worlds = self._made_of(self._numbers)
        self._groups = np.zeros((0, len(needed)), dtype=np.float32)
        self._results = np.zeros(0, dtype=bool)

    @property
    def chance_of_a_gain(self) -> float:
        """That masking some inputs would raise the pass rate by enough to be shown."""
        return float(self._worlds.gains.mean())

    def lead(self, refuted: Collection[Group] = ()) -> Lead | None:
        """None if every group that might help is among the `refuted`."""
        worlds = self._worlds
        shares = worlds.causes.mean(axis=0)
        likeliest = np.argsort(-shares, kind="stable")[:SUSPECTS].tolist()
        groups = [tuple(sorted(each)) for size in (1, 2, 3) for each in combinations(likeliest, size)]
        if not (groups := [each for each in groups if each not in refuted]):
            return None
        rates = worlds.rates(np.stack([self._row(each) for each in groups])).mean(axis=0)
        best = int((rates - PRICE_OF_A_MASK * np.array([len(each) for each in groups])).argmax())
        lacking = (worlds.causes > self._row(group := groups[best])).any(axis=1).mean()
        doubt = max(1 - shares[list(group)].min(), lacking)
        return Lead(group, float(rates[best]), float(rates[best] - worlds.luck.mean()), float(doubt))

    def next_group(self) -> Group:
        """The group whose result is expected to tell most about which inputs are causes, and whether any is."""
        worlds, rng = self._worlds, self._rng
        like = rng.integers(WORLDS, size=CANDIDATES)
        by_kind = rng.choice([0, 0, 0, 0.15, 0.3, 0.5, 1], (CANDIDATES, len(self._priors)))[:, self._kinds]
        others = (rng.random(by_kind.shape) < by_kind) & (worlds.harms[like] == 0)
        own = worlds.causes[like] * (rng.random(by_kind.shape) < 0.8)
        groups = np.maximum(own, others).astype(np.float32)
        rates = worlds.rates(groups)
        mean = rates.mean(axis=0)
        shifts = product(np.column_stack([worlds.causes, worlds.gains]).T, rates - mean) / WORLDS
        return _members(groups[((shifts**2).sum(axis=0) / (mean * (1 - mean) + 0.01)).argmax()])

    def observe(self, group: Group, passed: bool) -> None:
        row = self._row(group)[None]
        self._groups, self._results = np.concatenate([self._groups, row]), np.append(self._results, passed)
        rates = self._worlds.rates(row)[:, 0].astype(float)
        weights = rates if passed else 1 - rates
        kept = np.searchsorted(np.cumsum(weights / weights.sum()), (np.arange(WORLDS) + self._rng.random()) / WORLDS)
        self._numbers = self._numbers[np.minimum(kept, WORLDS - 1)]
        # A surprise leaves few different worlds, which then need more mixing.
        self._mix(int(np.clip(ROUNDS / weights.mean(), ROUNDS, 8 * ROUNDS)))

    def _row(self, group: Group) -> Floats:
        row = np.zeros(len(self._kinds), dtype=np.float32)
        row[list(group)] = 1
        return row

    def _mix(self, rounds: int) -> None:
        numbers, rng = self._numbers, self._rng
        fit, is_setting = self._fit(numbers), np.arange(numbers.shape[1]) < _SETTINGS
        for _ in range(rounds):
            # Half the worlds try other causes or rates, and the others other needs. Both at once would seldom fit.
            is_of_causes = rng.random((WORLDS, 1)) < 0.5
            chances = np.where(is_setting, is_of_causes * 0.25, ~is_of_causes * min(0.3, 3 / len(self._kinds)))
            changed = np.where(rng.random(numbers.shape) < chances, rng.random(numbers.shape), numbers)
            new_fit = self._fit(changed)
            taken = np.log(rng.random(WORLDS)) < new_fit - fit
            numbers[taken], fit[taken] = changed[taken], new_fit[taken]
        self._worlds = self._made_of(numbers)

    def _fit(self, numbers: Floats) -> Floats:
        """Each world's log-likelihood of all results."""
        rates = self._made_of(numbers).rates(self._groups)
        return np.asarray(np.log(np.where(self._results, rates, 1 - rates)).sum(axis=1))

    def _made_of(self, numbers: Floats) -> _Worlds:
        kinds = len(self._priors)
        picks = np.minimum(np.searchsorted(self._cumulative, numbers[:, _PICKS]), len(self._kinds) - 1)
        count = _drawn(CAUSES, numbers[:, _COUNT])
        causes = np.zeros((WORLDS, len(self._kinds)), dtype=np.float32)
        np.put_along_axis(causes, np.where(np.arange(3) < count, picks, picks[:, :1]), count > 0, axis=1)
        # This power of a uniform number has the kind's prior as its mean, and is mostly near 0 or 1.
        density = (numbers[:, _SETTINGS : _SETTINGS + kinds] ** (1 / self._priors - 1))[:, self._kinds]
        own = numbers[:, _SETTINGS + kinds :]
        harms = np.where(own < density, np.log(WITHOUT_A_NEEDED), (own > 1 - HELPFUL) * np.log(WITHOUT_A_HELPFUL))
        rates = (_drawn(table, numbers[:, at]) for table, at in ((LUCK, _LUCK), (MENDED, _MENDED), (PARTLY, _PARTLY)))
        return _Worlds(causes, (harms * (1 - causes)).astype(np.float32), *rates)


def _drawn(weights: dict[float, float], uniform: Floats) -> Floats:
    """A column of a table's values, each as often as its weight says."""
    edges = np.cumsum(list(weights.values()))[:-1]
    return np.array(list(weights), dtype=np.float32)[np.searchsorted(edges, uniform), None]


def _members(row: NDArray[np.generic]) -> Group:
    return tuple(np.flatnonzero(row).tolist())
