"""The private names that the saver needs. It imports no other part of this package."""

from typing import Any

from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite

__all__ = [
    "DeltaSnapshot",
    "Transcript",
    "TranscriptEntry",
    "TranscriptRef",
    "TranscriptWrite",
    "listed_classes",
    "schema_classes",
]


def schema_classes(graph: Any) -> frozenset[tuple[str, ...]]:
    """The classes that the schemas of a graph and its subgraphs name, as LangGraph's strict mode collects them."""
    from langgraph._internal._serde import build_serde_allowlist

    found: set[tuple[str, ...]] = set()
    for each in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        builder = getattr(each, "builder", None)
        schemas = [getattr(builder, f"{name}_schema", None) for name in ("state", "input", "output", "context")]
        schemas += [node.input_schema for node in getattr(builder, "nodes", {}).values()]
        schemas += _response_schemas(each)
        found |= build_serde_allowlist(schemas=schemas, channels=getattr(each, "channels", None))  # type: ignore[arg-type]
    return frozenset(found)


def _response_schemas(graph: Any) -> list[Any]:
    """`create_agent` keeps its `response_format` nowhere but in its model node's closure."""
    function: Any = getattr(getattr(getattr(graph, "nodes", {}).get("model"), "bound", None), "func", None)
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    if "initial_response_format" not in names:
        return []
    return [getattr(function.__closure__[names.index("initial_response_format")].cell_contents, "schema", None)]


def listed_classes(serde: Any) -> frozenset[tuple[str, ...]]:
    """The classes that a serializer was given by name, as `allowed_msgpack_modules`."""
    listed = getattr(serde, "_allowed_msgpack_modules", None)
    return frozenset(listed) if isinstance(listed, set | tuple) else frozenset()
