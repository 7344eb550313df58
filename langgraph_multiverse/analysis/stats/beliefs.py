"""What a search believes of a run's success curve, and which rollouts would tell it most.

Decisions are numbered 0 to n - 1. Fork j keeps the decisions before j and redoes the rest.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from langgraph_multiverse.analysis.stats.curves import Floats
from langgraph_multiverse.analysis.stats.matrices import product

FUTURES = 4
"""Of the ways in which the rollouts planned so far may come out, so many are kept in view."""
FLAT = 0.12
"""A curve that never rises above this is one that redoing does not help."""
LOW = 0.25
"""A curve that never rises above this is of a run that seldom passes."""
NEARLY_LARGEST, SHARE_OF_FALL, LEAST_DROP = 0.7, 0.44, 0.16
"""A culprit's drop is at least this much of the largest, this much of the whole fall, and this large."""
STRETCH_SHARE, STRETCH_SURE = 0.6, 0.85
"""A stretch holds this much of the whole fall, with this probability."""


class Belief(NamedTuple):
    """Success curves that could have given the samples so far, and the verdict that each would mean."""

    curves: Floats
    labels: NDArray[np.intp]
    """What each curve would mean: the culprit's number, n for no culprit or n + 1 for systematic."""
    fits: NDArray[np.bool_]
    """Whether each label describes each curve fairly. Near a boundary, two labels do."""

    @classmethod
    def of(cls, curves: Floats) -> Self:
        """The belief that these sampled curves make, one a row."""
        n, drops = curves.shape[1] - 1, -np.diff(curves)
        largest, top = drops.max(axis=1), curves.max(axis=1)
        fall = top - curves[:, -1]
        least = np.maximum(SHARE_OF_FALL * fall, LEAST_DROP)
        culprits = drops >= np.maximum(NEARLY_LARGEST * largest, least)[:, None]
        fits = np.column_stack([culprits, (largest < 1.15 * least) & (top > FLAT - 0.03), top < FLAT + 0.05])
        return cls(curves, np.where(top < FLAT, n + 1, np.where(largest < least, n, drops.argmax(axis=1))), fits)

    @property
    def n(self) -> int:
        """The number of decisions."""
        return int(self.curves.shape[1]) - 1

    @property
    def support(self) -> Floats:
        """For each label, the share of the curves that it fits."""
        return np.asarray(self.fits.mean(axis=0))

    @property
    def leader(self) -> int:
        """The label with the most support."""
        return int(self.support.argmax())

    @property
    def chance_of_low(self) -> float:
        """The share of the curves that never rise above `LOW`."""
        return float((self.curves.max(axis=1) <= LOW + 0.01).mean())

    def given(self, odds: Sequence[float], rng: np.random.Generator) -> "Belief":
        """The belief with each decision so many times likelier to be the culprit than the samples alone make it."""
        weights = np.array([*odds, 1.0, 1.0])[self.labels]
        picked = rng.choice(len(weights), len(weights), p=weights / weights.sum())
        return Belief(self.curves[picked], self.labels[picked], self.fits[picked])

    def stretch(self) -> tuple[int, int]:
        """The first and last of the fewest consecutive decisions over which most of the chance was lost."""
        enough = STRETCH_SHARE * (self.curves.max(axis=1) - self.curves[:, -1])[:, None]
        for length in range(1, self.n):
            chances = (self.curves[:, :-length] - self.curves[:, length:] >= enough).mean(axis=0)
            if chances.max() >= STRETCH_SURE:
                return int(chances.argmax()), int(chances.argmax()) + length - 1
        return 0, self.n - 1

    def telling_forks(self, prices: Floats, width: int, rng: np.random.Generator) -> list[int]:
        """One by one, the forks that add most to what the others will say about the verdict, for their price."""
        curves = np.clip(self.curves, 0.004, 0.996)
        labels = np.where(self.fits[:, self.leader], self.leader, self.labels)
        if self.support[self.leader] > 0.5:
            labels = labels == self.leader
        members = np.unique(labels)[:, None] == labels
        # One row of weights for each way in which the forks chosen so far may come out.
        weights = np.full((1, len(curves)), 1 / len(curves))
        forks = []
        for _ in range(width):
            weighted = members[:, None] * weights
            mass = weighted.sum(axis=2)
            passing = product(weighted.reshape(-1, len(curves)), curves).reshape(*mass.shape, -1)
            information = _uncertainty(passing.sum(axis=0), mass.sum(axis=0)) - _uncertainty(passing, mass)
            forks.append(fork := int((information / prices).argmax()))
            weights = np.concatenate([weights * curves[:, fork], weights * (1 - curves[:, fork])])
            if len(weights) > FUTURES:
                chance = weights.sum(axis=1)
                picked = rng.choice(len(weights), FUTURES, p=chance / chance.sum())
                weights = weights[picked] / chance[picked, None]
        return forks


def _uncertainty(passing: Floats, mass: Floats) -> Floats:
    """The entropy of each fork's result, summed over groups of curves by their weight."""
    rates = passing / mass[..., None]
    entropy = mass[..., None] * (entr(rates) + entr(1 - rates))
    return np.asarray(entropy.reshape(-1, rates.shape[-1]).sum(axis=0))
