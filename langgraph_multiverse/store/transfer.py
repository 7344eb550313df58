"""Whole threads, out of one store and into another. Each blob travels once, however many rows point at it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from langgraph.checkpoint.base import CheckpointTuple

from langgraph_multiverse.errors import NotFoundError, UsageError
from langgraph_multiverse.store.codec.ids import pack_name
from langgraph_multiverse.store.codec.nodes import (
    ADDRESS_BYTES,
    NO_LINKS,
    Node,
    fields_of,
    join,
    pack,
    record,
    split,
    unpack,
)
from langgraph_multiverse.store.codec.thawing import Frozen
from langgraph_multiverse.store.db.database import Session
from langgraph_multiverse.store.db.schema import mark_format
from langgraph_multiverse.store.store import Store
from langgraph_multiverse.store.tables import checkpoints, documents
from langgraph_multiverse.store.tables.log import CHECKPOINT, JOURNAL, WRITES, ThreadLog
from langgraph_multiverse.store.transfer_checks import Inspector

_RUN_FIELD = {CHECKPOINT: 3, JOURNAL: 0}
"""Where in each kind of record the key of its LangChain run stands."""

PackedRow = tuple[int, bytes, bytes, bytes]
"""A `PortableRow` whose record is bytes."""


class PortableRow(NamedTuple):
    """A row in a form that another database can take."""

    kind: int
    space: bytes
    item: bytes
    record: Node


class Document(NamedTuple):
    """A document on its way into a database."""

    kind: str
    id: str
    data: Any


class Thread(NamedTuple):
    """A thread on its way into a database."""

    name: str
    owner: str | None
    rows: list[PortableRow]
    documents: Sequence[Document]
    mark: Document
    """Left on a thread that was written from outside, and on no other."""


def rows_of(store: Store, name: str) -> list[PortableRow]:
    """All of a thread's rows, in the order in which they were written."""
    store.flush(name)
    if (rows := store.read(name, _rows)) is None:
        raise NotFoundError(f"Thread {name!r} is no longer in {store.location}.")
    return rows


def _rows(log: ThreadLog) -> list[PortableRow]:
    return [PortableRow(row.kind, row.space, row.item, node) for row, node in log.records(log.rows())]


def packed(threads: Iterable[list[PortableRow]]) -> tuple[list[bytes], list[list[PackedRow]]]:
    """Threads as a file holds them: the blobs, and each thread's rows.

    A pointer there holds a blob's position, since addresses are keyed with one database's secret.
    """
    threads = list(threads)
    blobs = _blobs_below(row.record for rows in threads for row in rows)
    numbers = {address: number.to_bytes(ADDRESS_BYTES) for number, address in enumerate(blobs)}

    def renumbered(node: Node) -> bytes:
        return join(split(node, numbers), bytes)

    rows = [[(*row[:3], renumbered(_without_run(row))) for row in rows] for rows in threads]
    return [renumbered(blob) for blob in blobs.values()], rows


def _without_run(row: PortableRow) -> Node:
    """A row's record without the key of its LangChain run, which means something to its own database alone."""
    if row.kind not in _RUN_FIELD or fields_of(row.record.data)[_RUN_FIELD[row.kind]] is None:
        return row.record
    fields = unpack(row.record.data, lambda _, data: Node(data, NO_LINKS))
    fields[_RUN_FIELD[row.kind]] = None
    return Node(record(fields).data, row.record.links)


def unpacked(
    store: Store,
    blobs: Iterable[bytes],
    threads: Iterable[Iterable[PackedRow]],
    *,
    trusted: bool,
    spend: Callable[[int], None] | None = None,
) -> list[list[PortableRow]]:
    """What `packed` gave, checked and addressed for this store. Nothing is written."""
    inspector = Inspector(store.codec.freezer, trusted=trusted, spend=spend or (lambda _: None))
    for blob in blobs:
        inspector.blob(blob)
    return [[PortableRow(*row[:3], inspector.row(row[0], row[3])) for row in rows] for rows in threads]


def entries_of(store: Store, row: PortableRow) -> list[Any]:
    """A row's fields after its first: of a journal row the entries, as `Store.journal` gives them."""

    def frozen(_: int, data: bytes) -> Frozen:
        return Frozen(Node(data, row.record.links), store.serde)

    entries: list[Any] = unpack(row.record.data, frozen)[1:]
    return entries


def read_checkpoints(store: Store, name: str) -> list[CheckpointTuple]:
    """A thread's checkpoints without their values and writes. Building those too would be quadratic."""

    def read(log: ThreadLog) -> Iterator[CheckpointTuple]:
        rows = log.rows(f"AND kind IN ({CHECKPOINT}, {WRITES}) ORDER BY space, item, seq")
        for stored in checkpoints.gather(log, rows):
            fields = stored.fields._replace(values=[pack(None)] * len(stored.fields.values))
            hollow = stored._replace(fields=fields, writes=[])
            yield checkpoints.tuple_of(name, hollow, log.load([fields.shape, fields.metadata]), store.serde)

    return store.read(name, lambda log: list(read(log))) or []


def readdressed(store: Store, threads: Sequence[Thread]) -> list[Thread]:
    """Threads that are addressed for another store, addressed for this one."""
    moved: dict[bytes, Node] = {}

    def move(node: Node) -> Node:
        pieces = split(node, moved)
        links = {blob.address: blob for blob in pieces[1::2]}
        return Node(join(pieces, lambda blob: blob.address), links or NO_LINKS)

    for address, blob in _blobs_below(row.record for thread in threads for row in thread.rows).items():
        node = move(blob)
        moved[address] = node.as_blob(store.codec.sealer.digest(node.data))
    return [t._replace(rows=[row._replace(record=move(row.record)) for row in t.rows]) for t in threads]


def _blobs_below(records: Iterable[Node]) -> dict[bytes, Node]:
    """By address, each after those that it points at."""
    found: dict[bytes, Node] = {}
    for node in records:
        stack = [(blob, False) for blob in reversed(node.links.values())]
        while stack:
            blob, ready = stack.pop()
            if ready:
                found[blob.address] = blob
            elif blob.address not in found:
                stack += [(blob, True), *((child, False) for child in reversed(blob.links.values()))]
    return found


def add(store: Store, threads: Sequence[Thread]) -> None:
    """Write the documents, and the rows that the store lacks: all of them or, if a thread is in the way, none."""

    def job(session: Session) -> None:
        for thread in threads:
            log = store.open(session, thread.name, revive=True)
            assert log is not None
            where = (pack_name(thread.mark.kind), log.id)
            is_marked = bool(documents.select(session, store.codec.sealer, "kind = ? AND thread = ?", where))
            missing = _missing(store, log, thread, may_grow=is_marked)
            for row in missing:
                log.add(*row)
            mark_format(session)
            marks = [thread.mark] if missing or is_marked else []
            for document in (*thread.documents, *marks):
                documents.put(log, document.kind, document.id, pack(document.data))
            if thread.owner is not None:
                session.run("UPDATE multiverse_threads SET owner = ? WHERE id = ?", (pack_name(thread.owner), log.id))
            if missing or marks or thread.documents:
                log.save()

    for thread in threads:
        store.flush(thread.name)
    store.shared.database.write(job)


def _missing(store: Store, log: ThreadLog, thread: Thread, *, may_grow: bool) -> list[PortableRow]:
    """The rows that the store's thread lacks. It raises if that thread is a different one of the same name.

    A thread that was itself loaded may grow by a later export. No other is ever added to.
    """
    present = _rows(log)
    same = all(_identity(ours) == _identity(theirs) for ours, theirs in zip(present, thread.rows, strict=False))
    missing = thread.rows[len(present) :]
    [(owner,)] = log.session.query("SELECT owner FROM multiverse_threads WHERE id = ?", (log.id,))
    is_kin = thread.rows and owner == (thread.owner and pack_name(thread.owner))
    if present and not (same and is_kin and (may_grow or not missing)):
        raise UsageError(
            f"{store.location} already has a different thread {thread.name!r}, which is left as it is. "
            f"Load the file into another database, or first remove that thread: saver.delete_thread({thread.name!r})."
        )
    return missing


def _identity(row: PortableRow) -> Any:
    """What tells a row from those of any other thread.

    Checkpoint ids and turn tokens are random, so two threads share them only if one is a copy of the other.
    """
    entries = fields_of(row.record.data)[1:] if row.kind == JOURNAL else ()
    return row[:3], [entry[:2] for entry in entries]
