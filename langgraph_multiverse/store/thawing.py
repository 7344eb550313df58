"""Building fresh objects from encoded values."""

from typing import Any

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.types import Command, Overwrite, Send
from ormsgpack import Ext, MsgpackEncodeError

from langgraph_multiverse.internals import DeltaSnapshot
from langgraph_multiverse.store import nodes
from langgraph_multiverse.store.ids import unpack_id
from langgraph_multiverse.store.nodes import MESSAGE_CLASSES, Node, pack, unpack

Links = dict[bytes, Node]

_BUILDERS: dict[int, Any] = {
    nodes.SEND: Send,
    nodes.COMMAND: lambda graph, update, resume, goto: Command(
        graph=graph, update=update, resume=resume, goto=goto
    ),
    nodes.OVERWRITE: Overwrite,
    nodes.SNAPSHOT: DeltaSnapshot,
}
_CLASS_NUMBERS = {kind: number for number, kind in enumerate(MESSAGE_CLASSES)}
_READY_BYTES = 2**17
_FIRST_TAG_BYTES = frozenset(b"\xc7\xc8\xc9\xd4\xd5\xd6\xd7\xd8")

_new = object.__new__
_set_fields, _set_given, _set_extra, _set_private = (
    next(vars(base)[name] for base in BaseMessage.__mro__ if name in vars(base)).__set__
    for name in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)
_FIELD_NAMES = [set(kind.model_fields) for kind in MESSAGE_CLASSES]


class Frozen:
    """A snapshot of a value. It holds all of its bytes, so it never needs the database."""

    __slots__ = ("_serde", "node")

    def __init__(self, node: Node, serde: SerializerProtocol) -> None:
        self.node = node
        self._serde = serde

    def thaw(self, start: int = 0) -> Any:
        """The value as fresh objects. Of a list, only the items from `start` on are built."""
        if start:
            return _thaw_list(self.node.data, self.node.links, self._serde, start)
        return thaw(self.node.data, self.node.links, self._serde)

    def length(self) -> int:
        """The number of items in a frozen list."""
        tag, payload, _, _ = _resolve(self.node.data, self.node.links)
        if tag == nodes.OPAQUE:
            return len(self.thaw())
        earlier, _, items, _ = unpack(payload) if tag else (0, None, payload, None)
        return int(earlier) + len(nodes.fields_of(items))

    def __repr__(self) -> str:
        return f"Frozen({self.node.data[:16].hex()})"


def thaw(data: bytes, links: Links, serde: SerializerProtocol) -> Any:
    # ormsgpack replaces whatever a hook raises, and the serializer's own error says more.
    raised: list[Exception] = []

    def build(tag: int, payload: bytes) -> Any:
        try:
            if tag == nodes.BLOB:
                blob = links[payload]
                if blob.data[0] in _FIRST_TAG_BYTES and _outer(blob.data)[0] == nodes.LIST:
                    return _thaw_list(pack(Ext(tag, payload)), links, serde, 0)
                return thaw(blob.data, blob.links, serde)
            if tag == nodes.MESSAGE:
                number, identifier, fields = unpack(payload, build)
                fields["id"] = unpack_id(identifier)
                return _message(MESSAGE_CLASSES[number], fields)
            if tag == nodes.LIST:
                return _thaw_list(pack(Ext(tag, payload)), links, serde, 0)
            if tag == nodes.OPAQUE:
                kind, serialized = unpack(payload)
                return serde.loads_typed((kind, serialized))
            return _BUILDERS[tag](*unpack(payload, build))
        except Exception as error:
            raised.append(error)
            raise

    try:
        return unpack(data, build)
    except ValueError:
        if raised:
            raise raised[0] from None
        raise


def _message(kind: type[BaseMessage], fields: dict[str, Any]) -> BaseMessage:
    """As LangGraph's serializer builds it."""
    try:
        return kind(**fields)
    except Exception:
        return kind.model_construct(**fields)


def _outer(data: bytes) -> tuple[int, bytes]:
    """The tag and payload of an extension value; 0 and the data for anything else."""
    if data[0] not in _FIRST_TAG_BYTES:
        return 0, data
    outer: tuple[int, bytes] = unpack(data, lambda tag, payload: (tag, payload))
    return outer


def _resolve(data: bytes, links: Links) -> tuple[int, bytes, Links, Node | None]:
    tag, payload = _outer(data)
    if tag != nodes.BLOB:
        return tag, payload, links, None
    blob = links[payload]
    return *_outer(blob.data), blob.links, blob


def _thaw_list(data: bytes, links: Links, serde: SerializerProtocol, start: int) -> list[Any]:
    parts = []
    while True:
        tag, payload, links, blob = _resolve(data, links)
        if tag == nodes.OPAQUE:
            earlier, part = 0, serde.loads_typed(tuple(unpack(payload)))
        else:
            earlier, data, items, _ = unpack(payload) if tag else (0, b"", payload, None)
            part = _thaw_items(items, links, serde, blob)
        parts.append(part)
        if earlier <= start:
            break
    whole: list[Any] = []
    for part in reversed(parts):
        whole += part
    del whole[: start - earlier]
    return whole


def _thaw_items(data: bytes, links: Links, serde: SerializerProtocol, blob: Node | None) -> list[Any]:
    """Messages are validated the first time. From then on they are copied from the result's bytes."""
    if blob is not None and blob.ready:
        numbers, packed = blob.ready
        items = []
        for number, fields in zip(numbers, unpack(packed), strict=True):
            message = _new(MESSAGE_CLASSES[number])
            _set_fields(message, fields)
            _set_given(message, _FIELD_NAMES[number].copy())
            _set_extra(message, {})
            _set_private(message, None)
            items.append(message)
        return items
    built: list[Any] = thaw(data, links, serde)
    if blob is not None and blob.ready is None:
        blob.ready = _ready(built)
    return built


def _ready(items: list[Any]) -> tuple[bytes, bytes] | bool:
    if not all(type(item) in _CLASS_NUMBERS and not item.__pydantic_extra__ for item in items):
        return False
    try:
        packed = pack([item.__dict__ for item in items])
    except MsgpackEncodeError:
        return False
    return len(packed) < _READY_BYTES and (bytes(_CLASS_NUMBERS[type(item)] for item in items), packed)
