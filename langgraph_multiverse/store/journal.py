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
from langgraph_multiverse.store.log import JOURNAL, JOURNAL_SPACE, Log, Row, portable

Buffered = tuple[bytes | None, Node]  # Its run, and its record.

_ROW_ENTRIES = 256


class Batch:
    """Entries on their way into the database."""

    def __init__(self, entries: list[Buffered]) -> None:
        self.entries = entries
        self._tried: tuple[int, bytes] | None = None

    def add_to(self, log: Log) -> None:
        # A connection can drop after the commit and before its answer. The retry must not add them twice.
        if self._tried and log.session.query(
            "SELECT 1 FROM multiverse_rows WHERE thread = ? AND space = ? AND item = ? AND seq = ? AND data = ?",
            (log.id, JOURNAL_SPACE, b"", *self._tried),
        ):
            return
        for run, group in groupby(self.entries, lambda entry: entry[0]):
            log.note_run(run)
            for records in batches([record for _, record in group], _ROW_ENTRIES):
                row = Node(pack([run, *[Fragment(record.data) for record in records]]), links_of(records))
                self._tried = log.add(JOURNAL, JOURNAL_SPACE, b"", row)


def checksum(rows: Iterable[Row]) -> int:
    return reduce(xor, (row.check for row in rows), 0)


def read(log: Log, serde: SerializerProtocol) -> list[Any]:
    rows = log.rows_of(JOURNAL_SPACE, b"")
    if checksum(rows) != log.journal_sum:
        raise damaged(f"The journal of thread {log.name!r}", "has lost a row")
    blobs = log.load(row.record for row in rows)

    def frozen(tag: int, data: bytes) -> Frozen:
        return Frozen(portable(data, blobs), serde)

    return [entry for row in rows for entry in unpack(row.record, frozen)[1:]]
