"""The free part of a backtest: where, if anywhere, the two versions first differ on each run."""

import re
from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

from langgraph_multiverse.backtest.versions import Version
from langgraph_multiverse.errors import ReplayError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.records.backtest import GraphChange
from langgraph_multiverse.records.origin import Difference
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.sync_async import Work

_PLACE = re.compile(r" at step \d+( and \d+ more)?")


class Fork(NamedTuple):
    """The run that a version rolls out, and the step from which it does."""

    run: Run
    step: int


class ChangedRun(NamedTuple):
    """A run on which the versions differ, with the place from which each of them rolls it out."""

    thread_id: str
    difference: Difference
    baseline: Fork
    today: Fork

    @property
    def is_in_a_request(self) -> bool:
        """Whether a request differs. If not, the code itself takes another way, whatever the model answers."""
        return self.difference.kind == "request" and self.baseline.run is not self.today.run


def find_change(run: Run, history: History, baseline: Version | None, today: Version) -> Work[ChangedRun | None]:
    """Where the two versions first differ on a run, or None if they do the same.

    Without a baseline, the record stands for it. It raises if neither version can go through the run.
    """
    old = run
    if baseline:
        try:
            old, history = (yield from baseline.rebase(run, history)), baseline.engine.history
        except ReplayError as error:
            new = yield from today.rebase(run, history)
            return _on_one_run(run, new, (yield from baseline.follows_until(new)), "The baseline", error)
    try:
        new = yield from today.rebase(old, history)
    except ReplayError as error:
        return _on_one_run(run, old, (yield from today.follows_until(old)) if baseline else 0, "Today's graph", error)
    own = new.differences[: len(new.differences) - len(old.differences)]
    # Other nodes, or another update on the way, matter only if they reach a request or the end.
    telling = [each for each in own if each.kind != "steps" and not (each.kind == "state" and each.steps)]
    for then, now in zip_longest(old.calls, new.calls):
        if not (then and now and then.request_hash == now.request_hash):
            forks = Fork(old, then.step if then else len(old.steps)), Fork(new, now.step if now else len(new.steps))
            there = (each for each in telling if forks[1].step in each.steps)
            unnamed = Difference(kind="request", summary="The calls differ.")
            return ChangedRun(run.thread_id, next(there, next(iter(telling), unnamed)), *forks)
    ends = Fork(old, len(old.steps)), Fork(new, len(new.steps))
    return ChangedRun(run.thread_id, telling[0], *ends) if telling else None


def _on_one_run(run: Run, shared: Run, step: int, who: str, error: ReplayError) -> ChangedRun:
    """One version makes a call that the record cannot answer, so both go on from the other's run."""
    difference = Difference(kind="lacking", summary=f"{who} makes a call that is not on record.", detail=str(error))
    return ChangedRun(run.thread_id, difference, Fork(shared, step), Fork(shared, step))


def grouped(changed_runs: Iterable[ChangedRun]) -> tuple[GraphChange, ...]:
    """The distinct changes, each with the runs that reach it. The one with the most comes first."""
    groups: dict[str, list[ChangedRun]] = {}
    for changed_run in changed_runs:
        # A final state quotes each run's own text.
        summary = _PLACE.sub("", changed_run.difference.summary)
        groups.setdefault(summary.partition(":")[0] if changed_run.difference.kind == "state" else summary, []).append(
            changed_run
        )
    changes = (
        GraphChange(summary=summary, detail=own[0].difference.detail, thread_ids=tuple(each.thread_id for each in own))
        for summary, own in groups.items()
    )
    return tuple(sorted(changes, key=lambda change: -len(change.thread_ids)))
