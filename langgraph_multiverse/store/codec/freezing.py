"""Taking a value apart into blobs, so that each message and each large part is stored once.

Nodes edit old messages in place, so identity says nothing about content. Work is skipped only for a value
whose bytes are the same as those of one already seen. The next node may be editing the value while we
work, so a result is remembered only if the bytes are still the same afterwards.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from ormsgpack import Ext, Fragment, MsgpackEncodeError
from xxhash import xxh3_64_intdigest

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot
from langgraph_multiverse.errors import LimitError
from langgraph_multiverse.store.cache import Cache
from langgraph_multiverse.store.codec import graph_types, nodes
from langgraph_multiverse.store.codec.ids import pack_id
from langgraph_multiverse.store.codec.nodes import NO_LINKS, Node, links_of, pack, tagged
from langgraph_multiverse.store.codec.sealing import Sealer

INLINE_BYTES = 40  # A smaller value stays in its parent: a blob of its own would cost more than it saves.
WHOLE_BYTES = 4096  # Plain data up to this size is not taken apart.
CHUNK_ITEMS = 32
"""Of a list. A change to one item stores its whole chunk's pointers anew, and a read follows a link for each chunk."""
NUMBER_CHUNK_ITEMS = 4096
PLAIN_ITEM_BYTES = 512  # Plain items that are smaller on average are compressed together, a chunk at a time.
MAX_DEPTH = 12
"""Anything deeper is stored in one piece."""

_CLASS_NUMBERS: dict[type, int] = {kind: number for number, kind in enumerate(nodes.MESSAGE_CLASSES)}
_MARKS = {kind: Ext(0, bytes([number])) for number, kind in enumerate([*nodes.MESSAGE_CLASSES, Document])}
_MARKED = frozenset(_MARKS)
_FIELDS, _EXTRAS = attrgetter("__dict__"), attrgetter("__pydantic_extra__")
_KEY_BYTES = 256  # The end of a chunk is enough to find it by. What is found is then compared whole.
_SCALARS = frozenset({type(None), bool, int, float})
EMPTY_LIST = Node(pack([]), NO_LINKS)


class FreezerCaches(NamedTuple):
    """What a freezer remembers. Nothing here depends on the serializer's allow-list."""

    blobs: Cache[Any]
    values: Cache[tuple[Any, Node]]


def speaks_msgpack(serde: SerializerProtocol) -> bool:
    """Whether plain data and messages are known to mean to this serializer what they do to LangGraph's."""
    return getattr(serde, "speaks_msgpack", False) or all(
        getattr(type(serde), method, None) is getattr(JsonPlusSerializer, method)
        for method in ("dumps_typed", "loads_typed")
    )


class Freezer:
    """Cuts values into content-addressed blobs.

    A graph saves nearly the same state at every step, so the design is about lists that grow. A list is a chain: each
    link holds an earlier list and some more items, and so an append stores one link. A message is a blob, whichever
    lists hold it. To skip old items, the freezer packs a run of them in one call and compares the bytes with those that
    it saw last, which is far cheaper than hashing them one by one. What is neither plain data nor a message goes to the
    user's serializer whole.
    """

    def __init__(self, serde: SerializerProtocol, sealer: Sealer, seen: FreezerCaches) -> None:
        self._serde = serde
        self._digest = sealer.digest
        self._blobs, self._values = seen
        self._stock = speaks_msgpack(serde)

    def freeze(self, value: object) -> Node:
        """A value as a node, with the blobs that it points at."""
        if not self._stock:
            return self._foreign(value)
        try:
            if not isinstance(value, bytearray):
                return self._freeze(value, 0)
        except MsgpackEncodeError:
            pass  # The serializer either pickles the whole value, or says what is wrong with it.
        return self._opaque(value)

    def whole(self, value: object) -> Node:
        """A value in one piece, for what is seldom large and often repeated."""
        if self._stock and (data := _plain(value)) is not None:
            return self.outline(Node(data, NO_LINKS), 0)
        return self._opaque(value)

    def extend(self, earlier: Node, length: int, items: Sequence[Any]) -> Node:
        """A frozen list of `length` items, with more at its end."""
        return self._link(earlier, length, _array([self.freeze(item) for item in items]))

    def outline(self, node: Node, inline: int = INLINE_BYTES) -> Node:
        """The node itself if it is small, else a pointer to it as a blob."""
        size = len(node.data)
        if size <= inline:
            return node
        if size > nodes.MAX_VALUE_BYTES:
            raise _too_large(size)
        address = self._digest(node.data)
        if (blob := self._blobs.get(address)) is None:
            self._blobs.put(address, blob := node.as_blob(address), size)
        return Node(nodes.POINTER + address, {address: blob})

    def _freeze(self, value: Any, depth: int) -> Node:
        kind = type(value)
        if kind in _SCALARS:
            return Node(pack(value), NO_LINKS)
        if kind is str or kind is bytes:
            return self._text(value)
        if depth < MAX_DEPTH:
            if kind is list or kind is tuple or kind is dict:
                return self._container(value, depth + 1)
            if parts := graph_types.take_apart(value):
                return self._object(*parts, depth)
            if kind is DeltaSnapshot:
                return self._object(nodes.SNAPSHOT, (value.value,), depth)
        if kind not in _MARKS:
            return self._leaf(value)
        content = pack(value, default=self._stand_in)
        key = xxh3_64_intdigest(content)
        if (seen := self._values.get(key)) and seen[0] == content:
            return seen[1]
        node = self._message(value) or self._leaf(value)
        if pack(value, default=self._stand_in) == content:
            self._values.put(key, (content, node), len(content))
        return node

    def _text(self, text: str | bytes) -> Node:
        if len(text) < 16 * WHOLE_BYTES:
            return self.outline(Node(pack(text), NO_LINKS))
        if len(text) > nodes.MAX_VALUE_BYTES:
            raise _too_large(len(text))
        # Text cannot change, and the cache keeps it alive, so here identity does prove content.
        if (seen := self._values.get(id(text))) and seen[0] is text:
            return seen[1]
        node = self.outline(Node(pack(text), NO_LINKS))
        self._values.put(id(text), (text, node), 2 * len(text))
        return node

    def _container(self, value: Any, depth: int) -> Node:
        """A list, tuple or dict: in one piece if it is small and plain, else item by item."""
        if type(value) is list and value and type(value[0]) in _MARKED:
            return self._list(value.copy(), depth)
        data = _plain(value)
        if data is not None and len(data) <= WHOLE_BYTES:
            return self.outline(Node(data, NO_LINKS))
        if type(value) is not dict:
            return self._list(value[:], depth)
        if data is not None and len(value) > CHUNK_ITEMS and len(data) < len(value) * PLAIN_ITEM_BYTES // 4:
            return self.outline(Node(data, NO_LINKS))
        parts = {key: self._freeze(item, depth) for key, item in list(value.items())}
        data = pack({key: Fragment(part.data) for key, part in parts.items()})
        return self.outline(Node(data, links_of(parts.values())))

    def _object(self, tag: int, fields: Sequence[Any], depth: int) -> Node:
        """An extension of this type, with its fields frozen one by one."""
        parts = [self._freeze(field, depth + 1) for field in fields]
        return self.outline(Node(tagged(tag, [Fragment(part.data) for part in parts]), links_of(parts)))

    def _message(self, message: BaseMessage | Document) -> Node | None:
        """A stock message, or None if only the serializer can keep all of it.

        The id is kept beside the rest, since LangGraph gives a message its id after we first see it.
        """
        number = _CLASS_NUMBERS.get(type(message))
        if number is None or message.__pydantic_extra__ or not isinstance(message.id, str | None):
            return None
        fields = {**message.__dict__, "id": None}
        if (data := _plain(fields)) is None:
            return None
        whole = len(data) <= WHOLE_BYTES
        body = self.outline(Node(data, NO_LINKS)) if whole else self._container(fields, MAX_DEPTH - 3)
        data = tagged(nodes.MESSAGE, [number, pack_id(message.id), Fragment(body.data)])
        return self.outline(Node(data, body.links))

    def _list(self, items: Sequence[Any], depth: int) -> Node:
        """A chain of full chunks, then the rest: a list that grows shares all that it had."""
        width = NUMBER_CHUNK_ITEMS if type(items[0]) in (int, float) else CHUNK_ITEMS
        full = len(items) - len(items) % width
        node = EMPTY_LIST
        for start in range(0, full, width):
            chunk = items[start : start + width]
            content = self._content(chunk)
            key = (node.data, len(content[1]), content[1][-_KEY_BYTES:])
            if (seen := self._values.get(key)) and seen[0] == content:
                node = seen[1]
            else:
                node = self._link(node, start, self._chunk(chunk, depth))
                if self._content(chunk) == content:
                    self._values.put(key, (content, node), len(content[1]))
        if width == NUMBER_CHUNK_ITEMS and full < len(items):
            return self._link(node, full, self._chunk(items[full:], depth))
        return self._grown(node, full, items[full:], depth)

    def _content(self, items: Sequence[Any]) -> tuple[tuple[type, ...], bytes]:
        """The types and the bytes of some items, to compare with those seen earlier.

        This is the whole cost of an old message at each step, so it makes no Python call for one.
        """
        kinds = tuple(map(type, items))
        simple = _MARKED.issuperset(kinds) and not any(map(_EXTRAS, items))
        return kinds, pack([*map(_FIELDS, items)] if simple else items, default=self._stand_in)

    def _grown(self, base: Node, length: int, items: Sequence[Any], depth: int) -> Node:
        """As `_tail`, but quicker in the usual case: the last such list, with more at its end."""
        if not length and len(items) == 1:
            return self._link(base, 0, _array([self._freeze(items[0], depth)]))
        if len(items) < 3 or not _MARKED.issuperset(map(type, items)):
            return self._tail(base, length, [self._freeze(item, depth) for item in items])
        kinds, packed = self._content(items)
        key = (base.data, str(items[0].id))
        (old_kinds, old), node = self._values.get(key) or (((), b""), base)
        shared = len(old_kinds)
        header = 1 if len(items) < 16 else 3  # Without its length, a prefix is a prefix.
        if not (shared and kinds[:shared] == old_kinds and packed.startswith(old, header)):
            node = self._tail(base, length, [self._freeze(item, depth) for item in items])
        elif shared == len(items):
            return node
        else:
            node = self._link(node, length + shared, _array([self._freeze(item, depth) for item in items[shared:]]))
        if self._content(items) == (kinds, packed):
            self._values.put(key, ((kinds, packed[header:]), node), abs(len(packed) - len(old)))
        return node

    def _chunk(self, items: Sequence[Any], depth: int) -> Node:
        data = _plain(items)
        if data is not None and len(data) <= len(items) * PLAIN_ITEM_BYTES:
            return self.outline(Node(data, NO_LINKS))
        return _array([self._freeze(item, depth) for item in items])

    def _tail(self, base: Node, length: int, items: list[Node]) -> Node:
        """The base list and these items, built on the longest such list that we have seen."""
        parts = [base.data, *[item.data for item in items]]
        node, shared = base, 0
        for count in range(len(items), 0, -1):
            if seen := self._values.get(b"".join(parts[: count + 1])):
                node, shared = seen[1], count
                break
        if shared < len(items):
            node = self._link(node, length + shared, _array(items[shared:]))
            key = b"".join(parts)
            self._values.put(key, (None, node), len(key))
        return node

    def _link(self, earlier: Node, length: int, items: Node) -> Node:
        """An earlier list of `length` items, followed by more."""
        if not length:
            return self.outline(items)
        data = tagged(nodes.LIST, [length, earlier.data, items.data])
        return self.outline(Node(data, links_of((earlier, items))), 0)

    def _leaf(self, value: object) -> Node:
        """A value in one piece, in which the serializer takes each object that is not plain data."""
        return self.outline(Node(pack(value, default=self._serialized), NO_LINKS))

    def _stand_in(self, value: Any) -> Any:
        """Something that packs to the same bytes only for the same content, and is quick to get."""
        if mark := _MARKS.get(type(value)):
            return mark, value.__dict__, value.__pydantic_extra__
        return self._serialized(value)

    def _serialized(self, value: object) -> Ext:
        typed = self._serde.dumps_typed(value)
        if typed[0] != "msgpack":
            raise TypeError("the serializer takes this value only as part of the whole")
        return Ext(nodes.OPAQUE, pack(typed))

    def _foreign(self, value: object) -> Node:
        """Another serializer sees every value. Only a list is taken apart, into its items."""
        if type(value) is not list or not value or type(value[0]) in _SCALARS:
            return self._opaque(value)
        items = [self._opaque(item) for item in value]
        node, full = EMPTY_LIST, len(items) - len(items) % CHUNK_ITEMS
        for start in range(0, full, CHUNK_ITEMS):
            node = self._link(node, start, _array(items[start : start + CHUNK_ITEMS]))
        return self._tail(node, full, items[full:])

    def _opaque(self, value: object) -> Node:
        """A value as the serializer gives it."""
        try:
            kind, data = self._serde.dumps_typed(value)
        except MsgpackEncodeError as error:
            if "Recursion limit" not in str(error):
                raise
            raise LimitError(
                f"A value may be nested {nodes.MAX_NESTING} levels deep, and this {type(value).__name__} is "
                "deeper, or contains itself. Flatten it, or store it as text."
            ) from error
        return self.outline(Node(tagged(nodes.OPAQUE, [kind, bytes(data)]), NO_LINKS))


def _too_large(size: int) -> LimitError:
    return LimitError(
        f"One value may take {nodes.MAX_VALUE_BYTES >> 20} MiB, and this one takes {size >> 20} MiB. "
        "Keep it in a file or an object store, and put its name in the state."
    )


def _plain(value: object) -> bytes | None:
    """The bytes of plain data. None for a value that holds any other object."""
    try:
        return pack(value)
    except MsgpackEncodeError:
        return None


def _array(items: list[Node]) -> Node:
    return Node(pack([Fragment(item.data) for item in items]), links_of(items))
