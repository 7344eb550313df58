"""The hooks around a chat model's call: one edits its request, and one has the responders answer it."""

import copy
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, Callbacks
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatResult, LLMResult

from langgraph_multiverse.capture.frames import FRAMES, CallFrame, Frame, frame_under
from langgraph_multiverse.capture.handler import PATCHED_SETTINGS, RecordingHandler
from langgraph_multiverse.compat.runnables import invocation_params
from langgraph_multiverse.compat.stack import in_model_or_handler
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.requests import ModelRequest, edit_request
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.requests import request_messages, without_secrets
from langgraph_multiverse.journal.tree import TreeCall
from langgraph_multiverse.providers.actions import settings_of, without_masked_servers
from langgraph_multiverse.providers.caching import reseeded, uncached
from langgraph_multiverse.providers.tools import chosen_tool, portable, tool_name
from langgraph_multiverse.replay.assistant import chat_model
from langgraph_multiverse.replay.calls.block import unrecorded_model_call
from langgraph_multiverse.replay.calls.pending import ModelCall
from langgraph_multiverse.replay.calls.provider_actions import LIVE_MODEL_CALL, check_provider_actions
from langgraph_multiverse.replay.graph.recorder import answer_call
from langgraph_multiverse.replay.graph.tracing import mark_in_trace
from langgraph_multiverse.replay.hooks.wrapping import Proceed
from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.replay.state.scopes import current_scope, guarded_scope
from langgraph_multiverse.replay.state.step import StepReplay, running_step
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import digest, plain

ASKED: ContextVar[tuple[Location, TreeCall | None] | None] = ContextVar("multiverse_model_call", default=None)
"""Where the model call that is under way stands. It is known before its callbacks fire, and needed after."""

READ: ContextVar[list[CallFrame] | None] = ContextVar("multiverse_read_stream", default=None)
"""Set while a node reads a model's stream. It is given the frame of that call."""


def request_model(
    proceed: Proceed,
    model: BaseChatModel,
    messages: list[list[BaseMessage]],
    stop: list[str] | None = None,
    callbacks: Callbacks = None,
    **options: Any,
) -> Work[Any]:
    """The hook on `generate`, before a model's callbacks fire. It applies the interventions on requests."""
    owner = frame_under(getattr(callbacks, "parent_run_id", None))
    running = running_step(owner)
    if owner is None or running is None or in_model_or_handler():
        return proceed(model, messages, stop, callbacks, **options)
    return _generate(running, owner, model, messages, {"stop": stop, "callbacks": callbacks, **options}, proceed)


def _generate(
    running: StepReplay,
    owner: Frame,
    model: BaseChatModel,
    batch: list[list[BaseMessage]],
    options: dict[str, Any],
    proceed: Callable[..., Work[Any]],
) -> Work[Any]:
    """Patch a request before any callback sees it, so that the record and the trace hold the edited one."""
    if len(batch) > 1:
        # Each prompt is a call of its own, with its own place in the record.
        generations = []
        for prompt in batch:
            generations += (yield from _generate(running, owner, model, [prompt], options, proceed)).generations
        return LLMResult(generations=generations)
    location, hint, model, messages, options = prepare_request(running, owner, model, batch[0], options)
    token = ASKED.set((location, hint))
    try:
        return (yield from proceed(model, [messages], **options))
    finally:
        ASKED.reset(token)


def prepare_request(
    running: StepReplay, owner: Frame, model: Any, messages: list[BaseMessage], options: dict[str, Any]
) -> tuple[Location, TreeCall | None, Any, list[BaseMessage], dict[str, Any]]:
    """Where a call stands, the recorded call that stands there, and its request as interventions change it."""

    def ends_alike(entry: CallEntry) -> bool:
        return digest(request_messages(entry, only_new=True)[-1:]) == digest(messages[-1:])

    replay, hint = running.replay, running.stands_for("model", None, owner.label, ends_alike)
    location = replay.location(running.step, "call", "model", hint)
    if not replay.bindings:
        return location, hint, model, messages, options
    tools = options.get("tools") or []
    params = without_secrets({k: v for k, v in invocation_params(model, options).items() if k != "tools"})
    request = edit_request(replay.bindings, location, ModelRequest(messages, list(tools), params=params))
    model, options = _apply(model, options, request)
    return location, hint, model, request.messages, options


def _apply(
    model: BaseChatModel, options: dict[str, Any], request: ModelRequest
) -> tuple[BaseChatModel, dict[str, Any]]:
    """The model and the options that send an edited request. The graph's own model is never changed."""
    options = dict(options)
    if request.tools != list(options.get("tools") or []):
        options |= {**without_masked_servers(settings_of(model, options), request.tools), "tools": request.tools}
        names = set(map(tool_name, request.tools))
        if not request.tools or chosen_tool(options.get("tool_choice")) not in {None, "any", "auto", "none", *names}:
            for option in ("tool_choice", *(() if request.tools else ("tools", "parallel_tool_calls"))):
                options.pop(option, None)
    if request.model is not None:
        model, options = _swap(model, chat_model(request.model), options)
    if request.settings:
        known = {name: name for name in type(model).model_fields}
        known |= {field.alias: name for name, field in type(model).model_fields.items() if field.alias}
        model = model.model_copy(update={known[key]: value for key, value in request.settings.items() if key in known})
        options |= {key: value for key, value in request.settings.items() if key in options or key not in known}
    if request.settings or request.model is not None:
        patched = {**plain(request.settings), **({} if request.model is None else {"class": type(model).__name__})}
        options["metadata"] = {**(options.get("metadata") or {}), PATCHED_SETTINGS: patched}
    return model, options


def _swap(old: BaseChatModel, new: BaseChatModel, options: dict[str, Any]) -> tuple[BaseChatModel, dict[str, Any]]:
    """Another model, with those of the call's options and tools that it can take."""
    if type(old) is type(new):
        return new, options
    common = ("stop", "callbacks", "tags", "metadata", "run_name", "run_id", "response_format")
    kept = {name: options[name] for name in common if name in options}
    if not (tools := portable(options.get("tools") or ())):
        return new, kept
    bound: Any = new.bind_tools(tools, tool_choice=chosen_tool(options.get("tool_choice")))
    return getattr(bound, "bound", bound), {**kept, **getattr(bound, "kwargs", {})}


def answer_model(
    proceed: Proceed,
    model: BaseChatModel,
    messages: list[BaseMessage],
    *args: Any,
    run_manager: BaseRunManager | None = None,
    **kwargs: Any,
) -> Work[Any]:
    """The hook after a model's start callback, and before its cache and its provider. It asks the responders."""

    def ask(sent: list[BaseMessage]) -> Work[Any]:
        asked, options = _afresh(model, kwargs)
        is_read = isinstance(frame, CallFrame) and frame.chunks is not None
        manager = _streaming(run_manager) if is_read else _unwatched(run_manager)
        return proceed(asked, sent, *args, run_manager=manager, **options)

    live, request = partial(ask, messages), LiveRequest(model, (messages, *args), kwargs)
    frame = FRAMES.get(run_manager.run_id) if run_manager else None
    if not isinstance(frame, CallFrame) or (running := running_step(frame)) is None:
        if outer := LIVE_MODEL_CALL.get():
            yield from check_provider_actions(outer.replay, outer.where, outer.policy, request)
        # Outside a guarded scope it is part of a live call, which answers for all that it does.
        result: ChatResult = (
            yield from unrecorded_model_call(scope, live, request) if (scope := guarded_scope()) else live()
        )
        return result
    mark_in_trace(run_manager, frame)
    location, hint = ASKED.get() or (running.replay.location(running.step, "call", "model"), None)
    if (read := READ.get()) is not None and not read:
        read.append(frame)
        frame.chunks = []
    call = ModelCall(running, frame, location, hint, live, request=request, messages=messages, ask=ask)
    result = yield from answer_call(call)
    return result


class _WantsStream(BaseCallbackHandler):
    """LangChain streams from the provider if a handler has these two methods."""

    run_inline = True

    def tap_output_iter(self, run_id: object, output: object) -> Any:
        return output

    tap_output_aiter = tap_output_iter


def _streaming(run_manager: Any) -> Any:
    """A run manager that makes LangChain stream from the provider, as it would for the node that reads."""
    manager = copy.copy(run_manager)
    manager.handlers = [*manager.handlers, _WantsStream()]
    return manager


def _afresh(model: BaseChatModel, options: dict[str, Any]) -> tuple[BaseChatModel, dict[str, Any]]:
    """A model and options that go round the application's cache and, in a rollout, any fixed seed."""
    scope = current_scope()
    if scope is None or not scope.replay.plan.isolated:
        return model, options
    return reseeded(uncached(model), options) if scope.replay.plan.is_rollout else (uncached(model), options)


def _unwatched(run_manager: BaseRunManager | None) -> BaseRunManager | None:
    """A run manager without our handler, if that is its only one.

    Asking it whether it wants a stream is a fifth of a rollout's overhead.
    """
    if run_manager is None or len(run_manager.handlers) != 1:
        return run_manager
    alone = copy.copy(run_manager)
    alone.handlers = [handler for handler in alone.handlers if not isinstance(handler, RecordingHandler)]
    return alone
