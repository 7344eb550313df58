"""Steps that the base run never finished, because a sibling failed, time ran out or the process died."""

import time
from collections.abc import Callable
from typing import Any

from langgraph.errors import GraphInterrupt

from langgraph_multiverse.compat.graphs import ERROR_HANDLER
from langgraph_multiverse.journal.failures import rebuild
from langgraph_multiverse.journal.tree import Scope, TreeStep
from langgraph_multiverse.replay.state.step import StepReplay
from langgraph_multiverse.sync_async import Work, sleep

_SIBLING_WAIT = 2.0
"""Seconds to wait for a parallel step, which may never come if the code has changed."""
_TIMEOUT: Any = [
    "NodeTimeoutError",
    "The node timed out.",
    "NodeTimeoutError()",
    ["langgraph.errors:NodeTimeoutError"],
    {},
]


def end_as_recorded(running: StepReplay) -> Work[None]:
    """Raise if the base run ended before this step did, and what ended it holds in the replay too."""
    replay, recorded = running.replay, running.recorded
    if replay.diverged or (recorded and recorded.status != "stopped"):
        return
    beside = _recorded_beside(running, running.step)
    if failed := next((step for step in beside if step.status == "failed" and _was_fatal(step)), None):
        yield from _wait(running, lambda: failed.address in replay.invocation.failing)
        if failed.address in replay.invocation.failing:
            running.cut_off()
            # Unlike an error, this frees the worker without cancelling the steps that wait for one.
            raise GraphInterrupt
    elif recorded and _timed_out(recorded):
        running.cut_off()
        yield from _wait_for(running, beside, "completed", "failed")
        end = recorded.turn.ends[recorded.start.turn]
        raise rebuild(end.error if end.error and end.error[0] == _TIMEOUT[0] else _TIMEOUT)
    elif recorded and (replay.plan.strict or running.is_kept or recorded.turn is not replay.base_run.tree.turns[-1]):
        running.cut_off()
        yield from _wait_for(running, beside, "completed", "failed")
        replay.invocation.cut_off()
        raise GraphInterrupt


def let_siblings_finish(running: StepReplay) -> Work[None]:
    """Hold back a step's recorded failure until the steps that completed beside it have done so again.

    A served failure comes at once, and would cancel parallel steps that had time to finish in the base run.
    """
    if running.recorded and running.recorded.status == "failed":
        running.replay.invocation.note_failing(running.step.address)
        if not _was_retried(running.recorded):
            yield from _wait_for(running, _alongside(running.recorded), "completed")


def _was_retried(failed: TreeStep) -> bool:
    """Whether a failed step had another attempt in the same turn.

    Then its error cancelled nothing, and the steps beside it may be waiting for its next attempt to finish.
    """
    attempts = _attempts(failed)
    return any(later.start.turn == failed.start.turn for later in attempts[attempts.index(failed) + 1 :])


def went_on_by_chance(recorded: TreeStep) -> bool:
    """Whether this node's subgraph was resumed after a failure beside parallel steps.

    Which of those steps had been saved was a race, which a replay cannot repeat, so the node is served whole.
    """
    if recorded.status != "completed" or not recorded.scopes:
        return False
    attempts = _attempts(recorded)
    earlier = [*attempts[: attempts.index(recorded)], *recorded.leftovers]
    failed = [step for step in earlier if step.start.turn != recorded.start.turn and step.status != "interrupted"]
    return any(_siblings(inner) for step in failed for inner in list(step.walk())[1:])


def _wait_for(running: StepReplay, recorded: list[TreeStep], *statuses: str) -> Work[None]:
    """Wait until the replay has ended each of these recorded steps that has one of the statuses."""
    wanted = {s.address for s in recorded if s.status in statuses and not s.start.node.startswith(ERROR_HANDLER)}
    return _wait(running, lambda: wanted <= {step.address for step in _alongside(running.step) if step.end})


def _wait(running: StepReplay, is_over: Callable[[], bool]) -> Work[None]:
    deadline = time.monotonic() + _SIBLING_WAIT
    while not (is_over() or running.replay.diverged) and time.monotonic() < deadline:
        yield from sleep(0.001)


def _recorded_beside(running: StepReplay, step: TreeStep) -> list[TreeStep]:
    """What ran in parallel with a step in the base run, where the step itself may never have started."""
    replay = running.replay
    outer = step.outer and replay.matcher.counterpart(step.outer)
    if step.outer is None:
        turn = replay.invocation.recorded
        scope = turn.root if turn else None
    else:
        scope = outer.scopes.get(step.start.scope) if outer else None
    layer = _layer(scope, step.scope.number_of(step.start.superstep)) if scope else []
    uncles = _recorded_beside(running, step.outer) if step.outer and step.is_task else []
    return [each for each in (*layer, *uncles) if each.address != step.address and each is not outer]


def _was_fatal(failed: TreeStep) -> bool:
    """Whether a step's failure ended what encloses it, with no retry or handler to take it."""
    end = failed.outer.end if failed.outer else failed.turn.ends.get(failed.start.turn)
    return end is None or end.status in ("failed", "stopped")


def _alongside(step: TreeStep) -> list[TreeStep]:
    """What a step's failure cancels. A `@task` shares its runner with the nodes beside the one that called it."""
    return [*_siblings(step), *(_alongside(step.outer) if step.outer and step.is_task else ())]


def _siblings(step: TreeStep) -> list[TreeStep]:
    own = _attempts(step)[-1]
    return [each for each in _layer(step.scope, step.scope.number_of(step.start.superstep)) if each is not own]


def _layer(scope: Scope, number: int) -> list[TreeStep]:
    """The last attempt of each task in one superstep."""
    return [attempts[-1] for attempts in list(scope.layers.get(number, {}).values()) if attempts]


def _attempts(step: TreeStep) -> list[TreeStep]:
    return step.scope.slot(step.start.superstep, step.start.node, step.start.indices)[1]


def _timed_out(recorded: TreeStep) -> bool:
    """Whether a recorded step was ended by its node's `timeout`, which cancels it without telling its callbacks why."""
    end = recorded.turn.ends.get(recorded.start.turn)
    cancelled = recorded.end is not None and recorded.end.error[:1] == ["CancelledError"]
    if end is None or not cancelled:
        return False
    went_on = _attempts(recorded)[-1] is not recorded
    return end.status == "completed" or (end.status == "failed" and end.error[0] == _TIMEOUT[0]) or went_on
