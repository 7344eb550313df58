"""Reading the tables of LangGraph's own SQLite and PostgreSQL savers, without the classes stored in them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

from langgraph.checkpoint.serde import jsonplus
from langgraph.checkpoint.serde.base import SerializerProtocol
from langgraph.checkpoint.serde.types import TASKS
from ormsgpack import Ext, Fragment, MsgpackEncodeError

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot
from langgraph_multiverse.errors import StorageError
from langgraph_multiverse.store.codec.nodes import MESSAGE_CLASSES, pack, unpack
from langgraph_multiverse.store.db.database import Database, Session, batches

_MESSAGES = {(kind.__module__, kind.__name__): kind for kind in MESSAGE_CLASSES}
_PAGE = 32
"""Checkpoints to a transaction. Each may hold a whole conversation."""
_PLACE = "thread_id = ? AND checkpoint_ns = ? AND checkpoint_id = ?"


@dataclass(frozen=True)
class Unbuilt:
    """A stock saver's object, kept as its bytes so that its class need not be at hand."""

    code: int
    payload: bytes


class VerbatimSerializer:
    """Builds messages, to deduplicate them, and carries any other object as the bytes it came in."""

    speaks_msgpack = True

    def __init__(self, serde: SerializerProtocol) -> None:
        self._serde = serde
        self._build = lru_cache(4096)(self._build_anew)

    def loads_typed(self, data: tuple[str, bytes]) -> Any:
        return unpack(data[1], self._build) if data[0] == "msgpack" else self._serde.loads_typed(data)

    def dumps_typed(self, obj: object) -> tuple[str, bytes]:
        if not isinstance(obj, bytearray):
            try:
                return "msgpack", pack(obj, default=self._encode)
            except MsgpackEncodeError:
                pass
        return self._serde.dumps_typed(obj)

    def _encode(self, value: object) -> Ext | Fragment:
        if type(value) is Unbuilt:
            return Ext(value.code, value.payload)
        if type(value) is DeltaSnapshot:
            return Ext(jsonplus.EXT_DELTA_SNAPSHOT, pack(value.value, default=self._encode))
        kind, data = self._serde.dumps_typed(value)
        if kind != "msgpack":
            raise TypeError(kind)
        return Fragment(data)

    def _build_anew(self, code: int, payload: bytes) -> Any:
        if code == jsonplus.EXT_DELTA_SNAPSHOT:
            return DeltaSnapshot(unpack(payload, self._build))
        if code == jsonplus.EXT_PYDANTIC_V2:
            try:
                module, name, fields, _ = unpack(payload)
                return _MESSAGES[module, name](**fields)
            except (KeyError, ValueError, TypeError):
                pass
        return Unbuilt(code, payload)


class StockWrite(NamedTuple):
    """A pending write in a stock saver's tables."""

    task_path: str
    task_id: str
    position: int
    channel: str
    value: Any


class StockCheckpoint(NamedTuple):
    """A checkpoint in a stock saver's tables."""

    ns: str
    parent_id: str | None
    checkpoint: Any
    metadata: dict[str, Any]
    writes: list[StockWrite]


def thread_ids(session: Session) -> list[str]:
    """The ids of a stock saver's threads, the most recently used last."""
    sql = "SELECT thread_id FROM checkpoints GROUP BY thread_id ORDER BY max(checkpoint_id)"
    return [thread_id for (thread_id,) in session.query(sql)]


class StockDatabase:
    """Reads the tables of LangGraph's own SQLite or PostgreSQL saver."""

    def __init__(self, database: Database, serde: SerializerProtocol) -> None:
        self._database = database
        self._serde = serde
        self._postgres = bool(database.read(lambda session: session.columns("checkpoint_blobs")))
        table, value = ("checkpoint_writes", "blob") if self._postgres else ("writes", "value")
        path = "task_path" if "task_path" in database.read(lambda session: session.columns(table)) else "''"
        self._writes_sql = f"SELECT {path}, task_id, idx, channel, type, {value} FROM {table} WHERE {_PLACE}"

    def pages(self, thread_id: str) -> Iterator[list[StockCheckpoint]]:
        """The thread's checkpoints, oldest first."""
        sql = "SELECT checkpoint_ns, checkpoint_id FROM checkpoints WHERE thread_id = ? ORDER BY checkpoint_id"
        for places in batches(self._database.read(lambda session: session.query(sql, (thread_id,))), _PAGE):
            yield self._database.read(partial(self._page, thread_id, places))

    def _page(self, thread_id: str, places: Sequence[Any], session: Session) -> list[StockCheckpoint]:
        try:
            return [found for place in places if (found := self._read(session, thread_id, *place))]
        except self._database.driver_errors:
            raise
        except Exception as error:  # A serializer or a cipher may raise anything.
            raise StorageError(
                f"Cannot read thread {thread_id!r} of {self._database.location} ({error}). "
                "If it is encrypted, set LANGGRAPH_AES_KEY; if it has a serializer of its own, "
                "call migrate(..., serde=...)."
            ) from error

    def _read(self, session: Session, thread_id: str, ns: str, checkpoint_id: str) -> StockCheckpoint | None:
        found = session.query(
            f"SELECT parent_checkpoint_id, type, checkpoint, metadata FROM checkpoints WHERE {_PLACE}",
            (thread_id, ns, checkpoint_id),
        )
        if not found:
            return None
        ((parent_id, kind, checkpoint, metadata),) = found
        if self._postgres:
            self._add_values(session, thread_id, ns, parent_id, checkpoint)
        else:
            checkpoint, metadata = self._serde.loads_typed((kind, checkpoint)), json.loads(metadata or "{}")
        writes = self._writes(session, thread_id, ns, checkpoint_id)
        return StockCheckpoint(ns, parent_id, checkpoint, metadata, writes)

    def _writes(self, session: Session, *place: str) -> list[StockWrite]:
        rows = sorted(session.query(self._writes_sql, place))
        return [StockWrite._make((*row, self._serde.loads_typed((kind, data)))) for *row, kind, data in rows]

    def _add_values(
        self, session: Session, thread_id: str, ns: str, parent_id: str | None, checkpoint: dict[str, Any]
    ) -> None:
        """Fill in a checkpoint's channel values, which the PostgreSQL saver keeps in a table of their own."""
        values = checkpoint["channel_values"] = checkpoint.get("channel_values") or {}
        versions = checkpoint["channel_versions"]
        for channel, kind, data in session.query(
            "SELECT channel, type, blob FROM jsonb_each_text(?::jsonb) AS v JOIN checkpoint_blobs"
            " ON thread_id = ? AND checkpoint_ns = ? AND channel = v.key AND version = v.value"
            " WHERE type <> 'empty'",
            (json.dumps(versions), thread_id, ns),
        ):
            values[channel] = self._serde.loads_typed((kind, data))
        # Before version 4, a checkpoint's `Send`s were kept only among its parent's writes.
        if checkpoint["v"] < 4 and parent_id:
            writes = self._writes(session, thread_id, ns, parent_id)
            if sends := [write.value for write in writes if write.channel == TASKS]:
                values[TASKS], versions[TASKS] = sends, max(versions.values(), default=1)
