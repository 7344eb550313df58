"""Analysing a run that today's code no longer replays, by way of its rebase."""

from collections.abc import Iterable
from typing import TypeVar

from langgraph_multiverse.advice import Advice
from langgraph_multiverse.errors import ReplayError, UsageError
from langgraph_multiverse.history.branches import PolicyLike
from langgraph_multiverse.importing.rebase import rebase_outdated
from langgraph_multiverse.records.analysis import Analysis
from langgraph_multiverse.records.origin import in_short
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.withholding import Withholder

A = TypeVar("A", bound=Analysis)

_NAMED = 3
"""How many rebased runs a summary names."""


def rebased(engine: Engine, run: Run, policy: PolicyLike, outdated: ReplayError) -> Work[Run]:
    """The rebase of a run that does not replay.

    `outdated` is what the run's own replay raised. It stands for a branch's replay, which cannot be rebased.
    """
    if run.branch_id:
        raise outdated
    return (yield from rebase_outdated(engine, run, policy))


def require_same_numbers(original: Run, current: Run, what: str) -> None:
    """Raise unless a rebase numbers its steps and calls as the original does.

    `what` names steps or calls of the original by number, and must not come to mean others.
    """
    then, now = ([(step.path, len(step.calls)) for step in run.steps] for run in (original, current))
    if then != now:
        raise UsageError(
            f"Today's code numbers the steps of run {original.thread_id!r} differently, so {what} would mean other "
            f"steps. Aim at its rebase, {current.thread_id!r}."
        )


def saying_what_differs(result: A, runs: Iterable[Run]) -> A:
    """The result, with each of these runs that is a rebase named in it.

    A verdict on a rebased run is one on today's code with the old answers, which its summary has to say.
    """
    found = [run for run in runs if run.rebased_from]
    told = [
        f" Run {run.rebased_from!r} was rebased onto today's code as {run.thread_id!r}, with the answers that the old "
        f"code got. {Withholder()(in_short(run.differences))}"
        for run in found[:_NAMED]
    ]
    told += [f" {len(found) - _NAMED} more runs were rebased."] if found[_NAMED:] else []
    originals = {run.thread_id: run.rebased_from for run in found}
    return (
        result.model_copy(update={"summary": Advice(result.summary, *told), "rebased": originals}) if told else result
    )
