"""Giving a replay's messages the ids that they had in the base run.

Messages get random ids, from their constructor or a reducer. Recorded results, later turns and targets all refer to
those ids, so a replay hands each message its old one as it is written.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from functools import partial
from typing import Any

from langchain_core.messages import BaseMessage, RemoveMessage, ToolMessage
from langgraph.types import Command, Overwrite

from langgraph_multiverse.compat.runnables import is_automatic_id
from langgraph_multiverse.journal.entries import CallEntry, Entry, StepEnd, TurnStart
from langgraph_multiverse.journal.merkle import exact_input, exact_update
from langgraph_multiverse.journal.requests import request_messages
from langgraph_multiverse.journal.state import bare
from langgraph_multiverse.journal.tree import RunTree, TreeStep, Turn
from langgraph_multiverse.values.hashing import as_message, digest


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


def map_messages(value: object, change: Callable[[BaseMessage], BaseMessage], *, loose: bool) -> Any:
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
    """The items changed one by one. It is the same object if none changed."""
    changed = [change(item) for item in items]
    return items if all(new is old for new, old in zip(changed, items, strict=True)) else changed


def messages_in(value: object) -> Iterator[BaseMessage]:
    """Every message object inside a value."""
    if isinstance(value, BaseMessage):
        yield value
    elif isinstance(value, Command):
        yield from messages_in(value.update)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            if not isinstance(item, str):
                yield from messages_in(item)


def map_own_result(result: object, change: Callable[[ToolMessage], BaseMessage]) -> Any:
    """A tool's result with its own message changed. A history that it hands on holds older ones before that."""
    own = [message for message in messages_in(result) if isinstance(message, ToolMessage)][-1:]

    def visit(message: BaseMessage) -> BaseMessage:
        return change(own[0]) if own and message is own[0] else message

    if isinstance(result, ToolMessage):
        return visit(result)
    return map_updates(result, lambda _, value: map_messages(value, visit, loose=False)) if own else result


def _written_by(entry: Entry) -> Any:
    """The input or the update that an entry holds, if any."""
    if type(entry) is TurnStart:
        return exact_input(entry)
    return exact_update(entry) if type(entry) is StepEnd else None


def _is_uuid(id: str | None) -> bool:
    return id is not None and len(id) == 36 and id.count("-") == 4


class KnownIds:
    """The ids of a run's messages, by content, in the order in which they appeared.

    The journal often lacks a message's id, because the reducer gave it one after the write was recorded. So ids are
    learnt from wherever they show: in writes, in the state just before a removal, in requests to models, and in the
    final state. `fields` are the state's fields that hold messages.
    """

    def __init__(self, tree: RunTree, final: object, state_before: Callable[[Turn | TreeStep], Any]) -> None:
        self.fields = {"messages"}
        self.by_content: dict[str, list[str]] = {}
        self.all: set[str] = set()
        self._has_read_requests = False
        self._nameless: list[tuple[str, str]] = []
        """The type and content of each message that was written as a string, tuple or mapping."""
        rewritten: list[tuple[BaseMessage, Turn | TreeStep | None]] = []
        turns = {turn.start.turn: turn for turn in tree.turns}
        for entry in tree.entries:
            if type(entry) is CallEntry and entry.response and entry.kind in ("model", "tool", "effect"):
                # These come with the call when it is served, so no other message may be given them.
                self.all.update(m.id for m in messages_in(entry.response.thaw()) if m.id and m.type != "human")
            update = _written_by(entry)
            written = list(messages_in(update))
            self._note_nameless(update)
            if not written:
                continue
            writer = tree.step_of(entry.turn, entry.id) if type(entry) is StepEnd else turns.get(entry.turn)
            if writer and any(isinstance(message, RemoveMessage) for message in written):
                if (state := state_before(writer)) is None:
                    self._learn_requests(tree)
                self._learn_state(state)
            if type(entry) is TurnStart:
                self.all.update(m.id for m in written if m.id and not isinstance(m, RemoveMessage))
            rewritten += ((m, writer) for m in written if m.id not in self.all and _is_uuid(m.id))
            self._learn(written)
        rewritten += ((m, None) for m in messages_in(final) if m.id not in self.all and _is_uuid(m.id))
        self._learn_state(final)
        self._pair_rewritten(rewritten, state_before)

    def _note_nameless(self, update: object) -> None:
        """Note the messages that an update writes as strings, tuples or mappings."""

        def note(message: BaseMessage) -> BaseMessage:
            self._nameless.append((message.type, digest(message)))
            return message

        if isinstance(update, dict) and "messages" in update:
            given = update["messages"]
            for item in given if isinstance(given, list) else [given]:
                if not isinstance(item, BaseMessage):
                    map_messages(item, note, loose=True)

    def _pair_rewritten(
        self,
        rewritten: list[tuple[BaseMessage, Turn | TreeStep | None]],
        state_before: Callable[[Turn | TreeStep], Any],
    ) -> None:
        """Give the id of each rewritten message to the content that it was first written with.

        A message that a node rewrote, as a PII filter does, shows its id only beside its new content.
        """
        first_contents = {content for _, content in self._nameless}
        lost = [(kind, content) for kind, content in self._nameless if content not in self.by_content]
        for message, writer in rewritten:
            if not lost:
                return
            before = state_before(writer) if writer else {}
            replaced = [(old.type, digest(old)) for old in messages_in(before) if old.id == message.id]
            # Where no checkpoint shows what it replaced, that is likeliest the first of its own type.
            guesses = replaced or [each for each in lost if each[0] == message.type] or (lost if before is None else ())
            original = next((each for each in guesses if each in lost), None)
            if original and message.id and digest(message) not in first_contents:
                lost.remove(original)
                self.by_content.setdefault(original[1], []).append(message.id)

    def _learn_requests(self, tree: RunTree) -> None:
        """Learn ids from requests to models, where no checkpoint tells what a removal removed."""
        if not self._has_read_requests:
            self._has_read_requests = True
            for entry in tree.entries:
                if type(entry) is CallEntry and entry.kind == "model":
                    self._learn(m for m in request_messages(entry, only_new=True) if m.type == "human")

    def _learn_state(self, state: object) -> None:
        for name, value in state.items() if isinstance(state, dict) else [("__root__", state)]:
            if isinstance(value, list) and value and all(isinstance(m, BaseMessage) and m.id for m in value):
                self.fields.add(name)
                self._learn(value)

    def _learn(self, messages: Iterable[BaseMessage]) -> None:
        for message in messages:
            if message.id and message.id not in self.all and not isinstance(message, RemoveMessage):
                self.all.add(message.id)
                self.by_content.setdefault(digest(message), []).append(message.id)


class IdAssigner:
    """Gives one replay's messages the base run's ids, each once."""

    def __init__(self, known: KnownIds) -> None:
        self.known = known
        self.taken: set[str] = set()
        self.is_assigning = bool(known.by_content)
        self.next: dict[str, int] = {}
        self._written: dict[int, tuple[Any, Any]] = {}

    def take_from(self, channel_values: Mapping[str, Any]) -> None:
        """Note the ids that the state holds when the replay starts."""
        self.taken.update(message.id for message in messages_in(list(map(bare, channel_values.values()))) if message.id)

    def stop(self) -> None:
        """Give no more ids. From here on messages are new, whatever their content."""
        self.is_assigning = False

    def assign(self, update: object) -> Any:
        """An update or an input in which each new message has the id that its content had in the base run."""
        if not self.is_assigning:
            return update
        renamed: dict[str, str] = {}
        with_id = partial(self._with_id, renamed)
        assigned = map_updates(
            update, lambda name, value: map_messages(value, with_id, loose=True) if name in self.known.fields else value
        )
        if assigned is not update and not renamed:
            self._written[id(assigned)] = assigned, update
        # A node may note its new message's id in another field.
        return map_updates(assigned, lambda _, value: _rename(value, renamed)) if renamed else assigned

    def as_written(self, update: object) -> Any:
        """The update that `assign` was given for this result, before its strings and tuples became messages."""
        return self._written.get(id(update), (None, update))[1]

    def _with_id(self, renamed: dict[str, str], message: BaseMessage) -> BaseMessage:
        """The message with the first unused id of its content, unless it has an id that must stay."""
        id = message.id
        is_new = not id or ((is_automatic_id(id) or _is_uuid(id)) and id not in self.taken and id not in self.known.all)
        content = digest(message) if is_new else ""
        ids = self.known.by_content.get(content, ())
        for position in range(self.next.get(content, 0), len(ids)):
            if ids[position] not in self.taken:
                self.next[content] = position + 1
                self.taken.add(ids[position])
                renamed.update({id: ids[position]} if id else {})
                return message.model_copy(update={"id": ids[position]})
        self.taken.update([id] if id else ())
        return message


def mentions_old_messages(fed: object) -> bool:
    """Whether an input names messages by id that only an earlier turn can have written."""
    return any(message.id and message.type != "human" for message in messages_in(fed))


def retarget(fed: object, then: object, now: object) -> Any:
    """A turn that removes, replaces or repeats messages of the state `then`, made to fit the state `now`."""
    old, new = ({m.id: m for m in messages_in(state) if m.id} for state in (then, now))
    old_ids, new_ids = list(old), list(new)
    twins: dict[str, str] = {}
    for _, start, end, new_start, new_end in SequenceMatcher(None, old_ids, new_ids, autojunk=False).get_opcodes():
        # From the end, where the answer is, since a branch may have taken more or fewer steps to reach it.
        spare = new_ids[new_start:new_end]
        for id in reversed(old_ids[start:end]):
            if twin := next((other for other in reversed(spare) if new[other].type == old[id].type), None):
                twins[id] = twin
                del spare[spare.index(twin) :]

    def fitted(value: object) -> Any:
        if isinstance(value, list):
            return [fitted(item) for item in value if not _is_moot(item, old, twins)]
        if not isinstance(value, BaseMessage) or value.id not in old:
            return value
        if value.id not in twins:
            return [] if _is_moot(value, old, twins) else value
        own = new[twins[value.id]]
        return own if value == old[value.id] else value.model_copy(update={"id": own.id})

    return map_updates(fed, lambda _, value: fitted(value))


def _is_moot(value: object, old: Mapping[str, BaseMessage], twins: Mapping[str, str]) -> bool:
    """Whether it removes or merely repeats a message that the replay never wrote."""
    if not isinstance(value, BaseMessage) or not value.id or value.id not in old or value.id in twins:
        return False
    return isinstance(value, RemoveMessage) or value == old[value.id]


def _rename(value: object, renamed: dict[str, str]) -> Any:
    """A value with each text that is a renamed id replaced by the new one."""
    if type(value) is list:
        return _map_items(value, lambda item: _rename(item, renamed))
    if type(value) is dict:
        return map_updates(value, lambda _, item: _rename(item, renamed))
    return renamed.get(value, value) if type(value) is str else value
