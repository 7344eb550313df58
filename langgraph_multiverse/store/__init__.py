"""Content-addressed storage on SQLite and PostgreSQL. `docs/storage-format.md` describes what is on the disk.

Start at `store.Store`, through which the saver and all else use a database. A value goes down three layers:
- `codec/` cuts it into blobs, each known by a hash of its content, and builds it again.
- `tables/` turns blobs and records into a thread's rows, within one transaction.
- `db/` runs that transaction on SQLite or PostgreSQL.

Beside `Store`:
- `shared` is what a saver has in common with its clones, and `cache` the cache that it uses throughout.
- `writing`, `listing`, `removal` and `verification` are the saver's operations. `committing` groups its writes.
- `transfer` moves whole threads between stores, and `transfer_checks` checks those that come from a file.
- `stock` reads the tables of LangGraph's own savers.
"""

from langgraph_multiverse.store.codec.inert import InertSerializer
from langgraph_multiverse.store.codec.thawing import Frozen
from langgraph_multiverse.store.shared import Watcher
from langgraph_multiverse.store.store import Store
from langgraph_multiverse.store.tables.checkpoints import CheckpointHeader
from langgraph_multiverse.store.tables.threads import ThreadInfo
from langgraph_multiverse.store.verification import Verification

__all__ = ["CheckpointHeader", "Frozen", "InertSerializer", "Store", "ThreadInfo", "Verification", "Watcher"]
