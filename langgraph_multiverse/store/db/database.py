"""What the store needs of a database: transactions that are retried, and a few words of dialect."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, ClassVar, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_random_exponential

from langgraph_multiverse.errors import StorageError
from langgraph_multiverse.store.db.leases import Leases

T = TypeVar("T")

PATIENCE_SECONDS = 60
"""How long a transaction is tried again. It outlasts a server's restart or failover."""
_BATCH = 500
"""Rows or keys to a statement, which keeps it well under SQLite's limit of 32,766 parameters."""


class Session(ABC):
    """One transaction. Statements mark their parameters with `?`."""

    dialect: ClassVar[dict[str, str]]
    """The words in which the two databases' SQL differs."""

    @abstractmethod
    def query(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        """Run a statement, and return its rows."""

    @abstractmethod
    def run(self, sql: str, parameters: Sequence[Any] = ()) -> None:
        """Run a statement whose result is not needed. It may be held back until the next query."""

    @abstractmethod
    def columns(self, table: str) -> list[str]:
        """The names of a table's columns; none if there is no such table."""

    @abstractmethod
    def faults(self) -> list[str]:
        """What the database's own check of its files finds."""

    def assume(self, sql: str, parameters: Sequence[Any]) -> bool:
        """Have the transaction fail later unless this query finds a row.

        It returns False, and does nothing, where that is no quicker than asking.
        """
        return False

    def insert(self, table: str, rows: Sequence[Sequence[Any]]) -> None:
        """Add whole rows to a table."""
        if len(rows) == 1:
            self.run(_insert(table, len(rows[0]), 1), rows[0])
            return
        for batch in batches(rows):
            self.run(_insert(table, len(batch[0]), len(batch)), [value for row in batch for value in row])


Job = Callable[[Session], T]


class Database(ABC):
    """A database on which jobs run, each as one transaction.

    A job is a function of a `Session`. It is run again after a passing failure, so it must change nothing outside its
    session that a second run would get wrong.
    """

    location: str
    leases: Leases
    driver_errors: ClassVar[tuple[type[Exception], ...]]
    closed = False

    def read(self, job: Job[T]) -> T:
        """Run a job on one snapshot."""
        return self.patiently(lambda: self._read(job))

    def write(self, job: Job[T], *, durable: bool = True, exclusive: bool = False) -> T:
        """Run a job as one transaction. A durable one is synced to the disk, and an exclusive one writes alone."""
        return self.patiently(lambda: self._write(job, durable, exclusive))

    def try_write(self, job: Job[T], *, durable: bool) -> T:
        """Run a job as one transaction, once, giving up soon on a lock that only some writers need."""
        self._require_open()
        return self._try_write(job, durable)

    def patiently(self, attempt: Callable[..., T], *arguments: Any) -> T:
        """Call `attempt`, again for a minute while it fails for a passing reason. A driver's error becomes ours."""
        self._require_open()
        try:
            try:
                return attempt(*arguments)
            except self.driver_errors as error:  # Setting up the retries costs as much as a small write.
                if not self.is_transient(error):
                    raise
            return Retrying(
                retry=retry_if_exception(self.is_transient),
                wait=wait_random_exponential(0.01, 1),
                stop=stop_after_delay(PATIENCE_SECONDS),
                reraise=True,
            )(attempt, *arguments)
        except self.driver_errors as error:
            raise self._explain(error) from error

    def _require_open(self) -> None:
        if self.closed:
            raise StorageError(f"The saver for {self.location} is closed. Open a new MultiverseSaver.")

    def _try_write(self, job: Job[T], durable: bool) -> T:
        return self._write(job, durable, False)

    @abstractmethod
    def prepare(self) -> None:
        """Apply the settings that a new database needs before it has tables."""

    @abstractmethod
    def scrub(self, *, compact: bool = False) -> None:
        """After a deletion, clear what is left of it from the files and give the space back."""

    @abstractmethod
    def before_fork(self) -> None:
        """Give up whatever a child must not inherit."""

    @abstractmethod
    def after_fork(self, *, in_child: bool) -> None:
        """Go on after a fork, on either side of it."""

    @abstractmethod
    def close(self) -> None:
        """Close the connections. Any later job raises `StorageError`."""

    @abstractmethod
    def _read(self, job: Job[T]) -> T: ...

    @abstractmethod
    def _write(self, job: Job[T], durable: bool, exclusive: bool) -> T: ...

    @abstractmethod
    def is_transient(self, error: BaseException | None) -> bool:
        """Whether a driver's error may pass if the transaction is tried again."""

    @abstractmethod
    def _explain(self, error: Exception) -> StorageError:
        """A driver's error as ours, with the way out."""


def is_postgres(location: object) -> bool:
    """Whether a location names PostgreSQL: a URL, or libpq's `host=... dbname=...`."""
    keyword = r"\s*(host|hostaddr|port|dbname|user|password|service|sslmode|options|application_name)\s*="
    return bool(re.match(rf"postgres(ql)?(\+\w+)?://|{keyword}", str(location), re.IGNORECASE))


@lru_cache(64)
def _insert(table: str, columns: int, rows: int) -> str:
    return f"INSERT INTO {table} VALUES {marks(rows, f'({marks(columns)})')}"


def marks(count: int, mark: str = "?") -> str:
    """So many parameter marks, with commas between."""
    return ",".join([mark] * count)


def batches(items: Sequence[T], size: int = _BATCH) -> Iterator[Sequence[T]]:
    """The items in slices of at most `size`."""
    return (items[start : start + size] for start in range(0, len(items), size))
