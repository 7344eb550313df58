"""Plain data in a few words."""

import json
from collections.abc import Mapping
from typing import Any, TypeGuard

from langgraph_multiverse.values.hashing import as_message, plain
from langgraph_multiverse.values.reply_notes import NOTED_BLOCKS

GIST = 160
_FINISHED = ("stop", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call")


def is_message(value: object) -> TypeGuard[dict[str, Any]]:
    """Whether plain data is a message."""
    return isinstance(value, dict) and isinstance(value.get("role"), str) and "content" in value


def messages_in(value: Any) -> list[dict[str, Any]] | None:
    """The value as a list of plain messages, if it is one message or nothing but messages."""
    found = []
    for item in value if isinstance(value, list) and as_message(value) is None else [value]:
        if not is_message(item) and (item := plain(as_message(item))) is None:
            return None
        found.append(item)
    return found or None


def proposals(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The tool calls that a message asks for."""
    calls = message.get("tool_calls")
    return [call for call in calls if isinstance(call, dict)] if isinstance(calls, list) else []


def compact(value: object) -> str:
    """Text as it is, and anything else as JSON on one line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def shorten(text: str, limit: int = GIST) -> str:
    """Text on one line, cut to so many characters."""
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit and len(text) <= 4 * limit else f"{line[: limit - 1]}…"


def signature(name: object, arguments: object) -> str:
    """A call as code would spell it: `refund(amount=120)`."""
    if not isinstance(arguments, dict):
        return f"{name}({compact(arguments)})"
    given = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{name}({', '.join(given)})"


def intervention(given: Mapping[str, Any]) -> str:
    """An intervention's plain form, spelled as a call."""
    payload = {key: given[key] for key in ("value", "merge", "ops") if key in given}
    return signature(given["kind"], {**given.get("target", {}), **payload})


def words_of(content: object) -> str:
    """A message's content as text. A block that is not text is named."""
    if not isinstance(content, list):
        return "" if content is None else compact(content)
    return "\n".join(filter(None, map(_block_text, content)))


def _block_text(block: object) -> str:
    if not isinstance(block, dict) or "type" not in block:
        return compact(block)
    if block["type"] in ("tool_use", "tool_call", "function_call"):
        return ""
    texts = (block.get(key) for key in ("text", "thinking", "reasoning"))
    return next((text for text in texts if isinstance(text, str)), f"[{block['type']}]")


def own_words(message: dict[str, Any]) -> str:
    """A message's text, less the blocks that its notes hold."""
    content = message["content"]
    if isinstance(content, list) and message.keys() & {"reasoning", "refusal"}:
        content = [block for block in content if not (isinstance(block, dict) and block.get("type") in NOTED_BLOCKS)]
    return words_of(content)


def malformed(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The tool calls of a message that could not be read."""
    return proposals({"tool_calls": message.get("invalid_tool_calls")})


def is_cut_short(message: dict[str, Any]) -> bool:
    """Whether the model gave a reason for its end, other than having finished."""
    return str(message.get("finish_reason", "stop")).lower() not in _FINISHED


def sayings(message: dict[str, Any]) -> list[str]:
    """A message's text, each of its tool calls, and whatever went wrong with it."""
    calls = (signature(call.get("name"), call.get("args")) for call in proposals(message))
    unread = (f"malformed call: {call.get('name')}({compact(call.get('args'))})" for call in malformed(message))
    refusal = f"refused: {compact(message['refusal'])}" if message.get("refusal") else ""
    ending = f"[finish_reason: {message['finish_reason']}]" if is_cut_short(message) else ""
    return list(filter(None, [own_words(message), *calls, *unread, refusal, ending]))


def said(value: object) -> str:
    """All that a message says, or any other value as text."""
    return "\n".join(sayings(value)) if is_message(value) else "" if value is None else compact(value)


def name_of(target: dict[str, Any]) -> str:
    """What to call an input that was masked."""
    return str(target["id"] if target["kind"] == "tool" else target["text"] or target["id"])


def gist(value: object, limit: int = GIST) -> str:
    """One line for a state update, an input or a message."""
    if isinstance(value, dict) and not is_message(value):
        value = value.get("messages") or value
    if messages := messages_in(value) if not isinstance(value, list) else messages_in(value[-1:]) or messages_in(value):
        last = messages[-1]
        return shorten(said({**last, "content": ""} if proposals(last) else last), limit)
    if isinstance(value, dict):
        return shorten(", ".join(f"{key}: {compact(item)[:limit]}" for key, item in value.items()), limit)
    return shorten(said(value), limit)
