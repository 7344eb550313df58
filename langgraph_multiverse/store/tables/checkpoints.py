"""Checkpoints and pending writes, to rows and back."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    Checkpoint,
    CheckpointTuple,
    DeltaChannelHistory,
)
from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_multiverse.store.codec.freezing import Freezer
from langgraph_multiverse.store.codec.ids import (
    id_of,
    pack_id,
    pack_name,
    pack_time,
    sort_key,
    unpack_id,
    unpack_name,
    unpack_time,
)
from langgraph_multiverse.store.codec.nodes import POINTER, Links, Node, record, unpack
from langgraph_multiverse.store.codec.sealing import damaged
from langgraph_multiverse.store.codec.thawing import thaw
from langgraph_multiverse.store.tables.log import CHECKPOINT, Row, ThreadLog

_SECRET = re.compile(
    r"((api|access|private|secret|license)[-_]?key|secret|password|passwd|token|authorization|credentials?"
    r"|cookie|bearer|jwt|(^|[-_])auth)$",
    re.IGNORECASE,
)
_names_a_secret = lru_cache(256)(_SECRET.search)
_PAGE_ROWS = 256  # Rows to a query when walking ancestors, of which the last page may be read in vain.

Place = tuple[bytes, bytes]
"""A checkpoint's namespace and id, as its rows hold them."""


class CheckpointHeader(NamedTuple):
    """A checkpoint without its values."""

    ns: str
    id: str
    parent_id: str | None
    source: str | None
    step: int | None
    ts: str


class CheckpointFields(NamedTuple):
    """A checkpoint's row. What seldom changes (`shape`, `metadata`) is shared between rows as a blob."""

    parent: Any
    ts: Any
    step: Any
    run: bytes | None
    shape: Any
    metadata: Any
    versions: list[Any]
    values: list[Any]


class Write(NamedTuple):
    """What one task wrote to one channel."""

    task_id: str
    channel: str
    value: bytes


class StoredCheckpoint(NamedTuple):
    """A checkpoint and its writes as they were read, with the values still encoded."""

    space: bytes
    item: bytes
    seq: int
    fields: CheckpointFields
    writes: list[Write]

    @property
    def parent_id(self) -> str | None:
        parent: str | None = unpack_id(self.fields.parent)
        return parent

    @property
    def parent(self) -> bytes | None:
        """The parent's id as rows hold it."""
        return sort_key(parent_id) if (parent_id := self.parent_id) else None

    def encoded(self) -> list[bytes]:
        """All of its encoded values, whose blobs must be loaded before it is built."""
        fields = self.fields
        return [fields.shape, fields.metadata, *fields.values, *[write.value for write in self.writes]]


def place_of(ns: str, checkpoint_id: str) -> Place:
    """The place of the checkpoint with this namespace and id."""
    return pack_name(ns), sort_key(checkpoint_id)


def without_secrets(metadata: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata without strings that are named like credentials, unless the caller has `given` them itself.

    LangGraph copies every string of the run's config into the metadata, API keys included.
    """
    return {
        key: value
        for key, value in metadata.items()
        if not (key not in given and isinstance(value, str) and _names_a_secret(key))
    }


def encode_checkpoint(
    freezer: Freezer,
    checkpoint: Checkpoint,
    metadata: dict[str, Any],
    parent_id: str | None,
    run: bytes | None,
) -> Node:
    """A checkpoint's record: its `CheckpointFields`, with its values frozen."""
    values, current = checkpoint["channel_values"], checkpoint.get("channel_versions", {})
    seen = checkpoint.get("versions_seen", {})
    shape = {
        **checkpoint,
        "id": None,
        "ts": None,
        "channel_values": list(values),
        "channel_versions": list(current),
        "versions_seen": {node: list(versions) for node, versions in seen.items()},
    }
    step = metadata.get("step") if type(metadata.get("step")) is int else None
    return record(
        (
            pack_id(parent_id),
            pack_time(checkpoint.get("ts", ""), sort_key(checkpoint["id"])),
            step,
            run,
            freezer.whole(shape),
            freezer.whole(metadata if step is None else {**metadata, "step": None}),
            _from_first([version for versions in (current, *seen.values()) for version in versions.values()]),
            [freezer.freeze(value) for value in values.values()],
        )
    )


def _from_first(versions: list[Any]) -> list[Any]:
    """Whole numbers as their distance from the first, which takes one byte. Doing it again undoes it."""
    if {*map(type, versions)} != {int}:
        return versions
    return [versions[0], *[versions[0] - version for version in versions[1:]]]


def encode_writes(freezer: Freezer, writes: Iterable[tuple[str, Any]], task_id: str, task_path: str) -> Node:
    """The record of one task's writes."""
    writes = list(writes)
    values = [freezer.freeze(value) for _, value in writes]
    return record(
        (
            pack_id(task_id),
            values,
            freezer.outline(record((task_path, [channel for channel, _ in writes])), 0),
        )
    )


def gather(log: ThreadLog, rows: list[Row]) -> Iterator[StoredCheckpoint]:
    """Checkpoints from rows in which those of one checkpoint stand together."""
    parsed = [(row, row.fields) for row in rows]
    shapes = log.load({fields[-1] for row, fields in parsed if row.kind != CHECKPOINT})
    for (space, item), group in groupby(parsed, lambda pair: pair[0][:2]):
        checkpoint, writes = None, {}
        for row, fields in sorted(group):
            if row.kind == CHECKPOINT:
                checkpoint = (row.seq, CheckpointFields(*fields))
                continue
            task, values, shape = fields
            path, channels = unpack(shapes[shape.removeprefix(POINTER)].data)
            task_id = unpack_id(task)
            for index, (channel, value) in enumerate(zip(channels, values, strict=True)):
                key = (task_id, WRITES_IDX_MAP.get(channel, index))
                # The first ordinary write stands, and the last error, interrupt or resume value.
                if key[1] < 0 or key not in writes:
                    writes[key] = ((path, *key), Write(task_id, channel, value))
        if checkpoint is not None:
            ordered = [write for _, write in sorted(writes.values())]
            yield StoredCheckpoint(space, item, *checkpoint, ordered)


def find(log: ThreadLog, space: bytes, checkpoint_id: str | None) -> StoredCheckpoint | None:
    """The checkpoint with this id, or else the latest."""
    item = sort_key(checkpoint_id) if checkpoint_id else log.latest(space) if space else log.head
    if item is None:
        return None
    stored = next(gather(log, log.rows_of(space, item)), None)
    if stored is None and not checkpoint_id:
        raise damaged(f"The latest checkpoint of thread {log.name!r}", "is missing")
    return stored


def ancestors(log: ThreadLog, start: StoredCheckpoint) -> Iterator[StoredCheckpoint]:
    """Its parent, that one's parent, and so on. They are read a page at a time."""
    page: dict[bytes, StoredCheckpoint] = {}
    visited = {start.item}
    item = start.parent
    while item is not None and item not in visited:
        if item not in page:
            where = f"AND space = ? AND item <= ? ORDER BY item DESC LIMIT {_PAGE_ROWS}"
            rows = log.rows(where, (start.space, item))
            if len(rows) == _PAGE_ROWS:  # The page may end in the middle of a checkpoint's rows.
                rows = [row for row in rows if row.item != rows[-1].item] or log.rows_of(start.space, item)
            page = {stored.item: stored for stored in gather(log, rows)}
            if item not in page:
                return
        visited.add(item)
        yield page[item]
        item = page[item].parent


def shape_of(log: ThreadLog, stored: StoredCheckpoint, serde: SerializerProtocol) -> dict[str, Any]:
    """The checkpoint with the names of its channels in the place of their values and versions."""
    shape: dict[str, Any] = thaw(stored.fields.shape, log.load([stored.fields.shape]), serde)
    return shape


def metadata_of(stored: StoredCheckpoint, links: Links, serde: SerializerProtocol) -> Any:
    """A checkpoint's metadata, from blobs that are loaded."""
    metadata = thaw(stored.fields.metadata, links, serde)
    if stored.fields.step is not None:
        metadata["step"] = stored.fields.step
    return metadata


def header_of(stored: StoredCheckpoint, links: Links, serde: SerializerProtocol) -> CheckpointHeader:
    """A checkpoint's header, from blobs that are loaded."""
    metadata = metadata_of(stored, links, serde)
    place = (unpack_name(stored.space), id_of(stored.item), stored.parent_id)
    return CheckpointHeader(
        *place, metadata.get("source"), metadata.get("step"), unpack_time(stored.fields.ts, stored.item)
    )


def config_of(thread_id: object, ns: str, checkpoint_id: str) -> RunnableConfig:
    """The config that names a checkpoint."""
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": ns, "checkpoint_id": checkpoint_id}}


def tuple_of(thread_id: object, stored: StoredCheckpoint, links: Links, serde: SerializerProtocol) -> CheckpointTuple:
    """A checkpoint as LangGraph takes it, built of fresh objects from blobs that are loaded."""
    fields, ns, checkpoint_id = stored.fields, unpack_name(stored.space), id_of(stored.item)
    checkpoint = thaw(fields.shape, links, serde)
    versions = iter(_from_first(fields.versions))
    checkpoint.update(
        id=checkpoint_id,
        ts=unpack_time(fields.ts, stored.item),
        channel_values={
            name: thaw(value, links, serde)
            for name, value in zip(checkpoint["channel_values"], fields.values, strict=True)
        },
        channel_versions={name: next(versions) for name in checkpoint["channel_versions"]},
        versions_seen={
            node: {name: next(versions) for name in names} for node, names in checkpoint["versions_seen"].items()
        },
    )
    parent_id = stored.parent_id
    return CheckpointTuple(
        config_of(thread_id, ns, checkpoint_id),
        checkpoint,
        metadata_of(stored, links, serde),
        config_of(thread_id, ns, parent_id) if parent_id else None,
        [(task_id, channel, thaw(value, links, serde)) for task_id, channel, value in stored.writes],
    )


def delta_history(
    log: ThreadLog, target: StoredCheckpoint, channels: Sequence[str], serde: SerializerProtocol
) -> dict[str, DeltaChannelHistory]:
    """For each channel, its value in the nearest ancestor that has one, and the writes since."""
    seeds: dict[str, bytes] = {}
    writes: list[Write] = []
    remaining = set(channels)
    names: dict[bytes, list[str]] = {}
    for stored in ancestors(log, target):
        writes += [write for write in reversed(stored.writes) if write.channel in remaining]
        if stored.fields.shape not in names:
            names[stored.fields.shape] = shape_of(log, stored, serde)["channel_values"]
        for name, value in zip(names[stored.fields.shape], stored.fields.values, strict=True):
            if name in remaining:
                seeds[name] = value
                remaining.remove(name)
        if not remaining:
            break
    links = log.load([*seeds.values(), *[write.value for write in writes]])
    history: dict[str, DeltaChannelHistory] = {channel: {"writes": []} for channel in channels}
    for task_id, channel, value in reversed(writes):
        history[channel]["writes"].append((task_id, channel, thaw(value, links, serde)))
    for channel, value in seeds.items():
        history[channel]["seed"] = thaw(value, links, serde)
    return history
