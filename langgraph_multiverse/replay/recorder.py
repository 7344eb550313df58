"""The recorder of a replay's turn. It keeps the replay's own tree up to date, and compares as it goes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from uuid import UUID

from langgraph_multiverse.capture.frames import CallFrame, Frame, StepFrame
from langgraph_multiverse.capture.recorder import Recorder
from langgraph_multiverse.interventions.responses import CallDetails, edit_arguments
from langgraph_multiverse.journal.entries import Ending, Entry, StepEnd
from langgraph_multiverse.journal.merkle import CUT_OFF
from langgraph_multiverse.journal.sinks import JournalSink
from langgraph_multiverse.replay.calls.tools import Attempt
from langgraph_multiverse.replay.state import Halt, ReplayState
from langgraph_multiverse.replay.step import StepReplay, running_step
from langgraph_multiverse.sync_async import Work, twin

T = TypeVar("T")


class _CutOff(BaseException):
    """Stands for whatever ended the base run's turn from outside. It holds that turn's end, if there is one."""


class ReplayRecorder(Recorder):
    default_source = "recorded"

    def __init__(self, replay: ReplayState) -> None:
        super().__init__(replay.sink, replay.conversations, virtual_time=replay.plan.virtual_time)
        self.replay = replay
        self.store = replay.base_run.history.store
        self.lock = replay.lock
        self.awaited = replay.base_run.was_awaited

    def emit(self, entry: Entry) -> None:
        with self.lock:
            self.replay.own.add(entry)
            self.sink.append(entry)

    def flush(self) -> Work[None]:
        if isinstance(self.sink, JournalSink):
            yield from twin(self.sink.store.flush, self.sink.store.aflush, self.sink.thread_id)
            yield from self.index_trace(self.sink)

    def describe(self, error: BaseException) -> Sequence[Any]:
        if isinstance(error, Halt) and (ending := self.replay.ending):
            return ["", str(ending), repr(ending), [], {}]
        if isinstance(error, _CutOff):
            return error.args[0].error if error.args[0] else ["", CUT_OFF, "", [], {}]
        return super().describe(error)

    def end_turn(self, error: BaseException | None) -> Ending:
        replay = self.replay
        cut_off, replay.cut_off = replay.cut_off, None
        return super().end_turn(_CutOff(cut_off.end) if cut_off and error is None else error)

    def start_step(
        self, owner: Frame, run_id: UUID, graph_run_id: UUID | None, metadata: Mapping[str, Any], state: Any
    ) -> StepFrame:
        frame = super().start_step(owner, run_id, graph_run_id, metadata, state)
        frame.replay = StepReplay(self.replay, frame, self.replay.own.step_of(self.turn, frame.entry.id))
        return frame

    def end_step(self, frame: StepFrame, update: Any, error: BaseException | None) -> StepEnd:
        then: StepEnd | None = frame.replay.recorded and frame.replay.recorded.end
        if frame.is_cut_off and then:
            self.emit(end := then._replace(turn=self.turn, id=frame.entry.id))
            return end
        end = super().end_step(frame, self.replay.id_assigner.as_written(update), error)
        if not then or (then.update_hash, then.patch_hash) != (end.update_hash, end.patch_hash):
            self.replay.diverged |= end.status != "stopped"
        return end

    def draw(self, frame: Frame, kind: str, fresh: Callable[[], T]) -> T:
        running = running_step(frame)
        return super().draw(frame, kind, (lambda: running.draw(frame, kind, fresh)) if running else fresh)

    def prepare(self, owner: Frame, name: str, arguments: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        running = running_step(owner)
        assert running is not None
        hint = running.stands_for_action("effect", name, owner.label, arguments)
        location = self.replay.location(running.step, "call", "effect", hint)
        return edit_arguments(self.replay.bindings, location, CallDetails(name, None, arguments)), (location, hint)

    def exchange(self, frame: CallFrame, request: Any, live: Callable[[], Work[T]]) -> Work[T]:
        running = running_step(frame)
        assert running is not None
        if frame.kind == "store":
            work: Work[T] = self.replay.store_view.answer(running, frame, request)
            return work
        location, hint = frame.scratch["prepared"]
        return Attempt(running, frame, location, hint, CallDetails(frame.name, None, request), live).answer()
