"""A bounded cache that is cheap enough to consult once for every message."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_ENTRY_BYTES = 300


class Cache(Generic[T]):
    """Two generations: when the young one is full the old one is dropped, and a hit moves to the young one.

    It needs no lock, since a race can only lose an entry.
    """

    def __init__(self, generation_bytes: int) -> None:
        self._capacity = generation_bytes
        self._young: dict[Hashable, tuple[T, int]] = {}
        self._old: dict[Hashable, tuple[T, int]] = {}
        self._used = 0

    def get(self, key: Hashable) -> T | None:
        if entry := self._young.get(key):
            return entry[0]
        if entry := self._old.get(key):
            self.put(key, *entry)
            return entry[0]
        return None

    def put(self, key: Hashable, value: T, size: int) -> None:
        if self._used > self._capacity:
            self._old, self._young, self._used = self._young, {}, 0
        self._young[key] = (value, size)
        # A huge value in use must not push out everything else, so a generation holds up to four of them.
        self._used += min(size + _ENTRY_BYTES, self._capacity // 4)
