"""Going on with a conversation in a replay's thread."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.capture.live import settings_of
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.branches import inherited_bindings
from langgraph_multiverse.history.runs import ReplayOf
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.calls.chain import policy_responders
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.plan import Plan
from langgraph_multiverse.replay.runner import run_replay
from langgraph_multiverse.replay.starts import start_after
from langgraph_multiverse.replay.state.trust import continued
from langgraph_multiverse.replay.turns.source import OneTurn, new_turn
from langgraph_multiverse.sync_async import Work, blocking


def converse(engine: Engine, origin: ReplayOf, fed: Any, config: RunnableConfig, options: dict[str, Any]) -> Work[None]:
    """One more turn in a replay's thread, under its branch's interventions and policy. Yields the graph's chunks."""
    if config["configurable"].get("checkpoint_id"):
        raise UsageError("A replay's thread goes on from its end only. To go back in it, use mv.fork(run, at=...).")
    run = yield from blocking(engine.history.run, origin.thread_id)
    plan = yield from blocking(_plan, engine, run)
    context = options.pop("context", None) or engine.context
    stream: Mapping[str, Any] = {name: value for name, value in options.items() if value is not None}
    target = engine.target(origin.thread_id, run, context=context, stream=stream)
    turn = OneTurn(partial(new_turn, value=fed, settings=settings_of(config), config=config))
    done = yield from run_replay(plan, start_after(run, run.checkpoint_id), target, policy_responders(plan), turn)
    done.replay.raise_ending(
        (yield from blocking(engine.close_thread, origin, done.replay, partial(continued, run.trust)))
    )
    if done.error is not None:
        raise done.error


def _plan(engine: Engine, run: Run) -> Plan:
    """The plan of a further turn. The thread's own record is all in the past, so all of it is kept and none served."""
    base_run = BaseRun(engine.history, run)
    branch = engine.history.branch(run.branch_id) if run.branch_id else None
    policy = engine.policy.overridden_by(branch.policy if branch else None)
    if policy.sandbox is not None:
        raise UsageError(
            "This replay's sandbox was closed when it ended, so its thread cannot go on. "
            "To say more in it, give " + way_out("user") + " and replay its branch again."
        )
    bindings = [each.for_later_turns() for each in inherited_bindings(engine.history, run) if each.is_standing]
    end = ForkPoint(base_run.tree, base_run.tree.length)
    return engine.plan(base_run, policy, end, bindings, branch_id=run.branch_id, goes_on=True)
