"""Checking blobs and rows from outside the store, and encoding them anew.

Every byte string that a reader would decode is decoded here first, so nothing unchecked hides inside one.
Whatever is malformed raises an exception, of any class.
"""

from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from ormsgpack import Ext, Fragment
from pydantic import ConfigDict, TypeAdapter

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.errors import LimitError, UsageError
from langgraph_multiverse.store.codec import nodes
from langgraph_multiverse.store.codec.freezing import Freezer
from langgraph_multiverse.store.codec.inert import InertSerializer
from langgraph_multiverse.store.codec.nodes import NO_LINKS, Node, links_of, pack, tagged, unpack
from langgraph_multiverse.store.codec.thawing import thaw
from langgraph_multiverse.store.codec.untrusted import GUARDED, Schemas, UntrustedReader
from langgraph_multiverse.store.tables.log import CHECKPOINT, JOURNAL, TRANSCRIPT, WRITES
from langgraph_multiverse.values.hashing import canonical, plain

MAX_EXPANDED_BYTES = 512 * 2**20
"""Of one value with its shared parts spelled out. A few blobs that each point twice at the last can be any size."""
MAX_DEPTH = nodes.MAX_NESTING + 50
"""What the store takes, and room for its own wrappings."""

_ITEM_SHARE = 1 / 32  # A number or a text is that much quicker to build than a list or a shared part.
_HARMLESS = frozenset({"null", "bytes", "bytearray"})
_FIELD_COUNTS = {nodes.MESSAGE: 3, nodes.SEND: 2, nodes.COMMAND: 4, nodes.OVERWRITE: 1, nodes.SNAPSHOT: 1}


class _Extension:
    """A MessagePack extension, left closed at first so that depth is checked before each descent."""

    __slots__ = ("encoded", "payload", "tag")

    encoded: Any

    def __init__(self, tag: int, payload: bytes) -> None:
        self.tag, self.payload = tag, payload


class _Value(NamedTuple):
    """A value that has been checked, with its size and depth once its shared parts are spelled out."""

    node: Node
    size: int
    depth: int
    length: int | None = None
    """Of a list."""
    is_opaque: bool = False
    objects: float = 0
    """How many are built when it is read, with its shared parts spelled out."""


_Id = str | bytes | list[str | bytes] | None
_ROWS: dict[int, Any] = {
    CHECKPOINT: tuple[_Id, int | str, int | None, None, _Extension, _Extension, list[Any], list[_Extension]],
    WRITES: tuple[_Id, list[_Extension], _Extension],
    TRANSCRIPT: tuple[_Id, int | None, int, list[tuple[_Id, _Extension]]],
    JOURNAL: tuple[list[Any] | None, ...],
}
_CONFIG = ConfigDict(arbitrary_types_allowed=True, defer_build=True)
_SHAPES: dict[int, TypeAdapter[Any]] = {kind: TypeAdapter(row, config=_CONFIG) for kind, row in _ROWS.items()}


class Inspector:
    """Checks the blobs and rows of a file, and encodes them for this store.

    Takes blobs in order. A pointer in them holds the position of an earlier one.

    `spend` is told how many objects a reader will build, before any is, and raises if that is too many.
    """

    def __init__(self, freezer: Freezer, *, trusted: bool, spend: Callable[[int], None]) -> None:
        self._spend = spend
        self._largest = 0.0
        self._freezer = freezer
        self._trusted = trusted
        self._inert = UntrustedReader(InertSerializer(), Schemas())
        self._blobs: list[_Value] = []
        self._messages: dict[bytes, _Value] = {}

    def blob(self, data: bytes) -> None:
        """Check the next blob, and keep it for the later ones that point at it."""
        value = self._value(data, 0, is_blob=True)
        self._blobs.append(value._replace(node=self._freezer.outline(value.node, 0)))

    def row(self, kind: int, data: bytes) -> Node:
        """Check a row's record, and return it with this store's addresses."""
        fields, parts = unpack(data, _Extension), []
        _SHAPES[kind].validate_python(fields)
        _require(kind != JOURNAL or fields[0] is None, "a journal row names a run of another database")
        for extension, _ in _walk(fields)[0]:
            _require(extension.tag == nodes.VALUE, "a row holds something other than values")
            value = self._value(extension.payload, 0)
            parts.append(node := value.node)
            # Every value of the journal is read. Of the checkpoints, which share most of theirs, only the last is.
            self._spend(int(value.objects if kind == JOURNAL else max(value.objects - self._largest, 0)))
            self._largest = max(self._largest, value.objects)
            extension.encoded = Ext(nodes.VALUE, node.data)
        return Node(_repacked(fields), links_of(parts))

    def _value(self, data: bytes, above: int, *, is_blob: bool = False) -> _Value:
        """Check an encoded value that has `above` containers around it."""
        tree = unpack(data, _Extension)
        if type(tree) is _Extension:
            value = self._list(tree.payload) if is_blob and tree.tag == nodes.LIST else self._extension(tree, above)
        else:
            value = self._tree(tree, len(data), above)
        _check_limits(value, above)
        return value

    def _tree(self, tree: object, size: int, above: int) -> _Value:
        extensions, depth, objects = _walk(tree)
        _check_depth(above + depth)
        parts = []
        for extension, level in extensions:
            part = self._extension(extension, above + level)
            extension.encoded = Fragment(part.node.data)
            size, depth = size + part.size - len(extension.payload), max(depth, level + part.depth)
            parts.append(part.node)
            objects += part.objects + 1
        return _Value(
            Node(_repacked(tree), links_of(parts)),
            size,
            depth,
            len(tree) if type(tree) is list else None,
            False,
            objects,
        )

    def _extension(self, extension: _Extension, above: int) -> _Value:
        tag, payload = extension.tag, extension.payload
        if tag == nodes.BLOB:
            return self._blobs[int.from_bytes(payload)]
        if tag == nodes.OPAQUE:
            kind, data = unpack(payload)
            return self._opaque(kind, data, above)
        if tag == nodes.MESSAGE and payload in self._messages:
            return self._messages[payload]
        fields = unpack(payload, _Extension)
        _require(type(fields) is list and len(fields) == _FIELD_COUNTS[tag], "an object has the wrong fields")
        _require(tag != nodes.MESSAGE or fields[0] in range(len(nodes.MESSAGE_CLASSES)), "a message has no class")
        inner = self._tree(fields, len(payload), above)
        value = _Value(
            Node(pack(Ext(tag, inner.node.data)), inner.node.links), inner.size, inner.depth, objects=inner.objects
        )
        if tag == nodes.MESSAGE:
            _check_limits(value, above)
            self._spend(int(value.objects))
            _check_message(thaw(value.node.data, value.node.links, self._inert))
            self._messages[payload] = value
        return value

    def _list(self, payload: bytes) -> _Value:
        length, *halves = unpack(payload)
        earlier, more = (self._value(half, 0) for half in halves)
        # A serializer that took a whole list leaves its length unknown.
        _require(type(length) is int and length > 0 and earlier.length in (length, None), "a list has lost items")
        _require(all(half.length is not None or half.is_opaque for half in (earlier, more)), "a list is none")
        node = Node(tagged(nodes.LIST, [length, earlier.node.data, more.node.data]), links_of((earlier[0], more[0])))
        total = None if more.length is None else length + more.length
        return _Value(
            node,
            earlier.size + more.size,
            max(earlier.depth, more.depth),
            total,
            more.is_opaque,
            earlier.objects + more.objects + 1,
        )

    def _opaque(self, kind: str, data: bytes, above: int) -> _Value:
        """Check an object of a serializer's. Unless the file is trusted, it is marked as guarded, or refused."""
        _require(type(kind) is str and type(data) is bytes, "a serialized object has no type")
        depth, objects = 0, 0.0
        if kind == GUARDED or (kind == "msgpack" and not self._trusted):
            depths, counts = zip(*_serialized_parts(data, above), strict=True)
            kind, depth, objects = GUARDED, max(depths) - above, sum(counts) + len(counts)
        elif kind not in _HARMLESS and not self._trusted:
            raise UsageError(
                f"it holds an object serialized as {kind[:40]!r}, and reading that could run any code. "
                "If you trust whoever made the file, load it with " + way_out("trusted")
            )
        return _Value(
            Node(tagged(nodes.OPAQUE, [kind, data]), NO_LINKS), len(data), depth, is_opaque=True, objects=objects
        )


def _serialized_parts(data: bytes, above: int) -> Iterator[tuple[int, float]]:
    """The depth and the number of objects of each level of a serialized object.

    LangGraph writes an object as an extension that holds its class and then its fields.
    """
    waiting = [(data, above)]
    while waiting:
        data, above = waiting.pop()
        extensions, depth, objects = _walk(unpack(data, _Extension))
        _check_depth(above + depth)
        yield above + depth, objects
        waiting += [(extension.payload, above + max(level, 1)) for extension, level in extensions]


def _walk(tree: object) -> tuple[list[tuple[_Extension, int]], int, float]:
    """The extensions in decoded data, each with the number of containers around it; its depth; and its objects."""
    extensions, layer, depth, objects = [], [tree], 0, 0.0
    while True:
        below: list[Any] = []
        objects += len(layer) * _ITEM_SHARE
        for item in layer:
            if type(item) is _Extension:
                extensions.append((item, depth))
            elif type(item) is list:
                below += item
                objects += 1
            elif type(item) is dict:
                below += item.values()
                objects += 1
        if not below:
            return extensions, depth, objects
        layer, depth = below, depth + 1


def _repacked(tree: object) -> bytes:
    return pack(tree, default=attrgetter("encoded"))


def _check_message(message: BaseMessage) -> None:
    """Require a message to be fit to read. One that its class refuses is built all the same, as LangGraph would."""
    names = (message.id, message.name, getattr(message, "role", None))
    _require(all(isinstance(name, str | None) for name in names), "a message's id, name or role is no text")
    _require(isinstance(message.content, str | list), "a message has no content")
    plain(message)
    canonical(message)


def _check_limits(value: _Value, above: int) -> None:
    _check_depth(above + value.depth)
    if value.size > MAX_EXPANDED_BYTES:
        raise LimitError(f"a value in it would take more than the limit of {MAX_EXPANDED_BYTES >> 20} MiB")


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(f"a value in it is nested deeper than the limit of {MAX_DEPTH} levels")


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
