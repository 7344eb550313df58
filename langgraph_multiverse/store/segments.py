"""A thread's small blobs: numbered, and compressed against those stored just before them.

In memory one blob points at another by address. On disk the address becomes the blob's number in the thread,
and a reader computes the addresses again. A large blob is stored once for all threads (see `blobs`), and only
its address is kept here.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from langgraph_multiverse.store.blobs import Blobs
from langgraph_multiverse.store.cache import Cache
from langgraph_multiverse.store.database import Session
from langgraph_multiverse.store.nodes import NO_LINKS, Node, join, pack, split, unpack
from langgraph_multiverse.store.sealing import Sealer, damaged

SEGMENT_BLOBS = 256
SEGMENT_BYTES = 32 * 2**10
NUMBER_BITS = 32
_COMPRESS_BYTES = 100

Entry = bytes | list[Any]  # A large blob's address, or a small blob's pieces.


class _Memory:
    """What this process knows of a thread's numbers. It is the key to those facts in the cache.

    A thread's blobs are identified by the XOR of their rows' checksums. After a rollback, or a write by
    another process, that sum is not the one expected here, and a new memory takes this one's place.
    """

    __slots__ = ("context", "sums", "tip")

    def __init__(self, total: int) -> None:
        self.sums = deque([total], maxlen=64)  # A reader's snapshot can be a few writes behind.
        self.tip: int | None = total  # None while a writer is at work.
        self.context: bytes | None = None  # The unfinished segment.


class Segments:
    """One thread's segments within one transaction."""

    def __init__(
        self, session: Session, blobs: Blobs, thread: int, label: str, key: bytes, count: int, total: int
    ) -> None:
        self.count = count
        self.total = total
        self._session = session
        self._blobs = blobs
        self._sealer: Sealer = blobs.sealer
        self._cache: Cache[Any] = blobs.cache
        self._thread = thread
        self._label = label
        self._key = key
        self._memory: _Memory | None = None
        self._read: dict[int, Entry] = {}
        self._numbers: dict[bytes, int] = {}
        self._context: bytes | None = None
        self._entries: list[Entry] = []
        self._size = 0
        self._rows: list[tuple[int, bytes]] = []
        self.large: dict[bytes, Node] = {}

    def load(self, numbers: Iterable[int]) -> dict[int, Node]:
        """These blobs, each complete with all that it points at."""
        memory, cache = self._recall(writing=False), self._cache
        found: dict[int, Node] = {}
        entries: dict[int, Entry] = {}
        wanted = list(numbers)
        while wanted:
            if (number := wanted.pop()) in found or number in entries:
                continue
            if node := cache.get((memory, number)):
                found[number] = node
                continue
            if number not in self._read:
                self._read_segment(number)
            entry = entries[number] = self._read[number]
            if isinstance(entry, list):
                wanted += entry[1::2]
        addresses = [entry for entry in entries.values() if isinstance(entry, bytes)]
        large = self._blobs.load(self._session, self._thread, self._label, addresses)
        for number, entry in sorted(entries.items()):  # A blob's number is above those that it points at.
            if isinstance(entry, bytes):
                node = large[entry]
            else:
                links = {found[child].address: found[child] for child in entry[1::2]}
                data = join(entry, lambda child: found[child].address)
                node = Node(data, links or NO_LINKS).as_blob(self._sealer.digest(data))
            self._learn(memory, number, found.setdefault(number, node))
        return found

    def store(
        self, record: Node, look_up: Callable[[bytes], int | None], index: Callable[[bytes, int], None]
    ) -> list[Any]:
        """The record's pieces, once the thread has every blob below it.

        The cache may have forgotten a blob that the thread has. The index of heavy blobs bounds how much is
        then stored a second time.
        """
        memory, numbers = self._recall(writing=True), self._numbers
        stack = [(blob, False) for blob in reversed(record.links.values())]
        while stack:
            blob, ready = stack.pop()
            if ready:
                number = self._append(memory, blob)
                if blob.heavy:
                    index(blob.address, number)
            elif blob.address in numbers:
                continue
            elif (known := self._cache.get((memory, blob.address))) is not None:
                numbers[blob.address] = known
                continue
            elif blob.heavy and (indexed := look_up(blob.address)) is not None:
                number = indexed
            else:
                stack.append((blob, True))
                stack += [(child, False) for child in reversed(blob.links.values())]
                continue
            numbers[blob.address] = number
            self._learn(memory, number, blob)
        return split(record, numbers)

    def save(self, ids: Iterator[int]) -> None:
        if self._memory is None or self._context is None:
            return
        self._close_row()
        self._session.insert("multiverse_segments", self._rows)
        if self.large:
            self._blobs.hold(self._session, self._thread, self.large, ids)
        self._memory.sums.append(self.total)
        self._memory.context, self._memory.tip = self._context, self.total
        self._rows, self._context = [], None

    def clear(self) -> None:
        self._session.run("DELETE FROM multiverse_segments WHERE id BETWEEN ? AND ?", self._ids(0, 2**NUMBER_BITS))

    def verify(self) -> int:
        """Check every row and every large blob. Returns the number of small blobs."""
        total = small = 0
        for first in range(0, self.count, SEGMENT_BLOBS):
            self._read = {}
            total ^= self._read_segment(first)[1]
            addresses = [entry for entry in self._read.values() if isinstance(entry, bytes)]
            small += len(self._read) - len(addresses)
            for _ in self._blobs.fetch(self._session, self._thread, self._label, addresses):
                pass
        if total != self.total:
            raise damaged(f"Thread {self._label!r}", "has lost a blob")
        return small

    def _recall(self, *, writing: bool) -> _Memory:
        memory = self._memory or self._cache.get(self._thread)
        if self._context is None:
            known = memory and (memory.tip == self.total if writing else self.total in memory.sums)
            if memory is None or not known:
                self._cache.put(self._thread, memory := _Memory(self.total), SEGMENT_BYTES)
        assert memory is not None
        self._memory = memory
        return memory

    def _learn(self, memory: _Memory, number: int, blob: Node) -> None:
        self._cache.put((memory, number), blob, len(blob.data))
        self._cache.put((memory, blob.address), number, 0)

    def _append(self, memory: _Memory, blob: Node) -> int:
        if self._context is None:
            memory.tip = None
            if not self.count % SEGMENT_BLOBS:
                self._context = b""
            else:
                self._context = memory.context or self._read_segment(self.count - 1)[0]
        if blob.large:
            self.large[blob.address] = blob
        else:
            self._size += len(blob.data)
        self._entries.append(blob.address if blob.large else split(blob, self._numbers))
        number, self.count = self.count, self.count + 1
        if not self.count % SEGMENT_BLOBS or len(self._context) + self._size > SEGMENT_BYTES:
            self._close_row()
            self.count += -self.count % SEGMENT_BLOBS
            self._context = b""
        return number

    def _close_row(self) -> None:
        if self._entries and self._context is not None:
            data, row_id = pack(self._entries), self._thread << NUMBER_BITS | self.count - len(self._entries)
            sealed = self._sealer.seal(data, self._context, compress=len(data) > _COMPRESS_BYTES)
            stored, check = self._sealer.sign(row_id, sealed, self._key)
            self._rows.append((row_id, stored))
            self.total ^= check
            self._context += data
            self._entries, self._size = [], 0

    def _read_segment(self, number: int) -> tuple[bytes, int]:
        """Read the segment that holds this blob. Returns its text and the sum of its checksums."""
        first = number - number % SEGMENT_BLOBS
        expected, last = self._ids(first, SEGMENT_BLOBS)
        context, total, what = b"", 0, f"A blob of thread {self._label!r}"
        for row_id, stored in self._session.query(
            "SELECT id, data FROM multiverse_segments WHERE id BETWEEN ? AND ? ORDER BY id", (expected, last)
        ):
            if (signed := self._sealer.check(row_id, stored, self._key)) is None:
                raise damaged(what)
            if row_id != expected:
                raise damaged(what, "is missing")
            data = self._sealer.unseal(signed[0], what, context)
            entries = unpack(data)
            self._read.update(enumerate(entries, row_id % 2**NUMBER_BITS))
            context, total, expected = context + data, total ^ signed[1], expected + len(entries)
        if number not in self._read:
            raise damaged(what, "is missing")
        return context, total

    def _ids(self, first: int, count: int) -> tuple[int, int]:
        start = self._thread << NUMBER_BITS | first
        return start, start + count - 1
