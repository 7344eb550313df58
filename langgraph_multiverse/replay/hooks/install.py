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
from langgraph_multiverse.replay.guard.scope import SCOPE, current_scope
from langgraph_multiverse.replay.hooks import models
from langgraph_multiverse.replay.hooks.nodes import RouterGuard, run_node
from langgraph_multiverse.replay.hooks.retrievers import call_retriever
from langgraph_multiverse.replay.hooks.side_threads import side_saver, side_store
from langgraph_multiverse.replay.hooks.streams import wrap_streams
from langgraph_multiverse.replay.hooks.supersteps import before_superstep
from langgraph_multiverse.replay.hooks.tools import call_tool
from langgraph_multiverse.replay.hooks.wrapping import Proceed, is_active, refuse_unrecorded, wrap_pair
from langgraph_multiverse.replay.state import REPLAY_KEY, LiveRequest, ReplayState
from langgraph_multiverse.replay.step import running_step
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
        wrap_pair(sequence, "invoke", "ainvoke", _node, _in_replay)
        wrap_pair(BaseChatModel, "generate", "agenerate", _generate)
        wrap_pair(BaseChatModel, *MODEL_ANSWERS, _answer)
        wrap_pair(BaseTool, "run", "arun", call_tool)
        wrap_pair(BaseRetriever, "invoke", "ainvoke", call_retriever)
        wrap_streams()
        loop.tick = _ticking(loop.tick)
        wrap_own_resources(_own_resources)
        effects.unrecorded_effect_hooks.append(refuse_unrecorded)
        _installed = True


def _replay_of(config: Any) -> ReplayState | None:
    """A graph that a node runs on a thread of its own has lost the config, but not the context."""
    replay: ReplayState | None = config["configurable"].get(REPLAY_KEY) if config and "configurable" in config else None
    return replay or (current_scope().replay if is_active() else None)


def _in_replay(sequence: Any, state: Any, config: Any = None, **kwargs: Any) -> bool:
    return _replay_of(config) is not None


def _ticking(tick: Callable[[Any], bool]) -> Callable[[Any], bool]:
    @wraps(tick)
    def ticked(loop: Any) -> bool:
        replay = _replay_of(loop.config)
        if replay is None:
            return tick(loop)
        if REPLAY_KEY in loop.config["configurable"] and not loop.is_nested:
            replay.loop = loop
            loop.stop, replay.stop_at = replay.stop_at or loop.stop, None
        if more := tick(loop):
            before_superstep(replay, loop)
        elif loop is replay.loop and replay.ends_in_memory and holds_whole_state(loop):
            skip_exit_checkpoint(loop)
        else:
            durability.end_loop(loop)
        return more

    return ticked


def _own_resources(graph: Any, config: Any, saver: Any, store: Any, cache: Any) -> tuple[Any, Any, Any]:
    running = getattr(current_scope(), "running", None)
    if running is None or running.replay.is_real or REPLAY_KEY in config.get("configurable", {}):
        return saver, store, cache
    return saver and side_saver(running, graph, saver), store and side_store(running, store), None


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
            running = self.guard.running
            if running is None or running.replay.base_run.was_awaited or running.claimed or running.step.calls:
                raise
        return await asyncio.to_thread(step.invoke, value, config)

    def _run(self, state: Any, config: Any) -> Work[Any]:
        def body(value: Any) -> Work[Any]:
            for step in self.steps:
                value = yield from twin(step.invoke, partial(self._in_either_form, step), value, config)
            return value

        running = running_step(FRAMES.get(config["callbacks"].parent_run_id))
        if running is None:
            replay = self.guard.replay
            refuse_unrecorded("a graph")
            return replay.permitted(partial(body, state))
        self.guard.running = running
        return run_node(running, state, body)


def _node(proceed: Proceed, sequence: Any, state: Any, config: Any = None, **kwargs: Any) -> Work[Any]:
    replay, own_steps = _replay_of(config), count_body_steps(sequence)
    if replay is None or own_steps is None:
        return (yield from proceed(sequence, state, config, **kwargs))
    if REPLAY_KEY in config["configurable"] and "|" not in config["configurable"]["checkpoint_ns"]:
        config = with_durability(config, replay.durability_of_subgraphs)
    router_guard = RouterGuard(replay)
    guarded = object.__new__(type(sequence))
    guarded.__dict__.update(
        vars(sequence), steps=[_Body(sequence.steps[:own_steps], router_guard), *sequence.steps[own_steps:]]
    )
    token = SCOPE.set(router_guard)
    try:
        return (yield from proceed(guarded, state, config, **kwargs))
    finally:
        SCOPE.reset(token)


def _generate(
    proceed: Proceed, model: Any, messages: Any, stop: Any = None, callbacks: Any = None, **options: Any
) -> Work[Any]:
    owner = frame_under(getattr(callbacks, "parent_run_id", None))
    running = running_step(owner)
    if owner is None or running is None or in_model_or_handler():
        return proceed(model, messages, stop, callbacks, **options)
    return models.generate(running, owner, model, messages, {"stop": stop, "callbacks": callbacks, **options}, proceed)


def _answer(proceed: Proceed, model: Any, *args: Any, run_manager: Any = None, **kwargs: Any) -> Work[ChatResult]:
    live = partial(proceed, model, *args, run_manager=_unwatched(run_manager), **kwargs)
    request = LiveRequest(model, args, kwargs)
    frame, active = models.served_frame(run_manager), current_scope()
    if frame and (running := running_step(frame)):
        mark_in_trace(run_manager, frame)
        return models.answer(running, frame, live, request)
    if active.replay.is_real or not hasattr(active, "running"):
        return live()  # Inside a live call, which answers for all that it does.
    return models.unrecorded_answer(active.replay, active.running, live, request)


def _unwatched(run_manager: Any) -> Any:
    """Without our handler, if it is alone. Asking it whether it wants a stream is a fifth of a rollout's overhead."""
    if run_manager is None or len(run_manager.handlers) != 1 or models.PIECES.get() is not None:
        return run_manager
    alone = copy.copy(run_manager)
    alone.handlers = [handler for handler in alone.handlers if not isinstance(handler, RecordingHandler)]
    return alone
