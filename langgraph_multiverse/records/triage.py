"""Many runs, judged, with their failures in groups."""

from typing import Literal

from pydantic import Field

from langgraph_multiverse.records.advised import AdviceText
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.run import Cost

GroupKind = Literal["exception", "loop", "tool_error", "calls", "assistant", "other"]


class FailureGroup(Record):
    """Failed runs that have something in common. It is a lead, and no cause: give it to `Multiverse.repair`."""

    kind: GroupKind
    summary: str
    thread_ids: tuple[str, ...]
    example: str
    """The thread id of its shortest run."""
    guards: tuple[str, ...] = ()
    """The thread ids of the passing runs that are most like the example."""


class Triage(Record):
    """What `Multiverse.triage` found."""

    id: str = Field(repr=False)
    summary: AdviceText
    groups: tuple[FailureGroup, ...] = ()
    """The largest first. Each failure is in one."""
    passing: tuple[str, ...] = Field((), repr=False)
    unjudged: tuple[str, ...] = Field((), repr=False)
    """Runs that have not ended, that nothing could judge, or that the budget did not reach."""
    needs: tuple[AdviceText, ...] = ()
    cost: Cost = Cost()
