"""Blobs in the database. A thread that holds a blob holds all that the blob points at."""

from collections.abc import Iterable, Iterator

from langgraph_multiverse.store.cache import Cache
from langgraph_multiverse.store.database import Session, batches, marks
from langgraph_multiverse.store.nodes import NO_LINKS, Node, addresses_in
from langgraph_multiverse.store.sealing import Sealer, damaged

_SEND_BYTES = 4 * 2**20


class Blobs:
    def __init__(self, sealer: Sealer, cache: Cache[Node]) -> None:
        self._sealer = sealer
        self._cache = cache

    def hold(self, session: Session, thread: int, links: dict[bytes, Node], ids: Iterator[int]) -> None:
        """Make the thread hold these blobs, and store those that no thread holds yet."""
        visited = set(links)
        holds, blobs, size = [], [], 0
        while links:
            deeper: dict[bytes, Node] = {}
            for batch in batches(list(links)):
                for address, blob_id in session.query(
                    "SELECT column1,"
                    " (SELECT blob FROM multiverse_holds WHERE address = column1 ORDER BY thread LIMIT 1)"
                    f" FROM (VALUES {marks(len(batch), '(?)')}) AS wanted"
                    " WHERE (SELECT 1 FROM multiverse_holds WHERE address = column1 AND thread = ?) IS NULL",
                    (*batch, thread),
                ):
                    blob = links[address]
                    if blob_id is None:
                        blobs.append((blob_id := next(ids), self._sealer.seal(blob.data)))
                        if (size := size + len(blob.data)) > _SEND_BYTES:
                            session.insert("multiverse_blobs", blobs)
                            blobs, size = [], 0
                    holds.append((address, thread, blob_id))
                    deeper.update(blob.links)
            links = {address: blob for address, blob in deeper.items() if address not in visited}
            visited.update(links)
        session.insert("multiverse_blobs", blobs)
        session.insert("multiverse_holds", holds)

    def load(self, session: Session, thread: int, label: str, values: Iterable[bytes]) -> dict[bytes, Node]:
        """The blobs that these encoded values point at, each complete with its own."""
        found: dict[bytes, Node] = {}
        fetched: dict[bytes, list[bytes]] = {}
        wanted = {address for value in values for address in addresses_in(value)}
        while wanted:
            missing = []
            for address in wanted:
                if (blob := self._cache.get(address)) is None:
                    missing.append(address)
                else:
                    found[address] = blob
            wanted = set()
            for address, data in self.fetch(session, thread, label, missing):
                found[address] = Node(data, NO_LINKS)
                fetched[address] = addresses_in(data)
                wanted.update(fetched[address])
            wanted = {address for address in wanted if address not in found}
        for address, children in fetched.items():
            if children:
                found[address].links = {child: found[child] for child in children}
        for address in fetched:
            self._cache.put(address, found[address], len(found[address].data))
        return found

    def fetch(
        self, session: Session, thread: int, label: str, addresses: list[bytes]
    ) -> Iterator[tuple[bytes, bytes]]:
        """These blobs from the disk, each checked against its address."""
        for batch in batches(addresses):
            stored = dict(
                session.query(
                    "SELECT column1, (SELECT data FROM multiverse_blobs WHERE id ="
                    " (SELECT blob FROM multiverse_holds WHERE address = column1 AND thread = ?))"
                    f" FROM (VALUES {marks(len(batch), '(?)')}) AS wanted",
                    (thread, *batch),
                )
            )
            for address in batch:
                what = f"Blob {address.hex()} of thread {label!r}"
                if stored[address] is None:
                    raise damaged(what, "is missing")
                data = self._sealer.unseal(stored[address], what)
                if self._sealer.digest(data) != address:
                    raise damaged(what)
                yield address, data

    def reachable(self, session: Session, thread: int, label: str, values: Iterable[bytes]) -> set[bytes]:
        """Every address below these values, read from the disk and not kept."""
        reached: set[bytes] = set()
        wanted = {address for value in values for address in addresses_in(value)}
        while wanted:
            reached |= wanted
            level = self.fetch(session, thread, label, list(wanted))
            wanted = {child for _, data in level for child in addresses_in(data) if child not in reached}
        return reached

    def release(self, session: Session, thread: int, keep: Iterable[bytes] = ()) -> None:
        """Let go of the thread's other blobs, and delete those that no thread holds any more."""
        held = session.query("SELECT address FROM multiverse_holds WHERE thread = ?", (thread,))
        for batch in batches(list({address for (address,) in held}.difference(keep))):
            mine = f"thread = ? AND address IN ({marks(len(batch))})"
            session.run(
                "DELETE FROM multiverse_blobs WHERE id IN"
                f" (SELECT blob FROM multiverse_holds AS h WHERE {mine}"
                " AND (SELECT 1 FROM multiverse_holds"
                " WHERE address = h.address AND blob = h.blob AND thread <> h.thread LIMIT 1) IS NULL)",
                (thread, *batch),
            )
            session.run(f"DELETE FROM multiverse_holds WHERE {mine}", (thread, *batch))
