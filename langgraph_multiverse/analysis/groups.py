"""Group testing over a run's inputs, numbered from 0. It sees only numbers, and runs nothing.

A group passes when it masks every cause and nothing that success needs. So masking more is not always better,
until one group has passed: within that one, it is.
"""

from collections.abc import Callable, Sequence

import numpy as np

from langgraph_multiverse.twins import Work

Group = tuple[int, ...]

GUESSES = 6_000
PASSES_WHEN_RIGHT = 0.85
_CLIMBS = 3
_FLIPS = 60


class Guesses:
    """A weighted sample of what the causes and the needed inputs might be."""

    def __init__(self, needed: Sequence[float], seed: int = 0) -> None:
        """`needed` gives each input's prior chance of being needed for success."""
        self._rng = rng = np.random.default_rng(seed)
        chance, count = np.asarray(needed), len(needed)
        # Some agents need most of their inputs, and some next to none. None needs hundreds.
        density = rng.choice([0.1, 0.5, 1.2, 3.0, 7.0], (GUESSES, 1)) * min(1.0, 6 / chance.sum())
        causes = np.zeros((GUESSES, count), dtype=bool)
        picks = rng.choice(count, (GUESSES, 3), p=(1 - chance) / (1 - chance).sum())
        sizes = rng.choice([1, 2, 3], (GUESSES, 1), p=[0.66, 0.28, 0.06])
        np.put_along_axis(causes, np.where(np.arange(3) < sizes, picks, picks[:, :1]), True, axis=1)
        needs = rng.random((GUESSES, count)) < np.minimum(chance * density, 0.95)
        self._wants = np.where(causes, 1, np.where(needs, -1, 0)).astype(np.float32)
        self._sizes = causes.sum(axis=1)
        self._weights = np.full(GUESSES, 1 / GUESSES, dtype=np.float32)

    @property
    def left(self) -> float:
        """The chance that causes, if there are any, escaped every group so far."""
        return float(self._weights.sum())

    def next_group(self) -> Group:
        """The group likeliest to pass, given that all earlier ones did not."""
        mask, fits = max((self._climb() for _ in range(_CLIMBS)), key=lambda found: self._weights[found[1]].sum())
        self._weights[fits] *= 1 - PASSES_WHEN_RIGHT
        return tuple(np.flatnonzero(mask).tolist())

    def _climb(self) -> tuple[np.ndarray, np.ndarray]:
        rng, wants, weights = self._rng, self._wants, self._weights
        start = wants[rng.choice(GUESSES, p=(chance := weights.astype(float)) / chance.sum())]
        mask = (start > 0) | ((start == 0) & (rng.random(len(start)) < rng.random() ** 2))
        misses = self._sizes - wants @ mask.astype(np.float32)
        for _ in range(_FLIPS):
            sign = np.where(mask, -1, 1)
            near, fits = misses == 1, misses == 0
            gain = weights[near] @ (wants[near] * sign > 0) - weights[fits] @ (wants[fits] != 0)
            if gain[flip := gain.argmax()] <= 0:
                break
            misses -= wants[:, flip] * sign[flip]
            mask[flip] ^= True
        return mask, misses == 0


def shrink(group: Group, passes: Callable[[Group], Work[bool]], kept: Group = ()) -> Work[Group]:
    """The members that a passing group cannot do without, by halving. `kept` stays masked throughout.

    A member is dropped only on a pass, so bad luck can leave one too many but never one too few.
    """
    if len(group) == 1:
        return group
    first, second = group[: len(group) // 2], group[len(group) // 2 :]
    for half in (first, second):
        if (yield from passes(kept + half)):
            return (yield from shrink(half, passes, kept))
    second = yield from shrink(second, passes, kept + first)
    return (yield from shrink(first, passes, kept + second)) + second
