"""A step under replay, beside the recorded step that it stands for."""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn, TypeVar
from uuid import UUID

from langgraph.config import get_stream_writer
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.types import Interrupt, interrupt

from langgraph_multiverse.capture.frames import CallFrame, Frame, StepFrame
from langgraph_multiverse.capture.recorder import repeatable
from langgraph_multiverse.compat.graphs import skip_subgraphs, subgraph_number
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.dry_run import reaches
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.failures import rebuild
from langgraph_multiverse.journal.merkle import exact_response
from langgraph_multiverse.journal.tree import Scope, TreeCall, TreeStep
from langgraph_multiverse.replay.guard.scope import Action, Stopped
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.sync_async import Work, sleep
from langgraph_multiverse.values.hashing import request_digest

T = TypeVar("T")

_PATIENCE = 5.0
"""Seconds by which a call that timed out outlasts its recorded time: enough for a loaded machine to time out again."""

_READINGS = ("time", "clock")
"""The kinds of draw that read a clock."""


class NodeStopped(Stopped):
    """Leaves a node's code just before it reaches outside."""


class StepReplay:
    """A step that is running in a replay. `step` is its own record, and `recorded` the base run's at its address.

    Each of its calls is paired with the record twice. `stands_for` gives the call in the same position, the hint,
    before the request is final: interventions aim by it, and errors show it. `lookup` gives the call with the same
    request, which `serve` then answers with. Serving a call also copies the calls and subgraphs inside it to this
    replay's record, so that an unchanged replay has the base run's hash without running them.
    """

    def __init__(
        self, replay: ReplayState, frame: StepFrame, step: TreeStep, on_served: Callable[[CallEntry], None]
    ) -> None:
        self._on_served = on_served
        self.replay = replay
        self.frame = frame
        self.step = step
        self.recorded = replay.matcher.counterpart(step)
        self.is_kept = replay.plan.fork_point.keeps(step.address)
        self.on_record = True
        """Whether all its calls so far are as recorded."""
        self.payload_patched = False
        self.stopped_before: str | None = None
        """The side effect of its own that the guard stopped."""
        self._claimed: set[TreeCall] = set()
        self._drawn: dict[tuple[str, str], int] = {}
        calls = self.recorded.calls if self.recorded else ()
        self._unfinished = [c for c in calls if "unfinished" in (c.entry.extra or {}) and not c.entry.inside]
        self._served_until = 0.0
        """When the latest of the calls that it has been served ended, in the base run."""
        self.intercepted: set[UUID] = set()
        """The runs of the tools that a hook has taken over, so that their own code cannot run unasked."""
        if step.leftovers and self.recorded:
            # It ran already, but a sibling's failure ended the turn before its writes were saved.
            replay.matcher.release(self.recorded.calls)

    @property
    def has_called(self) -> bool:
        """Whether it has begun any call."""
        return bool(self._claimed or self.step.calls)

    @property
    def may_go_live(self) -> bool:
        """Whether the policy lets the node's own code reach outside."""
        path = self.step.path
        return any(name in self.replay.policy.live_nodes for name in (*path, "/".join(path)))

    def note_stop(self, action: Action) -> None:
        """Note that the guard has stopped the node's own code. The first action that it stopped stands."""
        self.stopped_before = self.stopped_before or str(action)

    def intercept(self, run_id: UUID) -> None:
        """Note that a hook has taken over the tool call with this run id."""
        self.intercepted.add(run_id)

    def note_patch(self, changes: dict[str, Any], *, in_payload: bool) -> None:
        """Put on record the fields that interventions changed before this step, in the state or in its `Send`."""
        self.frame.patch = self.step.patch = changes or None
        if in_payload:
            self.payload_patched = True
            self.leave_record()

    def cut_off(self) -> None:
        """End the step where the base run's was ended from outside, with the calls that that one had made."""
        self.frame.is_cut_off = True
        if self.recorded:
            self.repeat(self.recorded, "", "")

    def wait_to_end(self) -> Work[None]:
        """Wait until what ended before this step in the record has ended."""
        if self.step.outer and self.replay.plan.isolated:
            yield from self.replay.order.wait((self.step.address, ""), self.frame.began)

    def wait_to_answer(self, frame: CallFrame, recorded: TreeCall) -> Work[None]:
        """Wait until a call's turn in the recorded order has come, and those that ran beside it have begun."""
        entry, replay = recorded.entry, self.replay
        if recorded.step is not self.recorded or len(recorded.step.calls) + len(recorded.step.scopes) == 1:
            return
        if not replay.plan.isolated or entry.inside or "unfinished" in (entry.extra or {}):
            return
        # An error or a question keeps a pool from starting the other calls.
        asks = "questions" in (entry.extra or {})
        others = recorded.step.calls if asks or entry.error else self._unfinished
        begun = [
            call
            for call in others
            if not call.entry.inside
            and (call.entry.time < entry.time + entry.duration or (asks and call.entry.tool_call_id))
        ]
        if begun:
            yield from replay.order.until(self.step.address, lambda: replay.matcher.used.issuperset(begun))
        yield from replay.order.wait((self.step.address, recorded.label), frame.began)

    def cancel_if_never_begun(self, frame: CallFrame) -> Work[None]:
        """Raise for a tool that is not on record because the question of one beside it kept it from starting."""
        replay, recorded = self.replay, self.recorded
        if replay.diverged or recorded is None or not frame.tool_call_id or not replay.plan.isolated:
            return
        asked = next((c for c in recorded.calls if c.entry.tool_call_id and "questions" in (c.entry.extra or {})), None)
        key = self.step.address, asked.label if asked else ""
        if asked and (yield from replay.order.until(self.step.address, lambda: replay.order.has_finished(key))):
            raise GraphBubbleUp

    def stands_for(
        self, kind: str, name: str | None, inside: str, fits: Callable[[CallEntry], bool]
    ) -> TreeCall | None:
        """The recorded call in this one's position, whether or not its request is the same."""
        if self.stopped_before:
            raise NodeStopped  # Its code swallowed the first one, so whatever it asks now is beside the point.
        if self.recorded is None:
            return None
        with self.replay.lock:
            candidates = [
                call
                for call in self.recorded.calls
                if call not in self._claimed
                and (call.entry.kind, call.entry.inside) == (kind, inside)
                and name in (None, call.entry.name)
            ]
            if not candidates:
                return None
            chosen = (
                candidates[0] if len(candidates) == 1 else next((c for c in candidates if fits(c.entry)), candidates[0])
            )
            self._claimed.add(chosen)
            return chosen

    def position(self, kind: str, name: str, inside: str, request: dict[str, Any]) -> tuple[Location, TreeCall | None]:
        """Where a tool's or an effect's call stands, and the recorded call that stands there. It has no frame yet."""
        hint = self.stands_for(kind, name, inside, lambda entry: entry.request_hash == request_digest(request))
        return self.replay.location(self.step, "call", kind, hint), hint

    def position_of(self, frame: CallFrame) -> tuple[Location, TreeCall | None]:
        """Where a call that has its frame stands, and the recorded call that stands there."""
        hint = self.stands_for(frame.kind, frame.name, frame.inside, lambda e: e.request_hash == frame.request_hash)
        return self.replay.location(self.step, "call", frame.kind, hint), hint

    def lookup(self, frame: CallFrame, hint: TreeCall | None) -> TreeCall | None:
        """The recorded call that answers this one, now marked as used."""
        matcher = self.replay.matcher
        with self.replay.lock:
            found = matcher.find(frame, self.step, hint)
            if found is None and hint and matcher.is_kept(hint) and hint not in matcher.used:
                # What lies before the fork point is history, even if a clock or a code change has altered the request.
                frame.take_request_of(hint.entry)
                found = hint
            if found:
                matcher.use(found)
            return found

    def release(self, call: TreeCall | None) -> None:
        """Let a recorded call that was looked up be served to another."""
        if call:
            self.replay.matcher.release([call])

    def note_other_call(self) -> None:
        """Note that one of its calls is not served, though the replay may yet come out as recorded."""
        self.on_record = False

    def leave_record(self) -> None:
        """Note that this step, and with it the replay, differs from the base run."""
        self.note_other_call()
        self.replay.leave_record()

    def patched(self, frame: CallFrame) -> None:
        """Note that an intervention gave or changed a call's outcome."""
        frame.source, frame.served = "patched", None
        self.leave_record()

    def serve(self, frame: CallFrame, recorded: TreeCall, *, with_inner: bool = True) -> Work[Any]:
        """The recorded outcome, as fresh objects. What happened inside the call is put on this run's record too."""
        entry = recorded.entry
        frame.source = entry.source if self.replay.plan.keeps_sources else "recorded"
        if frame.chunks is None or "partial" not in (entry.extra or {}):  # Its reader gets the chunks first.
            yield from stall(frame, entry)
        frame.served = entry
        if recorded.step is self.recorded:
            self._served_until = max(self._served_until, entry.time + entry.duration)
        self._on_served(entry)
        if self.replay.plan.keeps_sources:
            frame.extra.update(entry.extra or {})
        if recorded.step is not self.recorded:
            self.leave_record()
        if with_inner and (len(recorded.step.calls) > 1 or recorded.step.scopes):
            self.repeat(recorded.step, recorded.label, frame.label)
        if (
            with_inner
            and recorded.step.scopes
            and (numbers := [subgraph_number(ns) for ns in recorded.namespaces() if ns])
        ):
            skip_subgraphs(max(numbers))
        if with_inner and entry.extra:
            for chunk in entry.extra.get("custom", ()):
                get_stream_writer()(chunk.thaw())
            if frame.injected and "changed" in entry.extra:
                frame.injected.apply(entry.extra["changed"].thaw())
        if entry.error:
            raise rebuild(entry.error)
        return exact_response(entry)

    def repeat(self, recorded: TreeStep, label: str, new_label: str) -> None:
        """Record again, without running them, the unused calls and subgraphs inside a call or a whole step."""
        with self.replay.lock:
            self._repeat_within(recorded, self.frame.entry.id, label, new_label, self.step)

    def _repeat_within(
        self, recorded: TreeStep, step_id: int, label: str, new_label: str, own: TreeStep | None
    ) -> None:
        """Copy the entries inside the call `label` of a recorded step, or with "" all, to the step `step_id`."""
        replay, recorder = self.replay, self.frame.recorder
        for call in recorded.calls:
            if call.entry.inside != label or (own and call in replay.matcher.used):
                continue
            replay.matcher.use(call)
            entry = call.entry._replace(
                turn=recorder.turn, id=next(recorder.ids), step=step_id, inside=new_label, run_id=None
            )
            if not replay.plan.keeps_sources:
                entry = entry._replace(source="recorded", extra=repeatable(entry) or None)
            recorder.emit(entry)
            self._on_served(entry)
            self._repeat_within(recorded, step_id, call.label, call.label, own)
        for name, scope in recorded.scopes.items():
            owner, _, number = name.rpartition("/")
            new_name = f"{new_label}/{number}" if new_label else number
            if owner == label and not (own and not label and new_name in own.scopes):
                self._repeat_scope(scope, step_id, new_name)

    def _repeat_scope(self, scope: Scope, enclosing: int, name: str) -> None:
        """Copy the entries of one invocation of a subgraph."""
        recorder = self.frame.recorder
        for step in (step for layer in scope.ordered_layers() for attempts in layer for step in attempts):
            id = next(recorder.ids)
            recorder.emit(step.start._replace(turn=recorder.turn, id=id, enclosing=enclosing, scope=name, run_id=None))
            for draw in step.draws:
                recorder.emit(draw._replace(turn=recorder.turn, step=id))
            self._repeat_within(step, id, "", "", None)
            if step.end:
                recorder.emit(step.end._replace(turn=recorder.turn, id=id))

    def pass_on(self, questions: Sequence[Any], nested: Iterable[TreeStep]) -> None:
        """Raise the questions of served subgraph steps, under the ids that those steps are on record with."""
        if any(step.end and step.end.questions for step in nested if questions):
            raise GraphInterrupt([Interrupt(question.thaw(), id) for id, question, _ in questions])

    def ask_anew(self, questions: Sequence[Any]) -> NoReturn:
        """Raise the question that a served node ended on. Those before it take up the answers given so far."""
        while True:
            interrupt(questions[0][1].thaw())

    def is_reached(
        self, calls: Iterable[TreeCall], steps: Iterable[TreeStep] = (), *, but: type | tuple[type, ...] = ()
    ) -> bool:
        """Whether an intervention is aimed at something among recorded calls and steps."""
        bindings = [binding for binding in self.replay.new_bindings if not isinstance(binding.intervention, but)]
        inner, nested = (list(calls), list(steps)) if bindings else ([], [])
        return bool(inner or nested) and any(
            reaches(self.replay.base_run, binding, inner, nested) for binding in bindings
        )

    def has_same_state(self, recorded: TreeStep, fields: Collection[str] | None) -> bool:
        """Whether these fields of the state, or all, are what a recorded step saw."""
        replay = self.replay
        if self.is_kept or (not replay.diverged and recorded is self.recorded):
            return True
        with replay.lock:
            return replay.matcher.same_state(self.step, recorded, fields)

    def has_same_input(self) -> bool:
        """Whether the node is given what its recorded step was: the same `Send`, or the same in the fields it reads."""
        start = self.step.start
        if self.recorded is None or start.payload_hash:
            return bool(
                self.recorded and self.recorded.start.payload_hash == start.payload_hash and not self.payload_patched
            )
        loop = self.replay.invocation.loops.get(start.ns)
        return self.has_same_state(self.recorded, loop.fields_read_by(start.node) if loop else None)

    def draw(self, frame: Frame, kind: str, fresh: Callable[[], T]) -> T:
        """The next recorded time, id or random value of this kind. Past those, the replay's clock or a `fresh` one."""
        replay = self.replay
        with replay.lock:
            draws = self.recorded.draws if self.recorded else []
            position = self._drawn.get((frame.label, kind), 0)
            while position < len(draws) and (draws[position].inside, draws[position].kind) != (frame.label, kind):
                position += 1
            self._drawn[frame.label, kind] = position + 1
            if position < len(draws):
                value: Any = draws[position].value
                if kind in _READINGS:
                    replay.clock.set(value)
            elif kind in _READINGS and replay.plan.isolated:
                value = replay.clock.read(self._earliest_time())
            else:
                value = fresh()
            drawn: T = value
            return drawn

    def _earliest_time(self) -> float:
        replay = self.replay
        began = (self.recorded or replay.invocation.recorded or replay.base_run.tree.turns[-1]).start.time
        return max(began, self._served_until)


def stall(frame: CallFrame, entry: CallEntry) -> Work[None]:
    """Hold back the answer of a call that the recorded step gave up on, until the step gives up again."""
    if not (entry.extra or {}).get("unfinished"):
        return
    deadline = time.monotonic() + entry.duration + _PATIENCE
    while time.monotonic() < deadline:
        if (running := running_step(frame)) and running.step.end:
            raise asyncio.CancelledError  # Its step has ended, and later ones may need this worker thread.
        yield from sleep(0.01)


def running_step(frame: Frame | None) -> StepReplay | None:
    """The step under replay that a frame belongs to. None in a real run."""
    running = frame.step.replay if frame and frame.step else None
    return running if isinstance(running, StepReplay) else None
