"""Work that ran side by side in one step finishes in the recorded order.

A served call answers at once, so code that takes results as they come would see them in an order that is chance. The
journal has the order in which a step's calls, `@task`s and subgraphs ended. Each waits for the one before it.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from langgraph.types import Command

from langgraph_multiverse.journal.entries import CallEntry, StepEnd, call_label
from langgraph_multiverse.journal.merkle import exact_update
from langgraph_multiverse.journal.tree import RunTree, TreeStep
from langgraph_multiverse.sync_async import Work, sleep
from langgraph_multiverse.values.hashing import digest

_PATIENCE = 2.0
"""Seconds to wait for work that may never come, if the code has changed. A loaded machine starts a thread in less."""

_PATIENCE_OFF_RECORD = 0.05
"""The same once the replay has left the record, where the other call may be live, and any order is a true one."""

_SHORTEST_LEAD, _LONGEST_LEAD = 0.005, 0.03
"""Seconds for a result to reach the code that waits for it: one to six of Python's switches between threads."""

Key = tuple[str, str]
"""A step's address, and the label of one of its calls or "" for the step itself."""


class _Finish(NamedTuple):
    key: Key
    began: float
    ended: float


class _Predecessor(NamedTuple):
    """What ended just before a piece of work: how long before, whether they overlapped, and in which step."""

    key: Key
    gap: float
    overlapped: bool
    group: str


class FinishingOrder:
    """What has finished in one replay, and what each piece of work has to wait for."""

    def __init__(self, base: RunTree, has_diverged: Callable[[], bool]) -> None:
        if "finishing_order" not in base.notes:
            base.notes["finishing_order"] = dict(_predecessors(base))
        self._before: dict[Key, _Predecessor] = base.notes["finishing_order"]
        self._has_diverged = has_diverged
        self._finished: dict[Key, float] = {}
        self._given_up: set[str] = set()
        self._commands: dict[str, Command[Any]] = {}

    def note(self, tree: RunTree, entry: CallEntry | StepEnd) -> None:
        """Note that a call or a step has ended in the replay, whose record is `tree`."""
        if self._before and (step := _step_of(tree, entry)):
            self._finished[_key(step, entry)] = time.perf_counter()

    def has_finished(self, key: Key) -> bool:
        return key in self._finished

    def wait(self, key: Key, began: float) -> Work[None]:
        """Wait until it is the turn of this work, which `began` at that `perf_counter` in the replay."""
        before = self._before.get(key)
        if before is None or (self._has_diverged() and not before.overlapped):
            return
        if not (yield from self.until(before.group, lambda: self.has_finished(before.key))):
            return
        if before.overlapped or self._finished[before.key] > began:
            lead = min(max(before.gap, _SHORTEST_LEAD), _LONGEST_LEAD)
            yield from sleep(max(0.0, self._finished[before.key] + lead - time.perf_counter()))

    def prevailing(self, recorded: TreeStep, own: Command[Any]) -> Work[Command[Any]]:
        """The command for its parent graph that a step is to raise, if it came to its `own`.

        Of several that parallel steps raise, LangGraph obeys whichever a set yields first. So they all raise that of
        the step which it obeyed in the base run.
        """
        self._commands[recorded.address] = own
        winner = _obeyed(recorded)
        if winner and (yield from self.until(recorded.address, lambda: winner.address in self._commands)):
            return self._commands[winner.address]
        return own

    def until(self, step: str, has_happened: Callable[[], bool]) -> Work[bool]:
        """Wait for something. False if it did not happen in time, after which this step waits for nothing more."""
        start = time.perf_counter()
        while not has_happened():
            patience = _PATIENCE_OFF_RECORD if self._has_diverged() else _PATIENCE
            if step in self._given_up or time.perf_counter() - start > patience:
                self._given_up.add(step)
                return False
            yield from sleep(0.002)
        return True


def _obeyed(step: TreeStep) -> TreeStep | None:
    """Of the parallel steps that raised a command for the parent graph, the one whose command took effect."""
    layer = step.scope.layers.get(step.scope.number_of(step.start.superstep), {})
    rivals = [attempts[-1] for attempts in layer.values() if attempts and attempts[-1].end and attempts[-1].end.raised]
    if len(rivals) < 2 or step.outer is None:
        return None
    return next((rival for rival in rivals if _command_hash(rival) == _command_hash(step.outer)), None)


def _command_hash(step: TreeStep) -> str | None:
    """The hash of a step's command, less the graph that it names, which LangGraph rewrites on the way up."""
    command = exact_update(step.end) if step.end else None
    return digest([command.update, command.goto]) if isinstance(command, Command) else None


def _predecessors(tree: RunTree) -> Iterator[tuple[Key, _Predecessor]]:
    """For each call, task and subgraph of a run, what ended just before it within the same step."""
    latest: dict[tuple[bytes, TreeStep], _Finish] = {}
    for entry in tree.entries:
        if not isinstance(entry, CallEntry | StepEnd) or (step := _step_of(tree, entry)) is None:
            continue
        if (watcher := _watcher(step, entry)) is None:
            continue
        began = entry.time if isinstance(entry, CallEntry) else step.start.time
        finish = _Finish(_key(step, entry), began, began + entry.duration)
        if last := latest.get((entry.turn, watcher)):
            yield finish.key, _Predecessor(last.key, finish.ended - last.ended, last.ended > began, watcher.address)
        latest[entry.turn, watcher] = finish


def _watcher(step: TreeStep, entry: CallEntry | StepEnd) -> TreeStep | None:
    """The step whose code can tell when this ended. LangGraph itself takes parallel nodes in a fixed order."""
    if isinstance(entry, CallEntry):
        return None if entry.inside or "unfinished" in (entry.extra or {}) else step
    # One that fails waits for the steps beside it, which its error would cancel.
    if step.outer is None or entry.status in ("stopped", "failed") or "/" in step.start.scope:
        return None
    ends_subgraph = len(step.outer.scopes) + len(step.outer.calls) > 1 and _is_last(step)
    # A `@task` has the superstep of the step that called it.
    is_called = bool(step.start.indices) and step.start.superstep == step.outer.start.superstep
    return step.outer if is_called or ends_subgraph else None


def _is_last(step: TreeStep) -> bool:
    return step.scope.number_of(step.start.superstep) == step.scope.depth


def _step_of(tree: RunTree, entry: CallEntry | StepEnd) -> TreeStep | None:
    try:
        return tree.step_of(entry.turn, entry.step if isinstance(entry, CallEntry) else entry.id)
    except KeyError:
        return None


def _key(step: TreeStep, entry: CallEntry | StepEnd) -> Key:
    return step.address, call_label(entry.name, entry.request_hash, entry.nth) if isinstance(entry, CallEntry) else ""
