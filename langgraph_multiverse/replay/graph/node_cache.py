"""The node cache as a replay sees it: what the base run found there, and nothing else."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from langgraph.cache.base import BaseCache, FullKey, Namespace

from langgraph_multiverse.capture.recorder import Recorder
from langgraph_multiverse.capture.recording_cache import lookups_in, name_of, note_lookups
from langgraph_multiverse.journal.entries import Kept
from langgraph_multiverse.replay.state.replay import ReplayState


class ReplayedCache(BaseCache[Any]):
    """Gives the base run's cache hits again, in order. Any other would go round the record and the interventions."""

    def __init__(self, replay: ReplayState, recorder: Callable[[], Recorder]) -> None:
        super().__init__()
        self.replay = replay
        self.recorder = recorder
        self.answers: defaultdict[str, deque[Kept | None]] = defaultdict(deque)
        made = sum(1 for _ in lookups_in(replay.tree.entries))
        for name, writes in list(lookups_in(replay.base_run.tree.entries))[made:]:
            self.answers[name].append(writes)

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        found = {}
        with self.replay.lock:
            for key in keys:
                if (answers := self.answers[name_of(key)]) and (writes := answers.popleft()) is not None:
                    found[key] = [tuple(write) for write in writes.thaw()]
        note_lookups(self.recorder(), keys, found)
        return found

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        return self.get(keys)

    def set(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        """A replay leaves the real cache as it is."""

    async def aset(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        """Likewise."""

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Likewise."""

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        """Likewise."""
