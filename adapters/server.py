"""Recording under the LangGraph server, and replaying its threads outside it.

In `langgraph.json`: `"checkpointer": {"path": "langgraph_multiverse.adapters.server.checkpointer"}`.
In the app: `graph = recorded(builder.compile())`.
"""

import asyncio
import atexit
import logging
import os
import threading
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import cache
from typing import Any, TypeAlias

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore

from langgraph_multiverse import MultiverseCallbackHandler, MultiverseSaver, RecordingStore, UsageError

from .server_store import ServerStore

_Graph: TypeAlias = "Pregel[Any, Any, Any, Any]"
_GraphOrBuilder: TypeAlias = "_Graph | StateGraph[Any, Any, Any, Any]"

DATABASE_SETTING = "MULTIVERSE_DB"
DEFAULT_DATABASE = "runs.db"

logger = logging.getLogger("langgraph_multiverse")

# The server enters the factory once in each of its threads, and the handler learns of a turn from the very saver
# that the turn reads. So a process has one.
_saver: MultiverseSaver | None = None
_opening = threading.Lock()


@asynccontextmanager
async def checkpointer() -> AsyncIterator[MultiverseSaver]:
    """The server's checkpointer. The database that MULTIVERSE_DB names, encrypted if LANGGRAPH_AES_KEY is set."""
    saver = await asyncio.to_thread(_open)
    try:
        yield saver
    finally:
        await asyncio.to_thread(saver.store.flush_all)


def _open() -> MultiverseSaver:
    global _saver
    with _opening:
        if _saver is None:
            serde = EncryptedSerializer.from_pycryptodome_aes() if os.environ.get("LANGGRAPH_AES_KEY") else None
            _saver = MultiverseSaver(os.environ.get(DATABASE_SETTING) or DEFAULT_DATABASE, serde=serde)
            atexit.register(_saver.close)
        return _saver


class _Handler(MultiverseCallbackHandler):
    """The callback handler of a served graph.

    Attached when the app is imported, which is before the server opens the saver, and may be in no server.
    """

    def __init__(self) -> None:
        self.virtual_time = False

    def open_turn(self, run_id: Any, outer: Any, inputs: Any, metadata: Mapping[str, Any]) -> None:
        if _saver is not None:
            self.saver = _saver
            super().open_turn(run_id, outer, inputs, metadata)
        elif "langgraph_api_version" in metadata:
            _warn_of_missing_checkpointer()


@cache
def _warn_of_missing_checkpointer() -> None:
    logger.warning('Nothing is recorded: add "checkpointer": {"path": "%s.checkpointer"} to langgraph.json.', __name__)


def recorded(graph: _GraphOrBuilder) -> _Graph:
    """The graph for `langgraph.json`: its steps, calls and store operations are recorded under the server."""
    graph = _adapted(graph)
    if graph.checkpointer:
        raise UsageError("The server gives a graph its checkpointer. Compile this one without.")
    return graph.with_config(callbacks=[_Handler()])


def local(graph: _GraphOrBuilder, saver: MultiverseSaver, store: BaseStore | str | None = None) -> _Graph:
    """A server's graph as `Multiverse` needs it, to replay the threads in `saver`.

    `store` answers the reads that are not on record: a store, or the URL of the running server.
    """
    graph = _adapted(graph)
    store = store or graph.store
    store = store if isinstance(store, BaseStore) else ServerStore(store)
    return graph.copy({"checkpointer": saver, "store": store})


def _adapted(graph: _GraphOrBuilder) -> _Graph:
    """A copy of the graph, compiled if need be, whose class also has the methods of `_Served`."""
    graph = graph.compile() if isinstance(graph, StateGraph) else graph
    if not isinstance(graph, Pregel):
        raise UsageError(f"Expected a graph, and got {type(graph).__name__}. In a factory, wrap the graph it returns.")
    if isinstance(graph, _Served):
        return graph
    adapted = graph.copy()
    adapted.__class__ = _served(type(graph))
    return adapted


@cache
def _served(base: Any) -> Any:
    return type(base.__name__, (_Served, base), {})


class _Served(Pregel[Any, Any, Any, Any]):
    """Mixed into a served graph's class, to record its store and to give a replay the run's context."""

    def copy(self, update: dict[str, Any] | None = None) -> Any:
        """This is how the server hands a graph its checkpointer and its store."""
        update = dict(update or {})
        given = update.get("checkpointer")
        if _saver is not None and given and not isinstance(given, MultiverseSaver) and hasattr(given, "store"):
            # The server's wrapper forwards neither, and a graph with a transcript channel cannot do without.
            given.aget_transcript = _saver.aget_transcript
            given.aget_delta_channel_history = _saver.aget_delta_channel_history
            if update.get("store") is not None:
                update["store"] = RecordingStore(update["store"])
        return super().copy(update)

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        yield from super().stream(input, config, **self._with_context(config, options))

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncIterator[Any]:
        chunks: Any = super().astream(input, config, **self._with_context(config, options))
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def _with_context(self, config: RunnableConfig | None, options: dict[str, Any]) -> dict[str, Any]:
        """The server mirrors a run's context in `configurable`, which is recorded. A replay gets it back."""
        given = (config or {}).get("configurable", {})
        if options.get("context") is not None or self.context_schema is None or "assistant_id" not in given:
            return options
        fields = (self.get_context_jsonschema() or {}).get("properties", {})
        return {**options, "context": {name: given[name] for name in fields if name in given} or None}
