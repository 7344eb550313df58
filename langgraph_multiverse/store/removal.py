"""Deleting threads, runs and old checkpoints. Each function needs an exclusive transaction."""

from collections.abc import Collection, Iterable

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.store.codec.ids import id_of, pack_name, unpack_name
from langgraph_multiverse.store.db.database import Session
from langgraph_multiverse.store.tables import transcripts
from langgraph_multiverse.store.tables.checkpoints import Place, StoredCheckpoint, gather, metadata_of, shape_of
from langgraph_multiverse.store.tables.log import CHECKPOINT, JOURNAL, TRANSCRIPT, WRITES, Codec, Row, ThreadLog, now


def family(session: Session, name: str) -> dict[str, int]:
    """A thread and all that it owns at any remove, with the time that each was last written."""
    found = session.query(
        "WITH RECURSIVE family (name) AS (SELECT ? UNION"
        " SELECT t.name FROM multiverse_threads AS t JOIN family ON t.owner = family.name)"
        " SELECT name, (SELECT updated FROM multiverse_threads WHERE name = family.name) FROM family",
        (pack_name(name),),
    )
    return {unpack_name(member): updated for member, updated in found if updated is not None}


def delete_threads(session: Session, codec: Codec, names: Iterable[str]) -> None:
    """Delete threads, leaving a grave for each. No row is decoded, so a damaged thread can be deleted too."""
    for name in names:
        if (log := ThreadLog.find(session, codec, name)) is None:
            continue
        latest = session.query(
            f"SELECT item FROM multiverse_rows WHERE thread = ? AND kind = {CHECKPOINT} ORDER BY item DESC LIMIT 1",
            (log.id,),
        )
        session.run(
            "INSERT INTO multiverse_graves VALUES (?, ?, ?)"
            " ON CONFLICT (name) DO UPDATE SET horizon = excluded.horizon, deleted = excluded.deleted",
            (codec.sealer.digest(pack_name(name)), latest[0][0] if latest else log.horizon or b"", now()),
        )
        codec.blobs.release(session, log.id)
        log.clear()
        session.run("DELETE FROM multiverse_documents WHERE thread = ?", (log.id,))
        session.run("DELETE FROM multiverse_runs WHERE thread = ?", (log.id,))
        session.run("DELETE FROM multiverse_threads WHERE id = ?", (log.id,))


def keep_latest(log: ThreadLog, serde: SerializerProtocol) -> None:
    """Keep each namespace's latest checkpoint, and the ancestors that its `DeltaChannel`s need.

    A thread that has branches or replays is left whole.
    """
    if log.session.query(
        "SELECT 1 FROM multiverse_documents WHERE thread = ? AND kind = ?"
        " UNION SELECT 1 FROM multiverse_threads WHERE owner = ?",
        (log.id, b"branch", pack_name(log.name)),
    ):
        return
    rows, checkpoints = _read(log)
    latest = {space: (space, item) for space, item in checkpoints}.values()
    keep = {*latest, *_delta_ancestors(log, checkpoints, latest, serde)}
    _remove(log, rows, checkpoints, keep, [row for row in rows if row.kind == JOURNAL], serde)


def delete_runs(log: ThreadLog, runs: Collection[bytes], serde: SerializerProtocol) -> None:
    """Delete the checkpoints, writes and journal entries of these runs, unless later state is built on them."""
    rows, checkpoints = _read(log)
    keep = {place for place, stored in checkpoints.items() if stored.fields.run not in runs}
    if needed := _delta_ancestors(log, checkpoints, keep, serde) - keep:
        raise UsageError(
            f"Later checkpoints of thread {log.name!r} rebuild a DeltaChannel from checkpoint "
            f"{id_of(max(needed)[1])}, so deleting its run would empty their state. "
            "Delete the later runs with it, or delete the thread."
        )
    entries = [row for row in rows if row.kind == JOURNAL and row.fields[0] in runs]
    _remove(log, rows, checkpoints, keep, entries, serde)
    for run in runs:
        log.session.run("DELETE FROM multiverse_runs WHERE thread = ? AND run = ?", (log.id, run))


def _read(log: ThreadLog) -> tuple[list[Row], dict[Place, StoredCheckpoint]]:
    rows = log.rows("ORDER BY space, item, seq")
    checkpoints = gather(log, [row for row in rows if row.kind in (CHECKPOINT, WRITES)])
    return rows, {(stored.space, stored.item): stored for stored in checkpoints}


def _delta_ancestors(
    log: ThreadLog, checkpoints: dict[Place, StoredCheckpoint], kept: Iterable[Place], serde: SerializerProtocol
) -> set[Place]:
    """The checkpoints from which the kept ones rebuild their `DeltaChannel`s."""
    links = log.load(stored.fields.metadata for stored in checkpoints.values())
    deltas: dict[bytes, set[str]] = {}
    for stored in checkpoints.values():
        counters = metadata_of(stored, links, serde).get("counters_since_delta_snapshot") or ()
        deltas.setdefault(stored.space, set()).update(counters)
    written = {write.channel for stored in checkpoints.values() for write in stored.writes}
    needed: set[tuple[Place, str]] = set()
    for start in kept:
        for channel in deltas[start[0]]:
            stored = checkpoints[start]
            while channel not in (shape := shape_of(log, stored, serde))["channel_values"]:
                place = (stored.space, stored.parent or b"")
                unwritten = channel not in written and channel not in shape["channel_versions"]
                if unwritten or place not in checkpoints or (place, channel) in needed:
                    break
                needed.add((place, channel))
                stored = checkpoints[place]
    return {place for place, _ in needed}


def _remove(
    log: ThreadLog,
    rows: list[Row],
    checkpoints: dict[Place, StoredCheckpoint],
    keep: set[Place],
    entries: list[Row],
    serde: SerializerProtocol,
) -> None:
    """Rewrite a thread without these journal rows, the checkpoints that are not kept, and what only those needed."""
    # Writes whose checkpoint has not arrived yet belong to a run in progress, and stay.
    gone = checkpoints.keys() - keep
    doomed = {*entries, *(row for row in rows if row[:2] in gone)}
    parts = [row for row in rows if row.kind == TRANSCRIPT]
    doomed.update(transcripts.unneeded(log, parts, [checkpoints[place] for place in keep], serde))
    if doomed:
        log.rewrite([row for row in rows if row not in doomed])
