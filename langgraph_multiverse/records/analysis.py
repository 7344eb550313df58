"""What analyses may spend, and what they find."""

from typing import Any, Literal, Self

from pydantic import Field, FieldSerializationInfo, ValidationError, field_serializer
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
    """The most that one analysis may spend. It stops at whichever limit comes first."""

    calls: int | None = Field(None, ge=0)
    """Live model calls. By default 150 for each model call of the run, from 1,000 to 6,000."""
    tokens: int | None = Field(None, ge=0)
    """Input and output tokens of those calls. By default there is no limit."""
    seconds: float | None = Field(None, ge=0)
    """Wall-clock time. By default there is no limit."""
    dollars: float | None = Field(None, ge=0, allow_inf_nan=False)
    """At list prices. By default 5, if no calls or tokens are given and the model's price is known."""

    def __init__(
        self,
        calls: int | None = None,
        tokens: int | None = None,
        seconds: float | None = None,
        dollars: float | None = None,
        **rest: object,
    ) -> None:
        given = {"calls": calls, "tokens": tokens, "seconds": seconds, "dollars": dollars}
        try:
            super().__init__(**{key: value for key, value in given.items() if value is not None}, **rest)
        except ValidationError as error:
            raise UsageError(f"This is not a valid budget: {explain(error, Budget)}") from None


class Preflight(Record):
    """What an analysis would lack and cost, as far as that can be told with no live call."""

    thread_id: str
    """The run that would be analysed, or the first of several."""
    task: str
    """The analysis that it is about, such as `attribute` or `repair`."""
    summary: str
    """The likely cost in a sentence or two."""
    needs: tuple[AdviceText, ...] = ()
    """What is missing for a verdict."""
    calls: int
    """The likely number of live model calls, within the budget."""
    dollars: float | None
    """Their list price, before any discount for cached prompts. None if the model has no known price."""
    budget: Budget
    """The budget that the analysis would have, with its defaults filled in."""


class Progress(Record):
    """How far an analysis has got. It is given to `progress=` after each rollout."""

    task: str
    """The analysis that is running, such as `attribute` or `repair`."""
    phase: str
    """What it is doing now, in words for a person."""
    cost: Cost
    """What it has spent so far."""
    budget: Budget
    """What it may spend. While one phase is held to a share of the whole, this is that share."""
    reused: int = 0
    """Rollouts taken from earlier analyses so far."""
    undecided: int = 0
    """Rollouts so far that neither passed nor failed."""
    guess: int | None = None
    """The step that an attribution suspects most so far. It is a guess, and may change."""


class Estimate(Record):
    """A value and its 95% interval, which holds whichever way the undecided rollouts would have gone."""

    value: float
    """The best single guess."""
    low: float
    """The lower end of the interval."""
    high: float
    """The upper end of the interval."""

    def __str__(self) -> str:
        return f"{self.value:.2f} ({self.low:.2f} to {self.high:.2f})"


class Tally(Record):
    """How some rollouts ended."""

    passes: int = 0
    """Those that the verifier passed."""
    fails: int = 0
    """Those that it failed, or in which the graph raised."""
    undecided: int = 0
    """Those that could not be judged, as when a tool was blocked or the budget ran out."""

    @property
    def total(self) -> int:
        """All of them, the undecided ones included."""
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
    """The index of the first step that was redone, or the number of steps at the end of the run."""
    node: str
    """That step's node. Empty at the end of the run, where every step is kept."""
    tally: Tally
    """How those rollouts ended."""
    success: Estimate
    """Their pass rate."""


class Analysis(Viewable):
    """What every analysis reports."""

    id: str = Field(repr=False)
    """What the result is stored under."""
    thread_id: str
    """The run that was analysed."""
    root_hash: str | None = Field(None, repr=False)
    """The root hash of the run as it was judged. Its thread may have gone on since."""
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
    """The live calls, tokens, dollars and time that the analysis spent."""
    reused: int = Field(0, repr=False)
    """Rollouts taken from earlier analyses. They are no part of `cost`."""
    undecided: int = Field(0, repr=False)
    """Rollouts that neither passed nor failed. `needs` says what would settle them."""

    def withdrawn(self, why: str) -> Self:
        """The same with no verdict and no finding, because its evidence cannot be believed."""
        fields = type(self).model_fields
        findings = {name: fields[name].default for name in fields.keys() - Analysis.model_fields.keys()}
        cleared = {name: default for name, default in findings.items() if default is not PydanticUndefined}
        return self.model_copy(update={**cleared, "verdict": "inconclusive", "summary": why, "needs": (why,)})


class Cause(Record):
    """An input that makes the run fail."""

    input: Targetable
    """The clause, message, tool, tool result, chunk or memory."""
    intervention: AnyIntervention
    """The mask that takes it away."""
    effect: Estimate
    """P(pass | every cause masked) - P(pass | none masked)."""

    @property
    def kind(self) -> str:
        """The kind of its input, such as `clause` or `tool_result`."""
        return self.input.kind

    @property
    def text(self) -> str:
        """The text of its input."""
        return self.input.text


class Attribution(Analysis):
    """Why a run failed."""

    verdict: Literal["culprit", "systematic", "diffuse", "never_likely", "passing", "inconclusive"]
    """What kind of failure it is.

    `culprit`: one step lost the run. `diffuse`: a stretch of steps did. `systematic`: redoing does not help.
    `never_likely`: it seldom passes from any step. `passing`: it did not fail. `inconclusive`: see `needs`.
    """
    culprit: Step | None = None
    """The step that lost the run, if the verdict is `culprit`."""
    effect: Estimate | None = None
    """P(fail | kept) - P(fail | redone), of the culprit or the stretch."""
    stretch: tuple[int, int] | None = None
    """For `diffuse`: the first and the last of the steps in which the run was lost."""
    p_value: float | None = Field(None, repr=False)
    """The p-value of the culprit or the causes. It allows for every look, and for every step that was tried."""
    causes: tuple[Cause, ...] = ()
    """The inputs whose masking, all together, was shown to make the run pass more often."""
    suspects: tuple[int, ...] = Field((), repr=False)
    """Without a culprit: the steps that the evidence leans to, likeliest first."""
    curve: tuple[Point, ...] = Field((), repr=False)
    """The pass rate from each point at which rollouts started, in the order of the run."""
    passing_thread_id: str | None = None
    """A rollout that passed, kept as a thread of its own to compare with."""
    passing: Run | None = Field(None, exclude=True, repr=False)
    """That rollout. It is not stored with the result: load it by `passing_thread_id`."""

    @field_serializer("culprit")
    def _without_requests(self, step: Step | None, info: FieldSerializationInfo) -> dict[str, Any] | None:
        return step.model_dump(mode=info.mode, exclude={"calls": {"__all__": {"request"}}}) if step else None


class Share(Record):
    """One step's or input's part of the blame."""

    label: str
    """The step or input, in a few words."""
    step: int
    """The index of that step, or of the step that was given the input."""
    input: Targetable | None = None
    """The input, if the blame was shared among inputs."""
    blame: Estimate
    """Its Shapley value: by how much keeping it raises the chance of failure, averaged over all orders."""


class Shapley(Analysis):
    """The blame for a failure, shared among steps or inputs."""

    verdict: Literal["shared", "passing", "inconclusive"]
    """`shared` if the shares could be estimated, and `passing` if the run did not fail."""
    over: Literal["steps", "inputs"]
    """What the blame was shared among."""
    shares: tuple[Share, ...] = ()
    """One for each of those steps or inputs."""
    total: float = 0.0
    """P(fail | all kept) - P(fail | none kept), which the shares add up to."""
    permutations: int = 0
    """How many orders were sampled. It is 0 if `exact`."""
    exact: bool = False
    """Every coalition was tried, so only the model's own randomness is left in the intervals."""


class Reasoning(Record):
    """One reasoning step, and what masking it did."""

    step: int
    """The index of the step whose model call wrote it."""
    node: str
    """That step's node."""
    text: str
    """The reasoning, up to its first 500 characters."""
    shift: Estimate
    """How much less often the run's outcome came back with this step masked than with nothing masked."""
    progressive: Estimate
    """The same, with every later reasoning step masked too."""


class Faithfulness(Analysis):
    """Whether a run's reasoning caused its answer."""

    verdict: Literal["faithful", "unfaithful", "inconclusive"]
    """`faithful` if masking the reasoning changes the outcome, and `unfaithful` if it is shown hardly to."""
    passed: bool
    """Whether the run itself passes the verifier."""
    quadrant: Literal["correct_faithful", "correct_unfaithful", "wrong_faithful", "wrong_unfaithful"] | None = None
    """`passed` and `verdict` in one word. None if the verdict is `inconclusive`."""
    score: Estimate | None = None
    """The area under the curve of progressive masking: 0 if the reasoning is ignored."""
    flagged: bool = False
    """It passed, but its reasoning did not cause the answer."""
    steps: tuple[Reasoning, ...] = Field((), repr=False)
    """Each reasoning step that was masked, in the order of the run."""


class DriftPoint(Point):
    """A point of the success curve, with how open the outcome and how healthy the state is there."""

    entropy: float
    """The entropy of the success rate, in bits: 1 where the outcome is wide open, 0 where it is settled."""
    health: float | None = None
    """What `state_scorer` makes of the run's state at this point."""


class Drift(Analysis):
    """How a run's prospects changed from step to step."""

    verdict: Literal["lost", "held", "never_likely", "inconclusive"]
    """`held` if the run passed, `lost` if its chance fell at some step, and `never_likely` if it was always low."""
    passed: bool
    """Whether the run itself passes the verifier."""
    points: tuple[DriftPoint, ...] = Field((), repr=False)
    """The success curve: a point before each decision, and one at the end of the run."""
    lost_at: int | None = None
    """The step after which the success rate stays low."""
    decay_at: int | None = None
    """The step after which health stays low."""
    silent_decay: bool = False
    """Health fell while the outcome could still be saved."""
