"""The one driver behind every replay, rollout and resume."""

from collections.abc import Sequence

from langgraph_multiverse.capture import virtual_time
from langgraph_multiverse.replay.calls.responder import Responder
from langgraph_multiverse.replay.graph.invoker import GraphTarget, Invoker
from langgraph_multiverse.replay.hooks.install import install
from langgraph_multiverse.replay.plan import Plan
from langgraph_multiverse.replay.starts import Start
from langgraph_multiverse.replay.state.one_decision import has_decided
from langgraph_multiverse.replay.turns.source import TurnSource
from langgraph_multiverse.sync_async import Work, on_a_loop


def run_replay(
    plan: Plan, start: Start, target: GraphTarget, responders: Sequence[Responder], turns: TurnSource
) -> Work[Invoker]:
    """Feed the target's graph each turn that `turns` gives, while `responders` answer its calls.

    It does not raise for what ended the replay early: `replay.raise_ending` does, once the caller has a run to show.
    """
    install()
    if plan.virtual_time:
        virtual_time.install()
    elif plan.isolated:
        virtual_time.install_clock()
    invoker = Invoker(plan, start, target, responders)
    work = _feed(invoker, turns)
    try:
        yield from on_a_loop(work) if target.is_async_only or plan.base_run.was_awaited else work
    finally:
        invoker.replay.finish()
    return invoker


def _feed(invoker: Invoker, turns: TurnSource) -> Work[None]:
    replay = invoker.replay
    yield from invoker.seed()
    while replay.ending is None and (turn := (yield from turns.next_turn(replay, invoker.read_state))):
        yield from invoker.feed(turn)
        if has_decided(replay):
            return
