"""What a model's reply says beside its text and its tool calls. Each provider has its own place for these."""

from collections.abc import Iterator
from typing import Any

from langchain_core.messages import AIMessage

NOTES = ("invalid_tool_calls", "refusal", "reasoning", "finish_reason")
NOTED_BLOCKS = ("reasoning", "thinking", "reasoning_content", "refusal")
"""The types of content block whose text is among the notes."""

# OpenAI's and Google's name, Anthropic's, Bedrock's and Ollama's.
_FINISH_REASONS = ("finish_reason", "stop_reason", "stopReason", "done_reason")


def notes_of(reply: AIMessage) -> dict[str, Any]:
    """Those of the `NOTES` that a reply has, by name."""
    given, metadata = reply.additional_kwargs, reply.response_metadata
    blocks = [block for block in reply.content if isinstance(block, dict)] if isinstance(reply.content, list) else []
    unwrapped = [block.get("value") if block.get("type") == "non_standard" else block for block in blocks]
    blocks = [block for block in unwrapped if isinstance(block, dict) and block.get("type") in NOTED_BLOCKS]
    refusals = [given.get("refusal"), *(block for block in blocks if block["type"] == "refusal")]
    thoughts = [given.get("reasoning_content"), given.get("reasoning")]
    thoughts += [block for block in blocks if block["type"] != "refusal"]
    cut_short = metadata.get("incomplete_details")  # OpenAI's Responses API.
    reasons = [*map(metadata.get, _FINISH_REASONS), cut_short.get("reason") if isinstance(cut_short, dict) else None]
    notes = {
        "invalid_tool_calls": [
            {key: call.get(key) for key in ("name", "args", "id", "error")} for call in reply.invalid_tool_calls
        ],
        "refusal": "\n".join(dict.fromkeys(_texts(refusals))),
        "reasoning": "\n".join(dict.fromkeys(_texts(thoughts))),
        "finish_reason": next(filter(None, reasons), None),
    }
    return {name: note for name, note in notes.items() if note}


def without_notes(reply: object) -> Any:
    """A reply in plain form without its notes, and so as `plain` gives it and as its hash covers it."""
    return {key: item for key, item in reply.items() if key not in NOTES} if isinstance(reply, dict) else reply


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str) and value:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif isinstance(value, dict):
        yield from _texts([value.get(key) for key in ("text", "summary", "content", *NOTED_BLOCKS)])
