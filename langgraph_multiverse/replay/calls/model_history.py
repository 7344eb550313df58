"""Sending a replay's conversation to a provider, in the form that `providers.history` works out."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatResult

from langgraph_multiverse.errors import NotFoundError
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.requests import request_messages
from langgraph_multiverse.journal.tree import RunTree
from langgraph_multiverse.providers.history import (
    answer_digest,
    fingerprints,
    is_tied,
    sendable,
    with_user_turns,
    without_foreign_parts,
)
from langgraph_multiverse.providers.messages import is_signed
from langgraph_multiverse.replay.calls.pending import ModelCall
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import digest, link


def send(call: ModelCall) -> Work[ChatResult]:
    """Make the call for real. The record keeps the request as the graph and its interventions made it."""
    messages, is_edited = call.messages, bool(call.replay.bindings)
    conversation = None
    # With no intervention, a client goes on from a stored response just as it would for real.
    if any(map(is_tied if is_edited else is_signed, messages)):
        conversation = sendable(_setting(call.frame.name, call.frame.request), messages, _Seen(call).includes)
    sent = conversation.messages if conversation else messages
    if is_edited:
        model = call.request.model
        sent = with_user_turns(
            model, without_foreign_parts(model, sent), may_end_in_answer=partial(_ends_in_answer, call)
        )
    result: ChatResult = yield from call.ask(sent)
    for generation in result.generations:
        if is_tied(generation.message):
            conversation = conversation or sendable(
                _setting(call.frame.name, call.frame.request), messages, lambda *_: True
            )
            conversation.note_origin(generation.message)
    return result


def _ends_in_answer(call: ModelCall) -> bool:
    """Whether the graph's own request ends in a model's answer, as far as the record tells."""
    return call.hint is None or any(isinstance(last, AIMessage) for last in request_messages(call.hint.entry)[-1:])


def _setting(model: str, request: Sequence[Any]) -> str:
    """A hash of the model's name and its tools, with which every fingerprint begins."""
    return link(model, digest(request[0].thaw()["tools"]))


def _fingerprints(entry: CallEntry, *answer: BaseMessage) -> list[str]:
    return fingerprints(_setting(entry.name, entry.request), [*request_messages(entry), *answer])


class _Seen:
    """The conversations of the real run that a replay descends from. A replay's own record may not be what was sent."""

    def __init__(self, call: ModelCall) -> None:
        self._call = call

    def includes(self, position: int, fingerprint: str) -> bool:
        """Whether a provider saw the conversation with this fingerprint, up to the answer at this position."""
        answer = self._call.messages[position]
        known: dict[tuple[bytes, int], str] = self._tree.notes.setdefault("fingerprints", {})
        for entry in self._by_answer.get(answer_digest(answer), ()):
            if (key := (entry.turn, entry.id)) not in known:
                known[key] = _fingerprints(entry, answer)[-1]
            if known[key] == fingerprint:
                return True
        # The run may have been given the answer as input, or have changed what precedes it, and sent that.
        return fingerprint in self._sent_by_this_step

    @cached_property
    def _tree(self) -> RunTree:
        base_run = self._call.replay.base_run
        tree: RunTree = base_run.tree
        if (parent := base_run.run.base_thread_id) is None:
            return tree
        if "real_tree" not in tree.notes:
            try:
                tree.notes["real_tree"] = base_run.history.run(base_run.history.ancestry(parent)[-1]).tree
            except NotFoundError:
                tree.notes["real_tree"] = RunTree()
        real: RunTree = tree.notes["real_tree"]
        return real

    @cached_property
    def _by_answer(self) -> dict[str, list[CallEntry]]:
        found = defaultdict(list)
        for entry in self._tree.entries:
            if type(entry) is CallEntry and entry.kind == "model":
                found[entry.response_hash].append(entry)
        return found

    @cached_property
    def _sent_by_this_step(self) -> set[str]:
        step = self._tree.by_address.get(self._call.location.address)
        entries = [call.entry for call in step.calls if call.entry.kind == "model"] if step else []
        return {fingerprint for entry in entries for fingerprint in _fingerprints(entry)}
