"""The encoding of values: MessagePack, with extension types that point at blobs."""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import ormsgpack
from langchain_core import messages

ADDRESS_BYTES = 12
MAX_VALUE_BYTES = 256 * 2**20
MAX_NESTING = 250

# The options of LangGraph's serializer, so that the same objects count as plain data here and there.
OPTIONS = (
    ormsgpack.OPT_NON_STR_KEYS
    | ormsgpack.OPT_PASSTHROUGH_DATACLASS
    | ormsgpack.OPT_PASSTHROUGH_DATETIME
    | ormsgpack.OPT_PASSTHROUGH_ENUM
    | ormsgpack.OPT_PASSTHROUGH_UUID
    | ormsgpack.OPT_REPLACE_SURROGATES
)

# A message's class is stored as its position here.
MESSAGE_CLASSES: tuple[type[messages.BaseMessage], ...] = (
    messages.HumanMessage,
    messages.AIMessage,
    messages.ToolMessage,
    messages.SystemMessage,
    messages.ChatMessage,
    messages.AIMessageChunk,
)


class Tag(IntEnum):
    """The extension types, and what each one holds."""

    BLOB = 1  # an address
    VALUE = 2  # an encoded value inside one of our own records
    OPAQUE = 3  # [type, bytes] from the user's serializer
    MESSAGE = 4  # [class, id, the other fields]
    LIST = 5  # [length of the earlier list, that list, more items, a shortcut], the last three encoded
    SEND = 6  # [node, arg]
    COMMAND = 7  # [graph, update, resume, goto]
    OVERWRITE = 8  # [value]
    SNAPSHOT = 9  # [value] of a DeltaChannel


BLOB, VALUE, OPAQUE, MESSAGE, LIST, SEND, COMMAND, OVERWRITE, SNAPSHOT = map(int, Tag)


class Node:
    """An encoded value, and the blobs that it points at. A blob is a node with an address."""

    __slots__ = ("data", "links", "ready")

    def __init__(self, data: bytes, links: "dict[bytes, Node]") -> None:
        self.data = data
        self.links = links
        self.ready: Any = None  # A form of this blob that is quicker to thaw, once it has been thawed.


NO_LINKS: dict[bytes, Node] = {}


def pack(value: Any, default: Any = None) -> bytes:
    return ormsgpack.packb(value, default=default, option=OPTIONS)


def unpack(data: bytes, hook: Any = None) -> Any:
    return ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)


def tagged(tag: int, payload: Any) -> bytes:
    return ormsgpack.packb(ormsgpack.Ext(tag, pack(payload)))


def links_of(nodes: Iterable[Node]) -> dict[bytes, Node]:
    links: dict[bytes, Node] = {}
    for node in nodes:
        links.update(node.links)
    return links or NO_LINKS


def record(fields: Any) -> Node:
    """One of our own records: plain data with nodes anywhere inside."""
    links: dict[bytes, Node] = {}

    def embed(value: Any) -> ormsgpack.Ext:
        node: Node = value if type(value) is Node else value.node
        links.update(node.links)
        return ormsgpack.Ext(VALUE, node.data)

    return Node(pack(fields, embed), links)


def fields_of(data: bytes) -> Any:
    """The fields of a record, with each value left encoded."""
    return unpack(data, lambda tag, payload: payload)


def addresses_in(data: bytes) -> list[bytes]:
    found: list[bytes] = []

    def collect(tag: int, payload: bytes) -> None:
        if tag == BLOB:
            found.append(payload)
        elif tag == LIST:
            for part in unpack(payload)[1:]:
                unpack(part, collect)
        elif tag != OPAQUE:
            unpack(payload, collect)

    unpack(data, collect)
    return found
