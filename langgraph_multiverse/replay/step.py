"""A step under replay, beside the recorded step that it stands for."""

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt, interrupt

from langgraph_multiverse.capture.frames import CallFrame, Frame, StepFrame
from langgraph_multiverse.capture.recorder import repeatable
from langgraph_multiverse.compat.graphs import skip_subgraphs, subgraph_number
from langgraph_multiverse.hashing import request_digest
from langgraph_multiverse.interventions.bound import BoundIntervention, Location
from langgraph_multiverse.interventions.dry_run import reaches
from langgraph_multiverse.interventions.responses import CallDetails, faults
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.failures import rebuild
from langgraph_multiverse.journal.merkle import exact_response
from langgraph_multiverse.journal.tree import Scope, TreeCall, TreeStep
from langgraph_multiverse.replay.state import NodeStopped, ReplayState
from langgraph_multiverse.sync_async import Work, sleep

T = TypeVar("T")

_PATIENCE = 5.0


class StepReplay:
    __slots__ = (
        "claimed",
        "drawn",
        "frame",
        "is_kept",
        "on_record",
        "payload_patched",
        "recorded",
        "replay",
        "step",
        "stopped_before",
    )

    def __init__(self, replay: ReplayState, frame: StepFrame, step: TreeStep) -> None:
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
        self.claimed: set[TreeCall] = set()
        self.drawn: dict[tuple[str, str], int] = {}
        if step.leftovers and self.recorded:
            # It ran already, but a sibling's failure ended the turn before its writes were saved.
            replay.matcher.used.difference_update(self.recorded.calls)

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
                if call not in self.claimed
                and (call.entry.kind, call.entry.inside) == (kind, inside)
                and name in (None, call.entry.name)
            ]
            if not candidates:
                return None
            chosen = (
                candidates[0] if len(candidates) == 1 else next((c for c in candidates if fits(c.entry)), candidates[0])
            )
            self.claimed.add(chosen)
            return chosen

    def stands_for_action(self, kind: str, name: str, inside: str, arguments: Any) -> TreeCall | None:
        return self.stands_for(kind, name, inside, lambda entry: entry.request_hash == request_digest(arguments))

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
                matcher.used.add(found)
            return found

    def release(self, call: TreeCall | None) -> None:
        if call:
            self.replay.matcher.used.discard(call)

    def bindings_for(self, recorded: TreeCall | None) -> list[BoundIntervention]:
        return self.replay.new_bindings if recorded else self.replay.bindings

    def leave_record(self) -> None:
        self.on_record = False
        self.replay.diverged = True

    def inject(
        self, frame: CallFrame, location: Location, action: CallDetails, recorded: TreeCall | None
    ) -> Work[None]:
        for fault in faults(self.bindings_for(recorded), location, action):
            yield from sleep(fault.delay)
            if fault.error is not None:
                self.release(recorded)  # A retry is served what this call would have got.
                self.patched(frame)
                raise fault.error

    def patched(self, frame: CallFrame) -> None:
        frame.source, frame.served = "patched", None
        self.leave_record()

    def linger(self, recorded: TreeCall) -> Work[None]:
        """A call that its step gave up on does not answer before the step gives up again."""
        if (recorded.entry.extra or {}).get("unfinished"):
            yield from sleep(recorded.entry.duration + _PATIENCE)

    def serve(self, frame: CallFrame, recorded: TreeCall) -> Any:
        """The recorded outcome, as fresh objects. What happened inside the call is put on this run's record too."""
        entry = recorded.entry
        frame.served = entry
        frame.source = entry.source if self.replay.plan.keeps_sources else "recorded"
        if self.replay.plan.keeps_sources:
            frame.extra.update(entry.extra or {})
        if recorded.step is not self.recorded:
            self.leave_record()
        if len(recorded.step.calls) > 1 or recorded.step.scopes:
            self.repeat(recorded.step, recorded.label, frame.label)
        if recorded.step.scopes and (numbers := [subgraph_number(ns) for ns in recorded.namespaces() if ns]):
            skip_subgraphs(max(numbers))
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
        replay, recorder = self.replay, self.frame.recorder
        for call in recorded.calls:
            if call.entry.inside != label or (own and call in replay.matcher.used):
                continue
            replay.matcher.used.add(call)
            entry = call.entry._replace(
                turn=recorder.turn, id=next(recorder.ids), step=step_id, inside=new_label, run_id=None
            )
            if not replay.plan.keeps_sources:
                entry = entry._replace(source="recorded", extra=repeatable(entry) or None)
            recorder.emit(entry)
            if entry.kind == "store" and replay.store_view:
                replay.store_view.repeat(entry)
            self._repeat_within(recorded, step_id, call.label, call.label, own)
        for name, scope in recorded.scopes.items():
            owner, _, number = name.rpartition("/")
            new_name = f"{new_label}/{number}" if new_label else number
            if owner == label and not (own and not label and new_name in own.scopes):
                self._repeat_scope(scope, step_id, new_name)

    def _repeat_scope(self, scope: Scope, enclosing: int, name: str) -> None:
        recorder = self.frame.recorder
        for step in (step for layer in scope.ordered_layers() for attempts in layer for step in attempts):
            id = next(recorder.ids)
            recorder.emit(step.start._replace(turn=recorder.turn, id=id, enclosing=enclosing, scope=name, run_id=None))
            for draw in step.draws:
                recorder.emit(draw._replace(turn=recorder.turn, step=id))
            self._repeat_within(step, id, "", "", None)
            if step.end:
                recorder.emit(step.end._replace(turn=recorder.turn, id=id))

    def ask_again(self, asker: tuple[Any, ...], questions: Sequence[Any]) -> None:
        """Raise the question that a served tool raised, if it did."""
        asked = self.replay.asked
        # LangGraph matches answers to a task's questions by position, so the answered ones come first.
        for question in asked.get(asker, ()):
            interrupt(question)
        if questions:
            asked.setdefault(asker, []).append(questions[0][1].thaw())
            interrupt(questions[0][1].thaw())
        asked.pop(asker, None)

    def pass_on(self, questions: Sequence[Any], nested: Iterable[TreeStep]) -> None:
        """Raise the questions of served subgraph steps, under the ids that those steps are on record with."""
        if any(step.end and step.end.questions for step in nested if questions):
            raise GraphInterrupt([Interrupt(question.thaw(), id) for id, question, _ in questions])

    def ask_anew(self, questions: Sequence[Any]) -> NoReturn:
        """Raise the question that a served node ended on. Those before it take up the answers given so far."""
        while True:
            interrupt(questions[0][1].thaw())

    def is_reached(self, calls: Iterable[TreeCall], steps: Iterable[TreeStep] = (), *, but: Any = ()) -> bool:
        """Whether an intervention is aimed at something among recorded calls and steps."""
        bindings = [binding for binding in self.replay.new_bindings if not isinstance(binding.intervention, but)]
        inner, nested = (list(calls), list(steps)) if bindings else ([], [])
        return bool(inner or nested) and any(
            reaches(self.replay.base_run, binding, inner, nested) for binding in bindings
        )

    def has_same_state(self, recorded: TreeStep, fields: Collection[str] | None) -> bool:
        replay = self.replay
        if self.is_kept or replay.is_real or (not replay.diverged and recorded is self.recorded):
            return True
        with replay.lock:
            return replay.matcher.same_state(self.step, recorded, fields)

    def has_same_input(self) -> bool:
        start = self.step.start
        if self.recorded is None or start.payload_hash:
            return bool(
                self.recorded and self.recorded.start.payload_hash == start.payload_hash and not self.payload_patched
            )
        reads = getattr(self.replay.nodes.get(start.ns, {}).get(start.node), "channels", None)
        return self.has_same_state(self.recorded, reads if isinstance(reads, list) else None)

    def draw(self, frame: Frame, kind: str, fresh: Callable[[], T]) -> T:
        replay = self.replay
        with replay.lock:
            draws = self.recorded.draws if self.recorded else []
            position = self.drawn.get((frame.label, kind), 0)
            while position < len(draws) and (draws[position].inside, draws[position].kind) != (frame.label, kind):
                position += 1
            self.drawn[frame.label, kind] = position + 1
            if position < len(draws):
                value: Any = draws[position].value
                if kind == "time":
                    replay.clock = value, time.monotonic()
            elif kind == "time" and not replay.is_real:
                value = self._running_time()
            else:
                value = fresh()
            drawn: T = value
            return drawn

    def _running_time(self) -> float:
        """Past the end of the record, the clock runs on from the recorded time."""
        replay = self.replay
        known = (
            self.recorded.start.time if self.recorded else (replay.turn or replay.base_run.tree.turns[-1]).start.time
        )
        now = time.monotonic()
        if replay.clock is None or replay.clock[0] + now - replay.clock[1] < known:
            replay.clock = known, now
        return replay.clock[0] + now - replay.clock[1]


def running_step(frame: Frame | None) -> StepReplay | None:
    running: StepReplay | None = frame.step.replay if frame and frame.step else None
    return running
