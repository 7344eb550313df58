"""The private names that the saver needs. Each may be missing, and then only its own feature is.

The saver depends on `langgraph-checkpoint` alone, so nothing here imports `langgraph` itself before a graph has.
"""

import sys
from collections import namedtuple
from typing import TYPE_CHECKING, Any

from langchain_core.runnables import RunnableConfig

from langgraph_multiverse.compat.upstream import find

__all__ = [
    "EXT_TRANSCRIPT_REF",
    "DeltaSnapshot",
    "Transcript",
    "TranscriptConflictError",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
    "is_graph_run",
    "listed_classes",
    "schema_classes",
]

EXT_TRANSCRIPT_REF = 8
"""Its MessagePack extension code, which is in stored data and so cannot change."""


def _tuple_class(name: str, fields: str, optional: int = 0) -> Any:
    """The checkpoint library's named tuple, or else a like one.

    A library that lacks the class makes no such value, but a database may hold one.
    """
    own = namedtuple(name, fields, defaults=[None] * optional)  # type: ignore[misc]
    return find(f"langgraph.checkpoint.serde.types:{name}", own)


if TYPE_CHECKING:
    from langgraph.checkpoint.base import TranscriptConflictError
    from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
    from langgraph.checkpoint.serde.types import _Transcript as Transcript
    from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
    from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
    from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite
    from langgraph.pregel import Pregel
else:
    DeltaSnapshot = _tuple_class("_DeltaSnapshot", "value")
    Transcript = _tuple_class("_Transcript", "transcript_id entries has_later_entries")
    TranscriptEntry = _tuple_class("_TranscriptEntry", "seq message_id value search_text", 1)
    TranscriptRef = _tuple_class("_TranscriptRef", "transcript_id head")
    TranscriptWrite = _tuple_class(
        "_TranscriptWrite", "transcript_id base head entries parent_transcript_id fork_seq", 3
    )
    TranscriptConflictError = find("langgraph.checkpoint.base:TranscriptConflictError", ValueError)


def is_graph_run(config: RunnableConfig) -> bool:
    """Whether a graph that is running gave the saver this config. That of `get_state` has no runtime in it."""
    key = getattr(sys.modules.get("langgraph._internal._constants"), "CONFIG_KEY_RUNTIME", "__pregel_runtime")
    return key in config["configurable"]


def schema_classes(graph: "Pregel[Any]") -> frozenset[tuple[str, ...]]:
    """The classes that the schemas of a graph and its subgraphs name, as LangGraph's strict mode collects them."""
    build_serde_allowlist = find("langgraph._internal._serde:build_serde_allowlist", lambda **_: set())
    found: set[tuple[str, ...]] = set()
    for each in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        builder = getattr(each, "builder", None)
        schemas = [getattr(builder, f"{name}_schema", None) for name in ("state", "input", "output", "context")]
        schemas += [node.input_schema for node in getattr(builder, "nodes", {}).values()]
        schemas += _response_schemas(each)
        found |= build_serde_allowlist(schemas=schemas, channels=getattr(each, "channels", None))
    return frozenset(found)


def _response_schemas(graph: object) -> list[Any]:
    """The class of an agent's `response_format`, which `create_agent` keeps only in its model node's closure."""
    function: Any = getattr(getattr(getattr(graph, "nodes", {}).get("model"), "bound", None), "func", None)
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    if "initial_response_format" not in names:
        return []
    return [getattr(function.__closure__[names.index("initial_response_format")].cell_contents, "schema", None)]


def listed_classes(serde: object) -> frozenset[tuple[str, ...]]:
    """The classes that a serializer was given by name, as `allowed_msgpack_modules`."""
    listed = getattr(serde, "_allowed_msgpack_modules", None)
    return frozenset(listed) if isinstance(listed, set | tuple) else frozenset()
