"""What a change to the graph does to recorded runs."""

from typing import Literal

from pydantic import Field

from langgraph_multiverse.records.analysis import Analysis, Estimate, Tally
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.render.markdown import backtest_markdown


class GraphChange(Record):
    """One difference between the two versions, and the runs that reach it before any other."""

    summary: str
    detail: str = Field("", repr=False)
    """The lines that differ in one of those runs: the baseline's begin with `-`, and today's with `+`."""
    thread_ids: tuple[str, ...]


class RunComparison(Record):
    """One run's rollouts under each version. They are few, so it is a lead."""

    thread_id: str
    baseline: Tally
    today: Tally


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
    runs: int
    margin: float = Field(repr=False)
    changes: tuple[GraphChange, ...] = ()
    """Found without a live call. The one with the most runs comes first."""
    effect: Estimate | None = None
    """Today's pass rate less the baseline's, on the runs that reach a change."""
    baseline: Tally = Tally()
    today: Tally = Tally()
    mended: tuple[RunComparison, ...] = ()
    broken: tuple[RunComparison, ...] = ()
    decisions: tuple[ChangedDecision, ...] = ()
    skipped: tuple[str, ...] = ()
    """The runs that neither version can go through. `needs` says why."""

    def to_markdown(self) -> str:
        """For a pull request. Secrets are withheld, and no recorded text can act as markup."""
        return backtest_markdown(self.model_dump(mode="json"))
