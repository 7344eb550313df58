"""Where a recorder's entries go: to the store's journal, or to memory for a rollout."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from langchain_core.messages import BaseMessage
from langgraph.types import Command

from langgraph_multiverse.capture.entries import Entry, Kept, encode
from langgraph_multiverse.store import Store

_IMMUTABLE = frozenset({str, int, float, bool, bytes, type(None)})


class Sink(Protocol):
    def freeze(self, value: Any) -> Kept: ...

    def extend(self, kept: Any, items: Sequence[Any]) -> Kept: ...

    def append(self, entry: Entry) -> None: ...


class JournalSink:
    def __init__(self, store: Store, thread_id: str) -> None:
        self.store = store
        self.thread_id = thread_id
        self.run_id: str | None = None

    def freeze(self, value: Any) -> Kept:
        return self.store.freeze(value)

    def extend(self, kept: Any, items: Sequence[Any]) -> Kept:
        return self.store.extend(kept, list(items))

    def append(self, entry: Entry) -> None:
        self.store.append(self.thread_id, encode(entry), run_id=self.run_id)


class AdoptingSink(JournalSink):
    """A journal that is also given values kept elsewhere: in memory, by a rollout that is being stored."""

    def append(self, entry: Entry) -> None:
        self.store.append(self.thread_id, self._adopt(encode(entry)), run_id=self.run_id)

    def _adopt(self, data: Any) -> Any:
        if isinstance(data, Held):
            return self.freeze(data.thaw())
        if isinstance(data, list | tuple):
            return [self._adopt(item) for item in data]
        return {key: self._adopt(item) for key, item in data.items()} if isinstance(data, dict) else data


class Held:
    """A value kept as a private copy, which is far cheaper than serialising it."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def thaw(self, start: int = 0) -> Any:
        return clone(self.value[start:] if start else self.value)


class MemorySink:
    def freeze(self, value: Any) -> Kept:
        return Held(clone(value))

    def extend(self, kept: Any, items: Sequence[Any]) -> Kept:
        return Held(kept.value + clone(list(items)))

    def append(self, entry: Entry) -> None:
        """A replay's tape holds its entries already."""


def clone(value: Any) -> Any:
    """A deep copy, with short cuts for what states mostly hold."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: clone(item) for key, item in value.items()}
    if kind is list:
        return [clone(item) for item in value]
    if kind is Command:
        return dataclasses.replace(value, update=clone(value.update), goto=clone(value.goto))
    if isinstance(value, BaseMessage):
        duplicate = copy.copy(value)
        fields = duplicate.__dict__
        for name, item in fields.items():
            if type(item) not in _IMMUTABLE:
                fields[name] = clone(item)
        return duplicate
    return copy.deepcopy(value)
