"""Serving, in a resume, the calls that had finished before the run was cut off."""

import re
from typing import Any

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.compat.graphs import subgraph_number
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.journal.failures import failure_hash, failure_hashes
from langgraph_multiverse.journal.requests import plain_request
from langgraph_multiverse.journal.tree import TreeCall, TreeStep
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.calls import effect_matching
from langgraph_multiverse.replay.calls.effect_matching import Gap
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.recorded import Recorded
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.state.matcher import CallMatcher
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import canonical, plain

_CHANCE = re.compile(r"[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12}|\d\d:\d\d:\d\d\.\d{3,}|\b1\d{9}\.\d{3,}")
"""A uuid, or a time so exact that only a clock gives it."""


class LeftoverMatcher(CallMatcher):
    """Matches steps and calls with those that no checkpoint holds, by their task."""

    def __init__(self, base_run: BaseRun, fork_point: ForkPoint, last_saved: int) -> None:
        super().__init__(base_run, fork_point)
        self._tasks: dict[tuple[Any, ...], list[TreeStep]] = {}
        for layer in base_run.tree.turns[-1].root.ordered_layers():
            for attempt in (step for attempts in layer for step in attempts if step.start.superstep > last_saved):
                for step in attempt.walk():
                    self._tasks.setdefault(_task(step), []).extend([step, *reversed(step.leftovers)])

    def counterpart(self, step: TreeStep) -> TreeStep | None:
        """The earlier attempt at the same task that drew the most times and ids, so that they are drawn again."""
        return max(self._tasks.get(_task(step), ()), key=lambda earlier: len(earlier.draws), default=None)

    def calls_of(self, step: TreeStep, label: str) -> list[TreeCall]:
        """The call with this label, in each earlier attempt at the step's task."""
        return [call for earlier in self._tasks.get(_task(step), ()) for call in earlier.calls if call.label == label]

    def find(self, frame: CallFrame, step: TreeStep, hint: TreeCall | None) -> TreeCall | None:
        calls = self.calls_of(step, frame.label)
        # Of several failures, only the latest says whether the node still catches it.
        return next(filter(_has_result, calls), None) or next(filter(_is_finished, calls[:1]), None)


class Leftovers(Responder):
    """Serves a finished call, and ends the resume where a tool might be about to do the same thing twice."""

    def __init__(self) -> None:
        self._recorded = Recorded()

    def match(self, call: PendingCall) -> None:
        """Find the finished call that this one repeats, even if a new time or id has changed its request."""
        with call.replay.lock:
            call.recorded = call.running.lookup(call.frame, call.hint) or _with_other_request(call)
            if call.recorded and call.frame.withheld:
                call.recorded = _with_same_data(call, call.recorded)

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if call.recorded is None:
            return None
        if isinstance(call, ToolCall):
            return Response((yield from self._recorded.serve_tool(call, call.recorded)))
        return Response((yield from call.serve(call.recorded)))


def _with_other_request(call: PendingCall) -> TreeCall | None:
    """The finished call in this one's position, if their requests differ only by chance. Otherwise a tool is blocked.

    The node's own code runs again, and may put a new time or id in a request that it has made already.
    """
    frame, hint, matcher = call.frame, call.hint, call.replay.matcher
    assert isinstance(matcher, LeftoverMatcher)
    if matcher.calls_of(call.running.step, frame.label) or hint is None or hint in matcher.used:
        return None
    if not _is_finished(hint) or not _has_no_lost_calls(hint):
        return None
    then, now = plain_request(hint.entry), plain_request(hint.entry._replace(request=frame.request))
    if _CHANCE.sub("", str(canonical(then))) == _CHANCE.sub("", str(canonical(now))):
        frame.take_request_of(hint.entry)
        matcher.use(hint)
        return hint
    if isinstance(call, ToolCall):
        call.replay.block(call.name, error_messages.resumed_otherwise(call.where, call.name, now, then))
    return None


def _with_same_data(call: PendingCall, found: TreeCall) -> TreeCall:
    """The finished call that an effect with withheld arguments repeats. It is blocked if their data differs.

    An effect's key or client may differ after a restart. What comes from the run's data may not.
    """
    found, gap, name = effect_matching.closest(call.running, call.frame, found, in_its_step=True, among=_is_finished)
    if gap is Gap.DATA:
        arguments, why = plain(call.details.arguments), f"whose `{name}` is not the recorded call's"
        call.replay.block(call.name, error_messages.resumed_otherwise(call.where, call.name, arguments, arguments, why))
    effect_matching.take_marks(call.frame, found)
    return found


def _has_result(call: TreeCall) -> bool:
    return not call.entry.error and "questions" not in (call.entry.extra or {})


def _is_finished(call: TreeCall) -> bool:
    """Whether a resume serves this call: it has a result, or an error that the node caught and went on from."""
    if not call.entry.error or "unfinished" in (call.entry.extra or {}):
        return _has_result(call)
    later = {other for other in call.step.calls if other.entry.id > call.entry.id} - set(call.nested_calls())
    if call.entry.kind in ("model", "retriever") and not any(map(_has_result, later)):
        return False  # Asking again does no harm, and nothing has been built on the failure.
    outermost, failure = call.step, failure_hash(call.entry.error)
    while outermost.outer:
        outermost = outermost.outer
    if outermost.end is None or outermost.status != "failed" or failure not in failure_hashes(outermost.end.error):
        return True
    # The node failed with this error. If it had tried again, that was the last try's.
    return any(other.entry.error and failure_hash(other.entry.error) == failure for other in later)


def _has_no_lost_calls(call: TreeCall) -> bool:
    """Whether no call that began before it in its step can have been under way at the crash, and so left no entry."""
    steps = [step for top in call.step.turn.root.walk() for step in (top, *top.leftovers)]
    entries: list[Any] = [entry for step in steps for entry in (step.start, *(each.entry for each in step.calls))]
    known = {entry.id for entry in entries if entry.turn == call.entry.turn}
    return known.issuperset(range(call.step.start.id, call.entry.id))


def _task(step: TreeStep) -> tuple[Any, ...]:
    """What identifies a step's task in each attempt.

    An address does not: a resumed subgraph counts only what runs again.
    """
    start = step.start
    call, _, invocation = start.scope.rpartition("/")
    if start.ns and not call:
        invocation = str(subgraph_number(start.ns))
    return step.outer and _task(step.outer), call, invocation, start.superstep, start.node, tuple(start.indices)
