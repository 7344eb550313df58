"""The transaction behind each checkpoint, write and flush: all that waits for one thread goes in together."""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from langgraph_multiverse.store.db.database import Session
from langgraph_multiverse.store.db.group_commit import CommitQueue
from langgraph_multiverse.store.db.schema import mark_format
from langgraph_multiverse.store.journal import Batch
from langgraph_multiverse.store.log import Log, LogEntry, Tools
from langgraph_multiverse.store.shared import Shared

logger = logging.getLogger("langgraph_multiverse")


class Opening:
    """A thread, locked for writing. It has no `log` if it is new or was deleted."""

    def __init__(self, session: Session, tools: Tools, name: str, expected: LogEntry | None = None) -> None:
        self._arguments = (session, tools, name)
        self.log = Log.find(session, tools, name, lock=True, expected=expected)
        self.horizon = self.log.horizon if self.log else Log.grave(session, tools, name)

    def create(self, *, revive: bool) -> Log | None:
        """The thread, created if need be. None if it was deleted and is to stay so."""
        if self.log is None and (revive or self.horizon is None):
            self.log = Log.create(*self._arguments, self.horizon)
        return self.log

    def look_again(self) -> Log | None:
        self.log = self.log or Log.find(*self._arguments, lock=True)
        return self.log


class PendingWrite(NamedTuple):
    """A change that waits for its thread's next transaction."""

    apply: Callable[[Opening], bool]  # Adds rows, and says whether it did.
    is_flush: bool = False


def commit(shared: Shared, tools: Tools, name: str, change: PendingWrite) -> bool:
    with shared.lock:
        if (line := shared.lines.get(name)) is None:
            line = shared.lines[name] = CommitQueue()
    written: bool = line.join(change, partial(_commit, shared, tools, name))
    return written


def _commit(shared: Shared, tools: Tools, name: str, changes: list[PendingWrite]) -> list[bool]:
    flushing = any(change.is_flush for change in changes)
    buffer = shared.buffers.get(name)
    batch = Batch(buffer[:]) if buffer else None
    if batch is None and all(change.is_flush for change in changes):
        return [True] * len(changes)
    expected = [shared.entries.get(name)]

    def job(session: Session) -> tuple[list[bool], Log | None]:
        opening = Opening(session, tools, name, expected.pop() if expected else None)
        written = [change.apply(opening) for change in changes]
        if opening.log and (batch or any(written)):
            if batch:
                batch.add_to(opening.log)
                if not shared.has_marked_format:
                    mark_format(session)
            opening.log.save()
        return written, opening.log

    write = partial(shared.database.write, job, durable=not all(change.is_flush for change in changes))
    try:
        written, log = write()
    except Exception as error:
        if shared.database.is_transient(error.__cause__):
            raise
        try:  # Another process may have written to the thread, against what we expected.
            written, log = write()
        except Exception as error:
            if flushing or batch is None:
                raise
            logger.debug("Writing thread %r again without its journal: %s", name, error)
            batch = None
            written, log = write()
    if log:
        shared.has_marked_format |= batch is not None
        shared.entries.put(name, log.entry(), 0)
    if buffer and batch and (log or flushing):
        with shared.lock:
            del buffer[: len(batch.entries)]
            if not buffer and shared.buffers.get(name) is buffer:
                del shared.buffers[name]
    return written
