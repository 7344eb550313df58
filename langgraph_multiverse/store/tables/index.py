"""The search index: one document for each thread, which holds what a run can be found by.

An entry holds the checksum of its thread's rows, so one that has fallen behind is known, and is made anew.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

from langgraph_multiverse.store.codec.ids import pack_name, unpack_name
from langgraph_multiverse.store.codec.nodes import pack, unpack
from langgraph_multiverse.store.codec.sealing import Sealer
from langgraph_multiverse.store.db.database import Database, Session, batches, marks
from langgraph_multiverse.store.tables.documents import put_in
from langgraph_multiverse.store.tables.threads import Selection, ThreadInfo

KIND = "index"
BATCH = 16
"""Entries are written once so many threads have news. Another process reads the rest from their runs, in 0.3 s."""
MAX_WORDS = 4_000_000
"""Characters of one thread's distinct words. Later ones cannot be found."""


class IndexEntry(NamedTuple):
    """What one turn, or all those of a thread, can be found by."""

    words: str = ""
    """Distinct, in lower case, and joined by spaces."""
    tools: Sequence[str] = ()
    errors: Sequence[str] = ()
    status: str = "unrecorded"
    metadata: Mapping[str, Any] = {}
    task: str = ""

    def then(self, later: Self) -> "IndexEntry":
        """This entry together with that of a later turn."""
        return IndexEntry(
            " ".join(dict.fromkeys(f"{self.words} {later.words}".split(" "))).strip()[:MAX_WORDS],
            [*dict.fromkeys([*self.tools, *later.tools])],
            [*dict.fromkeys([*self.errors, *later.errors])],
            later.status,
            {**self.metadata, **later.metadata},
            self.task or later.task,
        )


class Addition(NamedTuple):
    """An entry for what a thread gained between two checksums of its rows. 0 is that of no rows."""

    mask: bytes
    """The thread's key, which tells it from a later thread of the same name."""
    before: int
    after: int
    entry: IndexEntry


class Indexed(NamedTuple):
    """A thread and its index entry."""

    thread: ThreadInfo
    mask: bytes
    checksum: int
    entry: IndexEntry | None
    """None if it is missing, or has fallen behind."""


_JOINED = """SELECT t.id, t.name, t.mask, t.journal_sum, t.state_sum, d.name, d.data FROM multiverse_threads AS t
LEFT JOIN multiverse_documents AS d ON d.thread = t.id AND d.kind = ? WHERE t.name IN ({})"""


def write(database: Database, sealer: Sealer, additions: Mapping[str, Sequence[Addition]]) -> None:
    """Extend each thread's stored entry by its additions, in one transaction."""

    def job(session: Session) -> None:
        for names in batches(list(additions)):
            for id, name, mask, _, (covered, entry) in _stored(session, sealer, names):
                if own := [each for each in additions[name] if each.mask == mask]:
                    for addition in own:
                        covered, entry = _extended(covered, entry, addition)
                    put_in(session, sealer, (id, mask), KIND, name, pack([covered, *entry]))

    database.write(job, durable=False)


def _extended(covered: int | None, entry: IndexEntry, addition: Addition) -> tuple[int | None, IndexEntry]:
    """An entry with an addition, and the checksum that it then covers: None if something is missing between."""
    if addition.before == 0:
        return addition.after, addition.entry
    # Otherwise something else has written to the thread in between.
    return (addition.after, entry.then(addition.entry)) if covered == addition.before else (None, IndexEntry())


def scan(database: Database, sealer: Sealer, *, replays: bool) -> Iterator[Indexed]:
    """Every thread, the most recently written first."""
    for threads in batches(database.read(lambda session: Selection(roots_only=not replays).page(session, None, 0))):
        stored = database.read(partial(_stored, sealer=sealer, names=[thread.thread_id for thread in threads]))
        found = {each[1]: each[2:] for each in stored}
        for thread in threads:
            if thread.thread_id in found:
                mask, checksum, (covered, entry) = found[thread.thread_id]
                yield Indexed(thread, mask, checksum, entry if covered == checksum else None)


def _stored(
    session: Session, sealer: Sealer, names: Sequence[str]
) -> list[tuple[int, str, bytes, int, tuple[int | None, IndexEntry]]]:
    """For each thread: its id, name, mask and checksum, and its entry with the checksum which that covers."""
    kind = pack_name(KIND)
    rows = session.query(_JOINED.format(marks(len(names))), (kind, *map(pack_name, names)))
    return [
        (id, unpack_name(name), mask, journal ^ state, _opened(sealer, (kind, key, id), data, mask))
        for id, name, mask, journal, state, key, data in rows
    ]


def _opened(sealer: Sealer, place: object, data: bytes | None, mask: bytes) -> tuple[int | None, IndexEntry]:
    """A stored entry with the checksum that it covers, which is None if it is damaged."""
    if data is None:
        return 0, IndexEntry()
    if (signed := sealer.check(place, data, mask)) is None:
        return None, IndexEntry()  # It is only a copy, and is made again.
    covered, *fields = unpack(sealer.unseal(signed[0], "An index entry"))
    return covered, IndexEntry(*fields)
