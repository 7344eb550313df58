"""Turns what happens in one turn into journal entries."""

import asyncio
import dataclasses
import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.messages import BaseMessage, ToolMessage
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand
from langgraph.func import entrypoint
from langgraph.store.base import Item
from langgraph.types import Command

from langgraph_multiverse.capture.frames import FRAMES, CallFrame, Frame, LatestSteps, StepFrame, new_token, wall_clock
from langgraph_multiverse.capture.streams import message_so_far
from langgraph_multiverse.compat.graphs import RESUME, START, is_interrupt_id, task_indices
from langgraph_multiverse.journal import failures
from langgraph_multiverse.journal.entries import (
    CallEntry,
    Draw,
    Ending,
    Entry,
    Kept,
    StepEnd,
    StepStart,
    TurnEnd,
    TurnKind,
    TurnStart,
)
from langgraph_multiverse.journal.requests import Conversation, Conversations
from langgraph_multiverse.journal.search_terms import SEARCHED_CALLS
from langgraph_multiverse.journal.sinks import JournalSink, Sink
from langgraph_multiverse.journal.tracing import index_trace
from langgraph_multiverse.journal.tuples import find_tuples
from langgraph_multiverse.records.run import CallKind, Source
from langgraph_multiverse.store import Store
from langgraph_multiverse.sync_async import Work, blocking
from langgraph_multiverse.values.hashing import EDITION, counting_every_object, digest, link, plain, request_digest

T = TypeVar("T")
logger = logging.getLogger("langgraph_multiverse")


class Recorder:
    """Records one turn. `LiveRecorder` does so for a real thread, and `ReplayRecorder` for a replay.

    Each `start_` method returns a frame, which its caller hands to the matching `end_` method. A step makes an entry at
    both ends, and a call only at its end. Values are frozen and hashed at once, since a node may change them
    afterwards. Parallel steps call in from several threads.

    Calls that fire no callback, and readings of the clock, pass through `exchange` and `draw`. Here those only let them
    happen; a replay overrides them to answer from its record.
    """

    def __init__(
        self,
        store: Store,
        sink: Sink,
        conversations: Conversations,
        *,
        virtual_time: bool = False,
    ) -> None:
        self.store = store
        self.sink = sink
        self.conversations = conversations
        self.virtual_time = virtual_time
        self.turn = new_token()
        """The random token that all of this turn's entries carry."""
        self.ids = itertools.count()
        self.lock = threading.RLock()
        self.gaps: list[str] = []
        """What could not be recorded."""
        self.traced = False
        self.unindexed_trace: Sequence[Any] = ()
        self.paused = False
        self.awaited = False
        self.had_context = False
        self.checkpoint_ids: list[str] = []
        """The first and the last that the turn wrote."""
        self.handler: object = None
        self.run_ids: set[UUID] = set()
        """Its runs that are in `FRAMES`."""
        self.latest = LatestSteps()

    def emit(self, entry: Entry) -> None:
        """Put an entry on record."""
        self.sink.append(entry)

    def note_text(self, value: object) -> None:
        """Note a value by whose text the run should be found."""

    def enter(self, run_id: UUID, frame: Frame) -> None:
        """Make a frame the one to which this LangChain run's events belong."""
        FRAMES[run_id] = frame
        self.run_ids.add(run_id)

    def leave(self, run_id: UUID) -> None:
        """Forget a run that has ended."""
        FRAMES.pop(run_id, None)
        self.run_ids.discard(run_id)

    def abandon(self, run_id: UUID) -> None:
        """Forget a run that nothing waits for any more, though its code may still be going."""
        self.leave(run_id)

    def may_only_wrap(self) -> bool:
        """True if its run may only wrap the graph, which is then among the runs that it starts."""
        return False

    def flush(self) -> Work[None]:
        """Make what has been recorded survive a crash."""
        yield from ()

    def index_trace(self, journal: JournalSink) -> Work[None]:
        """Make the turn findable by its LangSmith trace, once."""
        trace, self.unindexed_trace = self.unindexed_trace, ()
        if trace:
            yield from blocking(index_trace, journal.store, journal.thread_id, trace)

    def note_gap(self, what: str, error: Exception) -> None:
        """Note that something could not be recorded. Such a failure of ours must never reach the user's run."""
        logger.warning("Could not record %s; the run is marked incomplete.", what, exc_info=error)
        self.gaps.append(f"{what} could not be recorded ({type(error).__name__}: {error})")

    def start_turn(
        self,
        fed: object,
        checkpoint_id: str | None,
        settings: Mapping[str, Any],
        *,
        store_recorded: bool,
        trace: Sequence[Any] = (),
        sources: Mapping[str | None, Source] | None = None,
    ) -> None:
        """Record the turn's input. `sources` says who gave each answer of a resume, by interrupt id."""
        kind: TurnKind = "continue" if fed is None else "resume" if isinstance(fed, Command) else "input"
        answers = []
        if isinstance(fed, Command) and fed.resume is not None:
            by_id = isinstance(fed.resume, dict) and all(map(is_interrupt_id, fed.resume))
            for id, answer in fed.resume.items() if by_id else [(None, fed.resume)]:
                answers.append([id, self.sink.freeze(answer), digest(answer), (sources or {}).get(id, "live")])
            fed = dataclasses.replace(fed, resume=None)
        self.traced, self.unindexed_trace = bool(trace), trace
        kept = self._keep_state(fed)  # It refuses a value past the limits, which hashing would copy several times.
        self.emit(
            TurnStart(
                self.turn,
                kind,
                wall_clock(),
                checkpoint_id,
                digest(fed),
                kept,
                self.sink.freeze(dict(settings)) if settings else None,
                answers or (),
                store_recorded,
                self.virtual_time,
                trace,
                find_tuples(fed),
                self.awaited,
                self.had_context,
                EDITION.get(),
            )
        )

    def saved(self, checkpoint_id: str) -> None:
        """Note that the turn wrote this checkpoint."""
        self.checkpoint_ids[1:] = [checkpoint_id] * (1 if self.checkpoint_ids else 2)

    def end_turn(self, error: BaseException | None) -> Ending:
        """Record how the turn ended, and forget its frames."""
        status: Ending = _ending(error) if error else "interrupted" if self.paused else "completed"
        first, last = (self.checkpoint_ids[0], self.checkpoint_ids[-1]) if self.checkpoint_ids else (None, None)
        described = self.describe(error) if error else ()
        self.emit(TurnEnd(self.turn, status, wall_clock(), first, last, described, self.gaps or ()))
        for run_id in list(self.run_ids):
            self.abandon(run_id)
        with self.lock:
            self.latest.forget_all()
        return status

    def describe(self, error: BaseException) -> Sequence[Any]:
        """An error as the journal holds it."""
        return failures.describe(error)

    def start_step(
        self, owner: Frame, run_id: UUID, graph_run_id: UUID | None, metadata: Mapping[str, Any], state: object
    ) -> StepFrame:
        """Record that a node has begun. `metadata` is LangGraph's, and `state` the node's input."""
        ns, node, path = (
            metadata["langgraph_checkpoint_ns"],
            metadata["langgraph_node"],
            metadata["langgraph_path"],
        )
        indices = task_indices(path)
        outer = owner.step
        entry = StepStart(
            self.turn,
            next(self.ids),
            node,
            metadata["langgraph_step"],
            wall_clock(),
            indices,
            digest(state) if indices else "",
            outer.entry.id if outer else None,
            owner.scope_of(graph_run_id),
            ns.rpartition("|")[0],
            run_id.bytes if self.traced else None,
        )
        self.emit(entry)
        frame = StepFrame(self, run_id, entry, ns, (*outer.path, node) if outer else (node,))
        with self.lock:
            (outer or self).latest.add(frame)
        return frame

    def end_step(self, frame: StepFrame, update: object, error: BaseException | None) -> StepEnd:
        """Record a node's update, error or questions, and end the calls that it left open."""
        raised = isinstance(error, ParentCommand)
        if isinstance(error, ParentCommand):
            update, error = error.args[0], None
        if frame.entry.node == START:
            update = None  # It passes on the input, which is on record already.
        questions = self._questions(error)
        status: Ending = "stopped" if frame.is_cut_off else _ending(error) if error else "completed"
        described = self.describe(error) if error and status != "interrupted" else ()
        if is_final := isinstance(update, entrypoint.final):
            update = {"value": update.value, "save": update.save}
        # The step gave up on these, as `asyncio.wait_for` does. A cancelled tool fires no callback.
        for call in list(frame.open_calls.values()) if status != "stopped" else ():
            if call.chunks and "cancelled" not in call.scratch:
                # The node left an async stream, which Python closes only later.
                self.end_call(call, message_so_far(call.chunks))
                continue
            call.extra["unfinished"] = True
            self.end_call(call, None, TimeoutError(f"{call.name} had not finished when its step ended"))
        kept = self._keep_state(update)
        self.note_text(update)
        entry = StepEnd(
            self.turn,
            frame.entry.id,
            time.perf_counter() - frame.began,
            _outcome_hash(update, described, questions),
            kept,
            status,
            described,
            questions,
            self._keep_state(frame.patch),
            digest(frame.patch) if frame.patch else "",
            raised,
            find_tuples(update),
            is_final,
        )
        self.emit(entry)
        return entry

    def start_model_call(
        self,
        owner: Frame,
        run_id: UUID,
        name: str,
        messages: Sequence[BaseMessage],
        params: Mapping[str, Any],
        model: object,
    ) -> CallFrame:
        """Open a model's call. Only what is new since the node's last request is frozen and hashed."""
        assert owner.step is not None
        conversation = self.conversations.setdefault(owner.step.path, Conversation())
        return CallFrame(owner, run_id, "model", name, *conversation.keep(self.sink, messages, params))

    def start_call(self, owner: Frame, run_id: UUID | None, kind: CallKind, name: str, request: object) -> CallFrame:
        """Open a call of any other kind. `run_id` is None for one that fires no callback."""
        # An effect's objects may be clients, so it compares them by the marks that `redaction` makes.
        shown, request_hash = _request(request) if kind == "effect" else counting_every_object(_request, request)
        self.note_text(shown if kind in SEARCHED_CALLS else None)
        return CallFrame(owner, run_id, kind, name, [self.sink.freeze(shown)], request_hash)

    def end_call(self, frame: CallFrame, response: Any, error: BaseException | None = None) -> None:
        """Record a call with its outcome. One that was cut off from outside leaves no entry."""
        assert frame.step is not None
        if isinstance(error, ParentCommand):
            response, error, frame.extra["raised"] = error.args[0], None, True
        if isinstance(error, asyncio.CancelledError):
            frame.scratch["cancelled"] = True
            return
        if frame.step.open_calls.pop(frame.id, None) is None or (error and _ending(error) == "stopped"):
            return
        writes = list(self._claim_writes(frame))
        if served := frame.served:
            kept, response_hash, described = served.response, served.response_hash, served.error
            extra = {**repeatable(served), **frame.extra}
        else:
            questions = self._questions(error)
            described = self.describe(error) if error and not isinstance(error, GraphInterrupt) else ()
            if frame.kind == "store" and frame.name == "search" and response:
                # `Item` is among the types that a strict serializer may build, and `SearchItem` is not.
                frame.extra["scores"] = [getattr(item, "score", None) for item in response]
                response = [Item(**{name: getattr(item, name) for name in Item.__slots__}) for item in response]
            elif frame.kind == "embedding":
                response = plain(response)  # Local models give numpy's numbers.
            kept = None if response is None else self.sink.freeze(response)
            self.note_text(response if frame.kind in SEARCHED_CALLS else None)
            response_hash = _outcome_hash([response, writes] if writes else response, described, questions)
            extra = frame.extra
            found = {
                "writes": writes and self.sink.freeze(writes),
                "questions": questions,
                "pieces": frame.pieces,
                "partial": error and frame.chunks and self.sink.freeze(message_so_far(frame.chunks)),
                "custom": frame.scratch.get("custom"),
                "changed": frame.injected and (changes := frame.injected.changes()) and self._keep_changes(changes),
                "tuples": find_tuples(response),
                "artifact": self._keep_artifact(response),
            }
            extra.update((name, value) for name, value in found.items() if value)
        self.emit(
            CallEntry(
                self.turn,
                frame.id,
                frame.step.entry.id,
                frame.kind,
                frame.name,
                frame.time,
                time.perf_counter() - frame.began,
                frame.request_hash,
                response_hash,
                frame.request,
                kept,
                frame.source or "live",
                served.tokens if served else tokens_of(response) if frame.kind == "model" else 0,
                frame.tool_call_id,
                frame.nth,
                frame.inside,
                described,
                extra or None,
                frame.run_id.bytes if self.traced and frame.run_id else None,
            )
        )

    def prepare(self, owner: Frame, name: str, arguments: dict[str, Any]) -> tuple[dict[str, Any], Any]:
        """An effect's arguments, which a replay may patch, and what that replay wants to know again in `exchange`."""
        return arguments, None

    def exchange(self, frame: CallFrame, request: object, live: Callable[[], Work[T]]) -> Work[T]:
        """Answer an `@effect` or a store operation. A replay answers from its record instead."""
        return live()

    def is_on_recorded_time(self, frame: Frame) -> bool:
        """Whether the calling code's clock shows the base run's time, although `virtual_time` is off."""
        return False

    def draw(self, frame: Frame, kind: str, fresh: Callable[[], T]) -> T:
        """Take a value that differs from run to run, such as the time, and record it."""
        assert frame.step is not None
        value = fresh()
        try:
            self.emit(Draw(self.turn, frame.step.entry.id, kind, value, frame.label))
        except Exception as error:
            self.note_gap(f"a {kind} value", error)
        return value

    def _keep_state(self, value: object) -> Kept | None:
        """A snapshot of an input or an update, in plain form if the serializer refuses it."""
        if value is None:
            return None
        try:
            return self.sink.freeze(value)
        except TypeError:
            # An untracked channel may hold a client or a lock. The node makes it again in a replay.
            return self.sink.freeze({"$plain": plain(value)})

    def _keep_changes(self, changes: list[Any]) -> Kept | None:
        """A snapshot of what a tool changed in place. None if the serializer refuses it."""
        try:
            return self.sink.freeze(changes)
        except TypeError:
            return None  # A live object in an untracked channel, which no final state holds.

    def _keep_artifact(self, response: object) -> Kept | None:
        """A snapshot of a tool's artifact, if its message would not keep that whole.

        A serialised message turns the objects in its artifact, such as documents, into dicts.
        """
        if isinstance(response, ToolMessage) and response.artifact is not None and not _is_plain(response.artifact):
            return self.sink.freeze(response.artifact)
        return None

    def _questions(self, error: BaseException | None) -> Sequence[Any]:
        """`[id, question, its hash]` for each `interrupt()` that an error carries."""
        if not isinstance(error, GraphInterrupt) or not error.args or not error.args[0]:
            return ()
        return [[asked.id, self.sink.freeze(asked.value), digest(asked.value)] for asked in error.args[0]]

    def _claim_writes(self, frame: CallFrame) -> Iterator[list[Any]]:
        """Channel writes made while a tool ran. Where tools overlap, the first to end takes them."""
        if frame.writes is None or frame.step is None or len(frame.writes[0]) == frame.writes[1]:
            return
        with self.lock:
            written = list(frame.writes[0])
            start, frame.step.claimed = max(frame.writes[1], frame.step.claimed), len(written)
        yield from ([channel, value] for channel, value in written[start:] if channel != RESUME)


def _request(request: object) -> tuple[Any, str]:
    """A call's arguments as plain data, and their hash."""
    return plain(request), request_digest(request)


def repeatable(call: CallEntry) -> dict[str, Any]:
    """What a call's `extra` says of its outcome, rather than of how that was come by."""
    return {name: value for name, value in (call.extra or {}).items() if name not in ("paid", "usage", "stale")}


def tokens_of(response: object) -> int:
    """How many tokens a model's response says that its call took."""
    message = response[0] if isinstance(response, list) and response else response
    return int((getattr(message, "usage_metadata", None) or {}).get("total_tokens", 0))


def _is_plain(value: Any) -> bool:
    """Whether a serialised message keeps this artifact as it is."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if type(value) is dict else value))
    return value is None or type(value) in (str, bytes, int, float, bool)


def _ending(error: BaseException) -> Ending:
    """The status of a turn or a step that raised this."""
    if isinstance(error, GraphInterrupt):
        return "interrupted"
    # The second is what a node gets from a `@task` that was cancelled because something else failed.
    cut_off = isinstance(error, GraphBubbleUp | futures.CancelledError) or not isinstance(error, Exception)
    return "stopped" if cut_off else "failed"


def _outcome_hash(value: object, error: Sequence[Any], questions: Sequence[Any]) -> str:
    """The hash of how a step or a call ended: with questions, an error or a value."""
    if questions:
        return link("asked", *sorted(question[2] for question in questions))
    return failures.failure_hash(error) if error else digest(value)
