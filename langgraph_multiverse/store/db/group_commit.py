"""Group commit: writers that have to take turns share a transaction, and its one fsync."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class CommitQueue(Generic[T, R]):
    """For writers that block: whoever gets the lock next commits for all that are waiting."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._waiting: deque[tuple[T, list[R]]] = deque()

    def join(self, write: T, commit: Callable[[list[T]], list[R]]) -> R:
        """This write's result. `commit` gives one for each write, or commits none of them."""
        result: list[R] = []
        self._waiting.append((write, result))
        with self.lock:
            if not result:
                group = [self._waiting.popleft() for _ in range(len(self._waiting))]
                if len(group) > 1:
                    with suppress(Exception):  # Each then tries alone, and the one at fault gets its error.
                        for (_, slot), outcome in zip(group, commit([one for one, _ in group]), strict=True):
                            slot.append(outcome)
            return (result or commit([write]))[0]

    def release(self) -> None:
        """Give up the lock. Unlike the lock's own method, a reference to this one keeps the queue alive."""
        self.lock.release()


class Backlog(Generic[T]):
    """For writers that must not block: one worker takes all that is waiting, and again until nothing is."""

    def __init__(self, in_background: Callable[[Callable[[], None]], None]) -> None:
        self._in_background = in_background
        self._lock = threading.Lock()
        self._waiting: list[T] = []
        self._has_worker = False

    def add(self, write: T, commit: Callable[[list[T]], None]) -> None:
        """Queue a write. If no worker is at it, one starts with this `commit`, which must not raise."""
        with self._lock:
            self._waiting.append(write)
            had_worker, self._has_worker = self._has_worker, True
        if not had_worker:
            self._in_background(partial(self._drain, commit))

    def _drain(self, commit: Callable[[list[T]], None]) -> None:
        while group := self._take():
            commit(group)

    def _take(self) -> list[T]:
        with self._lock:
            group, self._waiting = self._waiting, []
            self._has_worker = bool(group)
            return group
