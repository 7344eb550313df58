"""A fix tried on cases other than the run that it was made for."""

from typing import Any, Literal

from pydantic import Field

from langgraph_multiverse.records.analysis import Analysis, Estimate, Tally
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.run import Run


class Case(Record):
    """A recorded run to redo or, without one, a new input for the graph."""

    name: str
    """What the result calls it."""
    inputs: Any = None
    """A new input, which takes the place of the first one in the run that the fix was made for."""
    run: Run | str | None = None
    """A recorded run, or its thread id."""
    reference_outputs: Any = None
    """The right answer, for a verifier that takes one. By default the one that `validate` is given."""


class CaseResult(Record):
    """How one case did with the fix and without it."""

    name: str
    """The name of its `Case`."""
    patched: Tally
    """How the rollouts with the fix ended."""
    control: Tally
    """How those without it ended."""
    change: Literal["mended", "broken", "same", "undecided", "unmatched"]
    """What the fix did to it, or `unmatched` if the fix matches nothing in its run.

    It goes by the majority of a few rollouts: a pointer to what to look at, not a finding.
    """


class Validation(Analysis):
    """How a fix does on other runs and new inputs. `thread_id` is the run that it was made for."""

    verdict: Literal["better", "worse", "inconclusive"]
    """Whether the rollouts of all cases together pass more or less often with the fix, by an exact test."""
    rate: Estimate
    """The pass rate with the fix, over all the cases."""
    control_rate: Estimate
    """The pass rate without it."""
    effect: Estimate
    """P(pass | fix) - P(pass | no fix), over all the cases."""
    cases: tuple[CaseResult, ...] = Field(repr=False)
    """One for each case, in the order given."""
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
