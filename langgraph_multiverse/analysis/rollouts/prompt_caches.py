"""Ordering rollouts so that they hit their provider's prompt cache.

A provider caches a prompt only once it has read it, so equal requests that are sent at once are all paid in full.
Rollouts of one arm open with the same request. They therefore run side by side, and the first goes ahead of the others.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from langgraph_multiverse.analysis.rollouts.budget import POLL_SECONDS
from langgraph_multiverse.analysis.rollouts.outcomes import Arm
from langgraph_multiverse.replay.plan import LiveRequest, Meter
from langgraph_multiverse.sync_async import Work, twin

T = TypeVar("T")

SHORTEST_CACHED = 1_024
"""In tokens. OpenAI and Anthropic cache no shorter prompt."""
CACHE_SECONDS = 300.0
"""How long both keep a prompt after its last use, at the least."""
LONGEST_WAIT = 30.0
"""In seconds. A first call that hangs must not hold up its whole arm."""
WINDOW = 32
"""Rollouts are reordered only among so many, so that a budget which ends early has still sampled every arm."""


def together(slots: Sequence[int], arms: Sequence[Arm]) -> list[int]:
    """The slots, with those of one arm next to each other."""
    firsts: dict[tuple[int, Arm], int] = {}
    places = {slot: firsts.setdefault((at // WINDOW, arms[slot]), at) for at, slot in enumerate(slots)}
    return sorted(slots, key=places.__getitem__)


class Opener:
    """Lets one of an arm's rollouts go first, whenever its prompt is not in the cache."""

    def __init__(self) -> None:
        self._used = float("-inf")
        self._read = threading.Event()
        self._lock = threading.Lock()

    def open(self, work: Work[T]) -> Work[T]:
        """Do the work that sends the prompt, at once or after the first."""
        with self._lock:
            now = time.monotonic()
            if is_first := now - self._used > CACHE_SECONDS:
                self._read = threading.Event()
            self._used, read = now, self._read
        while not (is_first or read.is_set()) and time.monotonic() - now < LONGEST_WAIT:
            yield from twin(read.wait, asyncio.sleep, POLL_SECONDS)
        try:
            return (yield from work)
        finally:
            read.set()


class OpeningMeter:
    """The meter of one rollout, whose first call goes through its arm's `Opener`."""

    def __init__(self, meter: Meter, opener: Opener) -> None:
        self._meter = meter
        self._opener: Opener | None = opener

    def call(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]:
        opener, self._opener = self._opener, None
        work = self._meter.call(attempt, request, reply)
        return opener.open(work) if opener else work
