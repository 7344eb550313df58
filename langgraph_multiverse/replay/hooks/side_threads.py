"""A graph that a node runs under a thread id of its own brings its own checkpointer and store.

A replay must not write to either, and must find that thread as the base run found it.
"""

import asyncio
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.cache.base import BaseCache
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel
from langgraph.store.base import BaseStore

from langgraph_multiverse.capture.recording_store import RecordingStore
from langgraph_multiverse.journal.state import address, self_contained_values
from langgraph_multiverse.replay.calls.memory_store import OverlayStore
from langgraph_multiverse.replay.state.scopes import guarded_scope
from langgraph_multiverse.replay.state.step import StepReplay
from langgraph_multiverse.store.shared import REPLAY_KEY


class SideSaver(InMemorySaver):
    """Begins each thread as the real saver had it at `moment`, and keeps what follows in memory."""

    def __init__(self, real: BaseCheckpointSaver[Any]) -> None:
        super().__init__(serde=real.serde)
        self.real = real
        self.moment = 0.0
        self.specs: Mapping[str, Any] = {}
        self.seeded: set[str] = set()

    def read_as_of(self, moment: float, specs: Mapping[str, Any]) -> None:
        """Set the time, and the graph's channels, with which the next thread is copied from the real saver."""
        self.moment, self.specs = moment, specs

    def with_allowlist(self, extra_allowlist: Collection[tuple[str, ...]]) -> "SideSaver":
        return self

    def get_next_version(self, current: object, channel: None) -> Any:
        return self.real.get_next_version(current, channel)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        if (thread_id := config["configurable"]["thread_id"]) not in self.seeded:
            self.seeded.add(thread_id)
            self._seed(thread_id)
        return super().get_tuple(config)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await asyncio.to_thread(self.get_tuple, config)

    def _seed(self, thread_id: str) -> None:
        history = list(self.real.list(address(thread_id)))
        earlier = (each for each in history if datetime.fromisoformat(each.checkpoint["ts"]).timestamp() < self.moment)
        if saved := next(earlier, None):
            values = self_contained_values(self.real, saved, self.specs)
            checkpoint: Any = {**saved.checkpoint, "channel_values": values}
            self.put(address(thread_id), checkpoint, saved.metadata, checkpoint["channel_versions"])


def own_resources(
    graph: Pregel[Any],
    config: RunnableConfig,
    saver: BaseCheckpointSaver[Any] | None,
    store: BaseStore | None,
    cache: BaseCache[Any] | None,
) -> tuple[Any, Any, Any]:
    """The checkpointer, store and cache for a graph that inherits none."""
    scope = guarded_scope()
    if scope is None or scope.running is None or REPLAY_KEY in config.get("configurable", {}):
        return saver, store, cache
    return saver and _side_saver(scope.running, graph, saver), store and _side_store(scope.running, store), None


def _side_saver(running: StepReplay, graph: Pregel[Any], real: BaseCheckpointSaver[Any]) -> SideSaver:
    """The replay's stand-in for a graph's own checkpointer, as of when the real run came to this step."""
    replay = running.replay
    original = replay.base_run.with_bases()[-1].tree
    step = original.by_address.get(running.step.address)
    saver = replay.stand_in_for(graph.checkpointer, lambda: SideSaver(real))
    assert isinstance(saver, SideSaver)
    saver.read_as_of((step or replay.invocation.recorded or original.turns[-1]).start.time, graph.channels)
    return saver


def _side_store(running: StepReplay, store: BaseStore) -> BaseStore:
    real = store.inner if isinstance(store, RecordingStore) else store
    overlay = OverlayStore.standing_in_for(real, running.replay)
    # The real one leads to the overlay too, without being recorded.
    return real if overlay.is_recorded and real is store else overlay
