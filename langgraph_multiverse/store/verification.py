"""Checking a whole database against its hashes, from the disk and not from any cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from langgraph_multiverse.errors import StorageError
from langgraph_multiverse.store.codec.sealing import damaged
from langgraph_multiverse.store.db.database import Database, Session
from langgraph_multiverse.store.tables import audit, documents
from langgraph_multiverse.store.tables.journal import checksum
from langgraph_multiverse.store.tables.log import CHECKPOINT, JOURNAL, Codec, ThreadLog


@dataclass
class Verification:
    """What was checked, and one sentence for each thing that is damaged."""

    threads: int = 0
    checkpoints: int = 0
    journal_rows: int = 0
    blobs: int = 0
    documents: int = 0
    audit_entries: int = 0
    problems: list[str] = field(default_factory=list)
    damaged_threads: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged."""
        return not self.problems


def verify(database: Database, codec: Codec) -> Verification:
    """Check the files, the audit trail and each thread. Damage to one does not stop the checks of the others."""
    result = Verification()

    def attempt(check: Callable[[Session], None], thread: str | None = None) -> None:
        try:
            database.read(check)
        except (StorageError, TypeError, ValueError, AttributeError) as error:
            # A flipped bit can change a column's type, too.
            problem = str(error).partition("\n")[0]
            result.problems.append(problem if thread is None or repr(thread) in problem else f"{thread!r}: {problem}")
            if thread is not None:
                result.damaged_threads.append(thread)

    names: list[str] = []

    def check_files(session: Session) -> None:
        result.problems += [f"The database file is damaged: {fault}" for fault in session.faults()]

    def list_threads(session: Session) -> None:
        found = session.query("SELECT name FROM multiverse_threads ORDER BY id")
        names[:] = [name.decode(errors="surrogatepass") for (name,) in found]
        result.blobs = session.query("SELECT count(*) FROM multiverse_blobs")[0][0]
        if session.query(
            "SELECT 1 FROM multiverse_rows WHERE thread NOT IN (SELECT id FROM multiverse_threads) LIMIT 1"
        ):
            raise damaged("A thread", "has rows, but is missing from the list of threads")

    def check_trail(session: Session) -> None:
        result.audit_entries = len(audit.trail(session, codec.sealer, None))

    for check in (check_files, list_threads, check_trail):
        attempt(check)
    for name in names:
        attempt(partial(_check_thread, codec, name, result), name)
    return result


def _check_thread(codec: Codec, name: str, result: Verification, session: Session) -> None:
    if (log := ThreadLog.find(session, codec, name)) is None:
        return
    result.threads += 1
    rows = log.checked_rows()
    entries = [row for row in rows if row.kind == JOURNAL]
    result.checkpoints += len({row[:2] for row in rows if row.kind == CHECKPOINT})
    result.journal_rows += len(entries)
    if checksum(entries) != log.journal_sum:
        raise damaged(f"The journal of thread {name!r}", "has lost a row")
    head = max((row.item for row in rows if row.kind == CHECKPOINT and not row.space), default=None)
    if checksum(rows) != log.journal_sum ^ log.state_sum or head != log.head:
        raise damaged(f"Thread {name!r}", "has lost a checkpoint or a write")
    result.blobs += log.segments.verify()
    result.documents += len(documents.select(session, codec.sealer, "thread = ?", (log.id,)))
