"""A fix tried on cases other than the run that it was made for."""

from typing import Any, Literal

from pydantic import Field

from langgraph_multiverse.records.analysis import Analysis, Estimate, Tally
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.run import Run


class Case(Record):
    """A recorded run to redo or, without one, a new input for the graph."""

    name: str
    inputs: Any = None
    run: Run | str | None = None
    reference_outputs: Any = None


class CaseResult(Record):
    """How one case did with the fix and without it."""

    name: str
    patched: Tally
    control: Tally
    change: Literal["mended", "broken", "same", "undecided", "unmatched"]
    """By the majority of its few rollouts: a pointer to what to look at, not a finding."""


class Validation(Analysis):
    """`thread_id` is the run that the fix was made for."""

    verdict: Literal["better", "worse", "inconclusive"]
    rate: Estimate
    control_rate: Estimate
    effect: Estimate
    """P(pass | fix) - P(pass | no fix), over all the cases."""
    cases: tuple[CaseResult, ...] = Field(repr=False)
    step: int | None = None
    """Set if only this one decision was tested."""

    @property
    def broken(self) -> tuple[str, ...]:
        """The names of the cases that pass less often with the fix."""
        return tuple(case.name for case in self.cases if case.change == "broken")

    @property
    def mended(self) -> tuple[str, ...]:
        """The names of the cases that pass more often with the fix."""
        return tuple(case.name for case in self.cases if case.change == "mended")
