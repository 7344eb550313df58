"""The wrappers by which a replay gets between a graph and the outside. They do nothing outside a replay."""

import asyncio
import copy
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from uuid import uuid4

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import ensure_config
from langchain_core.tools import BaseTool

from langgraph_multiverse import internals
from langgraph_multiverse.capture import effects
from langgraph_multiverse.capture.callers import in_model_or_handler
from langgraph_multiverse.capture.frames import FRAMES, CallFrame, current_frame, frame_under
from langgraph_multiverse.capture.handler import RELAYED
from langgraph_multiverse.capture.merkle import thaw
from langgraph_multiverse.interventions.responses import (
    UNANSWERED,
    Action,
    edit_arguments,
    edit_documents,
    policy_at,
)
from langgraph_multiverse.records.interventions import RetrievalSubstitution
from langgraph_multiverse.replay import guard, messages, models
from langgraph_multiverse.replay.actions import Attempt, unrecorded_action
from langgraph_multiverse.replay.guard import ACTIVE
from langgraph_multiverse.replay.injected import sight_of
from langgraph_multiverse.replay.nodes import RouterGuard, before_superstep, run_node
from langgraph_multiverse.replay.playing import Playing, playing_of
from langgraph_multiverse.replay.session import SESSION, Permit, Session
from langgraph_multiverse.replay.side_threads import side_saver, side_store
from langgraph_multiverse.replay.tracing import mark_in_trace
from langgraph_multiverse.twins import Work, complete, run_async, run_sync, twin

Proceed = Callable[..., Work[Any]]
"""Calls the original method, in whichever form the caller used."""

# Their tools only hand over to another agent, or call the retriever or the store, which are recorded themselves.
_TRANSPARENT_TOOLS = (
    "langchain_core.tools.retriever",
    "langgraph_supervisor.handoff",
    "langgraph_swarm.handoff",
    "langmem.knowledge.tools",
)
_lock = threading.Lock()
_installed = False


def install() -> None:
    global _installed
    with _lock:
        if _installed:
            return
        guard.install()
        sequence, loop = internals.seams()
        _wrap(sequence, "invoke", "ainvoke", _node, _in_session)
        _wrap(BaseChatModel, "generate", "agenerate", _generate)
        _wrap(BaseChatModel, *internals.MODEL_ANSWERS, _answer)
        _wrap(BaseTool, "run", "arun", _tool)
        _wrap(BaseRetriever, "invoke", "ainvoke", _retriever)
        _wrap_streams()
        loop.tick = _ticking(loop.tick)
        internals.wrap_own_resources(_own_resources)
        effects.unrecorded_effect_hooks.append(_unrecorded)
        _installed = True


def _is_active(*args: Any, **kwargs: Any) -> bool:
    active = ACTIVE.get()
    # A thread or task that a node left running stays in the replay, unless a live call began it.
    return active is not None and not (active.session.is_over and (active.session.is_real or type(active) is Permit))


def _session_of(config: Any) -> Session | None:
    """A graph that a node runs on a thread of its own has lost the config, but not the context."""
    session: Session | None = config["configurable"].get(SESSION) if config and "configurable" in config else None
    return session or (ACTIVE.get().session if _is_active() else None)


def _in_session(sequence: Any, state: Any, config: Any = None, **kwargs: Any) -> bool:
    return _session_of(config) is not None


def _wrap(owner: Any, name: str, async_name: str, body: Callable[..., Work[Any]], applies: Any = _is_active) -> None:
    original, async_original = getattr(owner, name), getattr(owner, async_name)
    proceed = partial(twin, original, async_original)

    @wraps(original)
    def called(*args: Any, **kwargs: Any) -> Any:
        return run_sync(body(proceed, *args, **kwargs)) if applies(*args, **kwargs) else original(*args, **kwargs)

    @wraps(async_original)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if applies(*args, **kwargs):
            return await run_async(body(proceed, *args, **kwargs))
        return await async_original(*args, **kwargs)

    setattr(owner, name, called)
    setattr(owner, async_name, awaited)


def _stand_in(target: Any, name: str, async_name: str, work: Callable[..., Work[Any]]) -> Any:
    """A shallow copy with one pair of methods replaced, so that its callbacks and validation stay real."""
    duplicate = copy.copy(target)

    def called(*args: Any, run_manager: Any = None, **kwargs: Any) -> Any:
        return run_sync(work(run_manager, args, kwargs))

    async def awaited(*args: Any, run_manager: Any = None, **kwargs: Any) -> Any:
        return await run_async(work(run_manager, args, kwargs))

    # Resolving annotations is the dearest part of a tool call, and LangChain does it for each new function.
    called.__annotations__ = awaited.__annotations__ = {}
    duplicate.__dict__.update({name: called, async_name: awaited})
    return duplicate


def _ticking(tick: Callable[[Any], bool]) -> Callable[[Any], bool]:
    @wraps(tick)
    def ticked(loop: Any) -> bool:
        session = _session_of(loop.config)
        if session is None:
            return tick(loop)
        if SESSION in loop.config["configurable"] and not loop.is_nested:
            session.loop = loop
            loop.stop, session.stop_at = session.stop_at or loop.stop, None
        if more := tick(loop):
            before_superstep(session, loop)
        return more

    return ticked


def _own_resources(graph: Any, config: Any, saver: Any, store: Any, cache: Any) -> tuple[Any, Any, Any]:
    playing = getattr(ACTIVE.get(), "playing", None)
    if playing is None or playing.session.is_real or SESSION in config.get("configurable", {}):
        return saver, store, cache
    return saver and side_saver(playing, graph, saver), store and side_store(playing, store), None


class _Body:
    """Takes the place of a node's own steps, ahead of its writers."""

    def __init__(self, steps: list[Any], router_guard: RouterGuard) -> None:
        self.steps = steps
        self.guard = router_guard

    def invoke(self, state: Any, config: Any, **kwargs: Any) -> Any:
        return run_sync(self._run(state, config))

    async def ainvoke(self, state: Any, config: Any, **kwargs: Any) -> Any:
        return await run_async(self._run(state, config))

    async def _in_either_form(self, step: Any, value: Any, config: Any) -> Any:
        try:
            return await step.ainvoke(value, config)
        except NotImplementedError:
            # Middleware with only a sync form refuses before it passes anything on, so nothing is done twice.
            playing = self.guard.playing
            if playing is None or playing.session.source.was_awaited or playing.claimed or playing.step.calls:
                raise
        return await asyncio.to_thread(step.invoke, value, config)

    def _run(self, state: Any, config: Any) -> Work[Any]:
        def body(value: Any) -> Work[Any]:
            for step in self.steps:
                value = yield from twin(step.invoke, partial(self._in_either_form, step), value, config)
            return value

        playing = playing_of(FRAMES.get(config["callbacks"].parent_run_id))
        if playing is None:
            session = self.guard.session
            _unrecorded("a graph")
            return session.permitted(partial(body, state))
        self.guard.playing = playing
        return run_node(playing, state, body)


def _node(proceed: Proceed, sequence: Any, state: Any, config: Any = None, **kwargs: Any) -> Work[Any]:
    session, own_steps = _session_of(config), internals.count_body_steps(sequence)
    if session is None or own_steps is None:
        return (yield from proceed(sequence, state, config, **kwargs))
    config = internals.without_sync_durability(config)
    router_guard = RouterGuard(session)
    guarded = object.__new__(type(sequence))
    guarded.__dict__.update(
        vars(sequence), steps=[_Body(sequence.steps[:own_steps], router_guard), *sequence.steps[own_steps:]]
    )
    token = ACTIVE.set(router_guard)
    try:
        return (yield from proceed(guarded, state, config, **kwargs))
    finally:
        ACTIVE.reset(token)


def _unrecorded(name: str) -> None:
    if _is_active():
        unrecorded_action(ACTIVE.get().session, getattr(ACTIVE.get(), "playing", None), name)


def _generate(
    proceed: Proceed, model: Any, messages: Any, stop: Any = None, callbacks: Any = None, **options: Any
) -> Work[Any]:
    owner = frame_under(getattr(callbacks, "parent_run_id", None))
    playing = playing_of(owner)
    if owner is None or playing is None or in_model_or_handler():
        return proceed(model, messages, stop, callbacks, **options)
    return models.generate(playing, owner, model, messages, {"stop": stop, "callbacks": callbacks, **options}, proceed)


def _answer(proceed: Proceed, model: Any, *args: Any, run_manager: Any = None, **kwargs: Any) -> Work[ChatResult]:
    live = partial(proceed, model, *args, run_manager=run_manager, **kwargs)
    frame, active = models.served_frame(run_manager), ACTIVE.get()
    if frame and (playing := playing_of(frame)):
        mark_in_trace(run_manager, frame)
        return models.answer(playing, frame, live)
    if active.session.is_real or not hasattr(active, "playing"):
        return live()  # Inside a live call, which answers for all that it does.
    return models.unrecorded_answer(active.session, active.playing, live)


class _Relay(BaseChatModel):
    """Streams what another model answers as a whole, for LangChain's event protocol."""

    ask: Any

    @property
    def _llm_type(self) -> str:
        return "relay"

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        raise NotImplementedError

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        return (ChatGenerationChunk(message=chunk) for chunk in self.ask.stream())

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        async for chunk in self.ask.astream():
            yield ChatGenerationChunk(message=chunk)


class _Ask:
    """A streaming call, made as a whole one so that it passes the same seams."""

    def __init__(self, model: BaseChatModel, input: Any, config: Any, kwargs: dict[str, Any]) -> None:
        self.call = partial(twin, model.invoke, model.ainvoke, input, ensure_config(config), **kwargs)
        self.pieces: list[int] = []

    @contextmanager
    def _noting_pieces(self) -> Iterator[None]:
        token = models.PIECES.set(self.pieces)
        try:
            yield
        finally:
            models.PIECES.reset(token)

    def stream(self) -> Iterator[Any]:
        with self._noting_pieces():
            message: BaseMessage = run_sync(self.call())
        yield from models.chunks_of(message, self.pieces)

    async def astream(self) -> AsyncIterator[Any]:
        with self._noting_pieces():
            message: BaseMessage = await run_async(self.call())
        for chunk in models.chunks_of(message, self.pieces):
            yield chunk


def _wrap_streams() -> None:
    def wrap(name: str, replace: Callable[[_Ask, Any], Any]) -> None:
        # Past LangChain's beta warning, which it would take our wrapper for the cause of.
        original = inspect.unwrap(getattr(BaseChatModel, name))

        @wraps(original)
        def streamed(model: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
            if _is_active():
                return replace(_Ask(model, input, config, kwargs), original)
            return original(model, input, config, **kwargs)

        setattr(BaseChatModel, name, streamed)

    wrap("stream", lambda ask, _: ask.stream())
    wrap("astream", lambda ask, _: ask.astream())
    for name in internals.MODEL_EVENT_STREAMS:
        wrap(name, lambda ask, original: original(_Relay(ask=ask), "", {"callbacks": [], "metadata": {RELAYED: True}}))


def _tool(proceed: Proceed, tool: Any, tool_input: Any, *args: Any, **options: Any) -> Work[Any]:
    owner = frame_under(getattr(options.get("callbacks"), "parent_run_id", None))
    playing = playing_of(owner)
    if owner is None or playing is None:
        if hasattr(ACTIVE.get(), "playing"):
            _unrecorded(tool.name)
        return ACTIVE.get().session.permitted(partial(proceed, tool, tool_input, *args, **options))  # type: ignore[no-any-return]
    is_mapping, call_id = isinstance(tool_input, dict), options.get("tool_call_id")
    given = tool_input if is_mapping else {"input": tool_input}
    visible = internals.visible_arguments(tool, given)
    hint = playing.stands_for_action("tool", tool.name, owner.label, visible)
    place = playing.session.place(playing.step, "call", "tool", hint)
    arguments = edit_arguments(playing.session.aims, place, Action(tool.name, call_id, visible))
    if arguments is not visible:
        tool_input = (
            {**{k: v for k, v in given.items() if k not in visible}, **arguments} if is_mapping else arguments["input"]
        )

    def answer(run_manager: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        frame = current_frame()
        if not isinstance(frame, CallFrame):
            playing.session.block(tool.name, f"The call of {tool.name} could not be recorded, so it was not run.")
        mark_in_trace(run_manager, frame)
        live = partial(_run_tool, tool, args, kwargs, run_manager, options.get("config"), call_id)
        function = getattr(tool, "func", None) or getattr(tool, "coroutine", None)
        transparent = getattr(function, "__module__", None) in _TRANSPARENT_TOOLS and "manage" not in tool.name
        action, sight = Action(tool.name, call_id, arguments), sight_of(tool, given, visible)
        bare = None if is_mapping else next(iter(tool.args), None)
        return Attempt(playing, frame, place, hint, action, live, tool.description, sight, transparent, bare).answer()

    stand_in = _stand_in(tool, "_run", "_arun", answer)
    stand_in.__dict__["response_format"] = "content"
    return proceed(stand_in, tool_input, *args, **options)


def _run_tool(tool: Any, args: Any, kwargs: Any, run_manager: Any, config: Any, call_id: str | None) -> Work[Any]:
    def with_extras(method: Any, declared_by: Any) -> Any:
        extras = {"run_manager": run_manager} if "run_manager" in inspect.signature(declared_by).parameters else {}
        parameter = internals.config_parameter(declared_by)
        return partial(method, *args, **kwargs, **extras, **({parameter: config} if parameter else {}))

    def synchronously() -> Any:
        if getattr(tool, "func", ...) is None:  # MCP's tools, for one, have only an async form.
            return run_sync(complete(asynchronously))
        return with_extras(tool._run, tool._run)()

    async def asynchronously() -> Any:
        return await with_extras(tool._arun, tool._run if type(tool)._arun is BaseTool._arun else tool._arun)()

    result = yield from twin(synchronously, asynchronously)
    content, artifact = result if tool.response_format == "content_and_artifact" else (result, None)
    return internals.format_tool_output(content, artifact, call_id, tool.name)


def _retriever(proceed: Proceed, retriever: Any, input: Any, config: Any = None, **options: Any) -> Work[Any]:
    run_id, has_options = options.setdefault("run_id", uuid4()), len(options) > 1

    def answer(run_manager: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        kwargs |= {"run_manager": run_manager} if run_manager else {}
        live = partial(twin, retriever._get_relevant_documents, retriever._aget_relevant_documents, *args, **kwargs)
        frame = FRAMES.get(run_id)
        if isinstance(frame, CallFrame) and (playing := playing_of(frame)):
            mark_in_trace(ensure_config(config)["callbacks"], frame)
            return _retrieve(playing, frame, live, has_options)
        active = ACTIVE.get()
        if hasattr(active, "playing") and not active.session.is_real:
            active.session.tally.escaped.append("a retriever")
            if active.session.policy.models == "recorded":
                active.session.diverge(messages.escaped("A node", "a retriever"))
        return active.session.permitted(live)  # type: ignore[no-any-return]

    return proceed(
        _stand_in(retriever, "_get_relevant_documents", "_aget_relevant_documents", answer),
        input,
        config,
        **options,
    )


def _retrieve(playing: Playing, frame: CallFrame, live: Callable[[], Work[Any]], has_options: bool) -> Work[Any]:
    session = playing.session
    hint = playing.stands_for("retriever", frame.name, frame.inside, lambda e: e.request_hash == frame.request_hash)
    place = session.place(playing.step, "call", "retriever", hint)
    policy = policy_at(session.aims, place, Action(), session.policy)
    recorded = playing.lookup(frame, hint)
    if recorded and not session.record.is_kept(recorded):
        # Callbacks do not show options such as `k`, so they count as changed once the node's input has.
        changed = has_options and policy.models != "recorded" and not playing.has_same_input()
        recorded = (
            None if changed or playing.is_reached(recorded.nested_calls(), but=RetrievalSubstitution) else recorded
        )
    yield from playing.inject(frame, place, Action(), recorded)
    aims = playing.aims_for(recorded)
    if (documents := edit_documents(aims, place, UNANSWERED)) is not UNANSWERED:
        playing.patched(frame)
    elif recorded:
        yield from playing.linger(recorded)
        documents = playing.serve(frame, recorded)
    else:
        if policy.models == "recorded":
            then = thaw(hint.entry.request[0]) if hint else None
            session.diverge(messages.diverged(session.where(playing.step), frame.name, then, frame.request[0].thaw()))
        session.note_miss(playing.step, f"{frame.name} with a new query", policy)
        playing.leave_record()
        frame.source = "live"
        documents = yield from session.permitted(live)
    edited = edit_documents(aims, place, documents)
    if edited != documents:
        playing.patched(frame)
    return edited
