"""The recorder of a replay's turn. It keeps the replay's own tree up to date, and compares as it goes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.messages import BaseMessage

from langgraph_multiverse.capture.frames import CallFrame, Frame, StepFrame
from langgraph_multiverse.capture.handler import RecordingHandler
from langgraph_multiverse.capture.recorder import Recorder
from langgraph_multiverse.interventions.responses import CallDetails, edit_arguments
from langgraph_multiverse.journal.entries import CallEntry, Draw, Ending, Entry, StepEnd, StepStart, TurnEnd, TurnStart
from langgraph_multiverse.journal.merkle import CUT_OFF
from langgraph_multiverse.journal.requests import Conversation
from langgraph_multiverse.journal.sinks import JournalSink, Sink
from langgraph_multiverse.replay.calls.pending import EmbeddingCall, PendingCall, StoreCall, ToolCall
from langgraph_multiverse.replay.calls.responder import Responder, answer
from langgraph_multiverse.replay.hooks.model_bodies import check_bodies
from langgraph_multiverse.replay.state.one_decision import end_before_tool
from langgraph_multiverse.replay.state.replay import Halt, ReplayState
from langgraph_multiverse.replay.state.scopes import SandboxScope, guarded_scope
from langgraph_multiverse.replay.state.step import StepReplay, running_step
from langgraph_multiverse.sync_async import Work, twin

T = TypeVar("T")


class _CutOff(BaseException):
    """Stands for whatever ended the base run's turn from outside. It holds that turn's end, if there is one."""


class ReplayRecorder(Recorder):
    """Records one turn of a replay, as a `Recorder` does a real one.

    It also adds each entry to the replay's own tree, gives each step its `StepReplay`, and notes when a step ends
    otherwise than on record. Effects, embeddings and the store reach the responders through its `exchange`, and the
    hooks find them through a frame's recorder.
    """

    def __init__(
        self,
        replay: ReplayState,
        sink: Sink,
        conversations: dict[tuple[str, ...], Conversation],
        responders: Sequence[Responder],
    ) -> None:
        super().__init__(replay.base_run.history.store, sink, conversations, virtual_time=replay.plan.virtual_time)
        self.replay = replay
        self.responders = responders
        self.lock = replay.lock
        self._began = 0.0
        """When the turn began, by the real clock."""
        self._passed = 0.0
        """In an import, the latest time of the source's that it has reached."""
        self.awaited = replay.base_run.was_awaited

    def attach(self, handler: RecordingHandler, *, has_context: bool) -> None:
        """Name the handler whose events this turn takes, and say whether its graph is given a runtime context."""
        self.handler, self.had_context = handler, has_context

    def emit(self, entry: Entry) -> None:
        with self.lock:
            if self.replay.plan.keeps_times:
                entry = self._add_backdated(entry)
            else:
                self.replay.tree.add(entry)
            self.sink.append(entry)
        if type(entry) is CallEntry or type(entry) is StepEnd:
            self.replay.order.note(self.replay.tree, entry)

    def _add_backdated(self, entry: Entry) -> Entry:
        """Add an import's entry to the tree, at the time that it had in the source.

        What has no counterpart there gets the latest time that is known to have passed. How long the import itself
        takes must not count: other threads are read as they stood when a step began.
        """
        tree, matcher, given = self.replay.tree, self.replay.matcher, self.replay.invocation.input
        if given.recorded is None or isinstance(entry, Draw):
            tree.add(entry)
            return entry
        if isinstance(entry, TurnStart):
            self._began, self._passed = entry.time, given.recorded.starts[given.position].time
        elif isinstance(entry, TurnEnd) and given.recorded.end:
            self._passed = max(self._passed, given.recorded.end.time)
        if not isinstance(entry, StepEnd) and entry.time >= self._began:  # An earlier one was copied from the record.
            entry = entry._replace(time=self._passed)
        tree.add(entry)
        if isinstance(entry, StepStart | StepEnd) and (then := matcher.counterpart(tree.step_of(entry.turn, entry.id))):
            if isinstance(entry, StepStart):
                entry = tree.retime(entry, then.start.time)
            elapsed = then.end.duration if then.end and isinstance(entry, StepEnd) else 0.0
            self._passed = max(self._passed, then.start.time + elapsed)
        return entry

    def flush(self) -> Work[None]:
        """Wait until the entries so far are in the database, if that is where they go."""
        if isinstance(self.sink, JournalSink):
            yield from twin(self.sink.store.flush, self.sink.store.aflush, self.sink.thread_id)
            yield from self.index_trace(self.sink)

    def describe(self, error: BaseException) -> Sequence[Any]:
        """An error as the journal holds it. A halt is put down as its reason, and a cut-off as the base run's."""
        if isinstance(error, Halt) and (ending := self.replay.ending):
            return ["", str(ending), repr(ending), [], {}]
        if isinstance(error, _CutOff):
            return error.args[0].error if error.args[0] else ["", CUT_OFF, "", [], {}]
        return super().describe(error)

    def end_turn(self, error: BaseException | None) -> Ending:
        invocation = self.replay.invocation
        if invocation.is_cut_off and invocation.recorded and error is None:
            error = _CutOff(invocation.recorded.end)
        return super().end_turn(error)

    def start_step(
        self, owner: Frame, run_id: UUID, graph_run_id: UUID | None, metadata: Mapping[str, Any], state: Any
    ) -> StepFrame:
        frame = super().start_step(owner, run_id, graph_run_id, metadata, state)
        frame.replay = StepReplay(
            self.replay, frame, self.replay.tree.step_of(self.turn, frame.entry.id), self._observe
        )
        return frame

    def end_step(self, frame: StepFrame, update: Any, error: BaseException | None) -> StepEnd:
        """Record a step's end. The replay has left the record if its update or patch is not the recorded one."""
        running = running_step(frame)
        then = running.recorded.end if running and running.recorded else None
        if frame.is_cut_off and then:
            self.emit(end := then._replace(turn=self.turn, id=frame.entry.id))
            return end
        end = super().end_step(frame, self.replay.id_assigner.as_written(update), error)
        is_same = then and (then.update_hash, then.patch_hash) == (end.update_hash, end.patch_hash)
        if not is_same and end.status != "stopped":
            self.replay.leave_record()
        return end

    def start_model_call(
        self,
        owner: Frame,
        run_id: UUID,
        name: str,
        messages: Sequence[BaseMessage],
        params: Mapping[str, Any],
        model: object,
    ) -> CallFrame:
        if model is not None:
            check_bodies(type(model))
        return super().start_model_call(owner, run_id, name, messages, params, model)

    def is_on_recorded_time(self, frame: Frame) -> bool:
        """Whether the running code reads the replay's clock.

        Code that may reach outside keeps the real one, since it may sign a request or check an expiry.
        """
        scope, running = guarded_scope(), running_step(frame)
        if scope is None or running is None or running.may_go_live:
            return False
        return frame is frame.step or not isinstance(scope, SandboxScope)

    def draw(self, frame: Frame, kind: str, fresh: Callable[[], T]) -> T:
        running = running_step(frame)
        return super().draw(frame, kind, (lambda: running.draw(frame, kind, fresh)) if running else fresh)

    def prepare(self, owner: Frame, name: str, arguments: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """An effect's arguments as interventions edit them, and its position, which `exchange` needs later."""
        running = running_step(owner)
        assert running is not None
        location, hint = running.position("effect", name, owner.label, arguments)
        return edit_arguments(self.replay.bindings, location, CallDetails(name, None, arguments)), (location, hint)

    def exchange(self, frame: CallFrame, request: Any, live: Callable[[], Work[T]]) -> Work[T]:
        """Have the responders answer an effect, an embedding or an operation on the memory store."""
        running = running_step(frame)
        assert running is not None
        if frame.kind == "store":
            return answer_call(StoreCall(running, frame, *running.position_of(frame), live, op=request))
        if frame.kind == "embedding":
            return answer_call(EmbeddingCall(running, frame, *running.position_of(frame), live))
        location, hint = frame.scratch["prepared"]
        return answer_call(
            ToolCall(running, frame, location, hint, live, details=CallDetails(frame.name, None, request))
        )

    def end_call(self, frame: CallFrame, response: Any, error: BaseException | None = None) -> None:
        """Record a call's end. One that no responder gave a source has escaped."""
        if frame.source is None and (running := running_step(frame)):
            if frame.run_id in running.intercepted:
                frame.source = "recorded"  # Its arguments were refused, so no responder was asked and nothing ran.
            elif error is None or isinstance(error, Exception):
                self.replay.notes.note_escape(frame.name)
        super().end_call(frame, response, error)

    def _observe(self, served: CallEntry) -> None:
        for responder in self.responders:
            responder.observe(self.replay, served)


def answer_call(call: PendingCall) -> Work[Any]:
    """Have the responders of the call's replay answer it."""
    recorder = call.frame.recorder
    assert isinstance(recorder, ReplayRecorder)
    if isinstance(call, ToolCall):
        end_before_tool(call.replay, call.running.step)
    return answer(call, recorder.responders)
