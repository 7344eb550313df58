"""What an experiment asks, and what it finds."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, InstanceOf, ValidationError, model_validator
from pydantic.json_schema import SkipJsonSchema

from langgraph_multiverse.errors import SpecError
from langgraph_multiverse.records.analysis import Analysis, Budget, Estimate, Tally
from langgraph_multiverse.records.base import Record, Spec, explain
from langgraph_multiverse.records.branch import AnyIntervention
from langgraph_multiverse.records.changes import printable
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Cost, Run
from langgraph_multiverse.render.formats import money

MAX_REPETITIONS = 10_000
MAX_HYPOTHESES = 200
MAX_BASE_RUNS = 1_000

_POLICY = AliasChoices("replay_policy", "policy")


class _Written(Spec):
    model_config = ConfigDict(coerce_numbers_to_str=True, use_attribute_docstrings=True)


class BaseRunSpec(_Written):
    """A run to test the hypotheses on. Its thread id alone will do."""

    base_run_id: str | None = None
    """The run's thread id."""
    parent_branch_id: str | None = None
    """A branch, by id or name, whose interventions every hypothesis and the control begin with."""
    checkpoint_id: str | None = None
    """The fork point, for the hypotheses that have no `at`."""
    expected_base_hash: str | None = Field(None, min_length=8)
    """The run's root hash, or its beginning. A run that has since changed is refused."""
    reference_outputs: Any = None
    """For the verifier."""
    given_run: SkipJsonSchema[InstanceOf[Run] | None] = Field(None, exclude=True, repr=False)
    """A `Run` that stood for `base_run_id`. It may end before its thread does."""

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Let a `Run` stand for its thread id."""
        if isinstance(run := data.get("base_run_id"), Run):
            data.update(base_run_id=run.thread_id, given_run=run)
        return data


class Hypothesis(_Written):
    """One branch. A lone intervention will do, with or without a `name`."""

    name: str | None = Field(None, min_length=1)
    interventions: tuple[AnyIntervention, ...] = Field(min_length=1)
    at: int | str | None = None
    """The fork point: a step's index or hash, a call's id or a checkpoint id. By default, the first match."""
    replay_policy: ReplayPolicy | None = Field(None, validation_alias=_POLICY)
    """Overrides the experiment's, field by field, for this hypothesis and its control."""

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Let one intervention stand for a list of them, or for the whole hypothesis."""
        if "kind" not in data:
            return {**data, "interventions": _listed(data["interventions"])} if "interventions" in data else data
        own: dict[str, Any] = {key: data.pop(key) for key in ("name", "at", "policy", "replay_policy") if key in data}
        return {**own, "interventions": [data]}


class ExperimentKeys(TypedDict, total=False):
    """The keywords of `ExperimentSpec`, for editors and type checkers. Its fields say what each means."""

    name: str
    description: str | None
    base_run_id: str | Run | None
    parent_branch_id: str | None
    checkpoint_id: str | None
    expected_base_hash: str | None
    reference_outputs: object
    base_runs: Sequence[BaseRunSpec | Run | str | Mapping[str, Any]]
    hypotheses: Sequence[Hypothesis | Intervention | list[Intervention] | Mapping[str, Any]]
    interventions: Sequence[Intervention | Mapping[str, Any]]
    repetitions: int
    replay_policy: ReplayPolicy | Mapping[str, Any] | None
    verifier: Callable[..., object] | str | None
    threshold: float | None
    budget: Budget | int | Mapping[str, Any] | None
    concurrency: int | None
    seed: int | None


class ExperimentSpec(BaseRunSpec):
    """Hypotheses, each tried on each base run beside an unpatched control."""

    name: str = "experiment"
    """What the result is called."""
    description: str | None = None
    """A note for the file's readers."""
    base_runs: tuple[BaseRunSpec, ...] = Field((), max_length=MAX_BASE_RUNS)
    """Several base runs, in the place of `base_run_id`."""
    hypotheses: tuple[Hypothesis, ...] = Field(min_length=1, max_length=MAX_HYPOTHESES)
    """The changes to try."""
    repetitions: int = Field(10, ge=1, le=MAX_REPETITIONS)
    """Rollouts of each hypothesis, and of each control, on each base run."""
    replay_policy: ReplayPolicy | None = Field(None, validation_alias=_POLICY)
    """What the rollouts may do, over the graph's own policy."""
    verifier: Any = None
    """`module:function`. The module is imported from the spec's folder, the current one or the installed packages."""
    threshold: float | None = Field(None, gt=0, le=1)
    """The score at which a rollout passes."""
    budget: Budget | None = None
    """The most to spend. A number is live model calls."""
    concurrency: int | None = Field(None, ge=1)
    """Rollouts at a time."""
    seed: int | None = None
    """With another seed, no stored rollout is reused."""

    def __init__(self, /, **fields: Unpack[ExperimentKeys]) -> None:
        try:
            BaseModel.__init__(self, **fields)
        except ValidationError as error:
            problems = explain(error, ExperimentSpec, Hypothesis)
            raise SpecError(f"This is not a valid experiment: {problems}") from None

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Let interventions stand for hypotheses, thread ids for base runs, and a number for the budget."""
        data.pop("$schema", None)
        if "interventions" in data and "hypotheses" not in data:
            data["hypotheses"] = [{"interventions": data.pop("interventions")}]
        if "hypotheses" in data:
            given = _listed(data["hypotheses"])
            data["hypotheses"] = [{"interventions": h} if isinstance(h, Intervention | list) else h for h in given]
        if "base_runs" in data:
            given = _listed(data["base_runs"])
            data["base_runs"] = [run if isinstance(run, dict | BaseRunSpec) else {"base_run_id": run} for run in given]
        if isinstance(data.get("budget"), int):
            data["budget"] = {"calls": data["budget"]}
        return super().normalised(data)

    @model_validator(mode="after")
    def _check(self) -> Self:
        own = (self.base_run_id, self.parent_branch_id, self.checkpoint_id, self.expected_base_hash)
        if self.base_runs and any(own):
            raise ValueError("with base_runs, give each run's id, branch, checkpoint and hash inside that list.")
        if not all(base.base_run_id or base.parent_branch_id for base in self.base_runs or [self]):
            raise ValueError("name each run to test on: base_run_id, parent_branch_id, or a list as base_runs.")
        names = [hypothesis.name for hypothesis in self.hypotheses if hypothesis.name]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two hypotheses are named {twice[0]!r}. Give each its own name.")
        return self


def _listed(given: object) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


class Side(Record):
    """How the rollouts of a hypothesis, or of its control, ended."""

    tally: Tally
    rate: Estimate
    cost: Cost = Field(Cost(), repr=False)
    """What these rollouts cost when they ran, in this call or an earlier one."""

    def __str__(self) -> str:
        undecided = f", {self.tally.undecided} undecided" if self.tally.undecided else ""
        return f"{self.tally.passes}/{self.tally.total}{undecided}"


class StoredSide(Side):
    """One side of a comparison, with the branch and the replay that show it."""

    branch_id: str
    replay_thread_id: str | None = None
    """One of the rollouts, with the commonest outcome, kept as a replay of the branch."""


class RunResult(Record):
    """One hypothesis on one base run."""

    thread_id: str
    step: int
    """The fork point of both sides."""
    patched: StoredSide
    control: StoredSide
    difference: Estimate


class HypothesisResult(Record):
    """One hypothesis on all the base runs together."""

    name: str
    verdict: Literal["better", "worse", "inconclusive"]
    """It allows for the number of hypotheses, and holds however the undecided and stale rollouts would have gone."""
    interventions: tuple[AnyIntervention, ...]
    isolates_cause: bool = Field(repr=False)
    patched: Side
    control: Side
    difference: Estimate
    """The pass rate less the control's."""
    unfired: int = Field(0, repr=False)
    """Rollouts in which one of the interventions met nothing to change."""
    runs: tuple[RunResult, ...] = Field(repr=False)

    @property
    def rate(self) -> Estimate:
        """The pass rate with the hypothesis."""
        return self.patched.rate


class Experiment(Analysis):
    """What each hypothesis did to the pass rate. `thread_id` is the first base run's."""

    name: str
    """The spec's name."""
    verdict: Literal["better", "worse", "inconclusive"]
    """`better` if any hypothesis is, else `worse` if any is."""
    hypotheses: tuple[HypothesisResult, ...] = Field(repr=False)
    """The result of each. `experiment["name"]` gives one."""
    thread_ids: tuple[str, ...] = Field(repr=False)
    """The base runs."""
    repetitions: int
    """The rollouts that were asked for, of each side on each base run."""
    step: int | None = None
    """Set if only this one decision was tested."""
    complete: bool
    """False if it stopped early. Running it again goes on from there."""

    def withdrawn(self, why: str) -> Self:
        """The same result, with its own verdict and that of each hypothesis made `inconclusive`."""
        hypotheses = tuple(each.model_copy(update={"verdict": "inconclusive"}) for each in self.hypotheses)
        return super().withdrawn(why).model_copy(update={"hypotheses": hypotheses})

    def __getitem__(self, name: str) -> HypothesisResult:
        return {result.name: result for result in self.hypotheses}[name]

    def __str__(self) -> str:
        rows = [("hypothesis", "passed", "control", "pass rate", "difference", ""), *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        spent = f"{self.cost.rollouts} rollouts, {self.cost.model_calls} live model calls, {self.cost.tokens} tokens"
        spent += f", {money(self.cost.dollars)}" if self.cost.dollars else ""
        ending = [f"Spent: {spent}. Reused: {self.reused} rollouts.", *map(printable, self.needs)]
        return "\n".join([printable(self.summary), "", *table, "", *ending])

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for each in self.hypotheses:
            is_known = all(side.tally.passes or side.tally.fails for side in (each.patched, each.control))
            figures = (each.rate, each.difference) if is_known else ("unknown", "unknown")
            cells = each.patched, each.control, *figures, each.verdict
            yield printable(each.name), *map(str, cells)
