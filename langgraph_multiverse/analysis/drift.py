"""How a run's chance of success, and its health, changed from step to step."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from scipy.optimize import isotonic_regression

from langgraph_multiverse.analysis.decision_points import DecisionPoints
from langgraph_multiverse.analysis.options import DRIFT_REPEATS, whole_number
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget, Rollouts
from langgraph_multiverse.analysis.stats.statistics import entropy
from langgraph_multiverse.analysis.verifier import Verifier
from langgraph_multiverse.errors import MultiverseError, UsageError
from langgraph_multiverse.records.analysis import Drift, DriftPoint, Point
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.sync_async import Work

UNLIKELY = 0.2
"""A run whose best chance of success is below this was never likely to pass."""
DECAY = 0.2
"""How far below its best so far health must stay to have decayed."""
FEWEST = 4
"""Rollouts at each point, below which there is no verdict."""


def drift(
    rollouts: Rollouts, run: Run, *, state_scorer: Callable[..., Any] | None = None, repeats: int = DRIFT_REPEATS
) -> Work[Drift]:
    """Measure the run's chance of success before each decision, and store the result."""
    whole_number("repeats", repeats, FEWEST)
    base = yield from rollouts.check(run)
    decision_points = DecisionPoints(rollouts, run)
    health: Sequence[float | None] = [None] * len(decision_points.arms)
    if state_scorer is not None:
        scorer = Verifier(
            state_scorer, rollouts.options.reference_outputs, role="state_scorer", assistant=rollouts.engine.assistant
        )
        health = yield from _health(rollouts, run, [arm.step for arm in decision_points.arms], scorer)
    with suppress(OutOfBudget):
        # In rounds, so that a short budget leaves every point with some rollouts.
        while not base.need and (
            short := [j for j, p in enumerate(decision_points.points()) if p.tally.total < repeats]
        ):
            rollouts.phase = f"rolling out from {len(short)} of {len(decision_points.arms)} points"
            yield from decision_points.draw(short)
    points = [
        DriftPoint(**dict(point), entropy=entropy(point.success.value), health=score)
        for point, score in zip(decision_points.points(), health, strict=True)
    ]
    found = _findings(points, bool(base.passed), (base.need,) if base.need else rollouts.needs)
    measured = tuple(point for point in points if point.tally.total or point.health is not None)
    result = Drift(thread_id=run.thread_id, passed=bool(base.passed), points=measured, **(rollouts.findings() | found))
    return (yield from rollouts.publish("drift", result))


def _findings(points: list[DriftPoint], passed: bool, needs: tuple[str, ...]) -> dict[str, Any]:
    """The fields of `Drift` that the curve gives. A verdict must hold however undecided rollouts would have ended."""
    decayed = _decayed([point.health for point in points])
    found: dict[str, Any] = {"needs": needs, "decay_at": decayed and points[decayed - 1].step}
    thin = min(point.tally.total for point in points) < FEWEST
    readings = set() if thin else {_lost(points, undecided_pass) for undecided_pass in (True, False)}
    if thin or (len(readings) > 1 and not passed):
        return found | {"verdict": "inconclusive", "summary": "The curve is too uncertain to read. " + needs[0]}
    if passed:
        return found | {
            "verdict": "held",
            "summary": f"The run passed. Its chance at the start was {points[0].success}.",
        }
    if (lost := readings.pop()) == 0:
        summary = f"The run was never likely to pass: its chance at the start was {points[0].success}."
        return found | {"verdict": "never_likely", "summary": summary}
    last = points[lost - 1]
    summary = f"The run was lost at step {last.step} ({last.node}), where its chance was still {last.success}."
    if silent := decayed is not None and decayed < lost:
        summary += f" Its health had decayed silently since step {found['decay_at']}."
    return found | {"verdict": "lost", "summary": summary, "lost_at": last.step, "silent_decay": silent}


def _lost(points: Sequence[Point], undecided_pass: bool) -> int:
    """The point from which success stays under half of its best; 0 if its best is unlikely."""
    rates = [(p.tally.passes + undecided_pass * p.tally.undecided) / p.tally.total for p in points]
    weights = [point.tally.total for point in points]
    # A run can gain before it loses, so the falling curve is fitted from the best stretch on.
    start = max(range(len(rates)), key=lambda j: sum(rates[j : j + 2]))
    fitted = isotonic_regression(rates[start:], weights=weights[start:], increasing=False).x
    if fitted[0] < UNLIKELY:
        return 0
    return min(start + int((fitted >= fitted[0] / 2).sum()), len(points) - 1)


def _decayed(health: Sequence[float | None]) -> int | None:
    """The point from which health stays well below its best so far."""
    scores = [score for score in health if score is not None]
    return next((j for j in range(1, len(scores)) if max(scores[j:]) <= max(scores[:j]) - DECAY + 1e-9), None)


def _health(rollouts: Rollouts, run: Run, steps: list[int], scorer: Verifier) -> Work[list[float]]:
    """What the scorer makes of the run's state before each of these steps."""
    scores = []
    for step in steps:
        # With no live call allowed, a rollout stops at its fork point, with the state that the run had there.
        try:
            score = partial(scorer.score, meter=rollouts.meter)
            policy = ReplayPolicy(max_model_calls=0)
            scores.append((yield from rollouts.runner(run).inspected_rollout(score, at=step, policy=policy)))
        except MultiverseError:
            raise
        except Exception as error:
            raise UsageError(
                f"state_scorer raised {type(error).__name__} on the state before step {step}: {error}. "
                "It is given unfinished states too."
            ) from error
    return scores
