"""Content-addressed storage on SQLite and PostgreSQL."""

from langgraph_multiverse.store.codec.inert import InertSerializer
from langgraph_multiverse.store.codec.thawing import Frozen
from langgraph_multiverse.store.shared import Watcher
from langgraph_multiverse.store.store import Store
from langgraph_multiverse.store.tables.checkpoints import CheckpointHeader
from langgraph_multiverse.store.tables.threads import ThreadInfo
from langgraph_multiverse.store.verification import Verification

__all__ = ["CheckpointHeader", "Frozen", "InertSerializer", "Store", "ThreadInfo", "Verification", "Watcher"]
