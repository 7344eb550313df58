"""Large blobs: stored once for all threads, and deleted when the last thread that holds one lets go."""

from collections.abc import Iterable, Iterator
from typing import Any

from langgraph_multiverse.store.cache import Cache
from langgraph_multiverse.store.codec.compression import STREAM_BYTES, Stream
from langgraph_multiverse.store.codec.nodes import NO_LINKS, Node
from langgraph_multiverse.store.codec.sealing import Sealer, damaged, mask
from langgraph_multiverse.store.db.database import Session, batches, marks

_OPEN_STREAMS = 16
"""They take 8 MiB. A thread whose stream was dropped opens another."""
_HELD = "SELECT blob FROM multiverse_holds WHERE address = column1"


class Blobs:
    """The large blobs, each stored once for all threads."""

    def __init__(self, sealer: Sealer, cache: Cache[Any]) -> None:
        self.sealer = sealer
        self.cache = cache
        self.streams: Cache[Stream] = Cache(_OPEN_STREAMS * STREAM_BYTES)  # Those of unfinished segments.

    def hold(self, session: Session, thread: int, blobs: dict[bytes, Node], ids: Iterator[int]) -> None:
        """Make the thread hold these blobs, and store those that no thread holds yet."""
        for batch in batches(list(blobs)):
            holds = []
            for address, blob_id in session.query(
                f"SELECT column1, ({_HELD} ORDER BY thread LIMIT 1)"
                f" FROM (VALUES {marks(len(batch), '(?)')}) AS wanted WHERE ({_HELD} AND thread = ?) IS NULL",
                (*batch, thread),
            ):
                if blob_id is None:
                    row = (blob_id := next(ids), mask(self.sealer.seal(blobs[address].data), address))
                    session.insert("multiverse_blobs", [row])
                holds.append((address, thread, blob_id))
            session.insert("multiverse_holds", holds)

    def load(self, session: Session, thread: int, label: str, addresses: list[bytes]) -> dict[bytes, Node]:
        """These blobs of a thread, from the cache or else from the disk. `label` names the thread in errors."""
        found = {address: blob for address in addresses if (blob := self.cache.get(address))}
        for address, data in self.fetch(session, thread, label, set(addresses) - found.keys()):
            found[address] = Node(data, NO_LINKS).as_blob(address)
            self.cache.put(address, found[address], len(data))
        return found

    def fetch(
        self, session: Session, thread: int, label: str, addresses: Iterable[bytes]
    ) -> Iterator[tuple[bytes, bytes]]:
        """These blobs from the disk, each checked against its address."""
        for batch in batches([*{*addresses}]):
            stored = dict(
                session.query(
                    f"SELECT column1, (SELECT data FROM multiverse_blobs WHERE id = ({_HELD} AND thread = ?))"
                    f" FROM (VALUES {marks(len(batch), '(?)')}) AS wanted",
                    (thread, *batch),
                )
            )
            for address in batch:
                what = f"Blob {address.hex()} of thread {label!r}"
                if not isinstance(masked := stored.pop(address, None), bytes):
                    raise damaged(what, "is missing")
                data = self.sealer.unseal(mask(masked, address), what)
                if self.sealer.digest(data) != address:
                    raise damaged(what)
                yield address, data

    def release(self, session: Session, thread: int, keep: Iterable[bytes] = ()) -> None:
        """Let go of the thread's other blobs, and delete those that no thread holds any more."""
        held = session.query("SELECT address FROM multiverse_holds WHERE thread = ?", (thread,))
        for batch in batches(list({address for (address,) in held}.difference(keep))):
            mine = f"thread = ? AND address IN ({marks(len(batch))})"
            session.run(
                "DELETE FROM multiverse_blobs WHERE id IN"
                f" (SELECT blob FROM multiverse_holds AS h WHERE {mine} AND (SELECT 1 FROM multiverse_holds"
                " WHERE address = h.address AND blob = h.blob AND thread <> h.thread LIMIT 1) IS NULL)",
                (thread, *batch),
            )
            session.run(f"DELETE FROM multiverse_holds WHERE {mine}", (thread, *batch))
