"""The hook around a node's runnable, which holds the node's own steps and then its writers and routers."""

import asyncio
from functools import partial
from typing import Any

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.errors import ParentCommand

from langgraph_multiverse.capture.frames import FRAMES
from langgraph_multiverse.compat.graphs import count_body_steps, with_durability
from langgraph_multiverse.replay.calls.block import refuse_unrecorded_tool
from langgraph_multiverse.replay.graph import durability
from langgraph_multiverse.replay.graph.nodes import RouterScope, run_node
from langgraph_multiverse.replay.hooks.late_writes import note_step_of
from langgraph_multiverse.replay.hooks.wrapping import Proceed, replay_of
from langgraph_multiverse.replay.state.scopes import ReplayScope, permitted, within
from langgraph_multiverse.replay.state.step import StepReplay, running_step
from langgraph_multiverse.store.shared import REPLAY_KEY
from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin


def is_in_replay(sequence: object, state: Any, config: RunnableConfig | None = None, **kwargs: Any) -> bool:
    """Whether this call of a runnable belongs to a replay."""
    return replay_of((config or {}).get("configurable", {})) is not None


def call_node(proceed: Proceed, sequence: Any, state: Any, config: Any = None, **kwargs: Any) -> Work[Any]:
    """The hook on a node's runnable. It runs a copy whose own steps go through `run_node`, with its routers guarded."""
    replay, own_steps = replay_of((config or {}).get("configurable", {})), count_body_steps(sequence)
    if replay is None or own_steps is None:
        return proceed(sequence, state, config, **kwargs)
    if REPLAY_KEY in config["configurable"] and "|" not in config["configurable"]["checkpoint_ns"]:
        config = with_durability(config, durability.of_subgraphs(replay.invocation))
    note_step_of(replay)
    router = RouterScope(replay)
    hooked = object.__new__(type(sequence))
    hooked.__dict__.update(
        vars(sequence), steps=[_Body(sequence.steps[:own_steps], router), *sequence.steps[own_steps:]]
    )
    scope = router if replay.plan.isolated else ReplayScope(replay)
    return _settling_commands(router, within(scope, partial(proceed, hooked, state, config, **kwargs)))


def _settling_commands(router: RouterScope, node: Work[Any]) -> Work[Any]:
    """Run a node, and of several parallel commands for the parent graph raise the one that the base run obeyed.

    The step is on record with its own command for the parent graph by the time that this may replace it.
    """
    try:
        return (yield from node)
    except ParentCommand as raised:
        recorded, replay = router.running and router.running.recorded, router.replay
        if recorded and replay.plan.isolated:
            raised.args = ((yield from replay.order.prevailing(recorded, raised.args[0])),)
        raise


class _Body:
    """Takes the place of a node's own steps, ahead of its writers."""

    def __init__(self, steps: list[Any], router: RouterScope) -> None:
        self._steps = steps
        self._router = router

    def invoke(self, state: Any, config: RunnableConfig, **kwargs: Any) -> Any:
        return run_sync(self._run(state, config))

    async def ainvoke(self, state: Any, config: RunnableConfig, **kwargs: Any) -> Any:
        return await run_async(self._run(state, config))

    def _run(self, state: Any, config: Any) -> Work[Any]:
        running = running_step(FRAMES.get(config["callbacks"].parent_run_id))

        def body(value: object) -> Work[Any]:
            for step in self._steps:
                value = yield from twin(step.invoke, partial(_in_either_form, running, step), value, config)
            return value

        if running is None:
            refuse_unrecorded_tool("a graph")
            return permitted(self._router.replay, partial(body, state))
        self._router.follow(running)
        return run_node(running, state, body)


async def _in_either_form(
    running: StepReplay | None, step: Runnable[Any, Any], value: object, config: RunnableConfig
) -> Any:
    """Await one of a node's steps, or run it in a thread if it has only the sync form that the base run used."""
    try:
        return await step.ainvoke(value, config)
    except NotImplementedError:
        # Middleware with only a sync form refuses before it passes anything on, so nothing is done twice.
        if running is None or running.replay.base_run.was_awaited or running.has_called:
            raise
    return await asyncio.to_thread(step.invoke, value, config)
