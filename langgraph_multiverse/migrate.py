"""Copying the threads of LangGraph's own SQLite or PostgreSQL saver into a multiverse database."""

import os
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_multiverse.errors import NotFoundError, StorageError, UsageError
from langgraph_multiverse.store import InertSerializer, Store, stock
from langgraph_multiverse.store.codec.freezing import speaks_msgpack
from langgraph_multiverse.store.codec.ids import pack_name, sort_key
from langgraph_multiverse.store.codec.nodes import pack
from langgraph_multiverse.store.db import schema
from langgraph_multiverse.store.db.database import Session, is_postgres
from langgraph_multiverse.store.shared import SharedState, connect
from langgraph_multiverse.store.stock import StockCheckpoint
from langgraph_multiverse.store.tables import checkpoints, documents
from langgraph_multiverse.store.tables.checkpoints import StoredCheckpoint
from langgraph_multiverse.store.tables.log import CHECKPOINT, WRITES, ThreadLog

Location = str | os.PathLike[str]


@dataclass
class Migration:
    """The source's threads, the checkpoints and writes copied now, and the checkpoints copied earlier."""

    threads: int = 0
    checkpoints: int = 0
    writes: int = 0
    already_there: int = 0


def migrate(
    source: Location,
    target: Location,
    *,
    serde: SerializerProtocol | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Migration:
    """Copy every thread, and check the copy. The source's tables are only read, and it can be the target too.

    A second run copies what the source has gained since. `serde` is the one that the source was written with;
    an encrypted one encrypts the target.
    """
    if target == ":memory:":
        raise UsageError("A copy in ':memory:' would be gone at once. Name a file or a postgresql:// URL.")
    cipher = serde.cipher if isinstance(serde, EncryptedSerializer) else None
    inner = serde.serde if isinstance(serde, EncryptedSerializer) else serde
    if inner is None or isinstance(inner, InertSerializer):
        inner = JsonPlusSerializer()
    if speaks_msgpack(inner):
        inner = stock.VerbatimSerializer(inner)
    serde = EncryptedSerializer(cipher, inner) if cipher else inner

    def open_target() -> closing[Store]:
        return closing(Store(SharedState(target, cipher, create=True, migrating=True), serde))

    with closing(connect(source, "ro")) as old:
        if not old.read(lambda session: "checkpoint_ns" in session.columns("checkpoints")):
            raise NotFoundError(
                f"{old.location} has no tables of LangGraph's SqliteSaver or PostgresSaver, "
                "so there is nothing to migrate. Name the database that your graph has been using."
            )
        source_threads = stock.StockDatabase(old, serde)
        names = old.read(stock.thread_ids)
        # A missing key must show before the target is created, since that settles whether it is encrypted.
        for name in names[-1:]:
            next(source_threads.pages(name), None)
        # The checker has caches of its own, so what it reads has come from the disk.
        with open_target() as new, open_target() as checker:
            copier = _Copier(new, checker)
            for done, name in enumerate(names, 1):
                copier.copy_thread(name, source_threads.pages(name))
                if progress:
                    progress(done, len(names))
            if _identity(source) == _identity(target):
                new.shared.database.write(lambda session: schema.set_meta(session, "migrated", b""))
            return copier.result


def _identity(location: Location) -> object:
    """What is equal for two names of one database."""
    return location if is_postgres(location) else Path(location).expanduser().resolve()


class _Copier:
    """Copies threads a page at a time, and reads each page back through a second store to compare it."""

    def __init__(self, new: Store, checker: Store) -> None:
        self._new, self._checker = new, checker
        self.result = Migration()

    def copy_thread(self, name: str, pages: Iterable[list[StockCheckpoint]]) -> None:
        self.result.threads += 1
        for found in pages:
            kept, added, writes = self._new.shared.database.write(partial(self._write, name, found))
            self._checker.read(name, partial(self._check, kept))
            self.result.checkpoints += added
            self.result.already_there += len(kept) - added
            self.result.writes += writes

    def _write(
        self, name: str, found: list[StockCheckpoint], session: Session
    ) -> tuple[list[StockCheckpoint], int, int]:
        """Add what the target lacks. Gives the checkpoints to compare, and how many checkpoints and writes were new."""
        store, freezer = self._new, self._new.codec.freezer
        # What was deleted from the target after an earlier run stays deleted.
        horizon = ThreadLog.grave(session, store.codec, name) or b""
        if not (found := [one for one in found if sort_key(one.checkpoint["id"]) > horizon]):
            return [], 0, 0
        log = self._open(session, name)
        added = writes = 0
        for one in found:
            place = checkpoints.place_of(one.ns, one.checkpoint["id"])
            stored = checkpoints.find(log, place[0], one.checkpoint["id"])
            if stored is None:
                metadata, run = _metadata(one), store.run_key(one.metadata.get("run_id"))
                log.note_run(run)
                record = checkpoints.encode_checkpoint(freezer, one.checkpoint, metadata, one.parent_id, run)
                log.add(CHECKPOINT, *place, record)
                added += 1
            present = {write[:2] for write in stored.writes} if stored else set()
            for (path, task_id), group in groupby(one.writes, lambda write: write[:2]):
                # Errors and interrupts go last, so that they take no ordinary write's position.
                ordered = sorted(group, key=lambda write: write.position < 0)
                if missing := [write for write in ordered if (task_id, write.channel) not in present]:
                    pairs = [(write.channel, write.value) for write in missing]
                    log.add(WRITES, *place, checkpoints.encode_writes(freezer, pairs, task_id, path))
                    writes += len(pairs)
        log.save(touch=bool(added or writes))
        return found, added, writes

    def _open(self, session: Session, name: str) -> ThreadLog:
        """The target's thread, marked as a migrated one. It refuses one that has a history of its own."""
        log = self._new.open(session, name, revive=True)
        assert log is not None
        ours = (pack_name("migration"), log.id)
        if not documents.select(session, log.codec.sealer, "kind = ? AND thread = ?", ours):
            if log.head is not None:
                raise UsageError(
                    f"{self._new.location} already has a thread {name!r} that did not come from a migration, "
                    "and the two would be mixed. Delete that thread, or migrate into a new database."
                )
            documents.put(log, "migration", name, pack(None))
        return log

    def _check(self, copied: list[StockCheckpoint], log: ThreadLog) -> None:
        serde = self._checker.serde
        for one in copied:
            stored = checkpoints.find(log, pack_name(one.ns), one.checkpoint["id"])
            if stored is None or not _same(*self._sides(one, stored, log), serde):
                raise StorageError(
                    f"The copy of checkpoint {one.checkpoint['id']} of thread {log.name!r} differs from the "
                    f"original. The source is unharmed: keep using it, and report this as a bug."
                )

    def _sides(self, original: StockCheckpoint, stored: StoredCheckpoint, log: ThreadLog) -> tuple[Any, Any]:
        """A checkpoint and its copy, each as the data to compare.

        Either side may have gone on since an earlier run, adding writes or replacing its interrupt.
        """
        copy = checkpoints.tuple_of(log.name, stored, log.load(stored.encoded()), self._checker.serde)
        theirs = [(write.task_id, write.channel, write.value) for write in original.writes]
        shared = {write[:2] for write in theirs}
        ours = [write for write in copy.pending_writes or () if write[:2] in shared]
        before, after = ([w[:2] if w[1] in WRITES_IDX_MAP else w for w in side] for side in (theirs, ours))
        return (
            [original.checkpoint, _metadata(original), original.parent_id, before],
            [copy.checkpoint, copy.metadata, stored.parent_id, after],
        )


def _metadata(found: StockCheckpoint) -> dict[str, Any]:
    return checkpoints.without_secrets(found.metadata, {})


def _same(expected: object, actual: object, serde: SerializerProtocol) -> bool:
    try:
        if expected == actual:
            return True
    except ValueError:  # An array has no truth value.
        pass
    return serde.dumps_typed(expected) == serde.dumps_typed(actual)  # NaN differs from itself.
