"""A run as it reads while its last turn is still going."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from langgraph_multiverse.journal.tree import RunTree
from langgraph_multiverse.records.run import CallKind, CallUnderWay, Run

UNDER_WAY = "under_way"
"""The kind of document that holds a turn's token and its `OpenCall`s."""


class OpenCall(NamedTuple):
    """A call that has begun. `step` and `id` are numbers within its turn, as in the journal."""

    step: int
    id: int
    kind: CallKind
    name: str
    time: float


def as_running(run: Run, document: Mapping[str, Any] | None) -> Run:
    """The run with its unfinished steps shown as running, and with the calls that its `UNDER_WAY` document names.

    The journal cannot tell a step that is under way from one that a crash cut off, but the caller can.
    """
    tree: RunTree = run.tree
    token = tree.turns[-1].starts[-1].turn
    calls = [OpenCall(*call) for call in document["calls"]] if document and document["turn"] == token.hex() else []
    steps = list(run.steps)
    for step in tree.turns[-1].root.walk():
        if step.end is None and step.start.turn == token and step.is_shown:
            ended = {call.entry.id for call in step.calls}
            under_way = tuple(
                CallUnderWay(kind=call.kind, name=call.name, time=datetime.fromtimestamp(call.time, UTC))
                for call in calls
                if call.step == step.start.id and call.id not in ended
            )
            steps[step.index] = steps[step.index].model_copy(update={"status": "running", "under_way": under_way})
    return run.model_copy(update={"status": "running", "error": None, "steps": tuple(steps)})
