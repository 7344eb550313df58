"""What rollouts say about a run's success curve.

The curve gives, for each fork j of a run with n decisions, P(pass | the decisions before j are kept). It is
modelled as a Markov chain over a grid of rates, walked from the end of the run to its start, under a mixture
of shapes: one sharp drop, a few drops, or a decline at one of several speeds.
Inference is exact, and linear in n.

A rollout that repeats the run's next decisions is a rollout of a later fork too. So each is counted once, at
the decision where it departed from the run, and as a repeat at each decision before that.
"""

from functools import lru_cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

Floats: TypeAlias = NDArray[np.float64]

RATES = np.linspace(0, 1, 21)
"""The pass rates that a curve may take."""
_CELL = float(RATES[1])
_NEVER = 0.004
"""No rate is taken to be nearer to 0 or 1 than this, so that one odd rollout cannot rule a curve out."""
SEVERAL, FALLS, FALL = 0.3, 2.0, 0.2
"""The prior weight of a curve with several drops, how many it has beside its last, and their mean size."""
# Transition tables are indexed [rate after the decision, rate before it].
_AFTER, _BEFORE = np.meshgrid(RATES, RATES, indexing="ij")
_DROP = _BEFORE - _AFTER
_LEVELS = np.rint(_DROP / _CELL)
_REPEATS = np.array([0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.96, 0.995])
"""The chances with which a redone decision may come out as it did."""
# The end of a failed run fails, unless the verifier is noisy.
_END = np.where(RATES == 0, 0.97, 0.03 * 0.3 * 0.7 ** (np.arange(len(RATES)) - 1.0))


def sample_curves(counts: NDArray[np.int64], size: int, rng: np.random.Generator, flat: float) -> Floats:
    """`size` curves from the posterior, one a row.

    `counts` has a row (repeats, passes, fails) for each decision, and a last one for rollouts that repeated
    them all. `flat` is the prior weight of a run that no redo can save.
    """
    n = len(counts) - 1
    weights, moves = _shapes(n, flat)
    visited = counts[:n][counts[:n].sum(axis=1) > 0]
    steady = round(4 * float((visited[:, 0] > 0).mean()) + 0.49) / 4 if len(visited) else 0.0
    end = np.clip(RATES, _NEVER, 1 - _NEVER)
    belief = np.outer(weights, _END * _scaled(counts[n, 1] * np.log(end) + counts[n, 2] * np.log1p(-end)))
    joints = []
    for j in reversed(range(n)):
        joint = belief[:, :, None] * moves[j] * _likelihood(*counts[j].tolist(), steady)
        belief = joint.sum(axis=1)
        belief /= belief.sum()
        joints.append(joint)
    shape, level = np.divmod(rng.choice(belief.size, size, p=belief.ravel()), len(RATES))
    levels = [level]
    for joint in reversed(joints):
        cumulative = joint.cumsum(axis=1)[shape, :, level]
        level = (cumulative < rng.random((size, 1)) * cumulative[:, -1:]).sum(axis=1)
        levels.append(level)
    return np.asarray(RATES[np.stack(levels, axis=1)])


@lru_cache(maxsize=4)
def _shapes(n: int, flat: float) -> tuple[Floats, Floats]:
    """Each shape's prior weight, and its transition table at each decision."""
    # With this chance of happening at each decision, if it has not yet, an event is equally likely at all.
    hazard = (1 / (np.arange(n) + 1.02))[:, None, None]
    ended, low = _AFTER == 0, _AFTER < 0.16
    sharp = _rows((_DROP > 0.14) * np.minimum(_BEFORE / 0.38, 1) ** 2)
    # What is left after the sharp drop: a small chance that a later step mends it.
    recovery = _rows(((_LEVELS > 0) & (_LEVELS <= 3)) * 0.6**_LEVELS) * ended
    wobble = (abs(_LEVELS) == 1) * ~ended * np.where(_LEVELS > 0, 0.15, 1.0) * _AFTER
    surprise = _rows(np.ones_like(_DROP)) * np.where(low, 0.02, 0.15)
    # In a longer run the steps of a decline are smaller, so less caution keeps them from passing for a drop.
    gradual = 0.035 * min(10 / n, 1)
    shapes = [
        (flat, np.broadcast_to(surprise / n / 4, (n, *_DROP.shape))),
        (
            (1 - 4 * gradual - SEVERAL) * (1 - flat),
            hazard * low * sharp + (0.9 * recovery + 2 * wobble + 0.3 * surprise) / (n + 2),
        ),
    ]
    # Real conversations lose their chance in a few steps of any size, and now and then regain some.
    falls, rises = _rows((_DROP > 0.04) * np.exp(-_DROP / FALL)), _rows((_DROP < -0.04) * np.exp(_DROP / 0.08))
    several = np.where(ended, hazard * falls, (FALLS * falls + 1.5 * rises * (_AFTER > 0.1)) / (n + 4))
    shapes.append((SEVERAL * (1 - flat), several))
    for speed, start in ((8 / n, 1.0), (20 / n, 1.0), (max(32 / n, 1.5), hazard), (max(16 / n, 3.5), hazard)):
        mean = min(speed, 6) * (1.001 - _AFTER**3)
        poisson = np.exp(_LEVELS * np.log(mean) - mean - gammaln(np.maximum(_LEVELS, 0) + 1)) * (_LEVELS > 0)
        decline = np.where(ended & (start is hazard), hazard * _rows(poisson), poisson)
        shapes.append((gradual * (1 - flat), decline + surprise / n))
    moves = np.stack([table for _, table in shapes], axis=1) + 1e-9
    moves += np.eye(len(RATES)) * np.maximum(1 - moves.sum(axis=-1, keepdims=True), 1e-3)
    return np.array([weight for weight, _ in shapes]), _rows(moves)


@lru_cache(maxsize=4096)
def _likelihood(repeats: int, passes: int, fails: int, steady: float) -> Floats:
    """The likelihood of one decision's counts, for each pair of rates after and before it.

    `steady` is the share of decisions that were seen to repeat.
    """
    prior, repeat, passing, failing = _departures(steady)
    return np.asarray((prior * _scaled(repeats * repeat + passes * passing + fails * failing)).sum(axis=(0, 1)))


@lru_cache(maxsize=8)
def _departures(steady: float) -> tuple[Floats, Floats, Floats, Floats]:
    """The ways in which a decision can link two rates: before = repeat * after + (1 - repeat) * departed."""
    repeat = (_REPEATS if steady else _REPEATS[:1])[:, None, None, None]
    # The grid is coarse, so a decision that seldom departs may lead anywhere when it does.
    slack = np.array([-0.4, 0, 0.4])[:, None, None] * _CELL
    departed = (_BEFORE + slack * (repeat > 0) - repeat * _AFTER) / (1 - repeat)
    overshoot = np.maximum(departed - 1, -departed) * (1 - repeat)
    weight = np.where(repeat == 0, 1.02 - steady, np.where(repeat > 0.95, 0.35, 0.03) * steady)
    prior = weight * (overshoot < 0.6 * _CELL)
    departed = np.clip(departed, _NEVER, 1 - _NEVER)
    stay = np.log(np.maximum(repeat, 1e-4)) + 0 * departed
    leave = np.log1p(-repeat)
    return prior / prior.sum(axis=(0, 1)), stay, leave + np.log(departed), leave + np.log1p(-departed)


def _scaled(logs: Floats) -> Floats:
    """Log likelihoods as likelihoods, of which the largest is 1."""
    return np.asarray(np.exp(np.maximum(logs - logs.max(), -200)))


def _rows(table: NDArray[np.generic]) -> Floats:
    """The table with each row scaled to add up to 1."""
    floats = table.astype(np.float64)
    return np.asarray(floats / np.maximum(floats.sum(axis=-1, keepdims=True), 1e-300))
