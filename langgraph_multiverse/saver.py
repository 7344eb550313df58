"""The checkpointer: one object for sync and async graphs, on SQLite or PostgreSQL."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Self

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    DeltaChannelHistory,
    get_checkpoint_id,
    get_checkpoint_metadata,
)
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_multiverse.compat.checkpoints import Transcript, TranscriptRef
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.base import collector_paused
from langgraph_multiverse.store import Store, listing, removal, writing
from langgraph_multiverse.store.codec.ids import pack_name, unpack_name
from langgraph_multiverse.store.codec.nodes import Links
from langgraph_multiverse.store.committing import Save
from langgraph_multiverse.store.db.database import Session, batches, marks
from langgraph_multiverse.store.shared import DatabaseLocation, SharedState
from langgraph_multiverse.store.tables import checkpoints, transcripts
from langgraph_multiverse.store.tables.checkpoints import StoredCheckpoint
from langgraph_multiverse.store.tables.log import ThreadLog


class MultiverseSaver(BaseCheckpointSaver[Any]):
    """A drop-in checkpointer that stores each message and value once.

    `location` is the path of a SQLite file, `":memory:"`, a `postgresql://` URL, a `host=... dbname=...` string, or a
    psycopg pool. With `create=False` the database must exist already.
    """

    def __init__(
        self,
        location: DatabaseLocation,
        *,
        serde: SerializerProtocol | None = None,
        create: bool = True,
    ) -> None:
        super().__init__(serde=serde)
        cipher = self.serde.cipher if isinstance(self.serde, EncryptedSerializer) else None
        shared = SharedState(location, cipher, create=create)
        self._view = (self.serde, Store(shared, self.serde))

    @property
    def store(self) -> Store:
        """The database behind it, for `verify` and `expire`."""
        # LangGraph makes an allow-list clone by copying the saver and replacing its serde.
        if self._view[0] is not self.serde:
            self._view = (self.serde, Store(self._view[1].shared, self.serde))
        return self._view[1]

    def __repr__(self) -> str:
        return f"MultiverseSaver({self.store.location!r})"

    def close(self) -> None:
        """Write what is buffered, and close the saver's own connections."""
        self.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.store.shared.offload(self.close)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        """The checkpoint that the config names, or else its thread's latest, with its pending writes."""
        store, (name, ns) = self.store, _thread(config)

        def read(log: ThreadLog) -> tuple[StoredCheckpoint, Links] | None:
            stored = checkpoints.find(log, pack_name(ns), get_checkpoint_id(config))
            return stored and (stored, log.load(stored.encoded()))

        loaded = store.read(name, read)
        with collector_paused():
            found = loaded and checkpoints.tuple_of(config["configurable"]["thread_id"], *loaded, store.serde)
        if not ns:
            store.shared.loaded(name, config, found.checkpoint["id"] if found else None)
        return found

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        """Checkpoints, latest first, of one thread or of all. They are read as they are asked for."""
        place = (config or {}).get("configurable", {})
        return listing.checkpoints(
            self.store, place, filter or {}, get_checkpoint_id(before) if before else None, limit
        )

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        """Store a checkpoint, synced to the disk, and return its config."""
        return self.store.write(self._put(config, checkpoint, metadata, new_versions))

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        """Store what one task wrote, synced to the disk."""
        self.store.write(self._put_writes(config, writes, task_id, task_path))

    def get_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        """For each `DeltaChannel`, its last whole value before this checkpoint, and the writes since."""
        store, (name, ns) = self.store, _thread(config)

        def read(log: ThreadLog) -> dict[str, DeltaChannelHistory] | None:
            target = checkpoints.find(log, pack_name(ns), get_checkpoint_id(config))
            return target and checkpoints.delta_history(log, target, channels, store.serde)

        return store.read(name, read) or {channel: {"writes": []} for channel in channels}

    def get_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        """The entries of a `TranscriptChannel`, up to where a checkpoint points."""
        store, (name, ns) = self.store, _thread(config)
        return store.shared.database.read(
            lambda session: transcripts.read(
                ThreadLog.find(session, store.codec, name), pack_name(ns), ref, store.serde
            )
        )

    def get_next_version(self, current: Any, channel: None = None) -> Any:
        # A migrated thread has the stock savers' text versions, which only compare with their like.
        if isinstance(current, str):
            return f"{int(current.partition('.')[0]) + 1:032}.0"
        return (current or 0) + 1

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        """Copy a thread's checkpoints, writes and recorded calls to another id."""
        writing.copy_thread(self.store, str(source_thread_id), str(target_thread_id))

    def delete_thread(self, thread_id: str) -> None:
        """Delete a thread with its recorded calls, its branches and their replays."""
        self.prune([thread_id], strategy="delete")

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        """Delete the threads' old checkpoints and recorded calls, or with `strategy="delete"` the threads themselves.

        `keep_latest` leaves a thread that has branches whole, since they stand on its history.
        """
        if strategy not in ("keep_latest", "delete"):
            raise UsageError(f"There is no pruning strategy {strategy!r}. Use 'keep_latest' or 'delete'.")
        store = self.store
        for name in _names(thread_ids):

            def remove(session: Session, name: str = name) -> None:
                if strategy == "delete":
                    removal.delete_threads(session, store.codec, removal.family(session, name))
                elif log := ThreadLog.find(session, store.codec, name):
                    removal.keep_latest(log, store.serde)

            if strategy == "delete":
                store.shared.forget(name)
            store.flush(name)
            store.shared.database.write(remove, exclusive=True)
        store.shared.database.scrub()

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        """Delete the checkpoints, writes and recorded calls of the runs whose metadata has one of these `run_id`s."""
        store = self.store
        runs = {run for run_id in _names(run_ids) if (run := store.run_key(run_id))}

        def remove(session: Session) -> None:
            names = set()
            for batch in batches([*runs]):
                names.update(
                    session.query(
                        "SELECT name FROM multiverse_runs JOIN multiverse_threads ON id = thread"
                        f" WHERE run IN ({marks(len(batch))})",
                        batch,
                    )
                )
            for (name,) in names:
                if log := ThreadLog.find(session, store.codec, unpack_name(name)):
                    removal.delete_runs(log, runs, store.serde)

        store.flush_all()
        store.shared.database.write(remove, exclusive=True)
        store.shared.database.scrub()

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self.store.shared.offload(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while page := await self.store.shared.offload(lambda: [*islice(found, 8)]):
            for item in page:
                yield item

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self.store.awrite(self._put(config, checkpoint, metadata, new_versions))

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self.store.awrite(self._put_writes(config, [*writes], task_id, task_path))

    async def aget_delta_channel_history(
        self, *, config: RunnableConfig, channels: Sequence[str]
    ) -> Mapping[str, DeltaChannelHistory]:
        return await self.store.shared.offload(lambda: self.get_delta_channel_history(config=config, channels=channels))

    async def aget_transcript(self, *, config: RunnableConfig, ref: TranscriptRef) -> Transcript:
        return await self.store.shared.offload(lambda: self.get_transcript(config=config, ref=ref))

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self.store.shared.offload(self.copy_thread, source_thread_id, target_thread_id)

    async def adelete_thread(self, thread_id: str) -> None:
        await self.store.shared.offload(self.delete_thread, thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self.store.shared.offload(lambda: self.prune(thread_ids, strategy=strategy))

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self.store.shared.offload(self.delete_for_runs, run_ids)

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Save[RunnableConfig]:
        store, (name, ns) = self.store, _thread(config)
        freezer, checkpoint_id, parent_id = store.codec.freezer, checkpoint["id"], get_checkpoint_id(config)
        place = checkpoints.place_of(ns, checkpoint_id)
        if entries := transcripts.frozen_writes(freezer, checkpoint["channel_values"]):
            pointers = {key: TranscriptRef(write.transcript_id, write.head) for key, write in entries.items()}
            checkpoint = {**checkpoint, "channel_values": {**checkpoint["channel_values"], **pointers}}
        kept = checkpoints.without_secrets(get_checkpoint_metadata(config, metadata), metadata)
        run = store.run_key(kept.get("run_id"))
        record = checkpoints.encode_checkpoint(freezer, checkpoint, kept, parent_id, run)
        basis = (ns, parent_id) if parent_id else ("", (metadata.get("parents") or {}).get(""))

        def also(log: ThreadLog) -> None:
            log.note_run(run)
            if entries:
                transcripts.add(log, place[0], checkpoint_id, parent_id, entries, new_versions, store.serde)

        built_on = checkpoints.place_of(basis[0], basis[1]) if basis[1] else None
        if (yield from writing.put_checkpoint(store, name, place, record, built_on, also)) and not ns:
            for watcher in store.shared.watchers.get(name, ()):
                watcher.saved(checkpoint_id)
        return checkpoints.config_of(config["configurable"]["thread_id"], ns, checkpoint_id)

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str
    ) -> Save[None]:
        store, (name, ns) = self.store, _thread(config)
        record = checkpoints.encode_writes(store.codec.freezer, writes, task_id, task_path)
        yield from writing.put_writes(
            store, name, checkpoints.place_of(ns, config["configurable"]["checkpoint_id"]), record
        )


def _thread(config: RunnableConfig) -> tuple[str, str]:
    """The thread and the namespace that a config names."""
    place = config.get("configurable", {})
    if "thread_id" not in place:
        raise UsageError("A checkpointer needs a thread: pass config={'configurable': {'thread_id': ...}}.")
    return str(place["thread_id"]), place.get("checkpoint_ns") or ""


def _names(ids: Sequence[str]) -> list[str]:
    if isinstance(ids, str):  # Else each of its letters would name something to delete.
        raise UsageError(f"Expected a list of ids, such as [{ids!r}].")
    return [str(one) for one in ids]
