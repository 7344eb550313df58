"""The entries of `TranscriptChannel`s, kept by the rules on LangGraph's `_TranscriptWrite`."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_multiverse.compat.checkpoints import (
    Transcript,
    TranscriptConflictError,
    TranscriptEntry,
    TranscriptRef,
    TranscriptWrite,
)
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.store.codec.freezing import Freezer
from langgraph_multiverse.store.codec.ids import pack_id, sort_key, unpack_id
from langgraph_multiverse.store.codec.nodes import record
from langgraph_multiverse.store.codec.thawing import thaw
from langgraph_multiverse.store.tables.checkpoints import StoredCheckpoint, find, shape_of
from langgraph_multiverse.store.tables.log import TRANSCRIPT, TRANSCRIPT_SPACE, Row, ThreadLog


class TranscriptPart(NamedTuple):
    """One row: the entries that one checkpoint added. Each row repeats where its transcript forked."""

    parent: Any
    fork_seq: int | None
    base: int
    entries: list[Any]

    @property
    def head(self) -> int:
        """The number of its last entry."""
        return self.base + len(self.entries)

    @property
    def fork(self) -> tuple[str | None, int | None]:
        """The transcript from which this one forked, and at which entry."""
        return unpack_id(self.parent), self.fork_seq


def frozen_writes(freezer: Freezer, values: Mapping[str, Any]) -> dict[str, TranscriptWrite]:
    """The transcript writes among a checkpoint's values, with their entries' values frozen."""
    writes = {}
    for channel, value in values.items():
        if isinstance(value, TranscriptRef):
            writes[channel] = TranscriptWrite(value.transcript_id, value.head, value.head)
        elif isinstance(value, TranscriptWrite):
            for entry in value.entries:
                named = isinstance(entry.message_id, str) and entry.message_id
                _require(named, value, f"entry {entry.seq} needs a non-empty message_id")
            entries = [entry._replace(value=freezer.freeze(entry.value)) for entry in value.entries]
            writes[channel] = value._replace(entries=entries)
    return writes


def add(
    log: ThreadLog,
    space: bytes,
    checkpoint_id: str,
    parent_id: str | None,
    writes: Mapping[str, TranscriptWrite],
    versioned: Collection[str],
    serde: SerializerProtocol,
) -> None:
    """Check a checkpoint's transcript writes, and add their entries. `versioned` are the channels that changed."""
    if repeated := find(log, space, checkpoint_id):
        _check_repeat(log, space, pointers(log, repeated, serde, writes), writes)
        return
    parent = find(log, space, parent_id) if parent_id else None
    heads = dict(pointers(log, parent, serde, writes).values()) if parent else {}
    ids = [write.transcript_id for write in writes.values()]
    for channel, write in writes.items():
        _require(ids.count(write.transcript_id) == 1, write, "written twice in one put")
        last = _last(log, space, write.transcript_id)
        if channel in versioned:
            _check_write(log, space, write, last, heads)
        else:
            carried = not write.entries and last and write.base == write.head and 0 <= write.head <= last.head
            _require(carried, write, "a channel with no new version can only point at stored entries")
        given = (write.parent_transcript_id, write.fork_seq)
        _require(not last or given in ((None, None), last.fork), write, "fork point differs from its own")
        if write.entries or not last:
            origin, fork_seq = last.fork if last else given
            entries = [(pack_id(entry.message_id), entry.value) for entry in write.entries]
            row = record((pack_id(origin), fork_seq, write.base, entries))
            log.add(TRANSCRIPT, TRANSCRIPT_SPACE + space, sort_key(write.transcript_id), row)


def read(log: ThreadLog | None, space: bytes, ref: TranscriptRef, serde: SerializerProtocol) -> Transcript:
    """A transcript's entries up to a pointer, with those of the transcripts from which it forked."""
    found: list[tuple[Any, ...]] = []
    later = False
    transcript_id: str | None = ref.transcript_id
    head = ref.head
    while log and transcript_id is not None and (parts := _parts(log, space, transcript_id)):
        own = [(seq, *entry) for part in parts for seq, entry in enumerate(part.entries, part.base + 1)]
        later |= transcript_id == ref.transcript_id and any(seq > head for seq, _, _ in own)
        found[:0] = [entry for entry in own if entry[0] <= head]
        transcript_id, head = parts[0].fork[0], min(head, parts[0].fork_seq or 0)
    _require(len(found) == ref.head, ref, f"{len(found)} entries are stored through head {ref.head}")
    links = log.load(value for _, _, value in found) if log else {}
    entries = [TranscriptEntry(seq, unpack_id(name), thaw(value, links, serde)) for seq, name, value in found]
    return Transcript(ref.transcript_id, entries, later)


def pointers(
    log: ThreadLog, stored: StoredCheckpoint, serde: SerializerProtocol, channels: Collection[str] | None = None
) -> dict[str, TranscriptRef]:
    """Where a checkpoint's transcript channels point: all of them, or those among `channels`."""
    values = {
        name: value
        for name, value in zip(shape_of(log, stored, serde)["channel_values"], stored.fields.values, strict=True)
        if channels is None or name in channels
    }
    links = log.load(values.values())
    thawed = {name: thaw(value, links, serde) for name, value in values.items()}
    return {name: value for name, value in thawed.items() if isinstance(value, TranscriptRef)}


def unneeded(log: ThreadLog, rows: list[Row], kept: Iterable[StoredCheckpoint], serde: SerializerProtocol) -> list[Row]:
    """Those transcript rows that none of the kept checkpoints can read."""
    if not rows:
        return []
    first = {row[:2]: row for row in sorted(rows, reverse=True)}
    heads: dict[tuple[Any, ...], int] = {}
    for stored in kept:
        for transcript_id, head in pointers(log, stored, serde).values():
            key = (TRANSCRIPT_SPACE + stored.space, sort_key(transcript_id))
            while key in first and heads.get(key, -1) < head:
                heads[key] = head
                origin, fork_seq = TranscriptPart(*first[key].fields).fork
                if origin is not None:
                    key, head = (key[0], sort_key(origin)), min(head, fork_seq or 0)
    return [
        row
        for row in rows
        if row[:2] not in heads or (row is not first[row[:2]] and TranscriptPart(*row.fields).base >= heads[row[:2]])
    ]


def _check_write(
    log: ThreadLog, space: bytes, write: TranscriptWrite, last: TranscriptPart | None, heads: dict[str, int]
) -> None:
    """Require a write to go on from where its parent checkpoint stood. `last` is the transcript's last row."""
    origin, fork_seq = write.parent_transcript_id, write.fork_seq
    _require((origin is None) == (fork_seq is None), write, "parent_transcript_id and fork_seq go together")
    if last:
        follows = heads.get(write.transcript_id) == write.base
        _require(follows, write, f"the parent checkpoint does not point at it with head {write.base}")
    else:
        if origin is not None and fork_seq is not None:
            source = _last(log, space, origin)
            shared = source and 0 <= fork_seq <= min(source.head, heads.get(origin, -1))
            _require(shared, write, f"the parent checkpoint does not hold {origin} through {fork_seq}")
        _require(write.base == (fork_seq or 0), write, "the base of a new transcript is its fork_seq or 0")
    seqs = [entry.seq for entry in write.entries]
    in_order = write.head >= write.base and seqs == list(range(write.base + 1, write.head + 1))
    _require(in_order, write, f"entries must be seqs {write.base + 1}..{write.head}")
    if last and seqs and last.head > write.base:
        raise TranscriptConflictError(
            f"transcript {write.transcript_id} already holds an entry in {write.base + 1}..{write.head}"
        )


def _check_repeat(
    log: ThreadLog, space: bytes, stored: Mapping[str, TranscriptRef], writes: Mapping[str, TranscriptWrite]
) -> None:
    """Require a checkpoint that is put again to say what it said the first time."""
    for channel, write in writes.items():
        same = stored.get(channel) == (write.transcript_id, write.head)
        _require(same, write, f"a repeated put changes the pointer on {channel}")
        names = {
            seq: unpack_id(name)
            for part in _parts(log, space, write.transcript_id)
            for seq, (name, _) in enumerate(part.entries, part.base + 1)
        }
        for entry in write.entries:
            if names.get(entry.seq) != entry.message_id:
                raise TranscriptConflictError(
                    f"a repeated put changes entry {entry.seq} of transcript {write.transcript_id}"
                )


def _parts(log: ThreadLog, space: bytes, transcript_id: str, order: str = "seq") -> list[TranscriptPart]:
    place = (TRANSCRIPT_SPACE + space, sort_key(transcript_id))
    return [TranscriptPart(*row.fields) for row in log.rows(f"AND space = ? AND item = ? ORDER BY {order}", place)]


def _last(log: ThreadLog, space: bytes, transcript_id: str) -> TranscriptPart | None:
    return next(iter(_parts(log, space, transcript_id, "seq DESC LIMIT 1")), None)


def _require(holds: object, about: TranscriptWrite | TranscriptRef, rule: str) -> None:
    if not holds:
        raise UsageError(f"transcript {about.transcript_id}: {rule}")
