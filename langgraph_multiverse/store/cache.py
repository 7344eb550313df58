"""A bounded cache that is cheap enough to consult once for every message."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

_ENTRY_BYTES = 300  # About what a key and its places in the tables take.


class _Generation(Generic[T]):
    """Entries of one age. Sizes are kept apart, as a pair for each would be more work for the garbage collector."""

    __slots__ = ("sizes", "used", "values")

    def __init__(self) -> None:
        self.values: dict[Hashable, T] = {}
        self.sizes: dict[Hashable, int] = {}
        self.used = 0


class Cache(Generic[T]):
    """A cache of about twice `generation_bytes`, which forgets what has not been used lately.

    It has two generations: when the young one is full the old one is dropped, and a hit moves to the young one. It
    needs no lock, since a race can only lose an entry.
    """

    def __init__(self, generation_bytes: int) -> None:
        self._capacity = generation_bytes
        self._young: _Generation[T] = _Generation()
        self._old: _Generation[T] = _Generation()

    def get(self, key: Hashable) -> T | None:
        if key in (young := self._young.values):
            return young[key]
        if key in (old := self._old).values:
            self.put(key, value := old.values[key], old.sizes.get(key, 0))
            return value
        return None

    def put(self, key: Hashable, value: T, size: int) -> None:
        """Remember a value that takes about `size` bytes."""
        if (young := self._young).used > self._capacity:
            self._old, self._young = young, _Generation()
            young = self._young
        if size:
            young.sizes[key] = size
        young.values[key] = value
        # A huge value in use must not push out everything else, so a generation holds up to four of them.
        young.used += min(size + _ENTRY_BYTES, self._capacity // 4)
