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
    """What they share: an exception, a loop, a tool's error, the tools called, the assistant's reading, or nothing."""
    summary: str
    """The same, in a sentence."""
    thread_ids: tuple[str, ...]
    """The runs."""
    example: str
    """The thread id of its shortest run."""
    guards: tuple[str, ...] = ()
    """The thread ids of the passing runs that are most like the example."""


class Triage(Record):
    """What `Multiverse.triage` found."""

    id: str = Field(repr=False)
    """An id for this triage, which is not stored."""
    summary: AdviceText
    """How many runs failed, in a sentence or two."""
    groups: tuple[FailureGroup, ...] = ()
    """The groups of failures, the largest first. Each failure is in one."""
    passing: tuple[str, ...] = Field((), repr=False)
    """The thread ids of the runs that passed."""
    unjudged: tuple[str, ...] = Field((), repr=False)
    """Runs that have not ended, that nothing could judge, or that the budget did not reach."""
    needs: tuple[AdviceText, ...] = ()
    """What kept runs from being judged, and the way out."""
    cost: Cost = Cost()
    """What the judge and the assistant spent."""
