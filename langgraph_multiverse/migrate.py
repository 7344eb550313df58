"""Copying the threads of LangGraph's own SQLite or PostgreSQL saver into a multiverse database."""

import os
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

from langgraph_multiverse.errors import MultiverseError, NotFoundError, StorageError, UsageError
from langgraph_multiverse.store import InertSerializer, Store, checkpoints, documents, schema, stock
from langgraph_multiverse.store.database import Database, Session, batches, is_postgres
from langgraph_multiverse.store.freezing import speaks_msgpack
from langgraph_multiverse.store.ids import pack_name, sort_key
from langgraph_multiverse.store.log import CHECKPOINT, WRITES, Log
from langgraph_multiverse.store.nodes import pack
from langgraph_multiverse.store.shared import Shared, connect
from langgraph_multiverse.store.stock import StockCheckpoint
from langgraph_multiverse.store.writing import place_of

Location = str | os.PathLike[str]

_BATCH = 32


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
        return closing(Store(Shared(target, cipher, create=True, migrating=True), serde))

    with closing(connect(source, "ro")) as old:
        if not old.read(lambda session: "checkpoint_ns" in session.columns("checkpoints")):
            raise NotFoundError(
                f"{old.location} has no tables of LangGraph's SqliteSaver or PostgresSaver, "
                "so there is nothing to migrate. Name the database that your graph has been using."
            )
        # The checker has caches of its own, so what it reads has come from the disk.
        with open_target() as new, open_target() as checker:
            copier = _Copier(old, old.read(lambda session: stock.Reader(session, serde)), new, checker)
            names = old.read(stock.thread_ids)
            for done, name in enumerate(names, 1):
                copier.copy_thread(name)
                if progress:
                    progress(done, len(names))
            if _identity(source) == _identity(target):
                new.shared.database.write(lambda session: schema.set_meta(session, "migrated", b""))
            return copier.result


def _identity(location: Location) -> object:
    return location if is_postgres(location) else Path(location).expanduser().resolve()


class _Copier:
    def __init__(self, old: Database, reader: stock.Reader, new: Store, checker: Store) -> None:
        self._old, self._reader, self._new, self._checker = old, reader, new, checker
        self.result = Migration()

    def copy_thread(self, name: str) -> None:
        self.result.threads += 1
        for places in batches(self._old.read(lambda session: stock.places(session, name)), _BATCH):
            found = self._old.read(partial(self._read, name, places))
            added, writes = self._new.shared.database.write(partial(self._write, name, found))
            self._checker.read(name, partial(self._check, added))
            self.result.checkpoints += len(added)
            self.result.already_there += len(found) - len(added)
            self.result.writes += writes

    def _read(self, name: str, places: Sequence[tuple[str, str]], session: Session) -> list[StockCheckpoint]:
        try:
            return [found for place in places if (found := self._reader.read(session, name, *place))]
        except (MultiverseError, self._old.driver_error):
            raise
        except Exception as error:  # A serializer or a cipher may raise anything.
            raise StorageError(
                f"Cannot read thread {name!r} of {self._old.location} ({error}). If it is encrypted, set "
                "LANGGRAPH_AES_KEY; if it has a serializer of its own, call migrate(..., serde=...)."
            ) from error

    def _write(
        self, name: str, found: list[StockCheckpoint], session: Session
    ) -> tuple[list[StockCheckpoint], int]:
        store, freezer = self._new, self._new.tools.freezer
        # What was deleted from the target after an earlier run stays deleted.
        horizon = Log.grave(session, store.tools, name) or b""
        if not (found := [one for one in found if sort_key(one.checkpoint["id"]) > horizon]):
            return [], 0
        log = self._open(session, name)
        added, writes = [], 0
        for one in found:
            place = place_of(one.ns, one.checkpoint["id"])
            stored = checkpoints.find(log, place[0], one.checkpoint["id"])
            if stored is None:
                metadata, run = _metadata(one), store.run_key(one.metadata.get("run_id"))
                log.note_run(run)
                record = checkpoints.encode_checkpoint(freezer, one.checkpoint, metadata, one.parent_id, run)
                log.add(CHECKPOINT, *place, record)
                added.append(one)
            present = {write[:2] for write in stored.writes} if stored else set()
            for (path, task_id), group in groupby(one.writes, lambda write: write[:2]):
                # Errors and interrupts go last, so that they take no ordinary write's position.
                ordered = sorted(group, key=lambda write: write.position < 0)
                if missing := [write for write in ordered if (task_id, write.channel) not in present]:
                    pairs = [(write.channel, write.value) for write in missing]
                    log.add(WRITES, *place, checkpoints.encode_writes(freezer, pairs, task_id, path))
                    writes += len(pairs)
        log.save(touch=bool(added or writes))
        return added, writes

    def _open(self, session: Session, name: str) -> Log:
        log = self._new.open(session, name, revive=True)
        assert log is not None
        ours = (pack_name("migration"), log.id)
        if not documents.select(session, log.tools.sealer, "kind = ? AND thread = ?", ours):
            if log.head is not None:
                raise UsageError(
                    f"{self._new.location} already has a thread {name!r} that did not come from a migration, "
                    "and the two would be mixed. Delete that thread, or migrate into a new database."
                )
            documents.put(log, "migration", name, pack(None))
        return log

    def _check(self, copied: list[StockCheckpoint], log: Log) -> None:
        serde = self._checker.serde
        for one in copied:
            stored = checkpoints.find(log, pack_name(one.ns), one.checkpoint["id"])
            copy = stored and checkpoints.tuple_of(log.name, stored, log.load(stored.encoded()), serde)
            writes = [(write.task_id, write.channel, write.value) for write in one.writes]
            expected = [one.checkpoint, _metadata(one), one.parent_id, writes]
            actual = (
                stored and copy and [copy.checkpoint, copy.metadata, stored.parent_id, copy.pending_writes]
            )
            if not _same(expected, actual, serde):
                raise StorageError(
                    f"The copy of checkpoint {one.checkpoint['id']} of thread {log.name!r} differs from the "
                    f"original. {self._old.location} is unharmed: keep using it, and report this as a bug."
                )


def _metadata(found: StockCheckpoint) -> dict[str, Any]:
    return checkpoints.without_secrets(found.metadata, {})


def _same(expected: Any, actual: Any, serde: SerializerProtocol) -> bool:
    try:
        if expected == actual:
            return True
    except ValueError:  # An array has no truth value.
        pass
    return serde.dumps_typed(expected) == serde.dumps_typed(actual)  # NaN differs from itself.
