"""The options of a repair, beside those that every analysis takes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from langgraph_multiverse.analysis.options import ExperimentOptions
from langgraph_multiverse.history.branches import Given
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.records.repair import Scope
from langgraph_multiverse.records.triage import FailureGroup

MIN_RATE = 0.75
ROUNDS = 3
RUNS_OF_A_GROUP = 3
"""Of a group of failures so many are repaired. Each one more costs a confirmation."""


class RepairOptions(ExperimentOptions, total=False):
    """The keywords of `Multiverse.repair`."""

    proposer: Any
    candidates: Sequence[Given | Sequence[Given]] | None
    guard: RunLike | Iterable[RunLike] | None
    references: Mapping[str, Any] | None
    scope: Scope | None
    min_rate: float | None
    rounds: int | None
    allow: str | Collection[str] | None


def runs_to_repair(group: FailureGroup) -> list[str]:
    """The thread ids that stand for a group, its example first."""
    return [*dict.fromkeys([group.example, *group.thread_ids])][:RUNS_OF_A_GROUP]
