"""SQLite: one connection that writes, and a few that read beside it."""

import os
import re
import sqlite3
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Literal

from langgraph_multiverse.errors import CorruptionError, NotFoundError, StorageError, UsageError
from langgraph_multiverse.store.db.database import Database, Job, Session, T
from langgraph_multiverse.store.db.file_locks import leases_of
from langgraph_multiverse.store.db.group_commit import CommitQueue
from langgraph_multiverse.store.db.leases import Leases, NoLocks

Mode = Literal["ro", "rw", "rwc"]  # Read only, read and write, or create too.

MEMORY = ":memory:"
PAGE_BYTES = 2048
_BUSY_SECONDS = 5
_IDLE_READERS = 4


class _SqliteSession(Session):
    dialect: ClassVar[dict[str, str]] = {
        "bytes": "BLOB",
        "integer": "INTEGER",
        "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "clustered": "WITHOUT ROWID",
        "locked": "",
        "contains": "instr({}, ?) > 0",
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
        try:
            self.connection.execute(begin)
            result = job(self)
            self.connection.execute("COMMIT")
        except BaseException:
            self.connection.rollback()
            raise
        return result


class Sqlite(Database):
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
            self._uri = f"{path.as_uri()}?mode={mode}"
            self.leases = leases_of(path)
        self._inherited: list[_SqliteSession] = []
        self.patiently(self._start)

    def prepare(self) -> None:
        for setting in (f"page_size = {PAGE_BYTES}", "auto_vacuum = INCREMENTAL", "journal_mode = WAL"):
            self.patiently(self._script, f"PRAGMA {setting}")

    def scrub(self, *, compact: bool = False) -> None:
        self.patiently(self._script, "PRAGMA incremental_vacuum")
        self.patiently(self._empty_log)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            while self._readers:
                self._readers.pop().connection.close()
            self._writer.connection.close()

    def _start(self) -> None:
        self._writer = self._connect()
        self._readers: deque[_SqliteSession] = deque()
        self._line: CommitQueue[tuple[Job[Any], bool]] = CommitQueue()
        self._lock = self._line.lock
        self._durable = True
        self._process = os.getpid()

    def _restart_after_fork(self) -> None:
        if self._process != os.getpid() and self._uri != MEMORY:
            self._inherited += [self._writer, *self._readers]  # Closing them would harm the parent's.
            self._start()

    def _connect(self) -> _SqliteSession:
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
        self._restart_after_fork()
        try:
            session = self._readers.pop()
        except IndexError:
            session = self._connect()
        try:
            return session.transact("BEGIN", job)
        finally:
            if len(self._readers) < _IDLE_READERS and not self.closed:
                self._readers.append(session)
            else:
                session.connection.close()

    def _write(self, job: Job[T], durable: bool, exclusive: bool) -> T:
        self._restart_after_fork()
        result: T = self._line.join((job, durable), self._commit)
        return result

    def _commit(self, writes: list[tuple[Job[Any], bool]]) -> list[Any]:
        durable = any(durable for _, durable in writes)
        if durable != self._durable:
            self._writer.run(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        return self._writer.transact("BEGIN IMMEDIATE", lambda session: [job(session) for job, _ in writes])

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


def _code(error: BaseException | None) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF
