"""The most tokens that a model call can use, as far as its request shows."""

import json
from collections.abc import Mapping
from typing import Any

from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.values.hashing import plain

FRAMING, TOOL_FRAMING = 100, 1_000
"""Tokens that a provider may put around the messages, and around the tools."""
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "num_predict")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video", "media", "file", "input_file")


def text_size(value: object) -> int:
    """The bytes of a value's text, which no tokenizer turns into more tokens.

    Images and sounds are left out, since their size says nothing of their cost.
    """
    return len(json.dumps(_without_media(plain(value)), ensure_ascii=False).encode(errors="replace"))


def most_read(request: LiveRequest) -> int:
    """The most input tokens that a request's text can come to."""
    framing = TOOL_FRAMING if request.options.get("tools") else FRAMING
    return framing + text_size([request.messages, request.options])


def most_written(request: LiveRequest) -> int | None:
    """The most output tokens: by the call's own limit, the model object's or its profile's. None if there is none."""
    model, options = request.model, request.options
    fields = {name: getattr(model, name, None) for name in (*_OUTPUT_LIMITS, "n")}
    fields |= getattr(model, "model_kwargs", None) or {}
    limit = _limit(options) or _limit(fields) or _limit(getattr(model, "profile", None) or {})
    return limit and limit * (options.get("n") or fields["n"] or 1)


def _limit(settings: Mapping[str, Any]) -> int | None:
    # Ollama says "no limit" with -1.
    return max((n for name in _OUTPUT_LIMITS if isinstance(n := settings.get(name), int) and n > 0), default=None)


def _without_media(value: object) -> object:
    if isinstance(value, list):
        return [_without_media(item) for item in value if not (isinstance(item, dict) and item.get("type") in _MEDIA)]
    return {key: _without_media(item) for key, item in value.items()} if isinstance(value, dict) else value
