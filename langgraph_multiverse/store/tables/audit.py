"""The audit trail: who did what, as one hash chain that is only ever added to."""

import getpass
import os
from datetime import UTC, datetime
from typing import Any

from langgraph_multiverse.store.codec.nodes import pack, unpack
from langgraph_multiverse.store.codec.sealing import Sealer, damaged
from langgraph_multiverse.store.db.database import Session
from langgraph_multiverse.store.db.schema import set_meta

_HASH_BYTES = 16
"""As in a step's hash."""
_HEAD = "SELECT value FROM multiverse_meta WHERE name = 'audit'"


def entry(action: str, thread_id: str | None, details: dict[str, Any]) -> dict[str, Any]:
    """An entry that says what this process's user has just done."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError, ImportError):  # A container's user often has no name, and Windows has no `pwd`.
        user = str(os.getuid()) if hasattr(os, "getuid") else "unknown"
    time = datetime.now(UTC).isoformat()
    return {"time": time, "user": user, "action": action, "thread_id": thread_id, "details": details}


def add(session: Session, sealer: Sealer, new: dict[str, Any], tried: list[tuple[int, bytes]]) -> None:
    """Add an entry to the end of the chain.

    `tried` carries over between attempts, since a connection can drop after a commit that succeeded.
    """
    ((previous,),) = session.query(_HEAD + session.dialect["locked"])
    if any(session.query("SELECT 1 FROM multiverse_audit WHERE seq = ? AND data = ?", row) for row in tried):
        return
    data = pack({**new, "previous": previous.hex() or None})
    digest = sealer.digest(data, _HASH_BYTES)
    ((seq,),) = session.query("SELECT coalesce(max(seq), 0) + 1 FROM multiverse_audit")
    tried.append((seq, stored := sealer.seal(data) + digest))
    session.insert("multiverse_audit", [(seq, _tag(sealer, new["thread_id"]), stored)])
    set_meta(session, "audit", digest)


def trail(session: Session, sealer: Sealer, thread_id: str | None) -> list[dict[str, Any]]:
    """The entries, each checked. The whole trail is checked as a chain too."""
    where, parameters = ("TRUE", []) if thread_id is None else ("thread = ?", [_tag(sealer, thread_id)])
    entries: list[dict[str, Any]] = []
    previous = None
    for seq, thread, stored in session.query(f"SELECT * FROM multiverse_audit WHERE {where} ORDER BY seq", parameters):
        what = f"Audit entry {seq}"
        if not isinstance(stored, bytes):
            raise damaged(what)
        digest = stored[-_HASH_BYTES:]
        data = sealer.unseal(stored[:-_HASH_BYTES], what)
        if sealer.digest(data, _HASH_BYTES) != digest or _tag(sealer, unpack(data)["thread_id"]) != thread:
            raise damaged(what)
        entries.append({**unpack(data), "hash": digest.hex()})
        if thread_id is None and entries[-1]["previous"] != previous:
            raise damaged("The audit trail", f"has lost an entry before entry {seq}")
        previous = digest.hex()
    if thread_id is None and session.query(_HEAD) != [(bytes.fromhex(previous or ""),)]:
        raise damaged("The audit trail", "has lost its last entry")
    return entries


def _tag(sealer: Sealer, thread_id: str | None) -> bytes:
    """The keyed hash by which a thread's entries are found."""
    return sealer.digest(pack(thread_id))
