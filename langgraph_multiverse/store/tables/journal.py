"""The journal: an ordered log of entries for each thread, buffered until a transaction takes it along."""

from collections.abc import Iterable
from functools import reduce
from itertools import groupby
from operator import xor
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from ormsgpack import Fragment

from langgraph_multiverse.store.codec.nodes import Node, links_of, pack, unpack
from langgraph_multiverse.store.codec.sealing import damaged
from langgraph_multiverse.store.codec.thawing import Frozen
from langgraph_multiverse.store.db.database import batches
from langgraph_multiverse.store.tables.log import JOURNAL, JOURNAL_SPACE, Row, ThreadLog, portable

_ROW_ENTRIES = 256  # Bounds a row, which is read whole, and still spreads its overhead thin.


class Buffer:
    """One thread's entries that are not known to be stored yet."""

    __slots__ = ("entries", "tried")

    def __init__(self) -> None:
        self.entries: list[tuple[bytes | None, Node]] = []
        """Each one's run, and its record."""
        self.tried: list[tuple[int, int, bytes]] = []
        """Of each attempt that may have been committed: how many entries it took, its last row's number and bytes."""


class Batch:
    """What a buffer holds now, on its way into the database."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self._entries = buffer.entries[:]

    def add_to(self, log: ThreadLog) -> None:
        """Add the entries to the thread's rows."""
        # A connection can drop after the commit and before its answer. No later attempt may add those entries again.
        sql = "SELECT 1 FROM multiverse_rows WHERE thread = ? AND space = ? AND item = ? AND seq = ? AND data = ?"
        tried = self.buffer.tried
        tried[:] = [each for each in tried if log.session.query(sql, (log.id, JOURNAL_SPACE, b"", *each[1:]))][-1:]
        last_row = None
        for run, group in groupby(self._entries[tried[0][0] if tried else 0 :], lambda entry: entry[0]):
            log.note_run(run)
            for records in batches([record for _, record in group], _ROW_ENTRIES):
                row = Node(pack([run, *[Fragment(record.data) for record in records]]), links_of(records))
                last_row = log.add(JOURNAL, JOURNAL_SPACE, b"", row)
        if last_row:
            tried.append((len(self._entries), *last_row))

    def leave_buffer(self) -> None:
        """Take its entries out of the buffer, now that they are stored."""
        del self.buffer.entries[: len(self._entries)]
        self.buffer.tried.clear()


def checksum(rows: Iterable[Row]) -> int:
    """The XOR of the rows' checksums."""
    return reduce(xor, (row.check for row in rows), 0)


def read(log: ThreadLog, serde: SerializerProtocol) -> list[Any]:
    """A thread's journal entries, with `Frozen` values. It raises if a row is missing."""
    rows = log.rows_of(JOURNAL_SPACE, b"")
    if checksum(rows) != log.journal_sum:
        raise damaged(f"The journal of thread {log.name!r}", "has lost a row")
    blobs = log.load(row.record for row in rows)

    def frozen(tag: int, data: bytes) -> Frozen:
        return Frozen(portable(data, blobs), serde)

    return [entry for row in rows for entry in unpack(row.record, frozen)[1:]]
