"""Listing checkpoints a page at a time, with no transaction open between pages."""

import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from langgraph.checkpoint.base import CheckpointTuple

from langgraph_multiverse.records.base import collector_paused
from langgraph_multiverse.store.codec.ids import pack_name, sort_key, unpack_name
from langgraph_multiverse.store.codec.nodes import Links
from langgraph_multiverse.store.codec.sealing import damaged
from langgraph_multiverse.store.db.database import Session, marks
from langgraph_multiverse.store.store import Store
from langgraph_multiverse.store.tables.checkpoints import StoredCheckpoint, gather, metadata_of, tuple_of
from langgraph_multiverse.store.tables.log import CHECKPOINT, ThreadLog

Key = tuple[bytes, bytes, bytes]  # Thread, namespace, checkpoint.

_FIRST_PAGE, _LAST_PAGE = 4, 64
"""Pages double in size, since most callers want only the first few checkpoints."""
_THAW_SECONDS = 0.2
"""The longest that the garbage collector stays paused at a time."""


def checkpoints(
    store: Store, place: Mapping[str, Any], wanted: Mapping[str, Any], before: str | None, limit: int | None
) -> Iterator[CheckpointTuple]:
    """The checkpoints in the place that `configurable` names, whose metadata has the wanted values, latest first."""
    database = store.shared.database
    keys = database.read(lambda session: _keys(session, place, before, None if wanted else limit))
    remaining = len(keys) if limit is None else limit
    start, size = 0, _FIRST_PAGE
    while start < len(keys) and remaining > 0:
        page = keys[start : start + size]
        start, size = start + size, min(2 * size, _LAST_PAGE)
        loaded = deque(database.read(partial(_load, store, page, wanted))[:remaining])
        remaining -= len(loaded)
        while loaded:
            yield from _thaw_some(store, loaded)


def _thaw_some(store: Store, loaded: deque[tuple[str, StoredCheckpoint, Links]]) -> list[CheckpointTuple]:
    """Build the objects of the next loaded checkpoints, for as long as the collector may be paused."""
    deadline = time.monotonic() + _THAW_SECONDS
    with collector_paused():
        thawed = [tuple_of(*loaded.popleft(), store.serde)]
        while loaded and time.monotonic() < deadline:
            thawed.append(tuple_of(*loaded.popleft(), store.serde))
    return thawed


def _keys(session: Session, place: Mapping[str, Any], before: str | None, limit: int | None) -> list[Key]:
    """The keys of the checkpoints in a place, latest first."""
    tests = {}
    if place.get("thread_id") is not None:
        tests["thread = (SELECT id FROM multiverse_threads WHERE name = ?)"] = pack_name(place["thread_id"])
    if place.get("checkpoint_ns") is not None:
        tests["space = ?"] = pack_name(place["checkpoint_ns"])
    if place.get("checkpoint_id"):
        tests["item = ?"] = sort_key(place["checkpoint_id"])
    if before:
        tests["item < ?"] = sort_key(before)
    keys = session.query(
        "SELECT (SELECT name FROM multiverse_threads WHERE id = thread), space, item FROM multiverse_rows"
        f" WHERE {' AND '.join([f'kind = {CHECKPOINT}', *tests])}"
        " GROUP BY item, thread, space ORDER BY item DESC LIMIT ?",
        (*tests.values(), 2**61 if limit is None else max(limit, 0)),
    )
    if any(type(part) is not bytes for key in keys for part in key):
        raise damaged("The key of a checkpoint", "is malformed")
    return keys


def _load(
    store: Store, keys: Sequence[Key], wanted: Mapping[str, Any], session: Session
) -> list[tuple[str, StoredCheckpoint, Links]]:
    """One page's checkpoints that match, each with its thread's name and its blobs."""
    loaded = {}
    for (thread, space), group in groupby(sorted(keys), lambda key: key[:2]):
        if (log := ThreadLog.find(session, store.codec, unpack_name(thread))) is None:
            continue
        items = [item for _, _, item in group]
        found = list(
            gather(
                log,
                log.rows(f"AND space = ? AND item IN ({marks(len(items))}) ORDER BY item", (space, *items)),
            )
        )
        if wanted:
            links = log.load({stored.fields.metadata for stored in found})
            found = [stored for stored in found if _matches(metadata_of(stored, links, store.serde), wanted)]
        links = log.load({value for stored in found for value in stored.encoded()})
        loaded.update({(thread, space, stored.item): (log.name, stored, links) for stored in found})
    return [loaded[key] for key in keys if key in loaded]


def _matches(metadata: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    return all(_has(metadata, key, value) for key, value in wanted.items())


def _has(metadata: Mapping[str, Any], key: str, value: Any) -> bool:
    """Whether the metadata has this value. As in LangGraph's SQLite saver, `a.b` also names the key `b` inside `a`."""
    if key not in metadata:
        outer, dot, inner = key.partition(".")
        if dot and isinstance(metadata.get(outer), dict):
            return _has(metadata[outer], inner, value)
    return bool(metadata.get(key) == value)
