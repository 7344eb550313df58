"""Putting checkpoints and writes into a thread, unless they belong to a run whose thread was deleted.

A deleted thread's id can be used again. A write is late if it builds on a checkpoint that went with the old
thread, or on one that was itself late.
"""

from collections.abc import Callable

from langgraph_multiverse.store.codec.nodes import Node
from langgraph_multiverse.store.committing import LockedThread, PendingWrite, Save, logger
from langgraph_multiverse.store.db.database import Session
from langgraph_multiverse.store.store import Store
from langgraph_multiverse.store.tables.checkpoints import Place
from langgraph_multiverse.store.tables.log import CHECKPOINT, JOURNAL, WRITES, ThreadLog


def put_checkpoint(
    store: Store, name: str, place: Place, record: Node, basis: Place | None, also: Callable[[ThreadLog], None]
) -> Save[bool]:
    """Store a checkpoint unless it is late, and say whether it was stored.

    `also` adds what must be in the same transaction.
    `basis` is the checkpoint's parent or, for the first of a subgraph, the root graph's checkpoint.
    """
    shared = store.shared

    def change(locked: LockedThread) -> bool:
        if locked.horizon is not None and basis is not None:
            deleted = basis[1] <= locked.horizon or shared.dropped.get((name, basis))
            if deleted and not (locked.log and locked.log.has(*basis)):
                return False
        log = locked.create(revive=True)
        assert log is not None
        also(log)
        log.add(CHECKPOINT, *place, record)
        return True

    if (yield PendingWrite(name, change)):
        for early in shared.early_writes.get((name, place)) or ():
            yield from put_writes(store, name, place, early)
        return True
    shared.dropped.put((name, place), True, 0)
    if name not in shared.restarted:
        shared.forget(name)
    logger.warning("Thread %r was deleted while it ran, so its checkpoint was not saved.", name)
    return False


def put_writes(store: Store, name: str, place: Place, record: Node) -> Save[None]:
    """Store a task's writes to a checkpoint, unless they are late."""
    shared = store.shared

    def change(locked: LockedThread) -> bool:
        log = locked.create(revive=False)
        if log is None or (log.horizon is not None and not log.has(*place)):
            # Either late, or ahead of its checkpoint, which will then take it along.
            with shared.lock:
                early = [*(shared.early_writes.get((name, place)) or ()), record]
                shared.early_writes.put((name, place), early, len(record.data))
            # The checkpoint may have been committed between those two looks.
            if (log := locked.look_again()) is None or not log.has(*place):
                return False
        log.add(WRITES, *place, record)
        return True

    yield PendingWrite(name, change)


def copy_thread(store: Store, source: str, target: str) -> None:
    """Add one thread's rows to another. Large blobs are shared."""

    def copy(session: Session) -> None:
        if source == target or (old := ThreadLog.find(session, store.codec, source, lock=True)) is None:
            return
        new = store.open(session, target, revive=True)
        assert new is not None
        # Two journals cannot be joined, and a repeated copy must not double one.
        rows = [row for row in old.rows() if row.kind != JOURNAL or not new.journal_sum]
        present = {(*row[:2], record.data) for row, record in new.records(new.rows())}
        for row, record in old.records(rows):
            if (*row[:2], record.data) not in present:
                new.add(row.kind, row.space, row.item, record)
        for (run,) in session.query("SELECT run FROM multiverse_runs WHERE thread = ?", (old.id,)):
            new.note_run(run)
        new.save()

    store.flush(source)
    store.shared.database.write(copy)
