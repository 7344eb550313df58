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
    """What is edited, such as `prompt` or `tool refund`."""
    step: int
    """The index of the step at which it first acts."""
    before: str
    """The text as it is on record."""
    after: str
    """The text with the intervention. Empty if it is taken away."""


class Attempt(Record):
    """One candidate that was tried, and what became of it."""

    origin: Origin
    """Where it came from: your `candidates`, a mask, a passing rollout's decision or instruction, or a proposer."""
    interventions: tuple[AnyIntervention, ...]
    """The candidate. Empty for a proposal that could not be read."""
    scope: Scope
    """`agent` if it would carry over to other runs, and `run` if it could mend this one only."""
    result: Result
    """What became of it.

    `fixed` and `improved` are as in `Repair.verdict`. `weak`: it passed too seldom. `no_better`: it did not beat its
    control. `unsettled`: too close to call, or cut short. `undecided`: its rollouts could not be judged.
    `breaks_guard`: it harms a run that passed. `refused`: no fix may do that. `invalid`: it cannot be applied.
    """
    note: AdviceText
    """The result, as a sentence."""
    tally: Tally = Tally()
    """How its rollouts ended."""


class Evidence(Record):
    """What a proposer is given. It holds neither the verifier nor the reference outputs."""

    run: Run
    """The run that failed."""
    culprit: Step | None
    """The step that lost it, if one is known."""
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
    """The run that it was tried on."""
    result: Result
    """As in `Attempt.result`. `fixed` also stands for a guard that still passes."""
    note: AdviceText
    """The result, as a sentence."""
    patched: Tally = Tally()
    """How the rollouts with the fix ended."""
    control: Tally = Tally()
    """How those without it ended."""
    rate: Estimate | None = None
    """The pass rate with the fix."""
    control_rate: Estimate | None = None
    """The pass rate without it."""
    gain: Estimate | None = None
    """The rate less the control's."""
    p_value: float | None = None
    """The p-value of beating the control. It allows for every look, and for every candidate that got this far."""


class Repair(Analysis):
    """A validated fix, or why there is none. `thread_id` is the run that `branch` forks."""

    verdict: Literal["fixed", "improved", "no_fix", "inconclusive"]
    """Whether a fix was found.

    `fixed`: it is shown to beat its control and to reach `min_rate`. `improved`: only to beat its control. `no_fix`: no
    candidate did. `inconclusive`: see `needs`.
    """
    step: int | None = None
    """Set if `trials` are of this one decision. `whole` then says how whole rollouts went, if they could be had."""
    whole: Tally | None = Field(None, repr=False)
    """With `step`: how rollouts with the fix went that ran on to the end of the run."""
    interventions: tuple[AnyIntervention, ...] = ()
    """The fix. Empty if there is none."""
    scope: Scope | None = None
    """`agent` carries over to other runs; `run` mends this one only."""
    origin: Origin | None = Field(None, repr=False)
    """Where the fix came from, as in `Attempt.origin`."""
    branch: Branch | None = Field(None, repr=False)
    """The stored branch that applies the fix to the run."""
    min_rate: float
    """The pass rate that a fix is shown to exceed, with 99% confidence."""
    minimality: float | None = None
    """The share of the run's text that the fix leaves as it is."""
    minimal: bool = Field(False, repr=False)
    """Nothing more could be taken away. False if the budget ended the shrinking."""
    edits: tuple[Edit, ...] = Field((), repr=False)
    """What each of the interventions does to the run's text."""
    diff: str = Field("", repr=False)
    """The edits as lines that start with `@@`, `-`, `+` or a space."""
    trials: tuple[Trial, ...] = Field((), repr=False)
    """One for each failed run, that of `thread_id` first. Empty without a fix."""
    guards: tuple[Trial, ...] = Field((), repr=False)
    """The fix on each run that was given as `guard`."""
    mended: tuple[str, ...] = Field((), repr=False)
    """Thread ids of the failed runs that the fix is shown to help."""
    unmended: tuple[str, ...] = Field((), repr=False)
    """Thread ids of the other failed runs."""
    attempts: tuple[Attempt, ...] = Field((), repr=False)
    """The candidates that were tried, with what became of each."""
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
