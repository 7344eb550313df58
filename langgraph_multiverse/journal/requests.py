"""Snapshots and hashes of model requests, at a cost that follows what is new in each."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ormsgpack
from langchain_core.messages import BaseMessage, SystemMessage

from langgraph_multiverse.compat.runnables import is_automatic_id
from langgraph_multiverse.journal.entries import CallEntry, Kept
from langgraph_multiverse.journal.sinks import Sink
from langgraph_multiverse.store.cache import Cache
from langgraph_multiverse.values.hashing import digest, link, plain
from langgraph_multiverse.values.secret_names import URL_PASSWORD, names_a_secret


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings without those that are named like a credential, and without the passwords in URLs."""
    return {key: _scrub(value) for key, value in settings.items() if not names_a_secret(key)}


def _scrub(value: object) -> Any:
    if isinstance(value, dict):
        return without_secrets(value)
    if isinstance(value, list):
        return [_scrub(item) for item in value]
    return URL_PASSWORD.sub("", value) if type(value) is str and "@" in value else value


_known_settings: Cache[tuple[dict[str, Any], str]] = Cache(4 * 2**20)


class _Part(NamedTuple):
    """The settings, the system messages or the other messages of a request. `packed` tells if the next repeats it."""

    packed: bytes | memoryview
    size: int
    hash: str
    kept: Kept


class Conversation:
    """The last request of one node. The next usually repeats it and adds a few messages."""

    __slots__ = ("_last",)

    def __init__(self) -> None:
        self._last: tuple[_Part | None, ...] = (None, None, None)

    @property
    def weight(self) -> int:
        """About how many bytes it holds."""
        return sum(len(part.packed) for part in self._last if part)

    def keep(self, sink: Sink, messages: Sequence[BaseMessage], params: Mapping[str, Any]) -> tuple[list[Any], str]:
        """The request as a `CallEntry` holds it, and its hash."""
        last_settings, last_system, last_rest = self._last
        lead = next((i for i, m in enumerate(messages) if not isinstance(m, SystemMessage)), len(messages))
        settings = _settings(sink, params, last_settings)
        # Apart from the rest, so that a prompt which changes with each call leaves the history shared.
        prompt = [_without_random_id(message) for message in messages[:lead]]
        system = _messages(sink, prompt, last_system)[0] if prompt else None
        rest, repeated = _messages(sink, messages[lead:], last_rest)
        self._last = settings, system, rest
        request = [settings.kept, system and system.kept, rest.kept, repeated]
        return request, link(settings.hash, system.hash if system else "", rest.hash)


Conversations = dict[tuple[str, ...], Conversation]
"""By the path of a node, its last request to a model."""


def _without_random_id(message: BaseMessage) -> BaseMessage:
    return message.model_copy(update={"id": None}) if is_automatic_id(message.id) else message


def _pack(data: object) -> bytes:
    """Bytes that are the same only for the same data, and are quick to get."""
    try:
        return ormsgpack.packb(data, default=plain, option=ormsgpack.OPT_NON_STR_KEYS)
    except ormsgpack.MsgpackEncodeError:
        return b"\x90" + digest(data).encode()  # Huge integers or lone surrogates: nothing is shared.


def _settings(sink: Sink, params: Mapping[str, Any], last: _Part | None) -> _Part:
    """A request's settings, which are read and hashed only if they have not been seen."""
    packed = _pack(params)
    if last and last.packed == packed:
        return last
    if (known := _known_settings.get(packed)) is None:
        known = _read_settings(params)
        _known_settings.put(packed, known, 2 * len(packed))
    return _Part(packed, 0, known[1], sink.freeze(known[0]))


def _read_settings(params: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
    """A request's tools and parameters as they go on record, and their hash."""
    given = {k: v for k, v in params.items() if v is not None and not k.startswith(("stream", "ls_"))}
    schemas: dict[str, Any] = {key: plain(given.pop(key)) for key in ("response_format", "functions") if key in given}
    tools = plain(given.pop("tools", []))
    settings: dict[str, Any] = {"tools": tools, "params": {**without_secrets(plain(given)), **schemas}}
    return settings, digest(settings)


def _messages(sink: Sink, messages: Sequence[BaseMessage], last: _Part | None) -> tuple[_Part, int]:
    """Some of a request's messages, and how many of them repeat the `last`, and so need no freezing or hashing."""
    # Nodes edit old messages in place, so identity says nothing about content.
    whole = _pack([message.__dict__ for message in messages])
    header = {0xDC: 3, 0xDD: 5}.get(whole[0], 1)
    if last and last.size and whole.startswith(last.packed, header):
        repeated, chain = last.size, last.hash
        kept = sink.extend(last.kept, messages[repeated:]) if len(messages) > repeated else last.kept
    else:
        repeated, chain, kept = 0, "", sink.freeze(list(messages))
    for message in messages[repeated:]:
        chain = link(chain, digest(message))
    return _Part(memoryview(whole)[header:], len(messages), chain, kept), repeated


def request_messages(call: CallEntry, *, only_new: bool = False) -> list[BaseMessage]:
    """A model call's messages. `only_new` skips those after the system prompt that the node had sent before."""
    _, system, rest, repeated = call.request
    return [*(system.thaw() if system else ()), *rest.thaw(start=repeated if only_new else 0)]


def plain_request(call: CallEntry, *, only_new: bool = False) -> Any:
    """Any call's request as plain data. `only_new` is as in `request_messages`."""
    if call.kind != "model":
        return plain(call.request[0].thaw())
    return {"messages": plain(request_messages(call, only_new=only_new)), **call.request[0].thaw()}
