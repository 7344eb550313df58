"""Reading a database without the code that wrote it."""

import json
from collections import deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import partial
from pathlib import PurePosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from langchain_core import messages
from langchain_core.documents import Document
from langgraph.checkpoint.serde import jsonplus
from langgraph.store.base import Item, SearchItem

from langgraph_multiverse.compat.checkpoints import EXT_TRANSCRIPT_REF, DeltaSnapshot, TranscriptRef
from langgraph_multiverse.store.codec.graph_types import MODULE, graph_type
from langgraph_multiverse.store.codec.nodes import MESSAGE_CLASSES, unpack


def _graph_value(name: str, /, *args: object, **kwargs: object) -> object:
    """An instance of one of LangGraph's own types."""
    return graph_type(name)(*args, **kwargs)


_CLASSES: list[type] = [
    *MESSAGE_CLASSES,
    *(
        messages.FunctionMessage,
        messages.RemoveMessage,
        messages.HumanMessageChunk,
        messages.ToolMessageChunk,
    ),
    *(Document, Item, SearchItem),
    *(date, time, timedelta, timezone, ZoneInfo, UUID, Decimal, set, frozenset, deque),
]
_BUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    **{(kind.__module__, kind.__name__): kind for kind in _CLASSES},
    ("datetime", "datetime"): datetime.fromisoformat,
    **{(MODULE, name): partial(_graph_value, name) for name in ("Command", "Interrupt", "Overwrite")},
    (MODULE, "Send"): lambda node, arg, timeout=None: _graph_value("Send", node, arg),
    ("pathlib", "PosixPath"): PurePosixPath,
    ("pathlib._local", "PosixPath"): PurePosixPath,
}


class InertSerializer(jsonplus.JsonPlusSerializer):
    """Builds a fixed list of safe types, and gives any other object as its fields, without importing its class."""

    speaks_msgpack = True

    def __init__(self) -> None:
        super().__init__(allowed_msgpack_modules=True)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        kind, payload = data
        if kind == "msgpack":
            return unpack(payload, _build)
        if kind in ("null", "bytes", "bytearray"):
            return super().loads_typed(data)
        return json.loads(payload) if kind == "json" else f"<{len(payload):,} bytes of {kind}>"


def _build(code: int, payload: bytes) -> Any:
    """An object of LangGraph's serializer: itself if its class is on our list, and else its fields."""
    fields = unpack(payload, _build)
    if code == jsonplus.EXT_DELTA_SNAPSHOT:
        return DeltaSnapshot(fields)
    if code == EXT_TRANSCRIPT_REF:
        return TranscriptRef(*fields)
    if code == jsonplus.EXT_NUMPY_ARRAY:
        import numpy

        dtype, shape, order, buffer = fields
        return numpy.frombuffer(buffer, dtype).reshape(shape, order=order)
    module, name, arguments = fields[:3]
    try:
        builder = _BUILDERS[module, name]
        if code in (jsonplus.EXT_CONSTRUCTOR_SINGLE_ARG, jsonplus.EXT_METHOD_SINGLE_ARG):
            return builder(arguments)
        return builder(*arguments) if code == jsonplus.EXT_CONSTRUCTOR_POS_ARGS else builder(**arguments)
    except Exception:
        return "**********" if name in ("SecretStr", "SecretBytes") else arguments
