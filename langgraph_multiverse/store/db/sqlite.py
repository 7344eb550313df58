"""SQLite: one connection that writes, and a few that read beside it.

None of them crosses a fork. SQLite counts a file's POSIX locks once for the whole process, and a child inherits the
count without the locks. Even its new connections would then take none, and another process could delete their log.
"""

import os
import re
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

from langgraph_multiverse.errors import CorruptionError, NotFoundError, StorageError, UsageError
from langgraph_multiverse.os_fork import module_lock
from langgraph_multiverse.store.db.database import PATIENCE_SECONDS, Database, Job, Session, T
from langgraph_multiverse.store.db.file_locks import leases_of
from langgraph_multiverse.store.db.group_commit import CommitQueue
from langgraph_multiverse.store.db.leases import Leases, NoLocks

Mode = Literal["ro", "rw", "rwc"]  # Read only, read and write, or create too.

MEMORY = ":memory:"
PAGE_BYTES = 2048
"""Half of SQLite's default. Rows are small, and each commit writes whole pages to the log."""
_BUSY_SECONDS = 5
"""SQLite's own wait for a lock, in one attempt."""
_IDLE_READERS = 4

_creating = module_lock()
_inherited: list[object] = []
"""Connections that were in use at a fork. Closing one would undo the parent's transaction."""


class _SqliteSession(Session):
    dialect: ClassVar[dict[str, str]] = {
        "bytes": "BLOB",
        "integer": "INTEGER",
        "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "clustered": "WITHOUT ROWID",
        "locked": "",
    }

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection

    def __del__(self) -> None:
        # A saver usually lives as long as its process. Python 3.13 would warn that it was never closed.
        self.connection.close()

    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        return self.connection.execute(sql, parameters).fetchall()

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        self.connection.execute(sql, parameters)

    def columns(self, table: str) -> list[str]:
        return [name for (name,) in self.query("SELECT name FROM pragma_table_info(?)", (table,))]

    def faults(self) -> list[str]:
        return [fault for (fault,) in self.query("PRAGMA integrity_check") if fault != "ok"]

    def transact(self, begin: str, job: Job[T]) -> T:
        """Run a job between `begin` and a commit."""
        try:
            self.connection.execute(begin)
            result = job(self)
            self.connection.execute("COMMIT")
        except BaseException:
            self.connection.rollback()
            raise
        return result


class Sqlite(Database):
    """A SQLite file, or a database in memory.

    SQLite has one writer at a time, so this process's writers queue for one connection, and share its transactions.
    Readers have connections of their own and wait for nobody, except in memory, where there is only the one.
    """

    # The driver cannot decode an error message that quotes a damaged schema.
    driver_errors = (sqlite3.Error, UnicodeDecodeError)

    def __init__(self, location: str | os.PathLike[str], mode: Mode) -> None:
        self.location = os.fspath(location)
        # A connection string is no file name, and may hold a password.
        if re.search(r"^$|://|(^| )(host|dbname)=", self.location):
            raise UsageError(
                "That is not a location that MultiverseSaver knows. "
                "Give the path of a SQLite file, ':memory:', or a postgresql:// URL."
            )
        self._uri = MEMORY
        self.leases = Leases(NoLocks())
        if self.location != MEMORY:
            path = Path(self.location).expanduser().resolve()
            if mode != "rwc" and not path.exists():
                raise NotFoundError(f"There is no database at {self.location}. Check the path.")
            with suppress(OSError):  # Opening the file says what is wrong.
                path.parent.mkdir(parents=True, exist_ok=True)
                if mode == "rwc":
                    _create_private(path)
            self._uri = f"{path.as_uri()}?mode={mode.removesuffix('c')}"
            self.leases = leases_of(path)
        self._open_writer: _SqliteSession | None = None
        self._readers: deque[_SqliteSession] = deque()
        self._reading: set[_SqliteSession] = set()
        self._held: list[threading.Lock] = []
        self._durable = self._is_quiet = self._is_usable = True
        self._make_locks()

    def prepare(self) -> None:
        for setting in (f"page_size = {PAGE_BYTES}", "auto_vacuum = INCREMENTAL", "journal_mode = WAL"):
            self.patiently(self._script, f"PRAGMA {setting}")

    def scrub(self, *, compact: bool = False) -> None:
        self.patiently(self._script, "PRAGMA incremental_vacuum")
        self.patiently(self._empty_log)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._disconnect()

    def before_fork(self) -> None:
        """Let the transactions end, admit no more, and close every connection. Each side opens its own later."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        self._held = [lock for lock in (self._lock, self._admitting) if lock.acquire(timeout=PATIENCE_SECONDS)]
        while self._reading and time.monotonic() < deadline:
            time.sleep(0.001)
        self._is_quiet = len(self._held) == 2 and not self._reading
        if self._is_quiet and self._uri != MEMORY:
            self._disconnect()

    def after_fork(self, *, in_child: bool) -> None:
        while self._held:
            self._held.pop().release()
        if in_child:
            self._make_locks()  # The writes that wait in line are the parent's to commit.
        if in_child and not self._is_quiet:
            _inherited.extend([self._open_writer, *self._readers, *self._reading])
            self._open_writer, self._readers, self._reading, self._is_usable = None, deque(), set(), False

    def _make_locks(self) -> None:
        self._queue: CommitQueue[tuple[Job[Any], bool], Any] = CommitQueue()
        self._lock = self._queue.lock
        self._admitting = threading.Lock()  # Held while a reader takes a connection.

    @property
    def _writer(self) -> _SqliteSession:
        """The connection that writes. Only whoever holds the lock may use it."""
        if self._open_writer is None:
            if self.closed:
                raise sqlite3.ProgrammingError("the saver was closed")
            self._open_writer, self._durable = self._connect(), True
        return self._open_writer

    def _disconnect(self) -> None:
        with suppress(IndexError):
            while True:
                self._readers.pop().connection.close()
        if self._open_writer is not None:
            self._open_writer.connection.close()
            self._open_writer = None

    def _connect(self) -> _SqliteSession:
        if not self._is_usable:
            raise StorageError(
                f"This process was forked in the middle of a transaction on {self.location}, and SQLite cannot "
                "lock the file from here. Fork outside the saver's calls, or use the 'spawn' start method."
            )
        connection = sqlite3.connect(
            self._uri, uri=True, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        try:
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 4194304"
            )
        except BaseException:
            connection.close()
            raise
        return _SqliteSession(connection)

    def _script(self, sql: str) -> None:
        with self._lock:
            self._writer.connection.executescript(sql)

    def _empty_log(self) -> None:
        """Move the write-ahead log into the file and truncate it, so that it keeps nothing that was deleted."""
        with self._lock:
            busy = self._writer.query("PRAGMA wal_checkpoint(TRUNCATE)")[0][0]
        if busy:
            error = sqlite3.OperationalError("deleted, but a reader keeps the old pages in the log")
            error.sqlite_errorcode = sqlite3.SQLITE_BUSY
            raise error

    def _read(self, job: Job[T]) -> T:
        if self._uri == MEMORY:
            with self._lock:
                return self._writer.transact("BEGIN", job)
        with self._admitting:
            session = self._readers.pop() if self._readers else self._connect()
            self._reading.add(session)
        try:
            return session.transact("BEGIN", job)
        finally:
            if len(self._readers) < _IDLE_READERS and not self.closed:
                self._readers.append(session)
            else:
                session.connection.close()
            self._reading.discard(session)

    def _write(self, job: Job[T], durable: bool, exclusive: bool) -> T:
        result: T = self._queue.join((job, durable), self._commit)
        return result

    def _commit(self, writes: list[tuple[Job[Any], bool]]) -> list[Any]:
        """Run several writers' jobs as one transaction, which is synced if any of them asks for that."""
        durable = any(durable for _, durable in writes)
        writer = self._open_writer or self._writer
        if durable != self._durable:
            writer.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        return writer.transact("BEGIN IMMEDIATE", lambda session: [job(session) for job, _ in writes])

    def is_transient(self, error: BaseException | None) -> bool:
        return _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)

    def _explain(self, error: Exception) -> StorageError:
        code = _code(error)
        if code == sqlite3.SQLITE_CORRUPT or isinstance(error, UnicodeDecodeError):
            return CorruptionError(f"{self.location} is damaged ({error}). Restore it from a backup.")
        advice = {
            sqlite3.SQLITE_FULL: "Free some disk space and try again; all earlier writes are safe.",
            sqlite3.SQLITE_IOERR: "Check that the disk has room and try again; all earlier writes are safe.",
            sqlite3.SQLITE_BUSY: "Another program keeps a transaction open on it. End that and try again.",
            sqlite3.SQLITE_NOTADB: "Name a SQLite database, or a file that does not exist yet.",
        }.get(code, "Check the path, and the permissions of the file and its folder.")
        return StorageError(f"Cannot use {self.location}: {error}. {advice}")


def _create_private(path: Path) -> None:
    """An empty file for its owner alone, unless there is one. SQLite gives the log the same permissions."""
    with _creating:  # Closing a file drops the locks that any thread has taken on it meanwhile.
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
