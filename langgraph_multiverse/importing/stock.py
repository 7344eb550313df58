"""The threads of a stock SQLite or PostgreSQL saver, by its location. It is opened for reading only."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from langgraph_multiverse.errors import NotFoundError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.importing.checkpoints import Checkpoints
from langgraph_multiverse.importing.source import Source, SourceRecord
from langgraph_multiverse.journal.state import address
from langgraph_multiverse.migrate import Location
from langgraph_multiverse.store import stock
from langgraph_multiverse.store.db.database import Database
from langgraph_multiverse.store.shared import connect


class StockThread(Source):
    """One thread, read with the serializer of the graph that it is imported to."""

    def __init__(self, location: Location, thread_id: str) -> None:
        self._location, self._thread_id = location, thread_id

    def read(self, history: History) -> SourceRecord:
        with _opened(self._location) as database:
            pages = stock.StockDatabase(database, history.saver.serde).pages(self._thread_id)
            found = [saved for page in pages for saved in page]
            if not found:
                raise NotFoundError(f"There is no thread {self._thread_id!r} in {database.location}.")
        return Checkpoints(_ReadThread(self._thread_id, found), self._thread_id).read(history)


def stock_thread_ids(location: Location) -> list[str]:
    """The ids of all threads in a stock saver's database."""
    with _opened(location) as database:
        return database.read(stock.thread_ids)


def _opened(location: Location) -> closing[Database]:
    """A stock saver's database, for reading only. It raises if the tables are not there."""
    database = connect(location, "ro")
    if not database.read(lambda session: "checkpoint_ns" in session.columns("checkpoints")):
        database.close()
        raise NotFoundError(f"{database.location} has no tables of LangGraph's SqliteSaver or PostgresSaver.")
    return closing(database)


class _ReadThread(BaseCheckpointSaver[Any]):
    """Checkpoints that have been read already, as a saver that a graph can take its state from."""

    def __init__(self, thread_id: str, found: list[stock.StockCheckpoint]) -> None:
        super().__init__()
        self._saved: dict[tuple[str, str | None], CheckpointTuple] = {}
        for ns, parent_id, checkpoint, metadata, writes in found:
            parent = address(thread_id, parent_id, ns) if parent_id else None
            pending = [(write.task_id, write.channel, write.value) for write in writes]
            saved = CheckpointTuple(address(thread_id, checkpoint["id"], ns), checkpoint, metadata, parent, pending)  # type: ignore[arg-type]
            self._saved[ns, checkpoint["id"]] = self._saved[ns, None] = saved

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        place = config["configurable"]
        return self._saved.get((place.get("checkpoint_ns", ""), place.get("checkpoint_id")))

    def list(self, config: RunnableConfig | None, **options: Any) -> Iterator[CheckpointTuple]:
        return (saved for (_, id), saved in reversed(self._saved.items()) if id)
