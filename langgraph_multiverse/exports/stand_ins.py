"""The content of an export with stand-ins for its secrets, such that it still replays.

The journal keeps its hashes, so the run keeps its root hash and its branches their targets. A replay is served
stand-ins, and would come to other hashes. So the file lists, for each value that changed, which hash its new one
stands for. A secret that the graph's own code supplies gives the recorded hash as before.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage
from langgraph.pregel import Pregel
from langgraph.types import Send
from ormsgpack import Ext

from langgraph_multiverse.exports.untrusted import LOADED
from langgraph_multiverse.journal.edits import edit_hash
from langgraph_multiverse.journal.entries import CallEntry, Entry, StepEnd, StepStart, TurnStart, decode
from langgraph_multiverse.journal.failures import failure_hash
from langgraph_multiverse.journal.merkle import exact_input, exact_response, exact_update, thaw
from langgraph_multiverse.journal.timeline import Timeline
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store import InertSerializer, Store, transfer
from langgraph_multiverse.store.codec import nodes
from langgraph_multiverse.store.codec.nodes import pack, unpack
from langgraph_multiverse.store.codec.thawing import Frozen
from langgraph_multiverse.store.codec.untrusted import GUARDED
from langgraph_multiverse.store.tables.log import CHECKPOINT, JOURNAL, WRITES
from langgraph_multiverse.store.transfer import PortableRow
from langgraph_multiverse.values.hashing import (
    LATEST_EDITION,
    STAND_IN,
    digest,
    in_edition,
    plain,
    request_digest,
    without_aliases,
)
from langgraph_multiverse.values.withholding import Redact, Withholder

_TAG_BYTES = 6  # Two of 100,000 secrets share a stand-in once in 50,000 exports.
_SERIALIZED = 1000  # Added to the extension types of LangGraph's serializer, to tell them from the store's.
_SECRET_CLASSES = ("SecretStr", "SecretBytes")


def withholder_for(store: Store, redact: Redact) -> Withholder:
    """A `Withholder` whose stand-ins are keyed with the database's secret, so that none gives its own away."""
    sign = store.codec.sealer.digest
    return Withholder(redact, tag=lambda text: sign(ascii(("stand-in", text)).encode(), _TAG_BYTES).hex())


def withhold(
    store: Store, content: dict[str, Any], rows: list[list[PortableRow]], withholder: Withholder
) -> dict[str, Any]:
    """The content with stand-ins, and with `aliases` for the hashes that they change. `rows` are its threads'."""
    threads, entries = content["threads"], _entries(store, rows)
    withholder.kept.update(entry.node for entry in entries if type(entry) is StepStart)
    withholder.kept.update(entry.name for entry in entries if type(entry) is CallEntry)
    withholder.kept.update(() if withholder.redacts else (thread["name"] for thread in threads))
    documents = [{key: value for key, value in thread.items() if key != "rows"} for thread in threads]
    withholder.read([*_readable(store, content["blobs"], [row for each in threads for row in each["rows"]]), documents])
    if not withholder.found_any:
        return content

    rewrite = _Rewriter(withholder)
    blobs = list(map(rewrite, content["blobs"]))
    packed = [[(kind, space, item, rewrite(data)) for kind, space, item, data in thread["rows"]] for thread in threads]
    new_rows = transfer.unpacked(store, blobs, packed, trusted=True)
    with without_aliases():
        new_entries = _entries(store, new_rows)
        for thread, old, new in zip(threads, rows, new_rows, strict=True):
            if any(header.source == "update" for header in store.lineage(thread["name"])):
                entries += _edits(old)
                new_entries += _edits(new)
        editions = {entry.turn: entry.edition for entry in entries if type(entry) is TurnStart}
        pairs: list[tuple[str, str]] = []
        for then, now in zip(entries, new_entries, strict=True):
            with in_edition(editions.get(then.turn, LATEST_EDITION)):
                pairs += _hashes(then, now)
        pairs += [
            pair for both in zip(_sends(store, rows), _sends(store, new_rows), strict=True) for pair in _sent(*both)
        ]
    earlier = content["aliases"]
    return {
        **content,
        "thread_id": withholder.rewritten(content["thread_id"]),
        "blobs": blobs,
        "threads": [{**withholder.rewritten(kept), "rows": own} for kept, own in zip(documents, packed, strict=True)],
        "aliases": earlier | {new: earlier.get(old, old) for new, old in pairs if new != old},
    }


def with_real_secrets(recorded: Mapping[str, Any], graph: Pregel[Any]) -> dict[str, Any]:
    """A turn's `configurable`, less the values with stand-ins that the graph's own config gives again."""
    given = (graph.config or {}).get("configurable", {})
    return {key: value for key, value in recorded.items() if key not in given or STAND_IN not in str(value)}


def _opened(data: bytes, part: Callable[[int, Any], Any], offset: int = 0) -> Any:
    """Encoded data with all that is encoded inside it, each extension as `part(type, content)`."""

    def open_extension(tag: int, payload: bytes) -> Any:
        if (tag := tag + offset) == nodes.BLOB:
            return part(tag, int.from_bytes(payload))
        content = _opened(payload, part, offset)
        if tag == nodes.LIST:
            content[1:] = [_opened(half, part) for half in content[1:]]
        elif tag == nodes.OPAQUE and content[0] in ("msgpack", GUARDED):
            content[1] = _opened(content[1], part, _SERIALIZED)
        return part(tag, content)

    return unpack(data, open_extension)


def _is_secret_object(tag: int, content: object) -> bool:
    return tag >= _SERIALIZED and type(content) is list and len(content) > 2 and content[1] in _SECRET_CLASSES


def _readable(store: Store, blobs: list[bytes], rows: list[transfer.PackedRow]) -> Iterator[Any]:
    """All the data, with each value under its name. What is shared is one object, and so is read once."""
    opened: list[Any] = []

    def part(tag: int, content: Any) -> Any:
        if tag == nodes.BLOB:
            return opened[content]
        if tag == nodes.OPAQUE and content[0] not in ("msgpack", GUARDED):
            with suppress(Exception):  # Its bytes are searched even if the serializer cannot read them.
                return [content[1], value := store.serde.loads_typed(tuple(content)), plain(value)]
        return {"password": content[2]} if _is_secret_object(tag, content) else content

    for blob in blobs:
        opened.append(_opened(blob, part))
    for kind, _, _, data in rows:
        yield (fields := _opened(data, part))
        if kind == WRITES:
            yield [{channel: value} for channel, value in zip(fields[2][1], fields[1], strict=True)]
        elif kind == CHECKPOINT and isinstance(fields[4], dict):
            yield dict(zip(fields[4]["channel_values"], fields[7], strict=True))


class _Rewriter:
    """Rewrites one blob or row. Its pointers hold positions, so they stay as they are."""

    def __init__(self, withholder: Withholder) -> None:
        self._withholder = withholder

    def __call__(self, data: bytes) -> bytes:
        new = self._withholder.rewritten(_opened(data, self._part))
        return data if new == _opened(data, lambda *part: part) else pack(_closed(new))

    def _part(self, tag: int, content: Any) -> tuple[int, Any]:
        if _is_secret_object(tag, content):
            secret = content[2]
            stand_in = self._withholder.stand_in(secret.decode("latin-1") if type(secret) is bytes else secret)
            content[2] = stand_in.encode("latin-1") if type(secret) is bytes else stand_in
        elif tag == nodes.VALUE and type(content) is str:  # A channel's value, whose name is kept elsewhere.
            content = self._withholder.stand_in(content)
        return tag, content


def _closed(data: object) -> Any:
    """Undoes `_opened`, whose extensions are the only tuples among the values."""
    if type(data) is dict:
        return {key: _closed(item) for key, item in data.items()}
    if type(data) is list:
        return list(map(_closed, data))
    if type(data) is not tuple:
        return data
    tag, content = data[0], _closed(data[1])
    if tag == nodes.BLOB:
        return Ext(tag, content.to_bytes(nodes.ADDRESS_BYTES))
    if tag == nodes.LIST or (tag == nodes.OPAQUE and content[0] in ("msgpack", GUARDED)):
        content[1:] = map(pack, content[1:])
    return Ext(tag % _SERIALIZED, pack(content))


def _entries(store: Store, threads: list[list[PortableRow]]) -> list[Entry]:
    journal = (row for rows in threads for row in rows if row.kind == JOURNAL)
    return [decode(entry) for row in journal for entry in transfer.entries_of(store, row)]


def _edits(rows: list[PortableRow]) -> list[Entry]:
    """The entries of a thread's `update_state`s. They are worked out from checkpoints, so the rows need a store."""
    with MultiverseSaver(":memory:", serde=InertSerializer()) as scratch:
        thread = transfer.Thread("edited", None, rows, (), transfer.Document(LOADED, "edited", []))
        transfer.add(scratch.store, transfer.readdressed(scratch.store, [thread]))
        return Timeline(scratch, thread.name, None).edits()


def _sends(store: Store, threads: list[list[PortableRow]]) -> Iterator[Frozen]:
    """Every `Send` among the writes. Those of edges are nowhere else."""
    for row in (row for rows in threads for row in rows if row.kind == WRITES):
        yield from (value for value in transfer.entries_of(store, row)[0] if value.tag() == nodes.SEND)


def _sent(old: Frozen, new: Frozen) -> Iterator[tuple[str, str]]:
    return _parts(old.thaw(), new.thaw()) if _differ(old, new) else iter(())


def _differ(old: Frozen | None, new: Any) -> bool:
    return old is not None and bool(old.node.data != new.node.data)


def _hashes(old: Any, new: Any) -> Iterator[tuple[str, str]]:
    """For each hash that a replay would work out from this entry: what it comes to now, and what it was."""
    extras = [getattr(entry, "extra", None) or {} for entry in (old, new)]
    asked = (
        [*getattr(entry, "answers", ()), *getattr(entry, "questions", ()), *extra.get("questions", ())]
        for entry, extra in zip((old, new), extras, strict=True)
    )
    yield from ((digest(now[1].thaw()), then[2]) for then, now in zip(*asked, strict=True) if _differ(then[1], now[1]))
    if getattr(old, "error", ()) and old.error != new.error:
        yield failure_hash(new.error), failure_hash(old.error)
    if type(new) is TurnStart and _differ(old.input, new.input):
        fed = exact_input(new)
        yield edit_hash(fed) if new.kind == "edit" else digest(fed), old.input_hash
        yield from _parts(exact_input(old), fed)
    elif type(new) is StepEnd:
        if _differ(old.update, new.update):
            update = exact_update(new)
            yield digest(update.get("$plain", update) if isinstance(update, dict) else update), old.update_hash
            yield from _parts(exact_update(old), update)
        if _differ(old.patch, new.patch):
            yield digest(thaw(new.patch)), old.patch_hash
    elif type(new) is CallEntry:
        if _differ(old.response, new.response) or _differ(*(extra.get("writes") for extra in extras)):
            response, writes = exact_response(new), thaw(extras[1].get("writes"))
            yield digest([response, writes] if writes else response), old.response_hash
            yield from _parts(exact_response(old), response)
        if new.kind != "model":
            if _differ(old.request[0], new.request[0]):
                yield request_digest(new.request[0].thaw()), old.request_hash
            return
        if _differ(old.request[0], new.request[0]):
            yield digest(new.request[0].thaw()), digest(old.request[0].thaw())
        for then, now, start in zip(old.request[1:3], new.request[1:3], (0, new.request[3]), strict=True):
            if _differ(then, now):
                yield from _parts(then.thaw(start), now.thaw(start))


def _parts(old: Any, new: Any) -> Iterator[tuple[str, str]]:
    """The new and old hashes of the parts that are hashed alone: messages, documents and what is sent to a node."""
    if isinstance(old, Send):
        old, new = old.arg, new.arg
        yield digest(new), digest(old)
    elif isinstance(old, BaseMessage | Document):
        if old != new:
            yield digest(new), digest(old)
    elif isinstance(old, dict | list | tuple) and len(old) == len(new):
        for pair in zip(*(each.values() if isinstance(each, dict) else each for each in (old, new)), strict=True):
            yield from _parts(*pair)
