"""What ties a model's answer to its provider, and how an edited answer is freed of it.

| Tie | Rule |
|---|---|
| Anthropic's signed thinking | It must come back unchanged, after the prompt, tools and messages that it followed |
| OpenAI's reasoning item | It must come back with the item that followed it, which is known by its id |
| OpenAI's response id | With `use_previous_response_id`, the server's copy stands for the answer and all before it |
| A second copy of the tool calls | It is sent in place of `tool_calls` |
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from pydantic import BaseModel

Content = str | list[str | dict[Any, Any]]
"""A message's content: text, or a list of blocks."""

EDITED = "edited_"
"""Put before a response id whose stored copy no longer stands for the conversation. Clients then send it whole."""

_REASONING_BLOCKS = ("thinking", "redacted_thinking", "reasoning", "reasoning_content")
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "function_call_signature")
_CALL_COPIES = ("tool_calls", "function_call", "__gemini_function_call_thought_signatures__")
# `output_version="v0"` keeps the reasoning item and the item ids here, and not in the content.
_ITEM_COPIES = ("reasoning", "__openai_function_call_ids__")


def reasoning_text(content: object) -> str:
    """The thinking, or the summary of it, in a message's content."""
    return "".join(map(_thought, _blocks(content)))


def has_signed_thinking(content: object) -> bool:
    """Whether it holds thinking that is good only after the very conversation that it was written in."""
    return any(map(_is_signed, _blocks(content)))


def is_signed(message: BaseMessage) -> bool:
    """Whether an answer's thinking is bound to the conversation before it.

    Gemini signs its own, but does not bind it.
    """
    return has_signed_thinking(message.content) and "google" not in message.response_metadata.get("model_provider", "")


def is_stored(message: BaseMessage) -> bool:
    """Whether a client may send this answer's id in place of the conversation up to it."""
    return str(message.response_metadata.get("id")).startswith("resp_")


def without_signed_thinking(message: BaseMessage) -> BaseMessage:
    """An answer without its signed thinking, as Anthropic itself drops a block that fails its check."""
    if not is_signed(message):
        return message
    return message.model_copy(update={"content": [block for block in message.content if not _is_signed(block)]})


def without_stored_copy(message: BaseMessage) -> BaseMessage:
    """The answer, with an id that no client takes for a stored response."""
    if not is_stored(message):
        return message
    metadata = message.response_metadata
    return message.model_copy(update={"response_metadata": {**metadata, "id": EDITED + metadata["id"]}})


def without_call_copies(message: AIMessage) -> AIMessage:
    """The answer with its tool calls in `tool_calls` alone."""
    content = message.content
    if isinstance(content, list):
        content = [block for block in content if _type(block) not in _CALL_BLOCKS]
    others = {key: value for key, value in message.additional_kwargs.items() if key not in _CALL_COPIES}
    return message.model_copy(update={"content": content or "", "additional_kwargs": others})


def without_reasoning(message: AIMessage) -> AIMessage:
    """The answer's text, media and tool calls, which any provider can read."""
    bare = without_call_copies(message)
    if isinstance(bare.content, list):
        bare.content = [block for block in bare.content if _type(_inner(block)) not in _REASONING_BLOCKS] or ""
    return bare


def as_edited(new: AIMessage, old: AIMessage) -> AIMessage:
    """An answer that was changed from `old`, without what its provider would refuse or use in its place.

    Signed and stored reasoning goes. If that is all that the edit changed, it stays as text, so that it is read.
    """
    metadata = dict(without_stored_copy(new).response_metadata)
    if isinstance(new.content, str):
        metadata.pop("output_version", None)  # It promises a list of blocks.
    new = new.model_copy(update={"response_metadata": metadata})
    if not (any(map(_is_sealed, _blocks(new.content))) or _has_item_ids(new)):
        return new
    only_reasoning = new.text == old.text and new.tool_calls == old.tool_calls
    content: list[Any] = []
    for block in new.content if isinstance(new.content, list) else ():
        if not _is_sealed(block):
            content.append(_without_item_id(block))
        elif only_reasoning and _blocks(old.content) and block not in _blocks(old.content) and _thought(block):
            content.append({"type": "text", "text": _thought(block)})
    others = {key: value for key, value in new.additional_kwargs.items() if key not in _ITEM_COPIES}
    kept = content if isinstance(new.content, list) else new.content
    return without_call_copies(new.model_copy(update={"content": kept, "additional_kwargs": others}))


def with_parsed(message: BaseMessage, response_format: object) -> BaseMessage:
    """The answer with the `parsed` field that OpenAI's client adds, and `with_structured_output` reads.

    Text that does not fit a pydantic schema raises, as it does in the client.
    """
    if not response_format or not isinstance(message, AIMessage) or "parsed" in message.additional_kwargs:
        return message
    parsed = None
    if isinstance(response_format, type) and issubclass(response_format, BaseModel):
        parsed = None if message.tool_calls else response_format.model_validate_json(message.text)
    else:
        with suppress(ValueError):
            parsed = json.loads(message.text)
    if parsed is None:
        return message
    return message.model_copy(update={"additional_kwargs": {**message.additional_kwargs, "parsed": parsed}})


def _blocks(content: object) -> list[Mapping[str, Any]]:
    return [block for block in content if isinstance(block, dict)] if isinstance(content, list) else []


def _type(block: object) -> Any:
    return block.get("type") if isinstance(block, dict) else None


def _inner(block: Any) -> Any:
    """LangChain's standard form wraps a block that it has no type for."""
    return block.get("value") if _type(block) == "non_standard" else block


def _thought(block: Any) -> str:
    if _type(block) not in _REASONING_BLOCKS:
        return ""
    parts = [*_blocks(block.get("summary")), *_blocks(block.get("content")), *_blocks([block.get("reasoning_content")])]
    texts = [block.get("thinking"), block.get("reasoning"), *(part.get("text") for part in parts)]
    return "\n".join(text for text in texts if isinstance(text, str))


def _is_signed(block: object) -> bool:
    if _type(block := _inner(block)) not in _REASONING_BLOCKS:
        return False
    holders = _blocks([block, block.get("extras"), block.get("reasoning_content")])
    return block["type"] == "redacted_thinking" or any(holder.get("signature") for holder in holders)


def _is_sealed(block: Any) -> bool:
    """Whether a block is reasoning that its provider would check, by a signature or against a stored item."""
    return _is_signed(block) or (_type(block) == "reasoning" and str(block.get("id")).startswith("rs_"))


def _has_item_ids(message: AIMessage) -> bool:
    """Whether an answer still names the items of a stored OpenAI response."""
    in_content = any(_without_item_id(block) is not block for block in _blocks(message.content))
    return in_content or str(message.response_metadata.get("id")).startswith(EDITED)


def _without_item_id(block: Any) -> Any:
    is_item = _type(block) in ("text", "refusal") and str(block.get("id")).startswith("msg_")
    return {key: value for key, value in block.items() if key != "id"} if is_item else block
