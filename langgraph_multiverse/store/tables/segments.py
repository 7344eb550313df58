"""A thread's small blobs: numbered, and compressed against those stored just before them.

In memory one blob points at another by address. On disk the address becomes the blob's number in the thread,
and a reader computes the addresses again. A large blob is stored once for all threads (see `blobs`), and only
its address is kept here.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from langgraph_multiverse.store.codec.compression import STREAM_BYTES, Stream
from langgraph_multiverse.store.codec.nodes import NO_LINKS, Node, join, pack, split, unpack
from langgraph_multiverse.store.codec.sealing import damaged
from langgraph_multiverse.store.db.database import Session
from langgraph_multiverse.store.tables.blobs import Blobs

SEGMENT_BLOBS = 256
"""A segment ends at so many blobs, or at `SEGMENT_BYTES`. Reading one blob decodes a whole segment."""
SEGMENT_BYTES = 32 * 2**10
NUMBER_BITS = 32
"""A row's id is its thread's id, and then a number of this many bits."""

Entry = bytes | list[Any]  # A large blob's address, or a small blob's pieces.

_serials = itertools.count(1)


class _KnownBlobs:
    """Stands for what this process knows of a thread's blobs and their numbers. The facts are in the cache.

    A thread's blobs are identified by the XOR of their rows' checksums. After a rollback, or a write by another
    process, that sum is not the one expected here. A new object then takes this one's place, and has other keys.
    """

    __slots__ = ("base", "prefix", "sums", "text", "tip")

    def __init__(self, total: int) -> None:
        # Keys are numbers and bytes, not pairs, which the garbage collector would have to visit.
        self.base = next(_serials) << 64  # Plus a number, it is the key of that blob.
        self.prefix = self.base.to_bytes(16)  # Before an address, it is the key of that blob's number.
        self.sums = deque([total], maxlen=64)  # A reader's snapshot can be a few writes behind.
        self.tip = {total: True}  # A writer pops it, so that no second one can be at work in this memory.
        self.text = b""  # Of the unfinished segment, if we know it.


class Segments:
    """One thread's small blobs within one transaction.

    `store` gives a number to each blob that the thread lacks, and `save` writes those as one compressed row. To know
    which it lacks without asking the database, a writer claims the thread's `_KnownBlobs`, and gives it back at `save`.
    Losing that knowledge costs only space: a blob is then stored a second time.
    """

    def __init__(
        self, session: Session, blobs: Blobs, thread: int, label: str, key: bytes, count: int, total: int
    ) -> None:
        self.count = count
        self.total = total
        self.large: dict[bytes, Node] = {}
        self._session = session
        self._blobs = blobs
        self._thread = thread
        self._label = label
        self._key = key
        self._claimed: _KnownBlobs | None = None
        self._read: dict[int, Entry] = {}
        self._numbers: dict[bytes, int] = {}
        self._stream: Stream | None = None
        self._entries: list[Entry] = []
        self._size = 0
        self._rows: list[tuple[int, bytes]] = []

    def load(self, numbers: Iterable[int]) -> dict[int, Node]:
        """These blobs, each complete with all that it points at."""
        cache = self._blobs.cache
        memory = self._claimed or cache.get(self._thread)
        if memory is None or not (self._claimed or self.total in memory.sums):
            memory = self._new_memory()
        found: dict[int, Node] = {}
        entries: dict[int, Entry] = {}
        wanted = list(numbers)
        while wanted:
            if (number := wanted.pop()) in found or number in entries:
                continue
            if node := cache.get(memory.base + number):
                found[number] = node
                continue
            if number not in self._read:
                self._read_segment(number)
            entry = entries[number] = self._read[number]
            if isinstance(entry, list):
                wanted += entry[1::2]
        addresses = [entry for entry in entries.values() if isinstance(entry, bytes)]
        large = self._blobs.load(self._session, self._thread, self._label, addresses) if addresses else {}
        for number, entry in sorted(entries.items()):  # A blob's number is above those that it points at.
            if isinstance(entry, bytes):
                node = large[entry]
            else:
                links = {found[child].address: found[child] for child in entry[1::2]}
                data = join(entry, lambda child: found[child].address)
                node = Node(data, links or NO_LINKS).as_blob(self._blobs.sealer.digest(data))
            self._learn(memory, number, found.setdefault(number, node))
        return found

    def store(
        self, record: Node, look_up: Callable[[bytes], int | None], index: Callable[[bytes, int], None]
    ) -> list[Any]:
        """The record's pieces, once the thread has every blob below it.

        The cache may have forgotten a blob that the thread has. The index of heavy blobs bounds how much is
        then stored a second time.
        """
        memory, numbers, recall = self._claimed or self._claim(), self._numbers, self._blobs.cache.get
        stack = [(blob, False) for blob in reversed(record.links.values())]
        while stack:
            blob, ready = stack.pop()
            if ready:
                number = self._append(memory, blob)
                if blob.heavy:
                    index(blob.address, number)
            elif blob.address in numbers:
                continue
            elif (known := recall(memory.prefix + blob.address)) is not None:
                numbers[blob.address] = known
                continue
            elif blob.heavy and (indexed := look_up(blob.address)) is not None:
                number = indexed
            else:
                stack.append((blob, True))
                if blob.links:
                    stack += [(child, False) for child in reversed(blob.links.values())]
                continue
            numbers[blob.address] = number
            self._learn(memory, number, blob)
        return split(record, numbers)

    def save(self, ids: Iterator[int]) -> None:
        """Write the new blobs. `ids` gives the id of each large blob that no thread holds yet."""
        if (memory := self._claimed) is None:
            return
        if stream := self._stream:
            self._close_row(stream)
            self._session.insert("multiverse_segments", self._rows)
            if self.large:
                self._blobs.hold(self._session, self._thread, self.large, ids)
            memory.sums.append(self.total)
            memory.text = stream.text
        memory.tip[self.total] = True
        self._rows, self._stream, self._claimed = [], None, None

    def clear(self) -> None:
        """Delete all of the thread's small blobs."""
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

    def _new_memory(self) -> _KnownBlobs:
        self._blobs.cache.put(self._thread, memory := _KnownBlobs(self.total), SEGMENT_BYTES)
        return memory

    def _claim(self) -> _KnownBlobs:
        """Take what is known of the thread for this writer alone, or start afresh if that is out of date."""
        memory: _KnownBlobs | None = self._blobs.cache.get(self._thread)
        while memory is None or not memory.tip.pop(self.total, False):
            memory = self._new_memory()
        self._claimed = memory
        return memory

    def _learn(self, memory: _KnownBlobs, number: int, blob: Node) -> None:
        self._blobs.cache.put(memory.base + number, blob, len(blob.data))
        self._blobs.cache.put(memory.prefix + blob.address, number, 0)

    def _append(self, memory: _KnownBlobs, blob: Node) -> int:
        """Add a blob to the row that is being made, and return its number."""
        stream = self._stream or self._open_stream(memory)
        if blob.large:
            self.large[blob.address] = blob
        else:
            self._size += len(blob.data)
        self._entries.append(blob.address if blob.large else split(blob, self._numbers))
        number, self.count = self.count, self.count + 1
        if not self.count % SEGMENT_BLOBS or len(stream.text) + self._size > SEGMENT_BYTES:
            self._close_row(stream)
            self.count += -self.count % SEGMENT_BLOBS
            stream.restart()
        return number

    def _open_stream(self, memory: _KnownBlobs) -> Stream:
        """The compressor of the unfinished segment: the one that is still open, or a new one from its text."""
        stream = self._blobs.streams.get(memory)
        if stream is None or stream.text is not memory.text:
            unfinished = self.count % SEGMENT_BLOBS
            stream = Stream((memory.text or self._read_segment(self.count - 1)[0]) if unfinished else b"")
            self._blobs.streams.put(memory, stream, STREAM_BYTES)
        self._stream = stream
        return stream

    def _close_row(self, stream: Stream) -> None:
        """Compress and sign the blobs that were added since the last row."""
        if self._entries:
            sealer, row_id = self._blobs.sealer, self._thread << NUMBER_BITS | self.count - len(self._entries)
            stored, check = sealer.sign(row_id, sealer.encrypt(stream.write(pack(self._entries))), self._key)
            self._rows.append((row_id, stored))
            self.total ^= check
            self._entries, self._size = [], 0

    def _read_segment(self, number: int) -> tuple[bytes, int]:
        """Read the segment that holds this blob. Returns its text and the sum of its checksums."""
        expected, last = self._ids(number - number % SEGMENT_BLOBS, SEGMENT_BLOBS)
        sealer, stream, total, what = self._blobs.sealer, Stream(), 0, f"A blob of thread {self._label!r}"
        for row_id, stored in self._session.query(
            "SELECT id, data FROM multiverse_segments WHERE id BETWEEN ? AND ? ORDER BY id", (expected, last)
        ):
            if (signed := sealer.check(row_id, stored, self._key)) is None:
                raise damaged(what)
            if row_id != expected:
                raise damaged(what, "is missing")
            entries = unpack(sealer.unseal(signed[0], what, stream.read))
            self._read.update(enumerate(entries, row_id % 2**NUMBER_BITS))
            total, expected = total ^ signed[1], expected + len(entries)
        if number not in self._read:
            raise damaged(what, "is missing")
        return stream.text, total

    def _ids(self, first: int, count: int) -> tuple[int, int]:
        """The first and the last row id of `count` numbers."""
        start = self._thread << NUMBER_BITS | first
        return start, start + count - 1
