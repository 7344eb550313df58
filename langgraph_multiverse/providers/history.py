"""A conversation that a replay has changed, in a form that its provider accepts and really reads.

Some answers are tied to all that came before them (see `messages`). An intervention, a held answer or new code may
have changed that, anywhere in the graph, so the check is made where every live call passes: a tied answer is good if
the conversation up to it has the fingerprint of one that the provider has seen. The latest good answer vouches for
all before it, which are sent as they were sent then. Those after it are untied.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage

from langgraph_multiverse.providers.messages import (
    is_signed,
    is_stored,
    without_reasoning,
    without_signed_thinking,
    without_stored_copy,
)
from langgraph_multiverse.values.hashing import digest, link, role_of

NO_MESSAGE = "(no message)"
"""Stands where a provider needs the user to have said something, and an edit has left nothing."""

_ORIGIN = "multiverse_origin"
"""In the `response_metadata` of a tied answer that a replay got: its fingerprint, and which answers were untied."""

_FAMILIES = {"anthropic": "anthropic", "google": "google", "openai": "openai", "bedrock": "langchain_aws"}
"""A word in an answer's `model_provider`, and one in the module names of that provider's chat models."""


def is_tied(message: BaseMessage) -> bool:
    """Whether it is an answer that holds only after the conversation in which it was given."""
    return isinstance(message, AIMessage) and (is_stored(message) or is_signed(message))


def untied(message: BaseMessage) -> BaseMessage:
    """The answer in a form that is good in any conversation."""
    return without_stored_copy(without_signed_thinking(message)) if is_tied(message) else message


def answer_digest(message: BaseMessage) -> str:
    """A message's hash without the name that an agent gives an answer after the call."""
    is_named = isinstance(message, AIMessage) and message.name
    return digest(message.model_copy(update={"name": None}) if is_named else message)


def fingerprints(setting: str, messages: Sequence[BaseMessage]) -> list[str]:
    """A hash of the conversation up to each message, with it. `setting` is a hash of the model and its tools."""
    return list(accumulate(map(answer_digest, messages), link, initial=setting))[1:]


class Sendable(NamedTuple):
    """A conversation as it is sent, and what its answer must remember of that."""

    messages: list[BaseMessage]
    fingerprint: str
    untied: list[int]

    def note_origin(self, answer: BaseMessage) -> None:
        """Let later requests tell whether they still hold the conversation that this answer was given in."""
        if is_tied(answer):
            answer.response_metadata[_ORIGIN] = [link(self.fingerprint, answer_digest(answer)), self.untied]


def sendable(setting: str, messages: Sequence[BaseMessage], was_seen: Callable[[int, str], bool]) -> Sendable:
    """Untie the answers that no longer follow what they followed.

    `was_seen(position, fingerprint)` says whether a real run had this conversation, up to that message.
    """
    hashes = fingerprints(setting, messages)
    loose: list[int] = []
    for position in reversed([position for position, message in enumerate(messages) if is_tied(message)]):
        origin = messages[position].response_metadata.get(_ORIGIN)
        if origin[0] == hashes[position] if origin else was_seen(position, hashes[position]):
            loose += origin[1] if origin else []
            break
        loose.append(position)
    sent = [untied(message) if position in loose else message for position, message in enumerate(messages)]
    return Sendable(sent, hashes[-1] if hashes else setting, sorted(loose))


def with_user_turns(
    model: Any, messages: list[BaseMessage], *, may_end_in_answer: Callable[[], bool]
) -> list[BaseMessage]:
    """The conversation with `NO_MESSAGE` wherever this model's provider would refuse it for lack of a user's turn."""
    families = _families(model.__class__)
    if families <= {"openai"}:
        return messages or ([HumanMessage(NO_MESSAGE)] if families else [])
    filled: list[BaseMessage] = []
    for message in messages:
        before = role_of(filled[-1]) if filled else "system"
        opens = before == "system" and all(role_of(each) == "system" for each in filled)
        if getattr(message, "tool_calls", None) and (opens or (before == "assistant" and "google" in families)):
            filled.append(HumanMessage(NO_MESSAGE))
        filled.append(message.model_copy(update={"content": NO_MESSAGE}) if _is_blank_turn(message) else message)
    if all(role_of(message) == "system" for message in filled):
        filled.append(HumanMessage(NO_MESSAGE))
    if isinstance(filled[-1], AIMessage) and not may_end_in_answer():
        filled.append(HumanMessage(NO_MESSAGE))  # Or the model would go on with its last answer.
    return filled


def without_foreign_parts(model: Any, messages: list[BaseMessage]) -> list[BaseMessage]:
    """The conversation for a model that takes over from another provider's, whose reasoning it cannot read."""
    if not (own := _families(model.__class__)):
        return messages

    def is_foreign(message: BaseMessage) -> bool:
        provider = str(message.response_metadata.get("model_provider"))
        return bool((theirs := {name for name in _FAMILIES if name in provider}) and not theirs & own)

    return [without_reasoning(m) if isinstance(m, AIMessage) and is_foreign(m) else m for m in messages]


@lru_cache(maxsize=64)
def _families(model_class: type) -> set[str]:
    """Which of the `_FAMILIES` a chat model's class belongs to, by the packages of its bases."""
    modules = " ".join(kind.__module__.partition(".")[0] for kind in model_class.__mro__)
    return {name for name, module in _FAMILIES.items() if module in modules}


def _is_blank_turn(message: BaseMessage) -> bool:
    is_text = role_of(message) == "user" and all(block["type"] == "text" for block in message.content_blocks)
    return is_text and not message.text.strip()
