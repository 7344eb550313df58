"""The encoding of values: MessagePack, with extension types that point at blobs."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, Self

import ormsgpack
from langchain_core import messages

ADDRESS_BYTES = 12
"""Among a billion blobs, two share an address with a chance below one in 10^11."""
LARGE_BYTES = 1024
"""From this size on, sharing a blob between threads saves more than its rows cost."""
HEAVY_BYTES = 8192
"""The most that a thread stores twice of one value after the cache has forgotten it."""
MAX_VALUE_BYTES = 256 * 2**20
"""As hexadecimal text in a statement, it still fits into PostgreSQL's gigabyte."""
MAX_NESTING = 250
"""Just under the depth at which ormsgpack gives up."""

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


# The extension types, and what each one holds.
BLOB = 1  # an address
VALUE = 2  # an encoded value inside one of our own records
OPAQUE = 3  # [type, bytes] from the user's serializer
MESSAGE = 4  # [class, id, the other fields]
LIST = 5  # [length of an earlier list, that list encoded, more items encoded]; always a blob of its own
SEND = 6  # [node, arg]
COMMAND = 7  # [graph, update, resume, goto]
OVERWRITE = 8  # [value]
SNAPSHOT = 9  # [value] of a DeltaChannel

POINTER = bytes([0xC7, ADDRESS_BYTES, BLOB])  # What stands before an address.


class Node:
    """An encoded value, and the blobs that it points at. A blob is a node with an address."""

    __slots__ = ("address", "data", "heavy", "large", "links", "ready", "weight")

    address: bytes
    large: bool  # It is stored once for all threads.
    heavy: bool  # With the blobs below it, it is worth a row in its thread's index.
    weight: int  # The bytes at and below it that no index covers.

    def __init__(self, data: bytes, links: "Links") -> None:
        self.data = data
        self.links = links
        self.ready: Any = None  # A form of this blob that is quicker to thaw, once it has been thawed.

    def as_blob(self, address: bytes) -> Self:
        """Give it its address, and work out how it is to be stored."""
        self.address = address
        weight = len(self.data)
        self.large = weight >= LARGE_BYTES and not self.links
        for blob in self.links.values():
            weight += blob.weight
        self.heavy = weight >= HEAVY_BYTES and not self.large
        self.weight = 0 if self.heavy or self.large else weight
        return self


Links = dict[bytes, Node]
"""The blobs that a value points at, by address."""
NO_LINKS: Links = {}


pack = partial(ormsgpack.packb, option=OPTIONS)


def unpack(data: bytes, hook: Callable[[int, bytes], object] | None = None) -> Any:
    """Decode MessagePack. `hook(tag, payload)` builds each extension."""
    return ormsgpack.unpackb(data, ext_hook=hook, option=ormsgpack.OPT_NON_STR_KEYS)


def tagged(tag: int, payload: object) -> bytes:
    """The bytes of an extension value."""
    return ormsgpack.packb(ormsgpack.Ext(tag, pack(payload)))


def links_of(nodes: Iterable[Node]) -> dict[bytes, Node]:
    """The blobs that any of these nodes point at."""
    links: dict[bytes, Node] = {}
    for node in nodes:
        links.update(node.links)
    return links or NO_LINKS


def record(fields: object) -> Node:
    """One of our own records: plain data with nodes anywhere inside."""
    links: dict[bytes, Node] = {}

    def embed(value: Any) -> ormsgpack.Ext:
        node: Node = value if type(value) is Node else value.node
        links.update(node.links)
        return ormsgpack.Ext(VALUE, node.data)

    return Node(pack(fields, default=embed), links)


def fields_of(data: bytes) -> Any:
    """The fields of a record, with each value left encoded."""
    return unpack(data, lambda tag, payload: payload)


def split(node: Node, names: Mapping[bytes, Any]) -> list[Any]:
    """The node's bytes in pieces, with each pointer between them replaced by its address's name."""
    data, links, start = node.data, node.links, 0
    pieces: list[Any] = []
    at = data.find(POINTER) if links else -1
    while at >= 0:
        end = at + len(POINTER) + ADDRESS_BYTES
        if (address := data[end - ADDRESS_BYTES : end]) in links:  # Else it is the user's bytes.
            pieces += data[start:at], names[address]
            start = end
        at = data.find(POINTER, max(start, at + 1))
    pieces.append(data[start:])
    return pieces


def join(pieces: list[Any], address_of: Callable[[Any], bytes]) -> bytes:
    """The inverse of `split`: the bytes, with a pointer in the place of each name."""
    parts = pieces.copy()
    parts[1::2] = [POINTER + address_of(name) for name in pieces[1::2]]
    return b"".join(parts)


def addresses_in(data: bytes) -> list[bytes]:
    """The addresses in a record, or in a value inside one."""
    if data.startswith(POINTER):
        return [data[len(POINTER) :]]
    found: list[bytes] = []

    def collect(tag: int, payload: bytes) -> None:
        if tag == BLOB:
            found.append(payload)
        elif tag != OPAQUE:
            unpack(payload, collect)

    unpack(data, collect)
    return found
