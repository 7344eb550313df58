"""Where a recorder's entries go: to the store's journal, or to memory for a rollout."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

from langchain_core.messages.base import TextAccessor
from langgraph.types import Command

from langgraph_multiverse.journal.entries import Entry, Kept, encode
from langgraph_multiverse.store import Store
from langgraph_multiverse.store.codec.nodes import MESSAGE_CLASSES
from langgraph_multiverse.store.codec.thawing import build_message

_IMMUTABLE = frozenset({str, TextAccessor, int, float, bool, bytes, type(None)})


class Sink(Protocol):
    """Takes a recorder's entries, and keeps snapshots of their values."""

    def freeze(self, value: object) -> Kept:
        """A snapshot of a value as it is now."""

    def extend(self, kept: object, items: Sequence[Any]) -> Kept:
        """A snapshot of a list that this sink has kept, with more items."""

    def append(self, entry: Entry) -> None:
        """Take the next entry."""


class JournalSink:
    """Writes to a thread's journal in the store."""

    def __init__(self, store: Store, thread_id: str) -> None:
        self.store = store
        self.thread_id = thread_id
        self.run_id: str | None = None

    def freeze(self, value: object) -> Kept:
        return self.store.freeze(value)

    def extend(self, kept: Any, items: Sequence[Any]) -> Kept:
        return self.store.extend(kept, list(items))

    def append(self, entry: Entry) -> None:
        self.store.append(self.thread_id, encode(entry), run_id=self.run_id)


class AdoptingSink(JournalSink):
    """A journal that is also given values kept elsewhere: in memory, by a rollout that is being stored."""

    def append(self, entry: Entry) -> None:
        self.store.append(self.thread_id, self._adopt(encode(entry)), run_id=self.run_id)

    def _adopt(self, data: object) -> Any:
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
    """Keeps values as copies in memory, and stores nothing."""

    def freeze(self, value: object) -> Kept:
        return Held(clone(value))

    def extend(self, kept: Any, items: Sequence[Any]) -> Kept:
        return Held(kept.value + clone(list(items)))

    def append(self, entry: Entry) -> None:
        """A replay's tree holds its entries already."""


def clone(value: Any) -> Any:
    """A deep copy, with short cuts for what states mostly hold."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: clone(item) for key, item in value.items()} if value else {}
    if kind is list:
        return [clone(item) for item in value] if value else []
    if kind in MESSAGE_CLASSES and not value.__pydantic_extra__:
        fields = {name: item if type(item) in _IMMUTABLE else clone(item) for name, item in value.__dict__.items()}
        return build_message(kind, fields, value.__pydantic_fields_set__)
    if kind is Command:
        return dataclasses.replace(value, update=clone(value.update), goto=clone(value.goto))
    return copy.deepcopy(value)
