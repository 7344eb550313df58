"""The wrappers by which a replay gets between a graph and the outside. They do nothing outside a replay."""

import asyncio
import copy
import threading
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.outputs import ChatResult
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool

from langgraph_multiverse.capture import effects
from langgraph_multiverse.capture.frames import FRAMES, frame_under
from langgraph_multiverse.capture.handler import RecordingHandler
from langgraph_multiverse.compat.graphs import count_body_steps, seams, with_durability, wrap_own_resources
from langgraph_multiverse.compat.loops import holds_whole_state, skip_exit_checkpoint
from langgraph_multiverse.compat.runnables import MODEL_ANSWERS
from langgraph_multiverse.compat.stack import in_model_or_handler
from langgraph_multiverse.replay import durability
from langgraph_multiverse.replay.guard import patches
from langgraph_multiverse.replay.guard.patches import ACTIVE
from langgraph_multiverse.replay.hooks import models
from langgraph_multiverse.replay.hooks.nodes import RouterGuard, run_node
from langgraph_multiverse.replay.hooks.retrievers import call_retriever
from langgraph_multiverse.replay.hooks.side_threads import side_saver, side_store
from langgraph_multiverse.replay.hooks.streams import wrap_streams
from langgraph_multiverse.replay.hooks.supersteps import before_superstep
from langgraph_multiverse.replay.hooks.tools import call_tool
from langgraph_multiverse.replay.hooks.wrapping import Proceed, is_active, refuse_unrecorded, wrap_pair
from langgraph_multiverse.replay.state import SESSION, LiveRequest, Session
from langgraph_multiverse.replay.step import playing_of
from langgraph_multiverse.replay.tracing import mark_in_trace
from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin

_lock = threading.Lock()
_installed = False


def install() -> None:
    global _installed
    with _lock:
        if _installed:
            return
        patches.install()
        sequence, loop = seams()
        wrap_pair(sequence, "invoke", "ainvoke", _node, _in_session)
        wrap_pair(BaseChatModel, "generate", "agenerate", _generate)
        wrap_pair(BaseChatModel, *MODEL_ANSWERS, _answer)
        wrap_pair(BaseTool, "run", "arun", call_tool)
        wrap_pair(BaseRetriever, "invoke", "ainvoke", call_retriever)
        wrap_streams()
        loop.tick = _ticking(loop.tick)
        wrap_own_resources(_own_resources)
        effects.unrecorded_effect_hooks.append(refuse_unrecorded)
        _installed = True


def _session_of(config: Any) -> Session | None:
    """A graph that a node runs on a thread of its own has lost the config, but not the context."""
    session: Session | None = config["configurable"].get(SESSION) if config and "configurable" in config else None
    return session or (ACTIVE.get().session if is_active() else None)


def _in_session(sequence: Any, state: Any, config: Any = None, **kwargs: Any) -> bool:
    return _session_of(config) is not None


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
        elif loop is session.loop and session.ends_in_memory and holds_whole_state(loop):
            skip_exit_checkpoint(loop)
        else:
            durability.end_loop(loop)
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
            refuse_unrecorded("a graph")
            return session.permitted(partial(body, state))
        self.guard.playing = playing
        return run_node(playing, state, body)


def _node(proceed: Proceed, sequence: Any, state: Any, config: Any = None, **kwargs: Any) -> Work[Any]:
    session, own_steps = _session_of(config), count_body_steps(sequence)
    if session is None or own_steps is None:
        return (yield from proceed(sequence, state, config, **kwargs))
    if SESSION in config["configurable"] and "|" not in config["configurable"]["checkpoint_ns"]:
        config = with_durability(config, session.durability_of_subgraphs)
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


def _generate(
    proceed: Proceed, model: Any, messages: Any, stop: Any = None, callbacks: Any = None, **options: Any
) -> Work[Any]:
    owner = frame_under(getattr(callbacks, "parent_run_id", None))
    playing = playing_of(owner)
    if owner is None or playing is None or in_model_or_handler():
        return proceed(model, messages, stop, callbacks, **options)
    return models.generate(playing, owner, model, messages, {"stop": stop, "callbacks": callbacks, **options}, proceed)


def _answer(proceed: Proceed, model: Any, *args: Any, run_manager: Any = None, **kwargs: Any) -> Work[ChatResult]:
    live = partial(proceed, model, *args, run_manager=_unwatched(run_manager), **kwargs)
    request = LiveRequest(model, args, kwargs)
    frame, active = models.served_frame(run_manager), ACTIVE.get()
    if frame and (playing := playing_of(frame)):
        mark_in_trace(run_manager, frame)
        return models.answer(playing, frame, live, request)
    if active.session.is_real or not hasattr(active, "playing"):
        return live()  # Inside a live call, which answers for all that it does.
    return models.unrecorded_answer(active.session, active.playing, live, request)


def _unwatched(run_manager: Any) -> Any:
    """Without our handler, if it is alone. Asking it whether it wants a stream is a fifth of a rollout's overhead."""
    if run_manager is None or len(run_manager.handlers) != 1 or models.PIECES.get() is not None:
        return run_manager
    alone = copy.copy(run_manager)
    alone.handlers = [handler for handler in alone.handlers if not isinstance(handler, RecordingHandler)]
    return alone
