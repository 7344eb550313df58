"""Invoking a copy of the user's graph, on a replay's own checkpointer, store and cache."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from langsmith import tracing_context, uuid7

from langgraph_multiverse.capture.frames import Frame
from langgraph_multiverse.capture.handler import RecordingHandler
from langgraph_multiverse.capture.recording_store import RecordingStore
from langgraph_multiverse.compat.graphs import copy_graph, graph_values
from langgraph_multiverse.compat.loops import holds_whole_state
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.journal.state import snapshot_of
from langgraph_multiverse.journal.tracing import trace_of
from langgraph_multiverse.journal.tree import RunTree, Turn
from langgraph_multiverse.replay import durability, messages
from langgraph_multiverse.replay.hooks.install import install
from langgraph_multiverse.replay.memory_store import OverlayStore
from langgraph_multiverse.replay.node_cache import ReplayedCache
from langgraph_multiverse.replay.recorder import ReplayRecorder
from langgraph_multiverse.replay.savers import Redirected
from langgraph_multiverse.replay.state import REPLAY_KEY, Halt, ReplayState
from langgraph_multiverse.sync_async import Abandoned, Emit, Twin, Work, blocking, twin

T = TypeVar("T")

_HANDLER = RecordingHandler()
_END: Any = object()


@dataclasses.dataclass
class GraphTarget:
    """Where and how a replay's graph runs."""

    graph: Any
    saver: Any
    thread_id: str
    context: Any = None
    in_memory: bool = False
    traced: bool = True
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    stream: Mapping[str, Any] | None = None
    """Options for `graph.stream`, if the caller wants its chunks."""


class Invoker:
    def __init__(self, replay: ReplayState, target: GraphTarget) -> None:
        install()
        self.replay = replay
        self.target = target
        self.head: str | None = None
        self.recorder = ReplayRecorder(replay)
        self.error: Exception | None = None
        """What the graph raised in the last turn."""
        self.shown = target.thread_id if replay.is_real else replay.base_run.visible_thread_id
        self.saver = (
            target.saver if target.in_memory else Redirected(target.saver, self.shown, target.thread_id, self._saved)
        )
        store = target.graph.store
        if store is not None:
            store = store.inner if isinstance(store, RecordingStore) else store
            store = replay.store_view = OverlayStore(store, replay, replay.own.entries)
        config = {k: v for k, v in (target.graph.config or {}).items() if k != "callbacks" or target.traced}
        self.cache = None if target.graph.cache is None else ReplayedCache(replay)
        self.graph = copy_graph(
            target.graph, checkpointer=self.saver, store=store, cache=self.cache, config=config, auto_validate=False
        )

    def _saved(self, checkpoint_id: str) -> None:
        self.head = checkpoint_id
        self.recorder.saved(checkpoint_id)

    def _stored(self, function: Any, *args: Any, **kwargs: Any) -> Work[Any]:
        if self.target.in_memory:
            return function(*args, **kwargs)
        return (yield from blocking(function, *args, **kwargs))

    @property
    def _own(self) -> Turn | None:
        return self.replay.own.turns[-1] if self.replay.own.turns else None

    def final_values(self) -> Callable[[], Any]:
        """Reads the state from the graph's own channels where it can, which spares a round trip to the saver."""
        if (loop := self.replay.loop) is not None and holds_whole_state(loop):
            return partial(graph_values, loop.channels, self.graph.stream_channels_asis)
        return lambda: snapshot_of(self.graph, self.shown).values

    def turn(self, fed: Any, settings: Any, sources: Any = None, config: Mapping[str, Any] | None = None) -> Work[None]:
        """Invoke the graph once. What it raises is an outcome, which the tree then holds."""
        replay, target, settings = self.replay, self.target, settings or {}
        recorder = self.recorder = ReplayRecorder(replay)
        recorder.handler, run_id, self.error = _HANDLER, uuid7(), None
        replay.ends_in_memory = target.in_memory and replay.turn is replay.base_run.tree.turns[-1]
        replay.durability_of_subgraphs = durability.of_subgraphs(settings.get("durability"), in_memory=target.in_memory)
        recorder.had_context = target.context is not None
        if self.cache:
            self.cache.recorder = recorder
        given = dict(config or {})
        run_config: Any = {
            **{name: value for name, value in settings.items() if name != "durability"},
            **given,
            "configurable": {**settings.get("configurable", {}), "thread_id": self.shown, REPLAY_KEY: replay},
            "callbacks": _with_handler(given.get("callbacks")),
            "metadata": {
                **settings.get("metadata", {}),
                **given.get("metadata", {}),
                **target.metadata,
                "thread_id": target.thread_id,
            },
            "run_id": run_id,
        }
        trace = trace_of(run_config | _own_callbacks(self.graph, given), run_id) if target.traced else ()
        recorded = bool(replay.store_view and replay.store_view.is_recorded)
        # As the user spelled it, so that its hash, and a verifier's `inputs`, are the same in every run.
        noted = replay.id_assigner.as_written(fed)
        recorder.start_turn(noted, self.head, settings, store_recorded=recorded, trace=trace, sources=sources)
        recorder.enter(run_id, Frame(recorder, run_id, None))
        options = {
            "context": target.context,
            "durability": durability.of_graph(in_memory=target.in_memory),
            **(target.stream or {}),
        }
        try:
            with nullcontext() if target.traced else tracing_context(enabled=False):
                if target.stream is None:
                    invoke = twin(self.graph.invoke, self.graph.ainvoke, fed, run_config, stream_mode=[], **options)
                    yield from self._watching_handlers(invoke)
                else:
                    yield from _relay(self.graph, fed, run_config, options, self._watching_handlers)
        except Halt:
            pass
        except BaseException as error:
            if replay.ending is None and not isinstance(error, Exception):
                raise
            self.error = error if isinstance(error, Exception) else None
            if replay.ending is None and recorder.turn not in replay.own.turns[-1].ends:
                raise  # The graph refused to start, which is no outcome of the run.
            if target.context is None and "'NoneType'" in str(error) and _needs_context(replay.base_run.tree):
                replay.ending = replay.ending or UsageError(messages.lacks_context(error))
        finally:
            if recorder.turn not in replay.own.turns[-1].ends:
                recorder.end_turn(Halt())

    def _watching_handlers(self, work: Work[T]) -> Work[T]:
        """The graph's own callback handlers also run outside its nodes, where the guard is otherwise off."""
        return self.replay.in_permit(lambda: work) if (self.graph.config or {}).get("callbacks") else work


def _needs_context(tree: RunTree) -> bool:
    had_one = any(turn.start.had_context for turn in tree.turns)
    return had_one and not any(turn.end and "'NoneType'" in str(turn.end.error) for turn in tree.turns)


def _relay(
    graph: Any, fed: Any, config: Any, options: Mapping[str, Any], watching: Callable[[Work[Any]], Work[Any]]
) -> Work[None]:
    async def open_async() -> Any:
        return graph.astream(fed, config, **options)

    chunks = yield Twin(partial(graph.stream, fed, config, **options), open_async)
    try:
        while (chunk := (yield from watching(twin(next, anext, chunks, _END)))) is not _END:
            yield Emit.of(chunk)
    except Abandoned:
        yield Twin(lambda: chunks.close(), lambda: chunks.aclose())
        raise


def _with_handler(callbacks: Any) -> Any:
    if callbacks is None or isinstance(callbacks, list):
        return [_HANDLER, *(callbacks or ())]
    manager = callbacks.copy()
    manager.add_handler(_HANDLER)
    return manager


def _own_callbacks(graph: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    return {"callbacks": given.get("callbacks") or (graph.config or {}).get("callbacks")}
