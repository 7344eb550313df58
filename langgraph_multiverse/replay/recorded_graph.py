"""`mv.graph`: the user's graph, recorded."""

from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from typing import Any

from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel
from langsmith import uuid7

from langgraph_multiverse.capture.handler import MultiverseCallbackHandler
from langgraph_multiverse.capture.recording_cache import RecordingCache
from langgraph_multiverse.capture.recording_store import RecordingStore
from langgraph_multiverse.compat.graphs import copy_graph
from langgraph_multiverse.history.runs import REPLAY_MARK
from langgraph_multiverse.replay.conversation import converse
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.graph.context import is_context_function
from langgraph_multiverse.sync_async import Work, blocking, iterate_async, iterate_sync, run_async, run_sync


def recorded_graph(engine: Engine) -> Any:
    """A copy of the engine's graph that records each run, with its memory store and its node cache."""
    graph, store = engine.graph, engine.graph.store
    handler = MultiverseCallbackHandler(engine.saver, virtual_time=engine.virtual_time)
    config = {
        **(graph.config or {}),
        "callbacks": merge_configs(graph.config, {"callbacks": [handler]})["callbacks"],
    }
    if store is not None and not isinstance(store, RecordingStore):
        store = RecordingStore(store)
    recorded = copy_graph(graph, config=config, store=store)
    base: Any = type(graph)

    class RecordedGraph(base):  # type: ignore[misc]
        """In a replay's thread, a turn runs under that replay's branch. `invoke` goes through these two."""

        def stream(self, input: object, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
            turn = run_sync(_conversation(engine, self.config, input, config, options))
            yield from iterate_sync(turn) if turn else base.stream(*_noting_cache(self, input, config), **options)

        async def astream(
            self, input: object, config: RunnableConfig | None = None, **options: Any
        ) -> AsyncIterator[Any]:
            turn = await run_async(_conversation(engine, self.config, input, config, options))
            chunks: Any = iterate_async(turn) if turn else base.astream(*_noting_cache(self, input, config), **options)
            async with aclosing(chunks):
                async for chunk in chunks:
                    yield chunk

    RecordedGraph.__name__ = RecordedGraph.__qualname__ = base.__name__
    recorded.__class__ = RecordedGraph
    return recorded


def _noting_cache(graph: Pregel[Any], fed: Any, config: RunnableConfig | None) -> tuple[Any, Any, Any]:
    """The arguments of `stream`. A cache is not told which run asks, so each turn gets its own."""
    if graph.cache is None:
        return graph, fed, config
    run_id = (config or {}).get("run_id") or uuid7()
    return copy_graph(graph, cache=RecordingCache(graph.cache, run_id)), fed, {**(config or {}), "run_id": run_id}


def _conversation(
    engine: Engine, own: RunnableConfig | None, fed: Any, config: RunnableConfig | None, options: dict[str, Any]
) -> Work[Work[None] | None]:
    """The work of this turn if its thread is a replay's, or else None. It also fills in the engine's context."""
    if options.get("context") is None and not is_context_function(engine.context):
        options["context"] = engine.context
    location = {**(own or {}).get("configurable", {}), **(config or {}).get("configurable", {})}
    thread_id = str(location.get("thread_id", ""))
    origin = (yield from blocking(engine.history.replay_of, thread_id)) if REPLAY_MARK in thread_id else None
    return (
        converse(engine, origin, fed, {**(config or {}), "configurable": location}, dict(options)) if origin else None
    )
