"""One thread's rows within one transaction. Rows are added and deleted, never changed."""

import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from langgraph_multiverse.store.blobs import Blobs
from langgraph_multiverse.store.database import Session
from langgraph_multiverse.store.freezing import Freezer
from langgraph_multiverse.store.ids import id_of, pack_name, unpack_name
from langgraph_multiverse.store.nodes import Node, fields_of, pack
from langgraph_multiverse.store.sealing import Sealer, damaged

CHECKPOINT, WRITES, TRANSCRIPT, JOURNAL = range(4)

# Checkpoints and writes live in their namespace. No namespace begins with these, which are not UTF-8.
JOURNAL_SPACE, TRANSCRIPT_SPACE = b"\xfe", b"\xff"

CHECK_BYTES = 6
_ROW_BYTES = 440  # A larger row would spill out of its SQLite page, so it becomes a blob.
_COUNTER_BITS = 32
_COLUMNS = "id, counter, head, horizon, state_sum, journal_sum"


class Tools(NamedTuple):
    sealer: Sealer
    blobs: Blobs
    freezer: Freezer


class Row(NamedTuple):
    space: bytes
    item: bytes
    seq: int
    kind: int
    check: int
    data: bytes  # As stored: the record, or a pointer to it.
    record: bytes

    @property
    def fields(self) -> Any:
        return fields_of(self.record)


def now() -> int:
    return time.time_ns() // 1000


class Log:
    """The thread's own row keeps the XOR of its rows' checksums, so that a missing row is noticed."""

    def __init__(self, session: Session, tools: Tools, name: str, columns: Sequence[Any]) -> None:
        self.session = session
        self.tools = tools
        self.name = name
        self.id: int = columns[0]
        self._counter: int = columns[1]
        self.head: bytes | None = columns[2]  # The latest checkpoint of the root namespace.
        self.horizon: bytes | None = columns[3]  # The latest checkpoint of a deleted thread of this name.
        self.state_sum: int = columns[4]
        self.journal_sum: int = columns[5]
        self._rows: list[tuple[Any, ...]] = []
        self._links: dict[bytes, Node] = {}

    @classmethod
    def find(cls, session: Session, tools: Tools, name: str, *, lock: bool = False) -> Self | None:
        sql = f"SELECT {_COLUMNS} FROM multiverse_threads WHERE name = ?"
        found = session.query(sql + session.dialect["locked"] if lock else sql, (pack_name(name),))
        return cls(session, tools, name, found[0]) if found else None

    @classmethod
    def create(cls, session: Session, tools: Tools, name: str, horizon: bytes | None) -> Self:
        packed, folded, started = pack_name(name), name.casefold().encode(errors="surrogatepass"), now()
        session.run(
            "INSERT INTO multiverse_threads (name, folded, created, updated, counter, horizon, state_sum,"
            " journal_sum) VALUES (?, ?, ?, ?, 0, ?, 0, 0)"
            " ON CONFLICT (name) DO NOTHING",
            (packed, None if folded == packed else folded, started, started, horizon),
        )
        log = cls.find(session, tools, name, lock=True)
        assert log is not None
        return log

    @staticmethod
    def grave(session: Session, tools: Tools, name: str) -> bytes | None:
        """The horizon of a thread of this name that was deleted."""
        found = session.query(
            "SELECT horizon FROM multiverse_graves WHERE name = ?", (tools.sealer.digest(pack_name(name)),)
        )
        return found[0][0] if found else None

    def add(self, kind: int, space: bytes, item: bytes, record: Node) -> tuple[int, bytes]:
        """Add a row, to be written by `save`. Returns its number and its stored bytes."""
        record = self.tools.freezer.outline(record, _ROW_BYTES)
        seq = self._next()
        # A small checkpoint is ids and addresses, which do not compress.
        sealed = self.tools.sealer.seal(record.data, compress=kind != CHECKPOINT or len(record.data) > 250)
        check = self._check(space, item, seq, kind, sealed)
        self._count(kind, int.from_bytes(check))
        self._rows.append((self.id, space, item, seq, kind, sealed + check))
        self._links.update(record.links)
        if kind == CHECKPOINT and not space and (self.head is None or item > self.head):
            self.head = item
        return seq, sealed + check

    def note_run(self, run: bytes | None) -> None:
        if run is not None:
            self.session.run(
                "INSERT INTO multiverse_runs VALUES (?, ?) ON CONFLICT DO NOTHING",
                (run, pack_name(self.name)),
            )

    def remove(self, rows: Iterable[Row]) -> None:
        for row in rows:
            self._count(row.kind, row.check)
            self.session.run(
                "DELETE FROM multiverse_rows WHERE thread = ? AND space = ? AND item = ? AND seq = ?",
                (self.id, row.space, row.item, row.seq),
            )
        self.head = self.latest(b"")

    def save(self, *, touch: bool = True) -> None:
        if self._links:
            # A blob is numbered by the thread that first stored it, which keeps a thread's blobs together.
            ids = iter(lambda: self.id << _COUNTER_BITS | self._next(), None)
            self.tools.blobs.hold(self.session, self.id, self._links, ids)
        self.session.insert("multiverse_rows", self._rows)
        self.session.run(
            "UPDATE multiverse_threads SET updated = coalesce(?, updated), counter = ?, head = ?,"
            " state_sum = ?, journal_sum = ? WHERE id = ?",
            (now() if touch else None, self._counter, self.head, self.state_sum, self.journal_sum, self.id),
        )
        self._rows, self._links = [], {}

    def latest(self, space: bytes) -> bytes | None:
        found = self.session.query(
            f"SELECT item FROM multiverse_rows WHERE thread = ? AND space = ? AND kind = {CHECKPOINT}"
            " ORDER BY item DESC LIMIT 1",
            (self.id, space),
        )
        return found[0][0] if found else None

    def has(self, space: bytes, item: bytes) -> bool:
        sql = "SELECT 1 FROM multiverse_rows WHERE thread = ? AND space = ? AND item = ? AND kind = ?"
        return bool(self.session.query(sql, (self.id, space, item, CHECKPOINT)))

    def rows(self, where: str = "", parameters: Sequence[Any] = ()) -> list[Row]:
        """The thread's rows that meet a condition (`AND ...`), each checked."""
        found = self.session.query(
            f"SELECT space, item, seq, kind, data FROM multiverse_rows WHERE thread = ? {where}",
            (self.id, *parameters),
        )
        rows = [self._open(*row) for row in found]
        if large := [row.data for row in rows if row.data[0] == 0xC7]:
            blobs = self.load(large)
            return [
                row._replace(record=blobs[row.fields].data) if row.data[0] == 0xC7 else row for row in rows
            ]
        return rows

    def rows_of(self, space: bytes, item: bytes) -> list[Row]:
        return self.rows("AND space = ? AND item = ? ORDER BY seq", (space, item))

    def load(self, values: Iterable[bytes]) -> dict[bytes, Node]:
        return self.tools.blobs.load(self.session, self.id, self.name, values)

    def _next(self) -> int:
        self._counter += 1
        return self._counter

    def _count(self, kind: int, check: int) -> None:
        if kind == JOURNAL:
            self.journal_sum ^= check
        else:
            self.state_sum ^= check

    def _check(self, space: bytes, item: bytes, seq: int, kind: int, sealed: bytes) -> bytes:
        return self.tools.sealer.digest(pack((self.name, space, item, seq, kind, sealed)), CHECK_BYTES)

    def _open(self, space: bytes, item: bytes, seq: int, kind: int, stored: bytes) -> Row:
        if type(stored) is bytes:
            sealed, check = stored[:-CHECK_BYTES], stored[-CHECK_BYTES:]
            if self._check(space, item, seq, kind, sealed) == check:
                data = self.tools.sealer.unseal(sealed, "A row")
                return Row(space, item, seq, kind, int.from_bytes(check), data, data)
        raise damaged(f"{_describe(space, item, seq, kind)} of thread {self.name!r}")


def _describe(space: bytes, item: bytes, seq: int, kind: int) -> str:
    try:
        if kind == JOURNAL:
            return f"Journal row {seq}"
        if kind == TRANSCRIPT:
            return f"Transcript {id_of(item)}"
        inside = f" in {unpack_name(space)!r}" if space else ""
        return f"{'A write to checkpoint' if kind == WRITES else 'Checkpoint'} {id_of(item)}{inside}"
    except (ValueError, TypeError, AttributeError):
        return f"Row {seq}"
