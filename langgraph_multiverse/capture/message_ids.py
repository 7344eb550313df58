"""Giving a replay's messages the ids that they had in the base run.

Reducers give random ids to messages that have none. Recorded results, later turns and targets all refer to those
ids, so a replay hands each message its old one before a reducer can pick another.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage
from langgraph.types import Command, Overwrite

from langgraph_multiverse.capture.entries import CallEntry, StepEnd, TurnStart
from langgraph_multiverse.capture.requests import request_messages
from langgraph_multiverse.capture.tape import Feed, Tape, TapeStep
from langgraph_multiverse.hashing import as_message, digest


def map_updates(update: Any, change: Callable[[str, Any], Any]) -> Any:
    """A node's result with `change(field, value)` applied to each write. It is the same object if none changed."""
    if isinstance(update, Command):
        changed = map_updates(update.update, change)
        return update if changed is update.update else dataclasses.replace(update, update=changed)
    if isinstance(update, dict):
        fields = {name: change(name, value) for name, value in update.items()}
        return update if all(fields[name] is update[name] for name in update) else fields
    if isinstance(update, list | tuple) and any(isinstance(item, Command) for item in update):
        return _map_items(update, lambda item: map_updates(item, change))
    if hasattr(update, "model_fields_set") and not isinstance(update, BaseMessage):
        given = dict(update)
        changed = map_updates(given, change)
        return update if changed is given else update.model_copy(update=changed)
    return update if update is None else change("__root__", update)


def map_messages(value: Any, change: Callable[[BaseMessage], BaseMessage], *, loose: bool) -> Any:
    """One write with its messages changed. `loose` takes a bare string for a user's message."""
    if isinstance(value, Overwrite):
        changed = map_messages(value.value, change, loose=loose)
        return value if changed is value.value else Overwrite(changed)
    if isinstance(value, list) and (loose or as_message(value) is None):
        return _map_items(value, lambda item: map_messages(item, change, loose=loose and not isinstance(item, list)))
    message = as_message(("user", value) if loose and isinstance(value, str) else value)
    if message is None or isinstance(message, RemoveMessage):
        return value
    changed = change(message)
    return value if changed is message else changed


def _map_items(items: Any, change: Callable[[Any], Any]) -> Any:
    changed = [change(item) for item in items]
    return items if all(new is old for new, old in zip(changed, items, strict=True)) else changed


def messages_in(value: Any) -> Iterator[BaseMessage]:
    if isinstance(value, BaseMessage):
        yield value
    elif isinstance(value, Command):
        yield from messages_in(value.update)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                yield from messages_in(item)


class KnownIds:
    """The ids that reducers gave in a run, by message content, in the order in which they appeared."""

    def __init__(self, tape: Tape, final: Any, state_before: Callable[[Feed | TapeStep], Any]) -> None:
        self.fields = {"messages"}
        self.by_content: dict[str, list[str]] = {}
        self._seen: set[str] = set()
        feeds = {feed.start.turn: feed for feed in tape.feeds}
        for entry in tape.entries:
            if type(entry) is CallEntry and entry.kind == "model":
                self._learn(request_messages(entry, only_new=True))
                continue
            kept = entry.input if type(entry) is TurnStart else entry.update if type(entry) is StepEnd else None
            written = list(messages_in(kept.thaw())) if kept else []
            if any(isinstance(message, RemoveMessage) for message in written):
                writer = tape.step_of(entry.turn, entry.id) if type(entry) is StepEnd else feeds[entry.turn]
                self._learn_state(state_before(writer))
            # One that is first written with an id brings it along in a replay too.
            self._seen.update(m.id for m in written if m.id and getattr(m, "type", "") == "ai")
            self._learn(written if len(written) > 1 else ())
        self._learn_state(final)

    def _learn_state(self, state: Any) -> None:
        for name, value in state.items() if isinstance(state, dict) else [("__root__", state)]:
            if isinstance(value, list) and value and all(isinstance(m, BaseMessage) and m.id for m in value):
                self.fields.add(name)
                self._learn(value)

    def _learn(self, messages: Iterable[BaseMessage]) -> None:
        for message in messages:
            if message.id and message.id not in self._seen and not isinstance(message, RemoveMessage):
                self._seen.add(message.id)
                self.by_content.setdefault(digest(message), []).append(message.id)


class IdDealer:
    """Deals a run's known ids out to one replay, each once."""

    def __init__(self, known: KnownIds, taken: Iterable[str] = ()) -> None:
        self.known = known
        self.taken = set(taken)
        self.is_dealing = bool(known.by_content)
        self.next: dict[str, int] = {}

    def stop(self) -> None:
        """From here on messages are new, whatever their content."""
        self.is_dealing = False

    def deal(self, update: Any) -> Any:
        if not self.is_dealing:
            return update
        return map_updates(
            update,
            lambda name, value: map_messages(value, self._with_id, loose=True) if name in self.known.fields else value,
        )

    def _with_id(self, message: BaseMessage) -> BaseMessage:
        if message.id:
            self.taken.add(message.id)
            return message
        content = digest(message)
        ids = self.known.by_content.get(content, ())
        for position in range(self.next.get(content, 0), len(ids)):
            if ids[position] not in self.taken:
                self.next[content] = position + 1
                self.taken.add(ids[position])
                return message.model_copy(update={"id": ids[position]})
        return message
