"""What a change to the graph does to recorded runs."""

from typing import Literal

from pydantic import Field

from langgraph_multiverse.records.analysis import Analysis, Estimate, Tally
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.render.markdown import backtest_markdown


class GraphChange(Record):
    """One difference between the two versions, and the runs that reach it before any other."""

    summary: str
    """The difference, in a sentence."""
    detail: str = Field("", repr=False)
    """The lines that differ in one of those runs: the baseline's begin with `-`, and today's with `+`."""
    thread_ids: tuple[str, ...]
    """The runs that reach it."""


class RunComparison(Record):
    """One run's rollouts under each version. They are few, so it is a lead."""

    thread_id: str
    """The run."""
    baseline: Tally
    """How its rollouts ended under the baseline."""
    today: Tally
    """How they ended under today's graph."""


class ChangedDecision(Record):
    """A step at which today's model was shown to decide otherwise than the baseline's."""

    thread_id: str
    step: int
    """In the run as the baseline makes it."""
    baseline: str
    today: str
    """What each did in one of its samples."""


class Backtest(Analysis):
    """Today's graph against a baseline. `thread_id` is that of the first run."""

    verdict: Literal["unchanged", "changed", "better", "worse", "no_worse", "inconclusive"]
    """With a verifier `better`, `worse` or `no_worse`, and without one `changed`. Either may be `unchanged` or
    `inconclusive`.
    """
    runs: int
    """How many runs it was given."""
    margin: float = Field(repr=False)
    """The loss in pass rate that `no_worse` still allows."""
    changes: tuple[GraphChange, ...] = ()
    """The differences between the versions, found with no live call. The one with the most runs comes first."""
    effect: Estimate | None = None
    """Today's pass rate less the baseline's, on the runs that reach a change."""
    baseline: Tally = Tally()
    """How all the baseline's rollouts ended."""
    today: Tally = Tally()
    """How all of today's rollouts ended."""
    mended: tuple[RunComparison, ...] = ()
    """With the verdict `better`, the runs that gained most plainly."""
    broken: tuple[RunComparison, ...] = ()
    """With the verdict `worse`, the runs that lost most plainly."""
    decisions: tuple[ChangedDecision, ...] = ()
    """Without a verifier, the decisions that were shown to change."""
    skipped: tuple[str, ...] = ()
    """The runs that neither version can go through. `needs` says why."""

    def to_markdown(self) -> str:
        """A report for a pull request. Secrets are withheld, and no recorded text can act as markup."""
        return backtest_markdown(self.model_dump(mode="json"))
