"""Answering a chat model's calls in a replay."""

import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatResult, LLMResult
from langchain_core.utils.function_calling import convert_to_openai_tool

from langgraph_multiverse.capture.frames import FRAMES, CallFrame, Frame
from langgraph_multiverse.capture.handler import PATCHED_SETTINGS
from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.compat.runnables import invocation_params
from langgraph_multiverse.hashing import digest, plain
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.requests import ModelRequest, edit_request
from langgraph_multiverse.interventions.responses import UNANSWERED, CallDetails, edit_proposals, edit_reply, policy_at
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.requests import plain_request, request_messages, without_secrets
from langgraph_multiverse.journal.tree import TreeCall
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.state import LiveRequest
from langgraph_multiverse.replay.step import StepReplay
from langgraph_multiverse.sync_async import Work

ASKED: ContextVar[tuple[Location, TreeCall | None] | None] = ContextVar("multiverse_model_call", default=None)
"""Where the model call that is under way stands. It is known before its callbacks fire, and needed after."""

PIECES: ContextVar[list[int] | None] = ContextVar("multiverse_stream_pieces", default=None)
"""Filled with the lengths of a served answer's chunks, for a node that reads the model's stream."""


def chat_model(given: Any) -> BaseChatModel:
    if not isinstance(given, str):
        return given  # type: ignore[no-any-return]
    from langchain.chat_models import init_chat_model

    return init_chat_model(given)


def generate(
    running: StepReplay,
    owner: Frame,
    model: BaseChatModel,
    batch: list[list[BaseMessage]],
    options: dict[str, Any],
    proceed: Callable[..., Work[Any]],
) -> Work[Any]:
    """Patch a request before any callback sees it, so that the record and the trace hold what was really sent."""
    replay = running.replay
    if len(batch) > 1:
        # Each prompt is a call of its own, with its own place in the record.
        generations = []
        for prompt in batch:
            generations += (yield from generate(running, owner, model, [prompt], options, proceed)).generations
        return LLMResult(generations=generations)

    def ends_alike(entry: CallEntry) -> bool:
        return digest(request_messages(entry, only_new=True)[-1:]) == digest(batch[0][-1:])

    hint = running.stands_for("model", None, owner.label, ends_alike)
    location = replay.location(running.step, "call", "model", hint)
    if replay.bindings:
        tools = options.get("tools") or []
        params = without_secrets({k: v for k, v in invocation_params(model, options).items() if k != "tools"})
        request = edit_request(replay.bindings, location, ModelRequest(batch[0], list(tools), params=params))
        batch = [request.messages]
        model, options = _apply(model, options, request)
    token = ASKED.set((location, hint))
    try:
        return (yield from proceed(model, batch, **options))
    finally:
        ASKED.reset(token)


def _apply(
    model: BaseChatModel, options: dict[str, Any], request: ModelRequest
) -> tuple[BaseChatModel, dict[str, Any]]:
    options = dict(options)
    if request.tools != list(options.get("tools") or []):
        options["tools"] = request.tools
        names = {convert_to_openai_tool(tool).get("function", {}).get("name") for tool in request.tools}
        if not request.tools or _chosen_tool(options.get("tool_choice")) not in {None, "any", "auto", "none", *names}:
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


def _chosen_tool(choice: Any) -> str | None:
    """A `tool_choice` in any provider's spelling, as `bind_tools` takes it."""
    if isinstance(choice, dict):
        choice = choice.get("function", choice).get("name") or choice.get("type")
    return "any" if choice in ("required", True) else choice or None


def _swap(old: BaseChatModel, new: BaseChatModel, options: dict[str, Any]) -> tuple[BaseChatModel, dict[str, Any]]:
    if type(old) is type(new):
        return new, options
    common = ("stop", "callbacks", "tags", "metadata", "run_name", "run_id", "response_format")
    kept = {name: options[name] for name in common if name in options}
    if not options.get("tools"):
        return new, kept
    tools = [convert_to_openai_tool(tool) for tool in options["tools"]]
    bound: Any = new.bind_tools(tools, tool_choice=_chosen_tool(options.get("tool_choice")))
    return getattr(bound, "bound", bound), {**kept, **getattr(bound, "kwargs", {})}


def answer(
    running: StepReplay, frame: CallFrame, live: Callable[[], Work[ChatResult]], request: LiveRequest
) -> Work[ChatResult]:
    replay = running.replay
    location, hint = ASKED.get() or (replay.location(running.step, "call", "model"), None)
    policy = policy_at(replay.bindings, location, CallDetails(), replay.policy)
    keeps = running.is_kept or (hint is not None and replay.matcher.is_kept(hint))
    recorded = running.lookup(frame, hint) if policy.models != "resample" or keeps or replay.holds(location) else None
    yield from running.inject(frame, location, CallDetails(), recorded)
    bindings = running.bindings_for(recorded)
    result = None
    if (reply := edit_reply(bindings, location, UNANSWERED)) is not UNANSWERED:
        running.patched(frame)
    elif recorded:
        yield from running.linger(recorded)
        reply = running.serve(frame, recorded)
    else:
        if policy.models == "recorded":
            actual = plain_request(_as_entry(frame))
            then = plain_request(hint.entry) if hint else None
            replay.diverge(messages.diverged(replay.where(running.step), "the model", then, actual))
        if policy.models != "resample" or hint is None or hint.entry.request_hash != frame.request_hash:
            replay.note_miss(running.step, "the model with a new request", policy)
        running.leave_record()
        frame.source = "live"
        result = yield from replay.live_model(live, request, _message)
        reply = [generation.message for generation in result.generations]
    first, *others = reply if isinstance(reply, list) else [reply]
    edited = edit_proposals(bindings, location, edit_reply(bindings, location, first))
    if edited is not first:
        if result:
            frame.extra["paid"] = tokens_of(_message(result))
        running.patched(frame)
    elif result:
        return result
    elif frame.served and (pieces := PIECES.get()) is not None:
        pieces.extend((frame.served.extra or {}).get("pieces", ()))
    return ChatResult(generations=[ChatGeneration(message=message) for message in (edited, *others)])


def unrecorded_answer(replay: Any, step: Any, live: Callable[[], Work[Any]], request: LiveRequest) -> Work[Any]:
    """A call that no callback of ours saw: it is not in the record, and this run's record will lack it too."""
    replay.counts.escaped.append("a model call")
    if replay.policy.models == "recorded" or step is None or step.is_kept:
        replay.diverge(messages.escaped(replay.where(step.step) if step else "A tool", "a model"))
    return replay.live_model(live, request, _message)  # type: ignore[no-any-return]


def _message(result: ChatResult) -> BaseMessage | None:
    return result.generations[0].message if result.generations else None


def _as_entry(frame: CallFrame) -> CallEntry:
    return CallEntry(b"", 0, 0, frame.kind, frame.name, 0.0, 0.0, frame.request_hash, "", frame.request)


def served_frame(run_manager: Any) -> CallFrame | None:
    frame = FRAMES.get(run_manager.run_id) if run_manager else None
    return frame if isinstance(frame, CallFrame) else None


def chunks_of(message: BaseMessage, pieces: list[int]) -> Iterator[AIMessageChunk]:
    """A whole answer as the stream it was read as, or as one chunk."""
    content: Any = message.content
    if isinstance(content, str) and pieces and sum(pieces) == len(content):
        start = 0
        for length in pieces:
            yield AIMessageChunk(content=content[start : start + length], id=message.id)
            start += length
        content = ""
    calls: list[Any] = [*message.tool_calls, *message.invalid_tool_calls] if isinstance(message, AIMessage) else []
    yield AIMessageChunk(
        content=content,
        id=message.id,
        name=message.name,
        additional_kwargs=message.additional_kwargs,
        response_metadata=message.response_metadata,
        usage_metadata=getattr(message, "usage_metadata", None),
        tool_call_chunks=[
            {"name": c["name"], "id": c["id"], "index": i, "args": c["args"] if "error" in c else json.dumps(c["args"])}
            for i, c in enumerate(calls)
        ],
        chunk_position="last",
    )
