"""Leases: which threads are running now, in any process, so that a resume never works beside another run.

Every live turn takes a shared lease, which never waits and is never refused. A resume takes an exclusive one, which is
refused while any other is held. A lease is a lock that the system or the server drops when its process dies, so a
crash leaves nothing in the way of a resume.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol
from weakref import WeakSet

from langgraph_multiverse.errors import StorageError
from langgraph_multiverse.os_fork import at_fork


class Locks(Protocol):
    """How other processes learn of this one's leases. A key has at most one lock here, and calls never overlap."""

    def lock(self, key: int) -> None:
        """Mark a key as running, whoever else has."""

    def lock_alone(self, key: int) -> bool:
        """The same, unless another process has it. Of two that try at once, one succeeds."""

    def unlock(self, key: int) -> None:
        """Take this process's mark off a key."""

    def is_locked_elsewhere(self, key: int) -> bool:
        """Whether another process has marked a key."""

    def wait_for_lapse(self, key: int) -> None:
        """Wait as long as it takes to tell a holder that has just died from one that is alive. It may overlap calls."""

    def forget(self) -> None:
        """In a forked child: the locks are the parent's, and must end when it does."""

    def close(self) -> None:
        """Free the file or the connection. It is opened again if need be."""


class NoLocks:
    """For a database that no other process can open."""

    def lock(self, key: int) -> None:
        pass

    def lock_alone(self, key: int) -> bool:
        return True

    def unlock(self, key: int) -> None:
        pass

    def is_locked_elsewhere(self, key: int) -> bool:
        return False

    def wait_for_lapse(self, key: int) -> None:
        pass

    def forget(self) -> None:
        pass

    def close(self) -> None:
        pass


Release = Callable[[], None]
"""Gives a lease back. Calling it again does nothing."""


class _Lease:
    """A `Release` that is also called when nothing refers to it any more."""

    __slots__ = ("_release",)

    def __init__(self, release: Release) -> None:
        self._release = release

    def __call__(self) -> None:
        # It fails only with its connection, which takes the lock along.
        with suppress(StorageError):
            self._release()

    def __del__(self) -> None:
        if not sys.is_finalizing():
            self()


KEY_BYTES = 5
"""With a thousand threads running, one resume in a billion would be refused for another thread's sake."""


class Leases:
    """This process's leases on one database. A thread is known by a key, which is a hash of its id."""

    def __init__(self, locks: Locks) -> None:
        self._locks = locks
        self._held: Counter[int] = Counter()
        # Re-entrant, because the garbage collector may end an abandoned stream's turn at any point.
        self._mutex = threading.RLock()
        _ALL.add(self)

    def shared(self, key: int) -> Release:
        """Take a lease, whoever else has one."""
        with self._mutex:
            if not self._held[key]:
                self._locks.lock(key)
            return self._count(key)

    def exclusive(self, key: int) -> Release | None:
        """Take a lease if nobody has one. None if the thread is running."""
        if not self._held[key]:
            self._locks.wait_for_lapse(key)
        with self._mutex:
            return None if self._held[key] or not self._locks.lock_alone(key) else self._count(key)

    def is_held(self, key: int) -> bool:
        """Whether this process or another has a lease on the key."""
        with self._mutex:
            return bool(self._held[key]) or self._locks.is_locked_elsewhere(key)

    def close(self) -> None:
        """Free what the locks need, unless another saver on the same database still holds some."""
        with self._mutex:
            if not self._held:
                self._locks.close()

    def _count(self, key: int) -> Release:
        """Count one more lease on a key. The lock goes when the last is given back."""
        held, is_open = self._held, True
        held[key] += 1

        def release() -> None:
            nonlocal is_open
            with self._mutex:
                if is_open and held is self._held:
                    is_open = False
                    held[key] -= 1
                    if not held[key]:
                        del held[key]
                        self._locks.unlock(key)

        # Whoever was to give it back may have been cancelled before receiving it.
        return _Lease(release)

    def _forget(self) -> None:
        self._held, self._mutex = Counter(), threading.RLock()
        self._locks.forget()


_ALL: WeakSet[Leases] = WeakSet()


def _forget_all() -> None:
    for leases in list(_ALL):
        leases._forget()


at_fork(after_in_child=_forget_all)
