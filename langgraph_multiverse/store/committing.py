"""The transactions behind checkpoints, writes and flushes.

A save is written once, as a generator that yields `PendingWrite`s and is told whether each was stored. `write` runs it
in the caller's thread, and all that waits for the same thread shares its transaction. `awrite` leaves it to one worker,
which commits the saves of all threads in one transaction and wakes their event loop once: under load, handing each
save to a worker and to the database costs more than encoding it. That transaction is only an attempt. If it fails or
meets a lock, each save is made alone, so that one thread's trouble neither fails nor holds up another.
"""

import asyncio
import logging
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from langgraph_multiverse.store.db.database import Session
from langgraph_multiverse.store.db.group_commit import CommitQueue
from langgraph_multiverse.store.db.schema import mark_format
from langgraph_multiverse.store.shared import SharedState
from langgraph_multiverse.store.tables.journal import Batch
from langgraph_multiverse.store.tables.log import Codec, ThreadLog, ThreadRow

T = TypeVar("T")
logger = logging.getLogger("langgraph_multiverse")


class LockedThread:
    """A thread, locked for writing. It has no `log` if it is new or was deleted."""

    def __init__(self, session: Session, codec: Codec, name: str, expected: ThreadRow | None = None) -> None:
        self._arguments = (session, codec, name)
        self.log = ThreadLog.find(session, codec, name, lock=True, expected=expected)
        self.horizon = self.log.horizon if self.log else ThreadLog.grave(session, codec, name)

    def create(self, *, revive: bool) -> ThreadLog | None:
        """The thread, created if need be. None if it was deleted and is to stay so."""
        if self.log is None and (revive or self.horizon is None):
            self.log = ThreadLog.create(*self._arguments, self.horizon)
        return self.log

    def look_again(self) -> ThreadLog | None:
        """The thread, if it exists or another transaction has created it since."""
        self.log = self.log or ThreadLog.find(*self._arguments, lock=True)
        return self.log


class PendingWrite(NamedTuple):
    """A change that waits for its thread's next transaction."""

    thread: str
    apply: Callable[[LockedThread], bool]
    """Adds rows, and says whether it did. It may be called again if the transaction fails."""
    is_flush: bool = False
    """It is there only to take the buffered journal entries along, which need not be synced to the disk."""


Save: TypeAlias = Generator[PendingWrite, bool, T]
"""Encodes something, yields the writes that store it, and returns a result."""


def write(shared: SharedState, codec: Codec, save: Save[T], change: PendingWrite | None = None) -> T:
    """Run a save to its end in this thread. `change` is what it has yielded already, if it has begun."""
    try:
        change = change or next(save)
        while True:
            commit = partial(_commit_alone, shared, codec, change.thread)
            change = save.send(_queue_of(shared, change.thread).join(change, commit))
    except StopIteration as stop:
        result: T = stop.value
        return result


async def awrite(shared: SharedState, codec: Codec, save: Save[T]) -> T:
    """Run a save off the event loop, together with the others that are waiting."""
    if shared.database.closed:  # The workers are gone, and the save says what is wrong.
        return write(shared, codec, save)
    awaited = _AwaitedSave(save)
    shared.backlog.add(awaited, partial(_write_together, shared, codec))
    return await awaited.future


def _queue_of(shared: SharedState, name: str) -> CommitQueue[PendingWrite, bool]:
    with shared.lock:
        if (queue := shared.queues.get(name)) is None:
            queue = shared.queues[name] = CommitQueue()
        return queue


class _ThreadCommit:
    """One thread's part of a transaction: its changes and its buffered entries. Its queue's lock must be held."""

    def __init__(self, shared: SharedState, codec: Codec, name: str, changes: list[PendingWrite]) -> None:
        self._shared, self._codec, self._name, self._changes = shared, codec, name, changes
        self._expected = shared.thread_rows.get(name)
        self._log: ThreadLog | None = None
        self._written = [True] * len(changes)
        self.batch = Batch(buffer) if (buffer := shared.buffers.get(name)) else None
        self.is_flushing = any(change.is_flush for change in changes)
        self.is_durable = not all(change.is_flush for change in changes)
        self.is_empty = self.batch is None and not self.is_durable

    def run(self, session: Session) -> None:
        """Add the rows. Only the first attempt assumes that no other process has written to the thread."""
        expected, self._expected = self._expected, None
        locked = LockedThread(session, self._codec, self._name, expected)
        self._written = [change.apply(locked) for change in self._changes]
        log = self._log = locked.log
        if log and (self.batch or any(self._written)):
            if self.batch:
                self.batch.add_to(log)
                if not self._shared.has_marked_format:
                    mark_format(session)
            log.save()

    def finish(self) -> list[bool]:
        """Once it is committed, bring the caches and the buffer up to date. Says which changes were stored."""
        shared, batch = self._shared, self.batch
        if self._log:
            shared.has_marked_format |= batch is not None
            shared.thread_rows.put(self._name, self._log.thread_row(), 0)
        if batch and (self._log or self.is_flushing):
            with shared.lock:
                batch.leave_buffer()
                if not batch.buffer.entries and shared.buffers.get(self._name) is batch.buffer:
                    del shared.buffers[self._name]
        return self._written


def _commit_alone(shared: SharedState, codec: Codec, name: str, changes: list[PendingWrite]) -> list[bool]:
    """Commit one thread's changes, with every retry. A checkpoint goes in even if the journal cannot."""
    part = _ThreadCommit(shared, codec, name, changes)
    if part.is_empty:
        return part.finish()
    commit = partial(shared.database.write, part.run, durable=part.is_durable)
    try:
        commit()
    except Exception as error:
        if shared.database.is_transient(error.__cause__):
            raise
        try:  # Another process may have written to the thread, against what we expected.
            commit()
        except Exception as error:
            if part.is_flushing or part.batch is None:
                raise
            logger.debug("Writing thread %r again without its journal: %s", name, error)
            part.batch = None
            commit()
    return part.finish()


class _AwaitedSave(Generic[T]):
    """A save that a coroutine waits for."""

    __slots__ = ("_settle", "future", "save")

    def __init__(self, save: Save[T]) -> None:
        self.save = save
        self.future: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def advance(self, step: Callable[[], PendingWrite]) -> PendingWrite | None:
        """Run it up to its next write. None if it has ended, and then its outcome is kept for `wake`."""
        try:
            return step()
        except StopIteration as stop:
            self._settle = partial(self.future.set_result, stop.value)
        except BaseException as error:
            self._settle = partial(self.future.set_exception, error)
        return None

    def finish_alone(self, shared: SharedState, codec: Codec, change: PendingWrite) -> None:
        try:
            self._settle = partial(self.future.set_result, write(shared, codec, self.save, change))
        except BaseException as error:
            self._settle = partial(self.future.set_exception, error)
        _wake([self])

    def wake(self) -> None:
        """Hand over the outcome. Only its event loop may call this."""
        if not self.future.done():
            self._settle()


def _write_together(shared: SharedState, codec: Codec, saves: list[_AwaitedSave[T]]) -> None:
    """Run saves to their ends, with one transaction for the first writes of them all."""
    ended: list[_AwaitedSave[T]] = []
    begun: dict[str, list[tuple[_AwaitedSave[T], PendingWrite]]] = {}
    for each in saves:
        if change := each.advance(each.save.__next__):
            begun.setdefault(change.thread, []).append((each, change))
        else:
            ended.append(each)
    stored = _try_commit(shared, codec, {name: [change for _, change in own] for name, own in begun.items()})
    for name, own in begun.items():
        for position, (each, first) in enumerate(own):
            if change := each.advance(partial(each.save.send, stored[name][position])) if name in stored else first:
                shared.in_background(partial(each.finish_alone, shared, codec, change))
            else:
                ended.append(each)
    _wake(ended)


def _try_commit(shared: SharedState, codec: Codec, changes: dict[str, list[PendingWrite]]) -> dict[str, list[bool]]:
    """Commit in one attempt the changes of the threads that nobody else is writing. Gives those threads' results."""
    with ExitStack() as locks:
        parts = {}
        for name, own in changes.items():
            if (queue := _queue_of(shared, name)).lock.acquire(blocking=False):
                locks.callback(queue.release)
                parts[name] = _ThreadCommit(shared, codec, name, own)
        needed = [part for part in parts.values() if not part.is_empty]

        def job(session: Session) -> None:
            for part in needed:
                part.run(session)

        try:
            if needed:
                shared.database.try_write(job, durable=any(part.is_durable for part in needed))
        except BaseException as error:  # The save that is at fault raises it again, to its own caller.
            logger.debug("Writing %d threads one by one: %s", len(parts), error)
            return {}
        return {name: part.finish() for name, part in parts.items()}


def _wake(saves: Iterable[_AwaitedSave[T]]) -> None:
    """Hand over the outcomes of saves, with one call to each event loop."""
    by_loop: dict[asyncio.AbstractEventLoop, list[_AwaitedSave[T]]] = {}
    for each in saves:
        by_loop.setdefault(each.future.get_loop(), []).append(each)
    for loop, own in by_loop.items():
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            loop.call_soon_threadsafe(_wake_here, own)


def _wake_here(saves: Iterable[_AwaitedSave[T]]) -> None:
    for each in saves:
        each.wake()
