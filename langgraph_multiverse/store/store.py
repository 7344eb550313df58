"""The store: what the rest of the package keeps beside a saver's checkpoints."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_multiverse.errors import LimitError, NotFoundError, StorageError, UsageError
from langgraph_multiverse.store import removal
from langgraph_multiverse.store.codec.freezing import Freezer
from langgraph_multiverse.store.codec.ids import pack_name, unpack_name
from langgraph_multiverse.store.codec.nodes import MAX_VALUE_BYTES, pack, record
from langgraph_multiverse.store.codec.thawing import Frozen
from langgraph_multiverse.store.codec.untrusted import UntrustedReader
from langgraph_multiverse.store.committing import LockedThread, PendingWrite, Save, awrite, write
from langgraph_multiverse.store.db.database import Session, T, batches
from langgraph_multiverse.store.db.leases import KEY_BYTES, Release
from langgraph_multiverse.store.shared import SharedState, Watcher
from langgraph_multiverse.store.tables import audit, checkpoints, documents, index, journal
from langgraph_multiverse.store.tables.checkpoints import CheckpointHeader
from langgraph_multiverse.store.tables.log import CHECKPOINT, Codec, ThreadLog, now
from langgraph_multiverse.store.tables.threads import Selection, ThreadInfo
from langgraph_multiverse.store.verification import Verification, verify

_GRAVE_LIFE = timedelta(days=7)
"""How long a deleted thread's late writes are still known as such. It is meant to outlast any run."""
_EXPIRE_BATCH = 100
"""Threads to a transaction. It holds up all other writers, so it is kept short."""


class Store:
    """One database, as seen through one serializer.

    It holds what LangGraph's saver interface has no place for: each thread's journal and documents, the search index,
    leases and the audit trail. Journal entries and index entries wait in memory, so that recording adds few
    transactions of its own, and every read of them writes them out first. All state is in `shared`, since LangGraph
    copies a saver for each allow-list and each copy has a `Store` of its own. Any thread may call any method.
    """

    def __init__(self, shared: SharedState, serde: SerializerProtocol) -> None:
        if isinstance(serde, EncryptedSerializer) != (shared.cipher is not None):
            raise UsageError("Encryption cannot be switched on an open saver. Pass serde= to MultiverseSaver.")
        self.shared = shared
        self.location = shared.database.location
        # Whole rows and blobs are encrypted, after the inner serializer's bytes have been deduplicated.
        self.serde = UntrustedReader(serde.serde if isinstance(serde, EncryptedSerializer) else serde, shared.schemas)
        self.codec = Codec(shared.sealer, shared.blobs, Freezer(self.serde, shared.sealer, shared.seen))
        self._database = shared.database

    def freeze(self, value: object) -> Frozen:
        """A snapshot of a value as it is now, which a journal entry can hold."""
        return Frozen(self.codec.freezer.freeze(value), self.serde)

    def extend(self, frozen: Frozen, items: Iterable[Any]) -> Frozen:
        """A frozen list with more items."""
        items = list(items)
        if not items:
            return frozen
        if not (length := frozen.length()):
            return self.freeze(items)
        return Frozen(self.codec.freezer.extend(frozen.node, length, items), self.serde)

    def append(self, thread_id: str, entry: Sequence[Any], *, run_id: object = None) -> None:
        """Buffer a journal entry: plain data, with `Frozen` values anywhere inside."""
        new, name = (self.run_key(run_id), record(entry)), str(thread_id)
        with self.shared.lock:
            if (buffer := self.shared.buffers.get(name)) is None:
                buffer = self.shared.buffers[name] = journal.Buffer()
            buffer.entries.append(new)

    def flush(self, thread_id: str) -> None:
        """Write the buffered entries. They then survive the process; the next checkpoint syncs the disk."""
        if (name := str(thread_id)) in self.shared.buffers:
            self.write(self._flush(name))

    def flush_all(self) -> None:
        """Write the buffered entries of every thread."""
        for name in list(self.shared.buffers):
            self.flush(name)

    async def aflush(self, thread_id: str) -> None:
        """`flush`, without blocking the event loop."""
        if (name := str(thread_id)) in self.shared.buffers:
            await self.awrite(self._flush(name))

    def journal(self, thread_id: str) -> list[Any]:
        """All entries, buffered ones included. Their values are always loaded with them."""
        self.flush(thread_id)
        return self.read(thread_id, lambda log: journal.read(log, self.serde)) or []

    def watch(self, thread_id: str, watcher: Watcher) -> None:
        """Tell the watcher whenever the thread's checkpoint is loaded or saved, until `unwatch`."""
        name, watchers = str(thread_id), self.shared.watchers
        with self.shared.lock:
            watchers[name] = (*watchers.get(name, ()), watcher)
            self.shared.unloaded.add(name)

    def unwatch(self, thread_id: str, watcher: Watcher) -> None:
        """End a `watch`."""
        name, watchers = str(thread_id), self.shared.watchers
        with self.shared.lock:
            if others := tuple(other for other in watchers.get(name, ()) if other is not watcher):
                watchers[name] = others
            else:
                watchers.pop(name, None)
                self.shared.unloaded.discard(name)
                self.shared.restarted.discard(name)

    def lease(self, thread_id: str) -> Release:
        """Mark a thread as running, for all processes, until the result is called or this process ends."""
        return self._database.leases.shared(self._lease_key(thread_id))

    def lease_alone(self, thread_id: str) -> Release | None:
        """Take the thread's lease unless it is running already, and then return None."""
        return self._database.leases.exclusive(self._lease_key(thread_id))

    def is_running(self, thread_id: str) -> bool:
        """Whether any process holds a lease on the thread."""
        return self._database.leases.is_held(self._lease_key(thread_id))

    def _lease_key(self, thread_id: str) -> int:
        return int.from_bytes(self.codec.sealer.digest(pack_name(str(thread_id)), KEY_BYTES))

    def lineage(self, thread_id: str) -> list[CheckpointHeader]:
        """The thread's checkpoints in all namespaces, in the order they were written."""

        def headers(log: ThreadLog) -> list[CheckpointHeader]:
            rows = log.rows(f"AND kind = {CHECKPOINT} ORDER BY space, item")
            found = sorted(checkpoints.gather(log, rows), key=lambda stored: stored.seq)
            links = log.load({stored.fields.metadata for stored in found})
            return [checkpoints.header_of(stored, links, self.serde) for stored in found]

        return self.read(thread_id, headers) or []

    def adopt(self, thread_id: str, owner: str) -> None:
        """Make a thread, written or not, part of another: it is deleted and expired with its owner."""

        def mark(session: Session) -> None:
            self._existing(session, str(owner))
            log = self.open(session, str(thread_id), revive=True)
            assert log is not None
            session.run("UPDATE multiverse_threads SET owner = ? WHERE id = ?", (pack_name(owner), log.id))

        self._database.write(mark, durable=False)

    def threads(
        self, *, owner: str | None = None, roots_only: bool = False, limit: int | None = 50, offset: int = 0
    ) -> list[ThreadInfo]:
        """Threads, the most recently written first: all, those of an `owner`, or with `roots_only` those with none."""
        selection = Selection(owner, roots_only)
        return self._database.read(lambda session: selection.page(session, limit, offset))

    def count_threads(self, *, owner: str | None = None, roots_only: bool = False) -> int:
        """How many threads `threads` would list without a limit."""
        return self._database.read(Selection(owner, roots_only).count)

    def thread(self, thread_id: str) -> ThreadInfo | None:
        """One thread's owner and times. None if there is no such thread."""
        found = self._database.read(lambda session: Selection(thread_id=thread_id).page(session, 1, 0))
        return found[0] if found else None

    def last_seen(self, thread_id: str) -> tuple[bytes, int]:
        """The thread's key and the checksum of its rows, as this process last saw them."""
        entry = self.shared.thread_rows.get(thread_id)
        return (entry.mask, entry.journal_sum ^ entry.state_sum) if entry else (b"", 0)

    def add_to_index(self, thread_id: str, addition: index.Addition) -> None:
        """Note what a turn can be found by. It is written with the next batch, or before the next search."""
        with self.shared.lock:
            (own := self.shared.unindexed.setdefault(thread_id, [])).append(addition)
            is_due = max(len(self.shared.unindexed), len(own)) >= index.BATCH
        if is_due:
            self.write_index()

    def write_index(self) -> None:
        """Write the index entries that are waiting.

        What fails to be written is made again by the next search, so a database may be one that can only be read.
        """
        with self.shared.lock:
            waiting, self.shared.unindexed = self.shared.unindexed, {}
        if waiting:
            with suppress(StorageError):
                index.write(self._database, self.codec.sealer, waiting)

    def indexed(self, *, replays: bool) -> Iterator[index.Indexed]:
        """Every thread with its index entry, the most recently written first."""
        self.write_index()
        return index.scan(self._database, self.codec.sealer, replays=replays)

    def put_document(
        self, kind: str, id: str, thread_id: str, data: object, *, create: bool = False, touch: bool = True
    ) -> None:
        """Store plain data under a kind and an id, in the place of any that was there. It is deleted with its thread.

        With `create`, the thread need not have been written yet. With `touch`, it counts as written now.
        """
        if len(packed := pack(data)) > MAX_VALUE_BYTES:
            raise LimitError(f"A {kind} may take {MAX_VALUE_BYTES >> 20} MiB, not {len(packed) >> 20} MiB.")

        def put(session: Session) -> None:
            log = (create and self.open(session, str(thread_id), revive=True)) or self._existing(
                session, str(thread_id)
            )
            documents.put(log, kind, id, packed)
            log.save(touch=touch)

        self._database.write(put)

    def document(self, kind: str, id: str) -> Any:
        """The data of one document. None if there is none."""
        found = self._documents("kind = ? AND name = ?", pack_name(kind), documents.name_of(self.codec.sealer, id))
        return found[0] if found else None

    def documents(self, kind: str, thread_id: str | None = None) -> list[Any]:
        """The data of all documents of a kind, of one thread or of all, oldest first."""
        if thread_id is None:
            return self._documents("kind = ?", pack_name(kind))
        where = "kind = ? AND thread = (SELECT id FROM multiverse_threads WHERE name = ?)"
        return self._documents(where, pack_name(kind), pack_name(thread_id))

    def audit(self, action: str, thread_id: str | None, details: dict[str, Any]) -> None:
        """Add to the audit trail that this user did something now."""
        entry = audit.entry(action, None if thread_id is None else str(thread_id), details)
        self._database.write(partial(audit.add, sealer=self.codec.sealer, new=entry, tried=[]))

    def audit_trail(self, thread_id: str | None = None) -> list[dict[str, Any]]:
        """The audit trail's entries, of one thread or of all, oldest first."""
        name = None if thread_id is None else str(thread_id)
        return self._database.read(lambda session: audit.trail(session, self.codec.sealer, name))

    def verify(self) -> Verification:
        """Check every row, blob, document and audit entry on the disk."""
        return verify(self._database, self.codec)

    def expire(self, older_than: timedelta, *, dry_run: bool = False) -> list[str]:
        """Delete the threads in which, with all that they own, nothing was written for this long."""
        if older_than < timedelta(0):
            raise UsageError(f"older_than is an age, so it cannot be negative ({older_than}).")
        cutoff = now() - min(older_than // timedelta(microseconds=1), now())
        sql = "SELECT name FROM multiverse_threads WHERE owner IS NULL AND updated < ? ORDER BY id"
        roots = [unpack_name(name) for (name,) in self._database.read(lambda s: s.query(sql, (cutoff,)))]
        expired: list[str] = []
        for batch in batches(roots, _EXPIRE_BATCH):

            def sweep(session: Session, batch: Sequence[str] = batch) -> list[str]:
                families = (removal.family(session, root) for root in batch)
                stale = [name for one in families if max(one.values(), default=0) < cutoff for name in one]
                if not dry_run:
                    removal.delete_threads(session, self.codec, stale)
                return stale

            expired += self._database.read(sweep) if dry_run else self._database.write(sweep, exclusive=True)
        if not dry_run:
            forgotten = (now() - _GRAVE_LIFE // timedelta(microseconds=1),)
            self._database.write(lambda s: s.run("DELETE FROM multiverse_graves WHERE deleted < ?", forgotten))
            self._database.scrub(compact=True)
        return expired

    def close(self) -> None:
        """Write what is waiting in memory, and close the database."""
        try:
            if not self._database.closed:
                self.flush_all()
                self.write_index()
        finally:
            self.shared.close()

    # The rest is for the saver.

    def run_key(self, run_id: object) -> bytes | None:
        """The keyed hash under which a LangChain `run_id` is stored, for `delete_for_runs`."""
        return None if run_id is None else self.codec.sealer.digest(pack(str(run_id)), 10)

    def read(self, thread_id: object, reader: Callable[[ThreadLog], T]) -> T | None:
        """Run a reader on one snapshot of a thread. None if there is no such thread."""

        def job(session: Session) -> T | None:
            if (log := ThreadLog.find(session, self.codec, str(thread_id))) is None:
                return None
            if log.thread_row()[:2] > (self.shared.thread_rows.get(log.name) or ())[:2]:  # Our snapshot may be behind.
                self.shared.thread_rows.put(log.name, log.thread_row(), 0)
            return reader(log)

        return self._database.read(job)

    def open(self, session: Session, name: str, revive: bool) -> ThreadLog | None:
        """The thread, locked for writing and created if need be. None if it was deleted and stays so."""
        return LockedThread(session, self.codec, name).create(revive=revive)

    def write(self, save: Save[T]) -> T:
        """Run a save in this thread, and return once it is committed."""
        return write(self.shared, self.codec, save)

    async def awrite(self, save: Save[T]) -> T:
        """Run a save off the event loop, and return once it is committed."""
        return await awrite(self.shared, self.codec, save)

    def _flush(self, name: str) -> Save[None]:
        revive = name in self.shared.restarted
        yield PendingWrite(name, lambda locked: bool(locked.create(revive=revive)), is_flush=True)

    def _existing(self, session: Session, name: str) -> ThreadLog:
        if (log := self.open(session, name, revive=False)) is None:
            raise NotFoundError(f"Thread {name!r} was deleted, so nothing can be added to it.")
        return log

    def _documents(self, where: str, *parameters: Any) -> list[Any]:
        return self._database.read(lambda s: documents.select(s, self.codec.sealer, where, parameters))
