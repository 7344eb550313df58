"""All that a saver has in common with its allow-list clones: the database, caches, buffers and watchers."""

import asyncio
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias
from weakref import WeakValueDictionary

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.serde.base import CipherProtocol

from langgraph_multiverse import os_fork
from langgraph_multiverse.compat.checkpoints import is_graph_run
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.store.cache import Cache
from langgraph_multiverse.store.codec.freezing import FreezerCaches
from langgraph_multiverse.store.codec.nodes import Node
from langgraph_multiverse.store.codec.untrusted import Schemas
from langgraph_multiverse.store.db.database import Database, T, is_postgres
from langgraph_multiverse.store.db.group_commit import Backlog, CommitQueue
from langgraph_multiverse.store.db.schema import open_schema
from langgraph_multiverse.store.db.sqlite import Mode, Sqlite
from langgraph_multiverse.store.tables.blobs import Blobs
from langgraph_multiverse.store.tables.index import Addition
from langgraph_multiverse.store.tables.journal import Buffer
from langgraph_multiverse.store.tables.log import ThreadRow

if TYPE_CHECKING:
    from psycopg_pool import AsyncConnectionPool, ConnectionPool

DatabaseLocation: TypeAlias = "str | os.PathLike[str] | ConnectionPool[Any] | AsyncConnectionPool[Any]"

logger = logging.getLogger("langgraph_multiverse")

CACHE_BYTES = 12 * 2**20  # Of each generation of each of the two caches.
WORKERS = 8
"""One for each of PostgreSQL's connections."""
REPLAY_KEY = "__multiverse_replay"
"""In the `configurable` of a graph that a replay runs."""
_NO_HANDLER = (
    "Thread %r is running on a MultiverseSaver without its callback handler, so its checkpoints are kept but it cannot "
    "be replayed. Invoke Multiverse(graph).graph, or add MultiverseCallbackHandler(saver) to the config's callbacks. "
    "This is said once."
)


class Watcher(Protocol):
    """Is told when a thread's checkpoint is loaded or saved. A recorder is one."""

    def loaded(self, config: RunnableConfig, checkpoint_id: str | None, /) -> None:
        """The root graph's checkpoint was read with this config. The id is None for a thread that has none."""

    def saved(self, checkpoint_id: str, /) -> None:
        """A checkpoint of the root graph was stored."""


class SharedState:
    """The database, caches and buffers that a saver and its clones have in common."""

    def __init__(
        self,
        location: DatabaseLocation,
        cipher: CipherProtocol | None,
        *,
        create: bool,
        migrating: bool = False,
    ) -> None:
        self.database = connect(location, "rwc" if create else "rw")
        try:
            self.sealer = open_schema(self.database, cipher, create=create, migrating=migrating)
        except BaseException:
            self.database.close()
            raise
        self.cipher = cipher
        self.schemas = Schemas()
        self.seen = FreezerCaches(Cache(CACHE_BYTES), Cache(CACHE_BYTES))
        self.blobs = Blobs(self.sealer, self.seen.blobs)
        self.thread_rows: Cache[ThreadRow | None] = Cache(2**20)  # Each thread's own row, as we last saw it.
        self.lock = threading.Lock()  # Guards the next four.
        self.buffers: dict[str, Buffer] = {}
        self.unindexed: dict[str, list[Addition]] = {}
        self.queues: WeakValueDictionary[str, CommitQueue[Any, bool]] = WeakValueDictionary()
        """The writers of each thread that is being written now."""
        self.watchers: dict[str, tuple[Watcher, ...]] = {}
        # The next four tell a new run on a deleted thread's id from the old run's late writes.
        self.unloaded: set[str] = set()
        """Threads with a turn that has not read its checkpoint yet."""
        self.restarted: set[str] = set()
        """Threads whose turn found no checkpoint, and so may bring a deleted id back into use."""
        self.dropped: Cache[bool] = Cache(2**20)
        """Checkpoints that were late, so that those built on them are too."""
        self.early_writes: Cache[list[Node]] = Cache(2**16)
        """Writes whose checkpoint has not come. They are stored if it does."""
        self._has_warned = False
        self.has_marked_format = False
        self._workers = ThreadPoolExecutor(WORKERS, "multiverse")
        self.backlog: Backlog[Any] = Backlog(self.in_background)
        os_fork.watch(self)

    async def offload(self, function: Callable[..., T], *arguments: Any) -> T:
        """Run a blocking function on our own workers: the loop's may all be busy with nodes that wait for us."""
        if self.database.closed:  # The threads are gone, and the function says what is wrong.
            return function(*arguments)
        return await asyncio.get_running_loop().run_in_executor(self._workers, function, *arguments)

    def in_background(self, function: Callable[[], None]) -> None:
        """Start a function on one of those threads, or run it here if they are gone."""
        try:
            self._workers.submit(function)
        except RuntimeError:
            function()

    def before_fork(self) -> None:
        pass

    def after_fork(self, *, in_child: bool) -> None:
        """What waits to be written is the parent's to write, and so are the turns that are about to start."""
        if in_child:
            self.lock, self.buffers, self.queues = threading.Lock(), {}, WeakValueDictionary()
            self._workers, self.unindexed = ThreadPoolExecutor(WORKERS, "multiverse"), {}
            self.backlog = Backlog(self.in_background)
            while self.unloaded:
                self.watchers.pop(self.unloaded.pop(), None)

    def loaded(self, name: str, config: RunnableConfig, checkpoint_id: str | None) -> None:
        """Tell a thread's watchers that its checkpoint was read. If a turn starts with none, warn, once."""
        if name in self.unloaded:
            self.unloaded.discard(name)
            if checkpoint_id is None:
                self.restarted.add(name)
        # LangGraph tells callbacks no id that is false, such as 0. Their watchers wait under the empty one.
        unnamed = self.watchers.get("", ()) if name and not config["configurable"]["thread_id"] else ()
        for watcher in (watchers := self.watchers.get(name, unnamed)):
            watcher.loaded(config, checkpoint_id)
        if not watchers and not self._has_warned and _is_unrecorded_turn(config):
            self._has_warned = True
            logger.warning(_NO_HANDLER, name)

    def forget(self, name: str) -> None:
        """Drop what is waiting to be written to a thread that is being deleted."""
        with self.lock:
            self.buffers.pop(name, None)
            self.unindexed.pop(name, None)
            self.restarted.discard(name)
        self.thread_rows.put(name, None, 0)

    def close(self) -> None:
        """Close the connections and let the workers end."""
        self.database.close()
        self.database.leases.close()
        self._workers.shutdown(wait=False)


def _is_unrecorded_turn(config: RunnableConfig) -> bool:
    """Whether a read that no recorder watches starts a turn of its own.

    A replay records itself, and a graph that a node runs is part of that node's turn.
    """
    is_nested = "langgraph_node" in config.get("metadata", {})
    return is_graph_run(config) and REPLAY_KEY not in config["configurable"] and not is_nested


def connect(location: DatabaseLocation, mode: Mode) -> Database:
    """Open the database at a location, whichever kind it is. `mode` applies to SQLite."""
    os_fork.watch(database := _database(location, mode))
    return database


def _database(location: Any, mode: Mode) -> Database:
    is_pool = any(kind.__module__.startswith("psycopg_pool") for kind in type(location).__mro__)
    if not isinstance(location, str | os.PathLike) and not is_pool:
        raise UsageError(
            f"MultiverseSaver cannot use a {type(location).__name__}. Give the path of a SQLite file, ':memory:', "
            "a postgresql:// URL, a 'host=... dbname=...' string, or a psycopg pool."
        )
    if not is_pool and not is_postgres(location):
        return Sqlite(location, mode)
    try:
        from langgraph_multiverse.store.db.postgres import Postgres
    except ImportError as error:
        raise UsageError("PostgreSQL needs an extra: pip install 'langgraph-multiverse[postgres]'") from error
    return Postgres.on_pool(location) if is_pool else Postgres(str(location))
