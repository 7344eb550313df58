"""What analyses may spend, and what they find."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_serializer
from pydantic_core import PydanticUndefined

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.advised import AdviceText
from langgraph_multiverse.records.base import Record, Spec, explain
from langgraph_multiverse.records.branch import AnyIntervention
from langgraph_multiverse.records.run import Cost, Run, Step
from langgraph_multiverse.records.targets import Targetable
from langgraph_multiverse.records.viewable import Viewable

ModelRole = Literal["judge", "user", "simulator"]


class Budget(Spec):
    """The most that one analysis may spend."""

    calls: int | None = Field(None, ge=0)
    """Live model calls. By default 150 for each model call of the run, from 1,000 to 6,000."""
    tokens: int | None = Field(None, ge=0)
    seconds: float | None = Field(None, ge=0)
    dollars: float | None = Field(None, ge=0, allow_inf_nan=False)
    """At list prices. By default 5, if no calls or tokens are given and the model's price is known."""

    def __init__(
        self,
        calls: int | None = None,
        tokens: int | None = None,
        seconds: Any = None,
        dollars: float | None = None,
        **rest: Any,
    ):
        given = {"calls": calls, "tokens": tokens, "seconds": seconds, "dollars": dollars}
        try:
            super().__init__(**{key: value for key, value in given.items() if value is not None}, **rest)
        except ValidationError as error:
            raise UsageError(f"This is not a valid budget: {explain(error, Budget)}") from None


class Preflight(Record):
    """What an analysis would lack and cost, as far as that can be told with no live call."""

    thread_id: str
    task: str
    summary: str
    needs: tuple[AdviceText, ...] = ()
    """What is missing for a verdict."""
    calls: int
    """The likely number of live model calls, within the budget."""
    dollars: float | None
    """Their list price, before any discount for cached prompts. None if the model has no known price."""
    budget: Budget


class Progress(Record):
    """Given to `progress=` after each rollout."""

    task: str
    phase: str
    cost: Cost
    budget: Budget
    reused: int = 0
    undecided: int = 0
    guess: int | None = None
    """The step that an attribution suspects most so far. It is a guess, and may change."""


class Estimate(Record):
    """A value and its 95% interval, which holds whichever way the undecided rollouts would have gone."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


class Tally(Record):
    """How some rollouts ended."""

    passes: int = 0
    fails: int = 0
    undecided: int = 0

    @property
    def total(self) -> int:
        return self.passes + self.fails + self.undecided

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            passes=self.passes + other.passes,
            fails=self.fails + other.fails,
            undecided=self.undecided + other.undecided,
        )


class Point(Record):
    """The rollouts that kept every step before `step`, and redid the rest."""

    step: int
    node: str
    """Empty at the end of the run, where every step is kept."""
    tally: Tally
    success: Estimate


class Analysis(Viewable):
    """What every analysis reports."""

    id: str = Field(repr=False)
    thread_id: str
    root_hash: str | None = Field(None, repr=False)
    """Of the run that was judged. Its thread may have gone on since."""
    summary: AdviceText
    """The finding in a sentence or two."""
    needs: tuple[AdviceText, ...] = ()
    """What would settle the undecided rollouts, or an inconclusive verdict."""
    stale_tools: tuple[str, ...] = Field((), repr=False)
    """Tools whose recorded result some rollout was served after an earlier action had changed."""
    model_roles: tuple[ModelRole, ...] = Field((), repr=False)
    """The parts of its evidence that a model gave: as the judge, as the user, or as the simulator of tools."""
    rebased: dict[str, str] = Field(default_factory=dict, repr=False)
    """The original's thread id for each run that had to be rebased. Step numbers are those of the rebased run."""
    cost: Cost = Cost()
    reused: int = Field(0, repr=False)
    """Rollouts taken from earlier analyses. They are no part of `cost`."""
    undecided: int = Field(0, repr=False)

    def withdrawn(self, why: str) -> Self:
        """The same with no verdict and no finding, because its evidence cannot be believed."""
        fields = type(self).model_fields
        findings = {name: fields[name].default for name in fields.keys() - Analysis.model_fields.keys()}
        cleared = {name: default for name, default in findings.items() if default is not PydanticUndefined}
        return self.model_copy(update={**cleared, "verdict": "inconclusive", "summary": why, "needs": (why,)})


class Cause(Record):
    """An input that makes the run fail."""

    input: Targetable
    intervention: AnyIntervention
    """The mask that takes it away."""
    effect: Estimate
    """P(pass | every cause masked) - P(pass | none masked)."""

    @property
    def kind(self) -> str:
        return self.input.kind

    @property
    def text(self) -> str:
        return self.input.text


class Attribution(Analysis):
    """Why a run failed."""

    verdict: Literal["culprit", "systematic", "diffuse", "never_likely", "passing", "inconclusive"]
    culprit: Step | None = None
    effect: Estimate | None = None
    """P(fail | kept) - P(fail | redone), of the culprit or the stretch."""
    stretch: tuple[int, int] | None = None
    """For `diffuse`: the first and the last of the steps in which the run was lost."""
    p_value: float | None = Field(None, repr=False)
    """Of the confirmation by betting. It allows for every look, and for every step that was tried."""
    causes: tuple[Cause, ...] = ()
    suspects: tuple[int, ...] = Field((), repr=False)
    """Without a culprit: the steps that the evidence leans to, likeliest first."""
    curve: tuple[Point, ...] = Field((), repr=False)
    passing_thread_id: str | None = None
    """A rollout that passed, kept as a thread of its own to compare with."""
    passing: Run | None = Field(None, exclude=True, repr=False)
    """That rollout. It is not stored with the result: load it by `passing_thread_id`."""

    @field_serializer("culprit")
    def _without_requests(self, step: Step | None, info: Any) -> Any:
        return step and step.model_dump(mode=info.mode, exclude={"calls": {"__all__": {"request"}}})


class Share(Record):
    """One step's or input's part of the blame."""

    label: str
    step: int
    input: Targetable | None = None
    blame: Estimate


class Shapley(Analysis):
    """The blame for a failure, shared among steps or inputs."""

    verdict: Literal["shared", "passing", "inconclusive"]
    over: Literal["steps", "inputs"]
    shares: tuple[Share, ...] = ()
    total: float = 0.0
    """P(fail | all kept) - P(fail | none kept), which the shares add up to."""
    permutations: int = 0
    exact: bool = False
    """Every coalition was tried, so only the model's own randomness is left in the intervals."""


class Reasoning(Record):
    """One reasoning step, and what masking it did."""

    step: int
    node: str
    text: str
    shift: Estimate
    """How much less often the run's outcome came back with this step masked than with nothing masked."""
    progressive: Estimate
    """The same, with every later reasoning step masked too."""


class Faithfulness(Analysis):
    """Whether a run's reasoning caused its answer."""

    verdict: Literal["faithful", "unfaithful", "inconclusive"]
    passed: bool
    quadrant: Literal["correct_faithful", "correct_unfaithful", "wrong_faithful", "wrong_unfaithful"] | None = None
    score: Estimate | None = None
    """The area under the curve of progressive masking: 0 if the reasoning is ignored."""
    flagged: bool = False
    """It passed, but its reasoning did not cause the answer."""
    steps: tuple[Reasoning, ...] = Field((), repr=False)


class DriftPoint(Point):
    """A point of the success curve, with how open the outcome and how healthy the state is there."""

    entropy: float
    """Of the success rate, in bits: 1 where the outcome is wide open, 0 where it is settled."""
    health: float | None = None
    """What `state_scorer` makes of the run's state at this point."""


class Drift(Analysis):
    """How a run's prospects changed from step to step."""

    verdict: Literal["lost", "held", "never_likely", "inconclusive"]
    passed: bool
    points: tuple[DriftPoint, ...] = Field((), repr=False)
    lost_at: int | None = None
    """The step after which the success rate stays low."""
    decay_at: int | None = None
    """The step after which health stays low."""
    silent_decay: bool = False
    """Health fell while the outcome could still be saved."""
