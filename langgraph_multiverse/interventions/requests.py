"""Editing what goes to a model: its messages, its tools and its settings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage

from langgraph_multiverse.interventions import messages as edits
from langgraph_multiverse.interventions.bound import BoundIntervention, Location, Subject, covering
from langgraph_multiverse.providers.cache_marks import messages_with_marks, tools_with_mark
from langgraph_multiverse.providers.tools import built_in_kind, definition_of, one_by_one, tool_description, tool_name
from langgraph_multiverse.records.in_process import InProcess
from langgraph_multiverse.records.patch import PatchError, apply_payload
from langgraph_multiverse.values.hashing import plain


@dataclass(frozen=True)
class ModelRequest:
    """What goes to a model, in the form that interventions edit."""

    messages: list[BaseMessage]
    """The system prompt included."""
    tools: list[Any] = field(default_factory=list)
    """Tools, or their definitions in a provider's format. One that is patched comes back as a definition."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The settings that interventions have changed."""
    model: Any = None
    """Another model to ask, or its `provider:name`."""
    params: Mapping[str, Any] = field(default_factory=dict)
    """The model's settings before any change, for `ops` to work on."""


RequestEdit = Callable[[BoundIntervention, Location, ModelRequest], ModelRequest]


def edit_request(bindings: Sequence[BoundIntervention], location: Location, request: ModelRequest) -> ModelRequest:
    """The request of the model call at this location, as the interventions that cover it leave it."""
    return edited_by(covering(bindings, "request", location), location, request)


def edited_by(bindings: Sequence[BoundIntervention], location: Location, request: ModelRequest) -> ModelRequest:
    """The request after each of these interventions in turn, wherever their targets lie."""
    edited = request
    for binding in bindings:
        if edit := binding.kind.edit_request:
            edited = edit(binding, location, edited)
    if _shape(edited.messages) != _shape(request.messages):
        edited = replace(edited, messages=edits.paired(edited.messages))
    if edited.messages != request.messages:
        edited = replace(edited, messages=messages_with_marks(edited.messages, request.messages))
    return edited


def on_messages(edit: Callable[[BoundIntervention, Location, list[BaseMessage]], list[BaseMessage]]) -> RequestEdit:
    """An edit of a list of messages, as an edit of the request that holds them."""
    return lambda binding, location, request: replace(request, messages=edit(binding, location, request.messages))


def mask_tool(binding: BoundIntervention, location: Location, request: ModelRequest) -> ModelRequest:
    """The request without the tools that the target picks."""
    return _with_tools(request, [tool for tool in one_by_one(request.tools) if not _masks(binding, location, tool)])


def patch_tool(binding: BoundIntervention, location: Location, request: ModelRequest) -> ModelRequest:
    """The request with the definitions of the tools that the target picks patched."""
    tools = [
        binding.apply(location, _subject(tool), partial(_patch_schema, binding.payload, tool), tool)
        for tool in one_by_one(request.tools)
    ]
    return _with_tools(request, tools)


def reconfigure(binding: BoundIntervention, location: Location, request: ModelRequest) -> ModelRequest:
    """The request with other settings, or another model."""
    return binding.apply(location, Subject(request.params), partial(_reconfigure, binding.payload, request), request)


def _shape(messages: Sequence[BaseMessage]) -> list[Any]:
    """Each message's tool calls. While these stay the same, no call has lost its result."""
    return [getattr(message, "tool_calls", None) for message in messages]


def _with_tools(request: ModelRequest, tools: list[Any]) -> ModelRequest:
    is_same = tools == one_by_one(request.tools)
    return request if is_same else replace(request, tools=tools_with_mark(tools, request.tools))


def _subject(tool: object) -> Subject:
    definition = definition_of(tool)
    name = tool_name(definition)
    return Subject(definition, tool_description(definition), tools=[name], identity=lambda: name)


def _masks(binding: BoundIntervention, location: Location, tool: object) -> bool:
    """Whether the target picks a tool. Its name is then noted, so that a call of it is refused too."""
    subject = _subject(tool)
    if hit := binding.hits(location, subject):
        binding.note_done(*subject.tools)
    return hit


def _patch_schema(payload: Mapping[str, Any], tool: object) -> dict[str, Any]:
    """A tool's definition, patched. Payloads see `{"name", "description", "parameters"}` for every provider."""
    definition = definition_of(tool)
    if kind := built_in_kind(definition):
        raise PatchError(f"{kind} is the provider's own tool, and has no schema to patch. tool_mask takes it away.")
    body = dict(definition.get("function", definition))
    if anthropic := "input_schema" in body:
        body["parameters"] = body.pop("input_schema")
    if isinstance(payload.get("value"), str):
        payload = {"merge": {"description": payload["value"]}}
    elif "ops" in payload:
        payload = {"ops": [{"path": "/description", **op} for op in payload["ops"]]}
    patched = apply_payload(payload, body)
    if not isinstance(patched, dict) or patched.setdefault("name", body.get("name")) != body.get("name"):
        raise PatchError("a tool's definition must stay a mapping with the same name.")
    if anthropic:
        patched["input_schema"] = patched.pop("parameters", {"type": "object", "properties": {}})
    return {**definition, "function": patched} if "function" in definition else patched


def _reconfigure(payload: Mapping[str, Any], request: ModelRequest) -> ModelRequest:
    value = payload.get("value")
    if isinstance(value, str | BaseChatModel | InProcess):
        return replace(request, model=value)
    if "ops" in payload:
        before = plain(dict(request.params))
        value = {key: item for key, item in apply_payload(payload, before).items() if before.get(key) != item}
    changes = payload.get("merge", value)
    if not isinstance(changes, dict):
        raise PatchError("give settings as merge={...}, or another model as value='provider:name' or a chat model.")
    return replace(request, settings={**request.settings, **changes})
