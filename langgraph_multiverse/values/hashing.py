"""Values as plain data, and the canonical hashes of that data.

`plain` keeps what a reader wants to see. `canonical` also leaves out whatever is random per run, so that two
runs which did the same thing hash the same.
"""

import base64
import dataclasses
import hashlib
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import date, time
from enum import Enum, auto
from typing import Any, TypeVar

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages
from langgraph.store.base import Item
from langgraph.types import Command, Interrupt, Send
from pydantic import BaseModel, SecretBytes, SecretStr

from langgraph_multiverse.values.contents import contents_hash
from langgraph_multiverse.values.reply_notes import notes_of

T = TypeVar("T")

LATEST_EDITION = 1
EDITION: ContextVar[int] = ContextVar("multiverse_hash_edition", default=LATEST_EDITION)
"""Which rules say what a turn's hashes cover. A turn is replayed under those that it was recorded with.

Under 0, release 0.1.0's, an object with no plain form counts by its text alone, a model's settings are just those that
it reports, and text-completion models and embeddings are not calls.
"""
_NAMELESS_COUNT: ContextVar[bool] = ContextVar("multiverse_hash_nameless", default=False)
STAND_IN = "withheld-"
"""How the text begins that takes a secret's place outside the database."""
_aliases: dict[str, str] = {}
"""By the hash of a value with stand-ins, the hash that it had with its secrets."""
_aliasing = ContextVar("aliasing", default=True)

ROLES = {"human": "user", "ai": "assistant", "developer": "system"}
_SPEAKERS = frozenset({"user", "human", "assistant", "ai", "system", "developer", "tool"})
_RANDOM_BLOCK_KEYS = frozenset({"id", "index", "extras", "annotations", "tool_call_id"})
"""What differs between two content blocks that say the same."""
_CALL_BLOCKS = frozenset({"tool_call", "tool_call_chunk", "invalid_tool_call"})
_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


class _Form(Enum):
    """What a value is converted to: `plain`, `noted`, `canonical`, or the literal arguments of `request_digest`."""

    PLAIN = auto()
    NOTED = auto()
    CANONICAL = auto()
    LITERAL = auto()


def is_first_edition() -> bool:
    """Whether the running turn is hashed by release 0.1.0's rules."""
    return EDITION.get() == 0


@contextmanager
def in_edition(edition: int) -> Iterator[None]:
    """Hash by this edition's rules meanwhile."""
    before = EDITION.get()
    EDITION.set(edition)
    try:
        yield
    finally:
        EDITION.set(before)  # Not `reset`: a stream may be closed in another context than it began in.


def counting_every_object(function: Callable[..., T], *args: Any) -> T:
    """Call a function while even objects with no text of their own are hashed by their contents.

    Elsewhere they are not, since they may be clients, which change.
    """
    token = _NAMELESS_COUNT.set(True)
    try:
        return function(*args)
    finally:
        _NAMELESS_COUNT.reset(token)


def plain(value: object) -> Any:
    """The value as JSON-ready data. A message becomes `{"role", "content", ...}`."""
    return _convert(value, _Form.PLAIN)


def noted(value: object) -> Any:
    """`plain`, where a model's reply also has its `reply_notes`. It is for reading, and is never hashed."""
    return _convert(value, _Form.NOTED)


def canonical(value: object) -> Any:
    """`plain`, less what is random in each run, such as ids, and with one spelling for each message."""
    return _convert(value, _Form.CANONICAL)


def digest(value: object) -> str:
    """The canonical hash of any value. A value and its `plain` form hash the same."""
    return link(_encode(canonical(value)))


def request_digest(arguments: object) -> str:
    """The hash of a call's arguments. A dict among them that looks like a message still keeps its `id`."""
    return link(_encode(_convert(arguments, _Form.LITERAL)))


def link(*parts: str) -> str:
    """One hash of several hashes or names."""
    text = "\0".join(parts)
    hashed = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
    return _aliases[hashed] if hashed in _aliases and STAND_IN in text and _aliasing.get() else hashed


def add_aliases(aliases: Mapping[str, str]) -> None:
    """Have values with stand-ins hash as they did with their secrets, from now on in this process.

    A stand-in is unique to its secret and its database, so no other value's hash can change.
    """
    _aliases.update(aliases)


@contextmanager
def without_aliases() -> Iterator[None]:
    """Hash values as they really are meanwhile, stand-ins and all."""
    token = _aliasing.set(False)
    try:
        yield
    finally:
        _aliasing.reset(token)


def role_of(message: BaseMessage) -> str:
    """A message's role by OpenAI's names: `user`, `assistant`, `system` or `tool`, or else its own."""
    # Asking pydantic for an attribute that is missing takes longer than hashing a short message.
    named = message.__dict__.get("role") or (message.__pydantic_extra__ or {}).get("role")
    kind = named or message.type.removesuffix("MessageChunk").lower()
    return ROLES.get(kind, kind)


def as_message(value: object) -> BaseMessage | None:
    """The message that a value stands for, in the shapes that `add_messages` accepts; else None."""
    if isinstance(value, BaseMessage):
        return value
    if isinstance(value, dict) and "content" in value:
        speaker = value.get("role", value.get("type"))
    elif isinstance(value, tuple | list) and len(value) == 2 and isinstance(value[1], str):
        speaker = value[0]
    else:
        return None
    if not (isinstance(speaker, str) and speaker in _SPEAKERS):
        return None
    try:
        return convert_to_messages([value])[0]
    except (ValueError, KeyError, TypeError, AttributeError, NotImplementedError):
        return None


def _convert(value: Any, form: _Form) -> Any:
    """A value in one of the forms. The commonest types come first, since every recorded value passes here."""
    kind = type(value)
    if kind is str or kind is int or kind is bool or value is None:
        return value
    if kind is float:
        return value if math.isfinite(value) else repr(value)
    if kind is dict:
        return _mapping(value, form)
    if kind is list or kind is tuple:
        return [_convert(item, form) for item in value]
    if isinstance(value, str) and not isinstance(value, Enum):
        return "".join(str(value))  # Such as a message's `text`.
    if isinstance(value, BaseMessage):
        if form is _Form.NOTED and isinstance(value, AIMessage):
            return {**_plain_message(value), **plain(notes_of(value))}
        return _plain_message(value) if form in (_Form.PLAIN, _Form.NOTED) else _canonical_message(value)
    return _convert(_simpler(value, form), form)


def _mapping(value: dict[Any, Any], form: _Form) -> dict[str, Any]:
    """A dict in one of the forms. Canonically, one that spells a message counts as that message."""
    stable = form is _Form.CANONICAL
    if stable and "role" in value and is_plain_message(value):
        return _canonical_of_plain(value)
    if stable and ("content" in value or "tool_call_id" in value or "args" in value):
        if (
            value.keys() <= _MESSAGE_KEYS
            and isinstance(value.get("id"), str | None)
            and (message := as_message(value)) is not None
        ):
            return _canonical_message(message)
        random = "id" if "args" in value and value.get("type") == "tool_call" else "tool_call_id"
        value = {key: item for key, item in value.items() if key != random}
    converted = {}
    for key, item in value.items():
        if stable and key == "messages":
            item = _spelled_out(item)
        converted[key if type(key) is str else str(_convert(key, form))] = _convert(item, form)
    return converted


_MESSAGE_KEYS = frozenset({"role", "type", "content", "id", "name", "tool_calls", "tool_call_id", "status", "artifact"})


_PLAIN_KEYS = {
    "user": {"role", "content", "id", "name"},
    "system": {"role", "content", "id", "name"},
    "assistant": {"role", "content", "id", "name", "tool_calls"},
    "tool": {"role", "content", "id", "name", "tool_call_id"},
}


def is_plain_message(value: object) -> bool:
    """Whether it is a message of text as `plain` gives it, whose hash needs no message to be built."""
    if type(value) is not dict or type(role := value.get("role")) is not str or role not in _PLAIN_KEYS:
        return False
    if "content" not in value or not value.keys() <= _PLAIN_KEYS[role] or (role == "tool") != ("tool_call_id" in value):
        return False
    return all(_are_plain_calls(item) if key == "tool_calls" else type(item) is str for key, item in value.items())


def _are_plain_calls(calls: object) -> bool:
    return type(calls) is list and all(
        type(call) is dict
        and call.keys() == {"name", "args", "id"}
        and (type(call["name"]), type(call["args"]), type(call["id"])) == (str, dict, str)
        and all(type(key) is str for key in call["args"])
        for call in calls
    )


def _canonical_of_plain(message: dict[str, Any]) -> dict[str, Any]:
    data = {"role": message["role"], "content": message["content"]}
    if message.get("name"):
        data["name"] = message["name"]
    if calls := message.get("tool_calls"):
        data["tool_calls"] = _canonical_calls(calls)
    return data


def _canonical_calls(calls: list[Any]) -> list[dict[str, Any]]:
    return [{"name": call["name"], "args": _convert(call["args"], _Form.LITERAL)} for call in calls]


def _spelled_out(messages: object) -> Any:
    """The value of a `messages` field as a list of messages. `"hi"`, `["hi"]` and `[("user", "hi")]` are the same."""
    if isinstance(messages, str | BaseMessage) or (type(messages) is tuple and as_message(messages)):
        messages = [messages]
    if not isinstance(messages, list):
        return messages
    return [
        item if is_plain_message(item) else as_message(("user", item) if isinstance(item, str) else item) or item
        for item in messages
    ]


def _simpler(value: Any, form: _Form) -> Any:
    """One step from an object towards plain data."""
    if isinstance(value, Command):
        fields = {"graph": value.graph and "parent", "update": value.update, "goto": value.goto or None}
        return {key: item for key, item in {**fields, "resume": value.resume}.items() if item is not None}
    if isinstance(value, Send):
        return {"node": value.node, "arg": value.arg}
    if isinstance(value, Interrupt):
        return value.value
    if isinstance(value, Document):
        return {"page_content": value.page_content, "metadata": value.metadata}
    if isinstance(value, Item):
        return {"namespace": value.namespace, "key": value.key, "value": value.value}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, SecretStr | SecretBytes):
        return str(value)
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, type):
        return value.model_json_schema() if issubclass(value, BaseModel) else value.__qualname__
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if isinstance(value, set | frozenset):
        return sorted((_convert(item, form) for item in value), key=_encode)
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, bytes | bytearray):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, BaseException):
        return f"{type(value).__name__}: {value}"
    if type(value).__module__ == "numpy":
        return value.tolist()
    for base in (int, float):
        if isinstance(value, base):
            return base(value)
    return _described(value)


def _described(value: object) -> str:
    """An object that has no plain form: its text, which may be cut short, and a hash of all that it holds."""
    text = "".join(str(value))
    if is_nameless := " at 0x" in text:
        text = type(value).__qualname__
    if is_first_edition() or (is_nameless and not _NAMELESS_COUNT.get()) or not (held := contents_hash(value)):
        return text
    return f"{text} #{held}"


def _plain_message(message: BaseMessage) -> dict[str, Any]:
    data: dict[str, Any] = {"role": role_of(message), "content": plain(message.content)}
    if message.id:
        data["id"] = message.id
    if message.name:
        data["name"] = message.name
    if isinstance(message, AIMessage) and message.tool_calls:
        data["tool_calls"] = [
            {"name": call["name"], "args": plain(call["args"]), "id": call["id"]} for call in message.tool_calls
        ]
    if isinstance(message, ToolMessage):
        data["tool_call_id"] = message.tool_call_id
        if message.status != "success":
            data["status"] = message.status
        if message.artifact is not None:
            data["artifact"] = plain(message.artifact)
    return data


def _canonical_message(message: BaseMessage) -> dict[str, Any]:
    data: dict[str, Any] = {"role": role_of(message), "content": _canonical_content(message)}
    if message.name:
        data["name"] = message.name
    if isinstance(message, AIMessage):
        calls = [*message.tool_calls, *message.invalid_tool_calls]
        if calls:
            data["tool_calls"] = _canonical_calls(calls)
    elif isinstance(message, ToolMessage):
        if message.status != "success":
            data["status"] = message.status
        if message.artifact is not None:
            data["artifact"] = canonical(message.artifact)
    return data


def _canonical_content(message: BaseMessage) -> Any:
    """A message's content without its tool calls: its text, or its blocks if it has more than text."""
    if isinstance(message.content, str):
        return "".join(message.content) if type(message.content) is not str else message.content
    # Providers and streaming modes spell the same content differently; `content_blocks` is the common form.
    blocks: list[Any] = [
        {key: item for key, item in block.items() if key not in _RANDOM_BLOCK_KEYS}
        for block in message.content_blocks
        if block["type"] not in _CALL_BLOCKS
    ]
    if all(block["type"] == "text" for block in blocks):
        return "".join(block.get("text", "") for block in blocks)
    return canonical(blocks)
