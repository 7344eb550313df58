"""Leases on PostgreSQL: advisory locks on one connection of their own, which the server drops when that ends.

Behind a transaction pooler a session's locks would land on other clients' connections, and outlive this one. There,
a process instead keeps one row that lists its keys, and renews it; a row that is not renewed has lapsed.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg

from langgraph_multiverse.errors import StorageError

RENEW_SECONDS = 1.0
LAPSE_SECONDS = 10.0  # Ten renewals missed. A resume waits this long at most, after a crash behind a pooler.
_GRACE_SECONDS = 0.25  # The server takes a few milliseconds to notice that a client was killed.
_POLL_SECONDS = 0.05
# The session must last while it is idle, and end within half a minute if its machine is lost.
_SETTINGS = """
SELECT set_config(name, wanted, false) FROM pg_settings JOIN (VALUES ('idle_session_timeout', '0'),
('tcp_keepalives_idle', '10'), ('tcp_keepalives_interval', '5'), ('tcp_keepalives_count', '3'))
AS v (name, wanted) USING (name)
"""
_HELD = """
SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 1 AND pid <> pg_backend_pid()
AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
AND (classid::bigint << 32 | objid::bigint) = {}
"""
_BASE = int.from_bytes(b"mv") << 48  # Keeps our keys apart from the small numbers that applications lock.
_RESUMING = 1 << 47  # Added to a key, it gives the lock that only one resume can have.
_NOW = "extract(epoch FROM clock_timestamp())"
# A lease's row reads "expiry key key ". The table's other rows are not text.
_EXPIRY = "CASE WHEN name LIKE 'lease:%' THEN split_part(convert_from(value, 'UTF8'), ' ', 1)::float8 END"


class PostgresLocks:
    """The `Locks` of a PostgreSQL database. Statements hold only numbers and our own tokens, so take no parameters."""

    def __init__(self, connect: Callable[[], psycopg.Connection[Any]], location: str) -> None:
        self._connect = connect
        self._location = location
        self._connection: psycopg.Connection[Any] | None = None
        self.forget()

    def __del__(self) -> None:
        self.close()

    def lock(self, key: int) -> None:
        with self._mutex:
            self._open()
            self._run(self._row(key) if self._is_pooled else f"SELECT pg_advisory_lock_shared({_BASE + key})")
            self._keys.add(key)

    def lock_alone(self, key: int) -> bool:
        with self._mutex:
            self._open()
            # One transaction, in which resumes of this key take turns.
            turn, others = f"SELECT pg_advisory_xact_lock({_BASE + _RESUMING + key})", self._others(key)
            if self._is_pooled:
                take = f"{self._row(key, unless=others)} RETURNING 1"
            else:
                take = f"SELECT pg_advisory_lock_shared({_BASE + key}) WHERE NOT EXISTS ({others})"
            if taken := bool(self._run(f"SET TRANSACTION ISOLATION LEVEL READ COMMITTED; {turn}; {take}")):
                self._keys.add(key)
            return taken

    def unlock(self, key: int) -> None:
        with self._mutex:
            self._keys.discard(key)
            self._run(self._row() if self._is_pooled else f"SELECT pg_advisory_unlock_shared({_BASE + key})")

    def is_locked_elsewhere(self, key: int) -> bool:
        return bool(self._run(self._others(key)))

    def wait_for_lapse(self, key: int) -> None:
        deadline, first = time.monotonic() + _GRACE_SECONDS, self._run(self._others(key))
        # A lock that outlasts the grace, or a row that is renewed, has a holder that is alive.
        while (now := self._run(self._others(key))) and (time.monotonic() < deadline if now == b"1" else now == first):
            time.sleep(_POLL_SECONDS)

    def forget(self) -> None:
        if self._connection is not None and not self._connection.closed:
            # A child's copy of the socket would keep the session, and its locks, after the parent had died.
            with open(os.devnull, "rb") as nothing:
                os.dup2(nothing.fileno(), self._connection.fileno(), inheritable=False)
            self._connection.close()
        self._connection = None
        self._is_pooled = False
        self._keys: set[int] = set()
        self._name = f"lease:{secrets.token_hex(8)}"
        self._mutex = threading.RLock()
        self._renewer: threading.Thread | None = None

    def close(self) -> None:
        with self._mutex:
            if self._connection is not None:
                self._connection.close()

    def _others(self, key: int) -> str:
        """A query for other processes' leases: 1 for a lock, and for a row the time when it lapses."""
        return (
            f"{_HELD.format(_BASE + key)} UNION ALL SELECT {_EXPIRY} FROM multiverse_meta WHERE {_EXPIRY} > {_NOW}"
            f" AND name <> '{self._name}' AND position(' {key} '::bytea IN value) > 0"
        )

    def _row(self, *more: int, unless: str = "SELECT WHERE false") -> str:
        """A statement that brings this process's row up to date, and clears away those of dead processes."""
        if self._renewer is None:
            self._renewer = threading.Thread(target=self._renew, name="multiverse-leases", daemon=True)
            self._renewer.start()
        quick = "SET LOCAL synchronous_commit = off"
        if not (keys := [*self._keys, *more]):
            lapsed = f"SELECT name FROM multiverse_meta WHERE {_EXPIRY} < {_NOW} FOR UPDATE SKIP LOCKED"
            return f"{quick}; DELETE FROM multiverse_meta WHERE name = '{self._name}' OR name IN ({lapsed})"
        value = f"convert_to(({_NOW} + {LAPSE_SECONDS})::text || ' {' '.join(map(str, keys))} ', 'UTF8')"
        return (
            f"{quick}; INSERT INTO multiverse_meta SELECT '{self._name}', {value} WHERE NOT EXISTS ({unless})"
            " ON CONFLICT (name) DO UPDATE SET value = excluded.value"
        )

    def _renew(self) -> None:
        """Keep this process's row from lapsing, for as long as it has keys."""
        while True:
            time.sleep(RENEW_SECONDS)
            with self._mutex, suppress(StorageError):
                if not self._keys:
                    self._renewer = None
                    return
                self._run(self._row())

    def _open(self) -> psycopg.Connection[Any]:
        """The connection. A new one takes again the locks that were lost with the last."""
        if self._connection is None or self._connection.closed:
            try:
                self._connection = connection = self._connect()
                # A pooler has to make up a process id, as it does not know yet which server will answer.
                self._is_pooled = connection.execute("SELECT pg_backend_pid()").fetchone() != (
                    connection.info.backend_pid,
                )
                if not self._is_pooled:
                    connection.execute(
                        ";".join([_SETTINGS, *(f"SELECT pg_advisory_lock_shared({_BASE + key})" for key in self._keys)])
                    )
            except psycopg.Error as error:
                self.close()
                raise self._explain(error) from error
        return self._connection

    def _run(self, sql: str) -> bytes | None:
        """Run statements as one transaction, and give the first value of the last. It skips cursors, for speed."""
        with self._mutex:
            for is_last in (False, True):
                connection = self._open()
                try:
                    result = connection.pgconn.exec_(sql.encode())
                    if result.status == psycopg.pq.ExecStatus.FATAL_ERROR:
                        raise psycopg.OperationalError(result.get_error_message())
                    break
                except psycopg.Error as error:
                    connection.close()
                    if is_last:
                        raise self._explain(error) from error
            return (result.get_value(0, 0) or b"1") if result.ntuples else None

    def _explain(self, error: Exception) -> StorageError:
        return StorageError(
            f"Cannot use leases in {self._location}: {str(error).strip()}\nCheck the server and the role's rights."
        )
