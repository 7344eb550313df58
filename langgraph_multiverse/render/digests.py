"""Plain data in a few words."""

import json
from collections.abc import Mapping
from typing import Any

from langgraph_multiverse.hashing import as_message, plain

GIST = 160


def is_message(value: Any) -> bool:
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


def compact(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def shorten(text: str, limit: int = GIST) -> str:
    line = " ".join(text[: 4 * limit].split())
    return line if len(line) <= limit and len(text) <= 4 * limit else f"{line[: limit - 1]}…"


def signature(name: Any, arguments: Any) -> str:
    if not isinstance(arguments, dict):
        return f"{name}({compact(arguments)})"
    given = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
    return f"{name}({', '.join(given)})"


def intervention(given: Mapping[str, Any]) -> str:
    payload = {key: given[key] for key in ("value", "merge", "ops") if key in given}
    return signature(given["kind"], {**given.get("target", {}), **payload})


def words_of(content: Any) -> str:
    """A message's content as text. A block that is not text is named."""
    if not isinstance(content, list):
        return "" if content is None else compact(content)
    return "\n".join(filter(None, map(_block_text, content)))


def _block_text(block: Any) -> str:
    if not isinstance(block, dict) or "type" not in block:
        return compact(block)
    if block["type"] in ("tool_use", "tool_call", "function_call"):
        return ""
    texts = (block.get(key) for key in ("text", "thinking", "reasoning"))
    return next((text for text in texts if isinstance(text, str)), f"[{block['type']}]")


def sayings(message: dict[str, Any]) -> list[str]:
    """A message's text, and then each of its tool calls."""
    calls = (signature(call.get("name"), call.get("args")) for call in proposals(message))
    return list(filter(None, [words_of(message["content"]), *calls]))


def said(value: Any) -> str:
    return "\n".join(sayings(value)) if is_message(value) else "" if value is None else compact(value)


def name_of(target: dict[str, Any]) -> str:
    """What to call an input that was masked."""
    return str(target["id"] if target["kind"] == "tool" else target["text"] or target["id"])


def gist(value: Any, limit: int = GIST) -> str:
    """One line for a state update, an input or a message."""
    if isinstance(value, dict) and not is_message(value):
        value = value.get("messages") or value
    if messages := messages_in(value) if not isinstance(value, list) else messages_in(value[-1:]) or messages_in(value):
        last = messages[-1]
        return shorten(said({**last, "content": ""} if proposals(last) else last), limit)
    if isinstance(value, dict):
        return shorten(", ".join(f"{key}: {compact(item)[:limit]}" for key, item in value.items()), limit)
    return shorten(said(value), limit)
