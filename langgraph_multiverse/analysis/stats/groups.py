"""Group testing over a run's inputs, numbered from 0. It sees only numbers, and runs nothing.

A group passes when it masks every cause and nothing that success needs. So masking more is not always better,
until one group has passed: within that one, it is.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from langgraph_multiverse.analysis.stats.curves import Floats
from langgraph_multiverse.sync_async import Work

Group = tuple[int, ...]
Kinds = NDArray[np.intp]

GUESSES = 20_000
MOST_CELLS = 4_000_000
"""Of guesses by inputs. Runs with very many inputs get fewer guesses."""
RANDOM_GROUPS = 1_000
PASSES_WHEN_RIGHT = 0.9
ALIKE = 4.0


class Guesses:
    """A weighted sample of what the causes and the needed inputs might be, and the groups that would suit each."""

    def __init__(self, needed: Sequence[float], seed: int = 0) -> None:
        """`needed` gives each input's prior chance of being needed for success. Equal chances make a kind."""
        rng = np.random.default_rng(seed)
        priors, kinds = np.unique(needed, return_inverse=True)
        count = max(2_000, min(GUESSES, MOST_CELLS // len(kinds)))
        causes = _causes(priors, kinds, count, rng)
        # An agent tends to need most of a kind, or next to none.
        density = rng.beta(priors * ALIKE, (1 - priors) * ALIKE, (count, len(priors)))[:, kinds]
        wants = np.where(causes, 1, -1 * (rng.random(causes.shape) < density)).astype(np.float32)
        self._groups = _groups(kinds, rng)
        self._suits = self._groups.astype(np.float32) @ wants.T == causes.sum(axis=1)
        self._weights = self._suits.any(axis=0) / count
        self._chances = np.einsum("ij,j->i", self._suits, self._weights)

    @property
    def left(self) -> float:
        """The chance that causes, if there are any, escaped every group so far and could still be found."""
        return float(self._weights.sum())

    def next_group(self) -> Group:
        """The group likeliest to pass, given that all earlier ones did not."""
        best = self._chances.argmax()
        suited = self._suits[best]
        ruled_out = self._weights[suited] * PASSES_WHEN_RIGHT
        self._weights[suited] -= ruled_out
        self._chances -= self._suits[:, suited] @ ruled_out
        return tuple(np.flatnonzero(self._groups[best]).tolist())


def _causes(priors: Floats, kinds: Kinds, count: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """One to three for each guess, mostly of one kind."""
    sizes = np.bincount(kinds)
    chance = ((1 - priors) ** 2 / np.sqrt(sizes))[kinds]
    picks = rng.choice(len(kinds), (count, 3), p=chance / chance.sum())
    kind = kinds[picks[:, :1]]
    fellows = np.argsort(kinds)[(np.cumsum(sizes) - sizes)[kind] + rng.integers(sizes[kind], size=(count, 3))]
    picks = np.where(rng.random((count, 1)) < 0.8, fellows, picks)
    picks = np.where(np.arange(3) < rng.choice([1, 2, 3], (count, 1), p=[0.7, 0.25, 0.05]), picks, picks[:, :1])
    causes = np.zeros((count, len(kinds)), dtype=bool)
    np.put_along_axis(causes, picks, True, axis=1)
    return causes


def _groups(kinds: Kinds, rng: np.random.Generator) -> NDArray[np.bool_]:
    """The groups to choose from: each kind and its halves, down to single inputs, and random ones for pairs."""
    everyone = np.arange(len(kinds))
    parts, groups = [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)], []
    while parts:
        groups.append(np.isin(everyone, part := parts.pop()))
        parts += np.array_split(part, 2) if len(part) > 1 else []
    # A chance of 0 leaves a kind out, and of 1 takes it whole.
    chances = rng.choice([0, 0, 0, 0, 0.15, 0.25, 0.35, 0.5, 0.7, 1], (RANDOM_GROUPS * 3, kinds.max() + 1))
    drawn = rng.random((len(chances), len(kinds))) < chances[:, kinds]
    return np.unique([*groups, *drawn[drawn.any(axis=1)][:RANDOM_GROUPS]], axis=0)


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
