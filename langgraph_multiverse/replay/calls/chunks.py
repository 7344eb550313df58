"""A model's whole answer, or its error, as the stream that a node reads."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.capture.streams import message_so_far, text_field, text_length
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.replay.state.step import stall
from langgraph_multiverse.sync_async import Work


class Streamed(NamedTuple):
    """The chunks that a stream's reader gets, and the work that ends the stream."""

    chunks: list[AIMessageChunk]
    ending: Work[None]
    """To be run after the last chunk. It raises what broke the stream, if anything did."""


def as_stream(frame: CallFrame | None, outcome: BaseMessage | Exception) -> Streamed:
    """An answer or an error as a stream, divided as the provider divided it, in the record or just now."""
    recorded = (frame.served.extra or {}) if frame and frame.served else {}
    pieces = recorded.get("pieces", frame.pieces if frame else ())
    if not isinstance(outcome, Exception):
        return Streamed(_chunks(outcome, pieces), _end(frame, None))
    partial = message_so_far(frame.chunks) if frame and frame.chunks else thaw(recorded.get("partial"))
    return Streamed(_chunks(partial, pieces, is_whole=False) if partial else [], _end(frame, outcome))


def _end(frame: CallFrame | None, error: Exception | None) -> Work[None]:
    """End a stream as the recorded one ended: at once, by outlasting its step, or with its error."""
    if frame and frame.served and "partial" in (frame.served.extra or {}):
        yield from stall(frame, frame.served)
    if error:
        raise error


def _chunks(message: BaseMessage, pieces: Sequence[int], *, is_whole: bool = True) -> list[AIMessageChunk]:
    """A message as chunks whose texts have the lengths `pieces`. All but the text comes with the last."""
    contents = _divided(message.content, pieces)
    if contents is None:
        contents = [message.content]
    elif is_whole and pieces[-1]:
        contents.append(message.content[:0])
    calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls] if isinstance(message, AIMessage) else []
    last = AIMessageChunk(
        content=contents[-1],
        id=message.id,
        name=message.name,
        additional_kwargs=message.additional_kwargs,
        response_metadata=message.response_metadata,
        usage_metadata=getattr(message, "usage_metadata", None),
        tool_call_chunks=[
            {"name": c["name"], "id": c["id"], "index": i, "args": c["args"] if "error" in c else json.dumps(c["args"])}
            for i, c in enumerate(calls)
        ],
        chunk_position="last" if is_whole else None,
    )
    # The provider's name tells LangChain how to read the blocks.
    provider = {key: value for key, value in message.response_metadata.items() if key == "model_provider"}
    return [
        *(AIMessageChunk(content=content, id=message.id, response_metadata=provider) for content in contents[:-1]),
        last,
    ]


def _divided(content: str | list[Any], pieces: Sequence[int]) -> list[Any] | None:
    """One content for each piece, or None if they do not fit, as after an edit."""
    if not pieces or sum(pieces) != text_length(content):
        return None
    if not isinstance(content, str):
        divided = list(_divided_blocks(content, pieces))
        return (
            divided
            if (AIMessageChunk(content=[]) + [AIMessageChunk(content=each) for each in divided]).content == content
            else None
        )
    texts, start = [], 0
    for length in pieces:
        texts.append(content[start : start + length])
        start += length
    return texts


def _divided_blocks(blocks: list[Any], pieces: Sequence[int]) -> Iterator[list[Any]]:
    """A list of content blocks for each piece.

    A block's other fields come with the start of its text, and one with no text comes as soon as it can.
    """
    position = offset = 0
    for length in pieces:
        parts = []
        while position < len(blocks):
            block = blocks[position]
            if (name := text_field(block)) is None:
                parts.append(block)
                position += 1
                continue
            if not (text := block[name][offset : offset + length]):
                break
            parts.append(
                {key: value for key, value in block.items() if not offset or key in ("type", "index")} | {name: text}
            )
            length, offset = length - len(text), offset + len(text)
            if offset == len(block[name]):
                position, offset = position + 1, 0
        yield parts
