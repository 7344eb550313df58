"""What is recorded of streams: how a model's answer was divided, and the custom chunks that a tool wrote."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, message_chunk_to_message
from langchain_core.outputs import ChatGenerationChunk

from langgraph_multiverse.capture.frames import CallFrame, current_frame
from langgraph_multiverse.compat.graphs import RUNTIME

MAX_CUSTOM_CHUNKS = 10_000
"""For one call. It holds a long answer that a tool passes on token by token, and bounds an endless progress bar."""

_TEXT_FIELDS = ("text", "thinking", "reasoning")


def text_field(block: Any) -> str | None:
    """The field of a content block that grows as the stream goes on."""
    names = _TEXT_FIELDS if isinstance(block, dict) else ()
    return next((name for name in names if isinstance(block.get(name), str) and block[name]), None)


def text_length(content: object) -> int:
    """How much text a chunk of a model's stream holds.

    Only lengths are recorded, since a secret that is cut into chunks could not be found and withheld later.
    """
    if not isinstance(content, list):
        return len(content) if isinstance(content, str) else 0
    return sum(len(block[name]) for block in content if (name := text_field(block)))


def message_so_far(chunks: Sequence[Any]) -> BaseMessage:
    """The part of an answer that came before its stream was left, or broke."""
    if not isinstance(chunks[0], ChatGenerationChunk):
        return AIMessage("".join(chunk.text for chunk in chunks))
    first, *rest = (chunk.message for chunk in chunks)
    return message_chunk_to_message(first + rest if rest else first)


def watch_custom_chunks(config: Mapping[str, Any]) -> None:
    """Have the stream writer of the task with this config note what calls write to it."""
    runtime = config.get("configurable", {}).get(RUNTIME)
    if runtime is not None and not isinstance(runtime.stream_writer, _NotingWriter):
        # The runtime is frozen, but it is this task's own copy.
        object.__setattr__(runtime, "stream_writer", _NotingWriter(runtime.stream_writer))


class _NotingWriter:
    """A task's stream writer, which also notes each chunk on the call that wrote it."""

    def __init__(self, write: Callable[[Any], None]) -> None:
        self._write = write

    def __call__(self, chunk: object) -> None:
        frame = current_frame()
        if isinstance(frame, CallFrame) and frame.served is None:
            with suppress(Exception):  # A chunk that cannot be stored changes no outcome.
                _note(frame, frame.recorder.sink.freeze(chunk))
        self._write(chunk)


def _note(frame: CallFrame, chunk: object) -> None:
    """Note a chunk on a call, and on the calls around it, since nothing inside a served call runs."""
    if len(noted := frame.scratch.setdefault("custom", [])) < MAX_CUSTOM_CHUNKS:
        noted.append(chunk)
    for outer in list(frame.step.open_calls.values()) if frame.step and frame.inside else ():
        if outer.label == frame.inside:
            _note(outer, chunk)
