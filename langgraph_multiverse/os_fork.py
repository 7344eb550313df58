"""What must happen around `os.fork`, for a child that has only the thread that forked.

A lock that another thread held stays locked in the child for ever, and a connection belongs to the parent.
"""

import os
import threading
from collections.abc import Callable
from typing import Protocol
from weakref import WeakSet


class ForkAware(Protocol):
    """An object that holds something which two processes cannot share."""

    def before_fork(self) -> None:
        """Get ready, in the thread that is about to fork."""

    def after_fork(self, *, in_child: bool) -> None:
        """Go on, in the parent or in the child."""


def at_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where the system can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def module_lock() -> threading.Lock:
    """A lock for short tasks, which is free in a child. It is never collected, so make one for a module only."""
    lock = threading.Lock()

    def free() -> None:
        if lock.locked():
            lock.release()

    at_fork(after_in_child=free)
    return lock


_watching: WeakSet[ForkAware] = WeakSet()
_prepared: list[ForkAware] = []
_lock = threading.RLock()  # Held from before a fork until after it, so that forks take turns.


def watch(member: ForkAware) -> None:
    """Tell it of every fork for as long as it lives."""
    with _lock:
        _watching.add(member)


def _before() -> None:
    _lock.acquire()
    for member in list(_watching):
        member.before_fork()
        _prepared.append(member)


def _after(*, in_child: bool) -> None:
    try:
        while _prepared:
            _prepared.pop().after_fork(in_child=in_child)
    finally:
        _lock.release()


at_fork(before=_before, after_in_parent=lambda: _after(in_child=False), after_in_child=lambda: _after(in_child=True))
