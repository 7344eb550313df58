"""Group commit: writers that have to take turns share a transaction, and its one fsync."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class CommitQueue(Generic[T]):
    """Whoever gets the lock next commits for all that are waiting."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._waiting: deque[tuple[T, list[Any]]] = deque()

    def join(self, write: T, commit: Callable[[list[T]], list[Any]]) -> Any:
        """This write's result. `commit` gives one for each write, or commits none of them."""
        result: list[Any] = []
        self._waiting.append((write, result))
        with self.lock:
            if not result:
                group = [self._waiting.popleft() for _ in range(len(self._waiting))]
                if len(group) > 1:
                    with suppress(Exception):  # Each then tries alone, and the one at fault gets its error.
                        for (_, slot), outcome in zip(group, commit([one for one, _ in group]), strict=True):
                            slot.append(outcome)
            return (result or commit([write]))[0]
