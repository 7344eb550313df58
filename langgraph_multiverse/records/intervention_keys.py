"""The keywords that the intervention classes take.

Each class names one of these mappings in its `__init__`. Editors and type checkers read it there, and the class
derives from it which target keys and payloads it accepts, and what `inspect.signature` shows.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from langgraph_multiverse.records.base import Spec
from langgraph_multiverse.records.run import Call, CallKind, Step


class _Common(TypedDict, total=False):
    target: Spec | Mapping[str, Any]
    expected_base_hash: str | None


class _Replacement(TypedDict, total=False):
    value: Any
    merge: Mapping[str, Any] | None


class _Payload(_Replacement, total=False):
    ops: Sequence[Mapping[str, Any]] | Mapping[str, Any] | None


class _Position(_Common, total=False):
    step: int | str | Step | None
    turn: int | None
    occurrence: int | None


class SnapshotKeys(_Common, total=False):
    """Selects a snapshot by its name."""

    snapshot: str | None


class StepKeys(_Position, SnapshotKeys, total=False):
    """Selects steps."""

    node: str | None


class CallKeys(StepKeys, total=False):
    """Selects calls by where they are made."""

    call: str | Call | None
    call_kind: CallKind | None


class ContentKeys(CallKeys, total=False):
    """Selects what a call sends or returns, by its text or its hash."""

    text: str | None
    artifact: str | None


class _ToolCall(TypedDict, total=False):
    tool: str | None
    tool_call_id: str | None


class PromptKeys(ContentKeys, total=False):
    """Selects prompts."""

    message: str | None
    role: str | None


class MessageKeys(PromptKeys, _ToolCall, total=False):
    """Selects messages."""


class MemoryKeys(ContentKeys, total=False):
    """Selects items of the memory store."""

    namespace: str | Sequence[str] | None
    key: str | None


class StateKeys(StepKeys, total=False):
    """Selects a part of the state."""

    pointer: str | None


class ToolKeys(ContentKeys, total=False):
    """Selects tools that a model is offered."""

    tool: str | None


class CallEdit(CallKeys, _Payload, total=False):
    """Selects calls, and gives a payload."""


class ContentEdit(ContentKeys, _Payload, total=False):
    """Selects what a call returns, and gives a payload."""


class PromptEdit(PromptKeys, _Payload, total=False):
    """Selects prompts, and gives a payload."""


class MessageEdit(MessageKeys, _Payload, total=False):
    """Selects messages, and gives a payload."""


class StateEdit(StateKeys, _Payload, total=False):
    """Selects a part of the state, and gives a payload."""


class ToolEdit(ToolKeys, _Payload, total=False):
    """Selects offered tools, and gives a payload."""


class ToolCallEdit(ContentKeys, _ToolCall, _Payload, total=False):
    """Selects tool calls, and gives a payload."""


class ReplyEdit(ToolCallEdit, total=False):
    """Selects a model's answers, and gives a payload."""

    message: str | None


class InputEdit(_Position, _Payload, total=False):
    """Selects a part of a turn's input, and gives a payload."""

    pointer: str | None
    text: str | None


class CallSettings(CallKeys, _ToolCall, _Replacement, total=False):
    """Selects calls, and gives a mapping that says how to treat them."""
