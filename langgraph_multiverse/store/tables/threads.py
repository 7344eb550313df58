"""Listing threads."""

from datetime import datetime
from typing import NamedTuple

from langgraph_multiverse.store.codec.ids import moment, pack_name, unpack_name
from langgraph_multiverse.store.db.database import Session


class ThreadInfo(NamedTuple):
    """A thread's id, owner and times."""

    thread_id: str
    owner: str | None
    created: datetime
    updated: datetime


class Selection(NamedTuple):
    """Which threads to list or count."""

    owner: str | None = None
    roots_only: bool = False
    thread_id: str | None = None

    def page(self, session: Session, limit: int | None, offset: int) -> list[ThreadInfo]:
        """Some of the threads, the most recently written first."""
        where, parameters = self._where()
        rows = session.query(
            f"SELECT name, owner, created, updated FROM multiverse_threads WHERE {where}"
            " ORDER BY updated DESC, id DESC LIMIT ? OFFSET ?",
            (*parameters, 2**61 if limit is None else max(limit, 0), min(max(offset, 0), 2**61)),
        )
        return [
            ThreadInfo(unpack_name(name), None if owner is None else unpack_name(owner), *map(moment, times))
            for name, owner, *times in rows
        ]

    def count(self, session: Session) -> int:
        where, parameters = self._where()
        return int(session.query(f"SELECT count(*) FROM multiverse_threads WHERE {where}", parameters)[0][0])

    def _where(self) -> tuple[str, list[bytes]]:
        tests = {}
        if self.thread_id is not None:
            tests["name = ?"] = pack_name(self.thread_id)
        if self.owner is not None:
            tests["owner = ?"] = pack_name(self.owner)
        return " AND ".join(["owner IS NULL" if self.roots_only else "TRUE", *tests]), list(tests.values())
