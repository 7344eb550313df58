"""Invoking a copy of the user's graph, on a replay's own checkpointer, memory store and cache."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.callbacks import Callbacks
from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore
from langgraph.types import Command
from langsmith import tracing_context, uuid7

from langgraph_multiverse.capture import under_way
from langgraph_multiverse.capture.frames import Frame, wall_clock
from langgraph_multiverse.capture.handler import RecordingHandler
from langgraph_multiverse.capture.recording_store import RecordingStore
from langgraph_multiverse.compat.graphs import copy_graph, graph_values
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.exports.stand_ins import with_real_secrets
from langgraph_multiverse.journal.edits import edit_hash, make_edit
from langgraph_multiverse.journal.entries import TurnEnd, TurnStart
from langgraph_multiverse.journal.requests import Conversation
from langgraph_multiverse.journal.sinks import Sink
from langgraph_multiverse.journal.state import address, snapshot_of
from langgraph_multiverse.journal.tracing import trace_of
from langgraph_multiverse.journal.tree import RunTree
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.calls.memory_store import OverlayStore
from langgraph_multiverse.replay.calls.responder import Responder
from langgraph_multiverse.replay.graph import durability
from langgraph_multiverse.replay.graph.context import context_for, failed_for_lack_of_context
from langgraph_multiverse.replay.graph.node_cache import ReplayedCache
from langgraph_multiverse.replay.graph.recorder import ReplayRecorder
from langgraph_multiverse.replay.graph.savers import Redirected, Scratch
from langgraph_multiverse.replay.graph.tracing import trace_metadata
from langgraph_multiverse.replay.plan import Plan
from langgraph_multiverse.replay.starts import Start
from langgraph_multiverse.replay.state.invocation import EditTurn, Invocation, TurnInput
from langgraph_multiverse.replay.state.replay import Halt, ReplayState, SuperstepHook
from langgraph_multiverse.replay.state.scopes import ReplayScope, within
from langgraph_multiverse.store.shared import REPLAY_KEY
from langgraph_multiverse.sync_async import Abandoned, Emit, Twin, Work, blocking, twin
from langgraph_multiverse.values.hashing import LATEST_EDITION, in_edition

T = TypeVar("T")

_HANDLER = RecordingHandler()
_END: Any = object()


@dataclasses.dataclass(frozen=True)
class GraphTarget:
    """Where and how a replay's graph runs."""

    graph: Pregel[Any]
    saver: BaseCheckpointSaver[Any]
    sink: Sink
    """Where the replay's own journal entries go."""
    thread_id: str
    context: Any = None
    is_async_only: bool = False
    traced: bool = True
    """False keeps it out of LangSmith, and from the graph's own callback handlers."""
    stream: Mapping[str, Any] | None = None
    """Options for `graph.stream`, if the caller wants its chunks."""
    on_superstep: SuperstepHook | None = None

    @property
    def in_memory(self) -> bool:
        """Whether its checkpoints are a rollout's, which no database holds."""
        return isinstance(self.saver, Scratch)


class Invoker:
    """One replay's copy of the graph, and the state of that replay.

    The copy has the user's nodes, but a checkpointer, a memory store and a cache of the replay's own. It is invoked
    like any graph. Its config carries the `ReplayState`, by which the hooks know the replay, and each turn has a new
    `ReplayRecorder`. The graph's code sees the base run's thread id, whichever thread is really written.
    """

    def __init__(self, plan: Plan, start: Start, target: GraphTarget, responders: Sequence[Responder]) -> None:
        self.replay = ReplayState(plan, target.thread_id, start.entries, target.on_superstep)
        self.error: Exception | None = None
        """What the graph raised in the last turn."""
        self._start, self._target, self._responders = start, target, responders
        self._head = start.head
        self._conversations: dict[tuple[str, ...], Conversation] = {}
        self._recorder = self._new_recorder()
        self._shown = plan.base_run.visible_thread_id
        self._saver = (
            target.saver if target.in_memory else Redirected(target.saver, self._shown, target.thread_id, self._saved)
        )
        graph = target.graph
        self._graph = copy_graph(
            graph,
            checkpointer=self._saver,
            store=None if graph.store is None else self._store_for(graph.store),
            cache=None if graph.cache is None else ReplayedCache(self.replay, lambda: self._recorder),
            config={k: v for k, v in (graph.config or {}).items() if k != "callbacks" or target.traced},
            auto_validate=False,
        )

    def seed(self) -> Work[None]:
        """Give the thread the checkpoint that the replay starts from."""
        if (checkpoint := self._start.checkpoint) is not None:
            yield from self._stored(self._start.seed, self._saver, self._shown, in_memory=self._target.in_memory)
            self._head = checkpoint["id"]
            self.replay.id_assigner.take_from(checkpoint["channel_values"])

    def feed(self, turn: TurnInput) -> Work[None]:
        """Run one turn: an invocation of the graph, or an edit of its state."""
        self.replay.begin(Invocation(turn, self._target.in_memory))
        self._recorder, self.error = self._new_recorder(), None
        with in_edition(_edition_of(turn, self.replay.base_run.tree)):
            yield from self._edit(turn.value.edit) if isinstance(turn.value, EditTurn) else self._invoke(turn)

    def values(self) -> Callable[[], Any]:
        """A function that reads the graph's state: from its own channels where it can, to spare the saver a read."""
        if (loop := self.replay.loop) is not None and loop.holds_whole_state:
            return partial(graph_values, loop.channels, self._graph.stream_channels_asis)
        return self._saved_values

    def read_state(self) -> Work[Any]:
        """The graph's state as it is now."""
        return self._stored(self.values())

    def _saved_values(self) -> Any:
        return snapshot_of(self._graph, self._shown).values

    def _new_recorder(self) -> ReplayRecorder:
        return ReplayRecorder(self.replay, self._target.sink, self._conversations, self._responders)

    def _store_for(self, store: BaseStore) -> BaseStore:
        """The memory store of the graph's copy: an overlay, or in a resume the real one."""
        real, replay = store.inner if isinstance(store, RecordingStore) else store, self.replay
        if replay.plan.isolated:
            return OverlayStore.standing_in_for(real, replay, is_recorded=replay.base_run.has_recorded_store)
        return RecordingStore(real) if replay.base_run.has_recorded_store else real

    def _saved(self, checkpoint_id: str) -> None:
        self._head = checkpoint_id
        self._recorder.saved(checkpoint_id)

    def _stored(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> Work[T]:
        """Call a function that uses the saver. One in memory needs no thread under an event loop."""
        if self._target.in_memory:
            return function(*args, **kwargs)
        return (yield from blocking(function, *args, **kwargs))

    def _edit(self, edit: dict[str, Any]) -> Work[None]:
        """Make and record an `update_state`, which fires no callback."""
        if edit["ns"] is None:
            return  # It was made in a subgraph that this replay has not entered.
        recorder = self._recorder
        start = TurnStart(recorder.turn, "edit", wall_clock(), self._head, edit_hash(edit), recorder.sink.freeze(edit))
        specs = None if edit["ns"] else self._graph.channels
        yield from self._stored(make_edit, self._saver, address(self._shown, ns=edit["ns"]), edit, specs)
        recorder.emit(start)
        recorder.emit(TurnEnd(recorder.turn, "completed", wall_clock(), *recorder.checkpoint_ids))

    def _invoke(self, turn: TurnInput) -> Work[None]:
        """Invoke the graph once. What it raises is an outcome, which the tree then holds."""
        replay, target, recorder, run_id = self.replay, self._target, self._recorder, uuid7()
        context, config = (yield from self._context(turn)), self._config(turn, run_id)
        recorder.attach(_HANDLER, has_context=context is not None)
        callbacks = turn.config.get("callbacks") or self._graph.config.get("callbacks")
        recorder.start_turn(
            # As the user spelled it, so that its hash, and a verifier's `inputs`, are the same in every run.
            replay.id_assigner.as_written(turn.value),
            self._head,
            turn.settings or {},
            store_recorded=self._graph.store is not None and replay.base_run.has_recorded_store,
            trace=trace_of(config | {"callbacks": callbacks}, run_id) if target.traced else (),
            sources=turn.answer_sources,
        )
        recorder.enter(run_id, Frame(recorder, run_id, None))
        options = {"context": context, "durability": durability.of_graph(in_memory=target.in_memory)}
        try:
            if not target.in_memory:
                under_way.follow(recorder, target.thread_id)
            with nullcontext() if target.traced else tracing_context(enabled=False):
                yield from self._run_graph(turn.value, config, options)
        except Halt:
            pass
        except BaseException as error:
            if replay.ending is None and not isinstance(error, Exception):
                raise
            self.error = error if isinstance(error, Exception) else None
            if replay.ending is None and recorder.turn not in replay.tree.turns[-1].ends:
                raise  # The graph refused to start, which is no outcome of the run.
            if context is None and failed_for_lack_of_context(error, replay.base_run.tree):
                replay.end(UsageError(error_messages.lacks_context(error)))
        finally:
            under_way.forget(recorder)
            if recorder.turn not in replay.tree.turns[-1].ends:
                recorder.end_turn(Halt())

    def _context(self, turn: TurnInput) -> Work[Any]:
        """The runtime context of this turn."""
        plan, turns = self.replay.plan, self.replay.tree.turns
        # The whole graph gets the sandbox's, so that no node can hand a tool one of production's objects.
        if plan.sandbox and plan.sandbox.given.context is not None:
            return plan.sandbox.given.context
        is_input = turn.value is not None and not isinstance(turn.value, Command)
        number = turns[-1].number + is_input if turns else 0
        return (yield from context_for(self._target.context, plan.original, number))

    def _config(self, turn: TurnInput, run_id: UUID) -> Any:
        """The recorded turn's config, under the caller's own, with what marks it as this replay's."""
        settings, given, plan = turn.settings or {}, turn.config, self.replay.plan
        return {
            **{name: value for name, value in settings.items() if name != "durability"},
            **given,
            "configurable": {
                **with_real_secrets(settings.get("configurable", {}), self._target.graph),
                **(plan.sandbox.given.configurable if plan.sandbox else {}),
                "thread_id": self._shown,
                REPLAY_KEY: self.replay,
            },
            "callbacks": _with_handler(given.get("callbacks")),
            "metadata": {
                **settings.get("metadata", {}),
                **given.get("metadata", {}),
                **(trace_metadata(plan) if self._target.traced and plan.isolated else {}),
                **({"multiverse_replay": self.replay.id} if plan.isolated else {}),
                "thread_id": self._target.thread_id,
            },
            "run_id": run_id,
        }

    def _run_graph(self, fed: Any, config: RunnableConfig, options: Mapping[str, Any]) -> Work[None]:
        """Run the graph to its end, and emit its chunks if the caller streams."""
        graph, stream = self._graph, self._target.stream
        if stream is None:
            yield from self._watching_handlers(
                twin(graph.invoke, graph.ainvoke, fed, config, stream_mode=[], **options)
            )
            return

        async def open_async() -> Any:
            return graph.astream(fed, config, **{**options, **stream})

        chunks = yield Twin(partial(graph.stream, fed, config, **{**options, **stream}), open_async)
        try:
            while (chunk := (yield from self._watching_handlers(twin(next, anext, chunks, _END)))) is not _END:
                with in_edition(LATEST_EDITION):  # The caller's code runs here.
                    yield Emit.of(chunk)
        except Abandoned:
            yield Twin(lambda: chunks.close(), lambda: chunks.aclose())
            raise

    def _watching_handlers(self, work: Work[T]) -> Work[T]:
        """Do the work with the graph's own callback handlers guarded, which also run outside its nodes."""
        return within(ReplayScope(self.replay), lambda: work) if self._graph.config.get("callbacks") else work


def _edition_of(turn: TurnInput, base: RunTree) -> int:
    """The edition of the hash rules for a turn: that of the recorded calls which it is likeliest to be served."""
    if turn.recorded:
        return turn.recorded.starts[turn.position].edition
    starts = (start for each in reversed(base.turns) for start in reversed(each.starts) if start.kind != "edit")
    return next((start.edition for start in starts), LATEST_EDITION)


def _with_handler(callbacks: Callbacks) -> Callbacks:
    if callbacks is None or isinstance(callbacks, list):
        return [_HANDLER, *(callbacks or ())]
    manager = callbacks.copy()
    manager.add_handler(_HANDLER)
    return manager
