"""Ending a rollout once one step has decided, before anything acts on that decision."""

from langgraph_multiverse.journal.tree import TreeStep
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.replay.state.replay import ReplayState


class Decided(Stop):
    """Ends a rollout that has gone as far as it was asked to."""

    def __init__(self) -> None:
        super().__init__("The rollout ended after the one step that it was to redo.")


def has_decided(replay: ReplayState) -> bool:
    """Whether the plan's last step is over."""
    return (own := _last_step(replay)) is not None and own.status == "completed"


def end_before_tool(replay: ReplayState, caller: TreeStep) -> None:
    """Halt before a tool's call if the plan's last step has decided.

    A node may call the tools that its model asks for, and a `@task` has no superstep after it.
    """
    if (own := _last_step(replay)) is None:
        return
    recorded = replay.matcher.counterpart(own)
    is_done_asking = caller is own and recorded is not None and _model_calls(own) >= _model_calls(recorded)
    if is_done_asking or (own.is_task and own.status == "completed"):
        replay.halt(Decided())


def _last_step(replay: ReplayState) -> TreeStep | None:
    """The replay's own step at the address of `plan.until`, once it has begun."""
    if (index := replay.plan.until) is None:
        return None
    address = replay.base_run.run.steps[index].address
    with replay.lock:
        turns = (turn for turn in reversed(replay.tree.turns) if address.startswith(turn.root.address))
        steps = (step for turn in turns for step in turn.root.walk())
        return next((step for step in steps if step.address == address), None)


def _model_calls(step: TreeStep) -> int:
    return sum(call.entry.kind == "model" and not call.entry.inside for call in step.calls)
