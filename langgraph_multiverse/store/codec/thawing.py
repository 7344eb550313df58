"""Building fresh objects from encoded values."""

from typing import Any, NamedTuple

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot
from langgraph_multiverse.store.codec import graph_types, nodes
from langgraph_multiverse.store.codec.ids import unpack_id
from langgraph_multiverse.store.codec.nodes import MESSAGE_CLASSES, POINTER, Links, Node, pack, unpack

_EXTENSION_BYTES = frozenset(b"\xc7\xc8\xc9\xd4\xd5\xd6\xd7\xd8")  # How a MessagePack extension begins.
_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})

_new = object.__new__
_set_fields, _set_given, _set_extra, _set_private = (
    next(vars(base)[name] for base in BaseMessage.__mro__ if name in vars(base)).__set__
    for name in ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
)
_FIELD_NAMES = {kind: set(kind.model_fields) for kind in MESSAGE_CLASSES}


class _Link(NamedTuple):
    """One link of a list. Messages are validated once, and from then on copied from their `templates`."""

    earlier_length: int
    earlier: bytes
    items: bytes
    templates: list[tuple[Any, dict[str, Any], set[str]]] | None = None
    mutable_fields: bytes = b""


class Frozen:
    """A snapshot of a value. It holds all of its bytes, so it never needs the database."""

    __slots__ = ("_serde", "node")

    def __init__(self, node: Node, serde: SerializerProtocol) -> None:
        self.node = node
        self._serde = serde

    def thaw(self, start: int = 0) -> Any:
        """The value as fresh objects. Of a list, only the items from `start` on are built."""
        if start:
            return _thaw_list(_follow(self.node.data, self.node.links), self._serde, start)
        return thaw(self.node.data, self.node.links, self._serde)

    def tag(self) -> int:
        """Its extension type, or 0 for plain data."""
        return _outer(_follow(self.node.data, self.node.links).data)[0]

    def length(self) -> int:
        """The number of items in a frozen list."""
        blob = _follow(self.node.data, self.node.links)
        link = _link(blob)
        items = _follow(link.items, blob.links).data
        if _outer(items)[0] == nodes.OPAQUE:
            return len(self.thaw())
        return link.earlier_length + len(nodes.fields_of(items))

    def __repr__(self) -> str:
        return f"Frozen({self.node.data[:16].hex()})"


def thaw(data: bytes, links: Links, serde: SerializerProtocol) -> Any:
    """An encoded value as fresh objects. `links` has the blobs that it points at."""
    if data.startswith(POINTER):
        return _thaw_blob(links[data[len(POINTER) :]], serde)
    # ormsgpack replaces whatever a hook raises, and the serializer's own error says more.
    raised: list[Exception] = []

    def build(tag: int, payload: bytes) -> Any:
        try:
            if tag == nodes.BLOB:
                return _thaw_blob(links[payload], serde)
            if tag == nodes.OPAQUE:
                kind, serialized = unpack(payload)
                return serde.loads_typed((kind, serialized))
            fields = thaw(payload, links, serde)
            if tag == nodes.MESSAGE:
                return _message(*fields)
            return DeltaSnapshot(*fields) if tag == nodes.SNAPSHOT else graph_types.put_together(tag, fields)
        except Exception as error:
            raised.append(error)
            raise

    try:
        return unpack(data, build)
    except ValueError:
        if raised:
            raise raised[0] from None
        raise


def _thaw_blob(blob: Node, serde: SerializerProtocol) -> Any:
    if blob.ready or _outer(blob.data)[0] == nodes.LIST:
        return _thaw_list(blob, serde, 0)
    return thaw(blob.data, blob.links, serde)


def build_message(kind: type[BaseMessage], fields: dict[str, Any], given: set[str]) -> BaseMessage:
    """A stock message from fields that were validated before. Pydantic's own ways take several times longer."""
    message = _new(kind)
    _set_fields(message, fields)
    _set_given(message, given.copy())
    _set_extra(message, {})
    _set_private(message, None)
    return message


def _message(number: int, identifier: object, fields: dict[str, Any]) -> BaseMessage:
    """As LangGraph's serializer builds it."""
    fields["id"] = unpack_id(identifier)
    try:
        return MESSAGE_CLASSES[number](**fields)
    except Exception:
        return MESSAGE_CLASSES[number].model_construct(**fields)


def _outer(data: bytes) -> tuple[int, bytes]:
    """The tag and payload of an extension value; 0 and the data for anything else."""
    if data[0] not in _EXTENSION_BYTES:
        return 0, data
    outer: tuple[int, bytes] = unpack(data, lambda tag, payload: (tag, payload))
    return outer


def _follow(data: bytes, links: Links) -> Node:
    """The blob that the data points at, or else the data itself."""
    return links[data[len(POINTER) :]] if data.startswith(POINTER) else Node(data, links)


def _link(blob: Node) -> _Link:
    """A list's last link. A list in one piece is a link with nothing before it."""
    tag, payload = _outer(blob.data)
    return _Link(*unpack(payload)) if tag == nodes.LIST else _Link(0, b"", blob.data)


def _thaw_list(blob: Node, serde: SerializerProtocol, start: int) -> list[Any]:
    """A list's items from `start` on. Links that end before that are not read."""
    chain = [(blob, link := blob.ready or _link(blob))]
    while link.earlier_length > start:
        blob = _follow(link.earlier, blob.links)
        chain.append((blob, link := blob.ready or _link(blob)))
    skipped = start - link.earlier_length
    items: list[Any] = []
    for blob, link in reversed(chain):
        if link.templates is None:
            items += _thaw_link(blob, link, serde)
            continue
        for (kind, template, names), mutable in zip(link.templates, unpack(link.mutable_fields), strict=True):
            items.append(build_message(kind, template | mutable, names))
    del items[:skipped]
    return items


def _thaw_link(blob: Node, link: _Link, serde: SerializerProtocol) -> list[Any]:
    """One link's own items. If all are stock messages, the blob keeps templates of them for the next time."""
    holder = _follow(link.items, blob.links)
    items: list[Any] = thaw(holder.data, holder.links, serde)
    if blob.ready is None:
        blob.ready = _with_templates(link, items) if _all_messages(holder, items) else link
    return items


def _all_messages(holder: Node, items: list[Any]) -> bool:
    """Whether they are all messages that the user's serializer had no part in."""
    if not all(type(item) in _FIELD_NAMES and not item.__pydantic_extra__ for item in items):
        return False
    tags = unpack(holder.data, lambda tag, to: _outer(holder.links[to].data)[0] if tag == nodes.BLOB else tag)
    return bool(tags == [nodes.MESSAGE] * len(items))


def _with_templates(link: _Link, messages: list[BaseMessage]) -> _Link:
    """The link with its messages' immutable fields ready to share, and their others packed to be built anew."""
    templates, mutable = [], []
    for message in messages:
        fields = message.__dict__
        mutable.append({name: value for name, value in fields.items() if type(value) not in _IMMUTABLE})
        templates.append((type(message), fields | dict.fromkeys(mutable[-1]), _FIELD_NAMES[type(message)]))
    return link._replace(templates=templates, mutable_fields=pack(mutable))
