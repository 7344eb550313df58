"""A node whose result is cached does not run and fires no callback, so `mv.graph` records the cache's answers."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from uuid import UUID

from langgraph.cache.base import BaseCache, FullKey, Namespace

from langgraph_multiverse.capture.frames import FRAMES
from langgraph_multiverse.capture.recorder import Recorder
from langgraph_multiverse.journal.entries import Draw, Entry, Kept

_KIND = "cache"


class RecordingCache(BaseCache[Any]):
    """The graph's cache of node results, wrapped for one turn so that each look-up is recorded."""

    def __init__(self, inner: BaseCache[Any], run_id: UUID) -> None:
        super().__init__(serde=inner.serde)
        self.inner = inner
        self.run_id = run_id

    def get(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        return self._noted(keys, self.inner.get(keys))

    async def aget(self, keys: Sequence[FullKey]) -> dict[FullKey, Any]:
        return self._noted(keys, await self.inner.aget(keys))

    def set(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        self.inner.set(pairs)

    async def aset(self, pairs: Mapping[FullKey, tuple[Any, int | None]]) -> None:
        await self.inner.aset(pairs)

    def clear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        self.inner.clear(namespaces)

    async def aclear(self, namespaces: Sequence[Namespace] | None = None) -> None:
        await self.inner.aclear(namespaces)

    def _noted(self, keys: Sequence[FullKey], found: dict[FullKey, Any]) -> dict[FullKey, Any]:
        if frame := FRAMES.get(self.run_id):
            try:
                note_lookups(frame.recorder, keys, found)
            except Exception as error:
                frame.recorder.note_gap("a cached result", error)
        return found


def name_of(key: FullKey) -> str:
    """A cache key's name on record: the node and the hash of its input.

    The rest of the namespace says where its code was imported from.
    """
    namespace, input_hash = key
    return f"{namespace[-1]} {input_hash}"


def note_lookups(recorder: Recorder, keys: Sequence[FullKey], found: Mapping[FullKey, Any]) -> None:
    """Record for each key the writes that the cache had, or that it had none."""
    for key in keys:
        writes = recorder.sink.freeze([list(write) for write in found[key]]) if key in found else None
        recorder.emit(Draw(recorder.turn, -1, _KIND, [name_of(key), writes]))


def lookups_in(entries: Iterable[Entry]) -> Iterator[tuple[str, Kept | None]]:
    """Each key that was looked up, with the writes that it found."""
    return (tuple(entry.value) for entry in entries if type(entry) is Draw and entry.kind == _KIND)
