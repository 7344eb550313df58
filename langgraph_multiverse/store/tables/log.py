"""One thread's rows within one transaction. Rows are only added, or all written anew."""

import os
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from langgraph_multiverse.store.codec.freezing import Freezer
from langgraph_multiverse.store.codec.ids import id_of, pack_name, unpack_name
from langgraph_multiverse.store.codec.nodes import (
    ADDRESS_BYTES,
    NO_LINKS,
    POINTER,
    Links,
    Node,
    addresses_in,
    fields_of,
    join,
    pack,
    split,
    unpack,
)
from langgraph_multiverse.store.codec.sealing import Sealer, damaged
from langgraph_multiverse.store.db.database import Session, marks
from langgraph_multiverse.store.tables.blobs import Blobs
from langgraph_multiverse.store.tables.segments import NUMBER_BITS, Segments

CHECKPOINT, WRITES, TRANSCRIPT, JOURNAL, INDEX = range(5)
"""The kinds of row, as they are stored."""

# Checkpoints and writes live in their namespace. No namespace begins with these, which are not UTF-8.
INDEX_SPACE, JOURNAL_SPACE, TRANSCRIPT_SPACE = b"\xfd", b"\xfe", b"\xff"

_ROW_BYTES = 400  # A larger record would spill out of its SQLite page, so it becomes a blob.


class ThreadRow(NamedTuple):
    """The columns of a thread's own row that a transaction starts from."""

    id: int
    counter: int
    """The last number given to one of its rows or large blobs."""
    state_sum: int
    """The XOR of the checksums of its rows, but for the journal's, which have `journal_sum`."""
    journal_sum: int
    blob_count: int
    blob_sum: int
    mask: bytes
    """The random key with which its rows are masked."""
    head: bytes | None  # The latest checkpoint of the root namespace.
    horizon: bytes | None  # The latest checkpoint of a deleted thread of this name.


_FIND = f"SELECT {', '.join(ThreadRow._fields)} FROM multiverse_threads WHERE name = ?"
_UNCHANGED = f"SELECT 1 FROM multiverse_threads WHERE ({', '.join(ThreadRow._fields[:6])}) = ({marks(6)}) FOR UPDATE"


class Codec(NamedTuple):
    """What turns a thread's values and rows into stored bytes, and back."""

    sealer: Sealer
    blobs: Blobs
    freezer: Freezer


class Row(NamedTuple):
    """One stored row of a thread, checked."""

    space: bytes
    item: bytes
    seq: int
    kind: int
    check: int
    record: bytes  # Its pointers hold blob numbers, so only the `ThreadLog` that read it can follow them.

    @property
    def fields(self) -> Any:
        """Its record's fields, with each value left encoded."""
        return fields_of(self.record)


def now() -> int:
    """The time as the tables hold it, in microseconds since 1970."""
    return time.time_ns() // 1000


class ThreadLog:
    """One thread's rows within one transaction.

    A row is a record, such as a checkpoint, under a namespace (`space`), an id (`item`) and a number that counts up.
    Its values are pointers to blobs, which `segments` stores. `add` only collects rows, and `save` sends them with the
    thread's own row. That row keeps the XOR of the other rows' checksums, so that a missing one is noticed, and so that
    a process can tell whether what it remembers of the thread still holds.
    """

    def __init__(self, session: Session, codec: Codec, name: str, entry: Sequence[Any]) -> None:
        if {*map(type, entry[:6])} != {int}:  # In SQLite one bit can change a column's type.
            raise damaged(f"The entry of thread {name!r}", "is malformed")
        self.session = session
        self.codec = codec
        self.name = name
        (
            self.id,
            self._counter,
            self.state_sum,
            self.journal_sum,
            count,
            total,
            self.mask,
            self.head,
            self.horizon,
        ) = ThreadRow._make(entry)
        self.segments = Segments(session, codec.blobs, self.id, name, self.mask, count, total)
        self._empty = not self.segments.count
        self._rows: list[tuple[Any, ...]] = []
        self._below_large_rows: Links = {}

    @classmethod
    def find(
        cls, session: Session, codec: Codec, name: str, *, lock: bool = False, expected: ThreadRow | None = None
    ) -> Self | None:
        """The thread of this name, or None. With `lock`, other writers wait until the transaction ends.

        `expected` is its row as last seen. Where that saves a round trip it is assumed, and the transaction fails later
        if it was wrong.
        """
        if expected and session.assume(_UNCHANGED, expected[:6]):
            return cls(session, codec, name, expected)
        found = session.query(_FIND + session.dialect["locked"] if lock else _FIND, (pack_name(name),))
        return cls(session, codec, name, found[0]) if found else None

    @classmethod
    def create(cls, session: Session, codec: Codec, name: str, horizon: bytes | None) -> Self:
        """The thread, locked. It is created unless another transaction has just done so."""
        started = now()
        session.run(
            "INSERT INTO multiverse_threads (name, created, updated, mask, horizon)"
            " VALUES (?, ?, ?, ?, ?) ON CONFLICT (name) DO NOTHING",
            (pack_name(name), started, started, os.urandom(16), horizon),
        )
        log = cls.find(session, codec, name, lock=True)
        assert log is not None
        return log

    @staticmethod
    def grave(session: Session, codec: Codec, name: str) -> bytes | None:
        """The id of the last checkpoint of a deleted thread of this name. None if none was deleted."""
        found = session.query(
            "SELECT horizon FROM multiverse_graves WHERE name = ?", (codec.sealer.digest(pack_name(name)),)
        )
        return found[0][0] if found else None

    def thread_row(self) -> ThreadRow:
        """The thread's own row as it now stands."""
        sums = (self.state_sum, self.journal_sum, self.segments.count, self.segments.total)
        return ThreadRow(self.id, self._counter, *sums, self.mask, self.head, self.horizon)

    def add(self, kind: int, space: bytes, item: bytes, record: Node) -> tuple[int, bytes]:
        """Add a row, to be written by `save`. Returns its number and its stored bytes."""
        # Journal entries repeat their neighbours' words, so they go where those are compressed away.
        record = self.codec.freezer.outline(record, 0 if kind == JOURNAL else _ROW_BYTES)
        if kind == CHECKPOINT and not space and (self.head is None or item > self.head):
            self.head = item
        return self._add(kind, space, item, self.segments.store(record, self._look_up, self._index))

    def note_run(self, run: bytes | None) -> None:
        """Note that this LangChain run wrote to the thread, so that `delete_for_runs` finds it."""
        if run is not None:
            sql = "INSERT INTO multiverse_runs VALUES (?, ?) ON CONFLICT DO NOTHING"
            self.session.run(sql, (run, self.id))

    def save(self, *, touch: bool = True) -> None:
        """Write the rows and blobs that were added. With `touch`, the thread counts as written now."""
        # A large blob is numbered by the thread that first stored it, so no two writers pick one number.
        self.segments.save(iter(lambda: self.id << NUMBER_BITS | self._next(), None))
        self.session.insert("multiverse_rows", self._rows)
        self._rows = []
        sums = (self.state_sum, self.journal_sum, self.segments.count, self.segments.total)
        self.session.run(
            "UPDATE multiverse_threads SET updated = coalesce(?, updated), counter = ?, head = ?,"
            " state_sum = ?, journal_sum = ?, blob_count = ?, blob_sum = ? WHERE id = ?",
            (now() if touch else None, self._counter, self.head, *sums, self.id),
        )

    def clear(self) -> None:
        """Delete all of its rows and small blobs."""
        self.session.run("DELETE FROM multiverse_rows WHERE thread = ?", (self.id,))
        self.segments.clear()

    def rewrite(self, kept: list[Row]) -> None:
        """Keep only these rows. Blobs are compressed against each other, so all are written anew."""
        records = self.records(kept)
        self.clear()
        fresh = ThreadLog(
            self.session,
            self.codec,
            self.name,
            ThreadRow(self.id, self._counter, 0, 0, 0, 0, self.mask, None, self.horizon),
        )
        for row, record in records:
            fresh.add(row.kind, row.space, row.item, record)
        fresh.save(touch=False)
        self.codec.blobs.release(self.session, self.id, keep=fresh.segments.large)

    def latest(self, space: bytes) -> bytes | None:
        """The id of a namespace's latest checkpoint."""
        found = self.session.query(
            f"SELECT item FROM multiverse_rows WHERE thread = ? AND space = ? AND kind = {CHECKPOINT}"
            " ORDER BY item DESC LIMIT 1",
            (self.id, space),
        )
        return found[0][0] if found else None

    def has(self, space: bytes, item: bytes) -> bool:
        """Whether this checkpoint is stored."""
        sql = "SELECT 1 FROM multiverse_rows WHERE thread = ? AND space = ? AND item = ? AND kind = ?"
        return bool(self.session.query(sql, (self.id, space, item, CHECKPOINT)))

    def rows(self, where: str = "", parameters: Sequence[Any] = ()) -> list[Row]:
        """The thread's rows that meet a condition (`AND ...`), each checked."""
        rows = self.checked_rows(where, parameters)
        if large := [row.record for row in rows if row.record.startswith(POINTER)]:
            blobs = self.load(large)
            for position, row in enumerate(rows):
                if row.record.startswith(POINTER):
                    blob = blobs[row.record[len(POINTER) :]]
                    self._below_large_rows.update(blob.links)
                    rows[position] = row._replace(record=blob.data)
        return rows

    def checked_rows(self, where: str = "", parameters: Sequence[Any] = ()) -> list[Row]:
        """As `rows`, but a record that became a blob is left as a pointer to it."""
        sql = f"SELECT space, item, seq, kind, data FROM multiverse_rows WHERE thread = ? {where}"
        return [self._open(*row) for row in self.session.query(sql, (self.id, *parameters))]

    def rows_of(self, space: bytes, item: bytes) -> list[Row]:
        """The rows under one namespace and id, in the order in which they were written."""
        return self.rows("AND space = ? AND item = ? ORDER BY seq", (space, item))

    def load(self, values: Iterable[bytes]) -> Links:
        """The blobs that these encoded values, taken from rows, point at."""
        known = self._below_large_rows
        wanted = {address for value in values for address in addresses_in(value)}
        blobs = self.segments.load(int.from_bytes(address) for address in wanted if address not in known)
        return {address: known.get(address) or blobs[int.from_bytes(address)] for address in wanted}

    def records(self, rows: list[Row]) -> list[tuple[Row, Node]]:
        """The rows in the order they were written, each with its record in a form that any thread takes."""
        rows = sorted((row for row in rows if row.kind != INDEX), key=lambda row: row.seq)
        blobs = self.load(row.record for row in rows)
        return [(row, portable(row.record, blobs)) for row in rows]

    def _next(self) -> int:
        self._counter += 1
        return self._counter

    def _add(self, kind: int, space: bytes, item: bytes, pieces: list[Any]) -> tuple[int, bytes]:
        sealer, seq = self.codec.sealer, self._next()
        stored, check = sealer.sign((self.name, space, item, seq, kind), sealer.encrypt(pack(pieces)), self.mask)
        if kind == JOURNAL:
            self.journal_sum ^= check
        else:
            self.state_sum ^= check
        self._rows.append((self.id, space, item, seq, kind, stored))
        return seq, stored

    def _index(self, address: bytes, number: int) -> None:
        """Add a row that gives a heavy blob's number, by its address."""
        self._add(INDEX, INDEX_SPACE, address, [pack(number)])

    def _look_up(self, address: bytes) -> int | None:
        """The number of a heavy blob, if the thread has it."""
        rows = [] if self._empty else self.rows_of(INDEX_SPACE, address)
        return rows[0].fields if rows else None

    def _open(self, space: bytes, item: bytes, seq: int, kind: int, stored: bytes) -> Row:
        """Check a stored row against its checksum, and decode it."""
        if (signed := self.codec.sealer.check((self.name, space, item, seq, kind), stored, self.mask)) is None:
            raise damaged(f"{_describe(space, item, seq, kind)} of thread {self.name!r}")
        pieces = unpack(self.codec.sealer.unseal(signed[0], "A row", bytes))
        return Row(space, item, seq, kind, signed[1], join(pieces, lambda number: number.to_bytes(ADDRESS_BYTES)))


def portable(value: bytes, blobs: Links) -> Node:
    """A value from a row, with addresses in the place of the thread's numbers."""
    pieces = split(Node(value, blobs), blobs)
    links = {blob.address: blob for blob in pieces[1::2]}
    return Node(join(pieces, lambda blob: blob.address), links or NO_LINKS)


def _describe(space: bytes, item: bytes, seq: int, kind: int) -> str:
    """A row's name in an error message."""
    try:
        if kind in (CHECKPOINT, WRITES):
            inside = f" in {unpack_name(space)!r}" if space else ""
            return f"{'A write to checkpoint' if kind == WRITES else 'Checkpoint'} {id_of(item)}{inside}"
        return {TRANSCRIPT: "Transcript row", JOURNAL: "Journal row"}[kind] + f" {seq}"
    except (ValueError, TypeError, AttributeError, KeyError):
        return f"Row {seq}"
