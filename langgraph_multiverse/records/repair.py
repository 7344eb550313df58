"""A validated fix, or why there is none."""

from typing import Literal

from pydantic import Field

from langgraph_multiverse.records.advised import AdviceText
from langgraph_multiverse.records.analysis import Analysis, Estimate, Tally
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.branch import AnyIntervention, Branch
from langgraph_multiverse.records.run import Run, Step

Scope = Literal["agent", "run"]
Origin = Literal["candidate", "mask", "decision", "instruction", "proposer"]
Result = Literal[
    "fixed", "improved", "weak", "no_better", "unsettled", "undecided", "breaks_guard", "refused", "invalid"
]
SHIPPABLE = ("fixed", "improved")
"""The verdicts and results that come with a fix."""


class Edit(Record):
    """What one intervention does to the text that it first matches."""

    label: str
    """Such as `prompt` or `arguments of refund`."""
    step: int
    before: str
    after: str


class Attempt(Record):
    """One candidate that was tried, and what became of it."""

    origin: Origin
    interventions: tuple[AnyIntervention, ...]
    scope: Scope
    result: Result
    note: AdviceText
    """The result, as a sentence."""
    tally: Tally = Tally()


class Evidence(Record):
    """What a proposer is given. It holds neither the verifier nor the reference outputs."""

    run: Run
    culprit: Step | None
    passing: Run | None = Field(None, repr=False)
    """A rollout of the same run that passed, if one was seen."""
    attempts: tuple[Attempt, ...]
    """What was tried so far, its own earlier proposals included."""
    text: str = Field(repr=False)
    """All of it in words, as a model is shown it."""

    def __str__(self) -> str:
        return self.text


class Trial(Record):
    """The fix on one run: fresh rollouts with it, and without it from the same point."""

    thread_id: str
    result: Result
    """`fixed` also stands for a guard that still passes."""
    note: AdviceText
    patched: Tally = Tally()
    control: Tally = Tally()
    rate: Estimate | None = None
    control_rate: Estimate | None = None
    gain: Estimate | None = None
    """The rate less the control's."""
    p_value: float | None = None
    """Of beating the control. It allows for every look, and for every candidate that got this far."""


class Repair(Analysis):
    """A validated fix, or why there is none. `thread_id` is the run that `branch` forks."""

    verdict: Literal["fixed", "improved", "no_fix", "inconclusive"]
    """`improved` is a fix that is shown to beat its control, but not to reach `min_rate`."""
    step: int | None = None
    """Set if `trials` are of this one decision. `whole` then says how whole rollouts went, if they could be had."""
    whole: Tally | None = Field(None, repr=False)
    interventions: tuple[AnyIntervention, ...] = ()
    scope: Scope | None = None
    """`agent` carries over to other runs; `run` mends this one only."""
    origin: Origin | None = Field(None, repr=False)
    branch: Branch | None = Field(None, repr=False)
    min_rate: float
    """The pass rate that a fix is shown to exceed, with 99% confidence."""
    minimality: float | None = None
    """The share of the run's text that the fix leaves as it is."""
    minimal: bool = Field(False, repr=False)
    """Nothing more could be taken away. False if the budget ended the shrinking."""
    edits: tuple[Edit, ...] = Field((), repr=False)
    diff: str = Field("", repr=False)
    """The edits as lines that start with `@@`, `-`, `+` or a space."""
    trials: tuple[Trial, ...] = Field((), repr=False)
    """One for each failed run, that of `thread_id` first. Empty without a fix."""
    guards: tuple[Trial, ...] = Field((), repr=False)
    mended: tuple[str, ...] = Field((), repr=False)
    unmended: tuple[str, ...] = Field((), repr=False)
    """Thread ids of the failed runs."""
    attempts: tuple[Attempt, ...] = Field((), repr=False)
    attribution_id: str | None = Field(None, repr=False)
    """The stored attribution that led to the candidates, if one was needed."""
    passing_thread_id: str | None = Field(None, repr=False)
    """A stored replay of `branch` that passed."""
    passing: Run | None = Field(None, exclude=True, repr=False)
    """That replay. It is not stored with the result: load it by `passing_thread_id`."""

    @property
    def rate(self) -> Estimate | None:
        """How often the fix passed, on fresh rollouts."""
        return self.trials[0].rate if self.trials else None

    @property
    def control_rate(self) -> Estimate | None:
        """The first run's pass rate without the fix."""
        return self.trials[0].control_rate if self.trials else None

    @property
    def gain(self) -> Estimate | None:
        """By how much the fix raises the pass rate."""
        return self.trials[0].gain if self.trials else None
