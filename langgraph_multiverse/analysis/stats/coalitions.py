"""Shapley values from the tallies of coalitions. It sees only numbers, and runs nothing."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy.special import ndtri, stdtrit

from langgraph_multiverse.analysis.stats.statistics import ALPHA
from langgraph_multiverse.records.analysis import Estimate, Tally

Coalition = frozenset[int]
"""The numbers of the players that are kept."""
Design = dict[Coalition, dict[int, float]]
"""One unbiased estimate of all the values: the weight of each coalition's worth in each player's value."""


def every(n: int) -> list[Coalition]:
    """All coalitions of n players, smallest first."""
    return [frozenset(members) for size in range(n + 1) for members in combinations(range(n), size)]


def exact(n: int) -> Design:
    """The design that weighs every coalition as Shapley's formula does."""

    def weight(kept: Coalition, player: int) -> float:
        inside = player in kept
        return (1 if inside else -1) / (n * math.comb(n - 1, len(kept) - inside))

    return {kept: {player: weight(kept, player) for player in range(n)} for kept in every(n)}


def antithetic(order: Sequence[int]) -> Design:
    """The design of one permutation and its reverse, whose errors tend to cancel."""
    design: Design = {}
    for players in (order, order[::-1]):
        for place, player in enumerate(players):
            for size, weight in ((place, -0.5), (place + 1, 0.5)):
                weights = design.setdefault(frozenset(players[:size]), {})
                weights[player] = weights.get(player, 0.0) + weight
    return design


def estimate(
    n: int, designs: Sequence[Design], tallies: Mapping[Coalition, Tally], alpha: float = ALPHA
) -> tuple[list[Estimate], float]:
    """Each player's value, and the most that the undecided rollouts could move one.

    An interval has two sources of error: which permutations were drawn, and the rollouts of each coalition,
    which the permutations share.
    """
    rows = {kept: row for row, kept in enumerate(tallies)}
    fails, undecided, total = np.array([(t.fails, t.undecided, t.total) for t in tallies.values()]).T
    worth = (fails + undecided / 2) / total
    values, weights = np.zeros((len(designs), n)), np.zeros((len(rows), n))
    for value, design in zip(values, designs, strict=True):
        for kept, players in design.items():
            for player, weight in players.items():
                value[player] += weight * worth[rows[kept]]
                weights[rows[kept], player] += weight / len(designs)
    # A coalition that always came out one way is not thereby certain.
    smoothed = (worth * total + 0.5) / (total + 1)
    spread = ndtri(alpha / 2) ** 2 * (smoothed * (1 - smoothed) / total) @ weights**2
    if len(designs) > 1:
        spread += stdtrit(len(designs) - 1, alpha / 2) ** 2 * values.var(axis=0, ddof=1) / len(designs)
    doubt = (undecided / total / 2) @ abs(weights)
    bounds = zip(values.mean(axis=0).round(12).tolist(), (np.sqrt(spread) + doubt).tolist(), strict=True)
    blames = [Estimate(value=v + 0.0, low=max(-1.0, v - half), high=min(1.0, v + half)) for v, half in bounds]
    return blames, float(2 * doubt.max())
