"""The options that every analysis takes."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from typing import Any, Literal, NamedTuple, TypedDict

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.records.analysis import Budget, Progress
from langgraph_multiverse.records.base import nearest
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Step

CONCURRENCY = 4
"""Rollouts at a time by default, and twice as many on an executor."""
MAX_CONCURRENCY = 1_024
PERMUTATIONS, COALITION_REPEATS = 64, 32
"""By default, the orders that `shapley` samples, and the most rollouts that it draws of one coalition."""
DRIFT_REPEATS, FAITHFULNESS_REPEATS = 12, 8
"""By default, the rollouts at each point of a drift, and of each masked step of reasoning."""
_KINDS: dict[str, tuple[Any, str]] = {
    "concurrency": (int, "a whole number"),
    "seed": (int, "a whole number"),
    "policy": (ReplayPolicy, "a ReplayPolicy"),
    "executor": (Executor, "a concurrent.futures.Executor"),
    "progress": (Callable, "a function of one Progress"),
}
"""The type that each of these options must have, and how an error names it."""


class Options(TypedDict, total=False):
    """The keywords that every analysis takes."""

    reference_outputs: Any
    threshold: float
    budget: Budget | int | Mapping[str, Any] | None
    policy: ReplayPolicy | None
    concurrency: int | None
    executor: Executor | None
    progress: Callable[[Progress], object] | None
    seed: int | None
    trace: bool
    reuse: bool


class AttributeOptions(Options, total=False):
    """The keywords of `Multiverse.attribute`."""

    forced: Mapping[int, Any] | None
    search_inputs: bool | None
    guess: Step | int | None
    passing: Iterable[RunLike]


class ShapleyOptions(Options, total=False):
    """The keywords of `Multiverse.shapley`."""

    over: Literal["steps", "inputs"]
    among: Iterable[Any] | None
    permutations: int
    repeats: int


class FaithfulnessOptions(Options, total=False):
    """The keywords of `Multiverse.faithfulness`."""

    steps: Iterable[Step | int] | None
    mask: str | Callable[[str], str]
    answer: Callable[[Any], object] | None
    repeats: int


class DriftOptions(Options, total=False):
    """The keywords of `Multiverse.drift`."""

    state_scorer: Callable[..., Any] | None
    repeats: int


class ExperimentOptions(Options, total=False):
    """The keywords of `Multiverse.experiment`."""

    step: Step | int | None


class ValidateOptions(ExperimentOptions, total=False):
    """The keywords of `Multiverse.validate`."""

    repeats: int


class BacktestOptions(Options, total=False):
    """The keywords of `Multiverse.backtest`."""

    margin: float


class Settings(NamedTuple):
    """The options, checked and with their defaults."""

    budget: Budget
    concurrency: int
    reference_outputs: Any = None
    threshold: float = 0.5
    policy: ReplayPolicy | None = None
    executor: Executor | None = None
    progress: Callable[[Progress], object] | None = None
    seed: int | None = None
    trace: bool = False
    reuse: bool = True


def checked(options: Options) -> Settings:
    """The options as `Settings`. It raises `UsageError` for one that is unknown or of the wrong kind."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    refuse_unknown(options, Settings._fields)
    budget = given.get("budget", {})
    if not isinstance(budget, Budget):
        given["budget"] = Budget(**budget) if isinstance(budget, Mapping) else Budget(budget)
    if isinstance(given.get("policy"), Mapping):
        given["policy"] = ReplayPolicy(**given["policy"])
    for name, (kind, described) in _KINDS.items():
        if name in given and not isinstance(given[name], kind):
            raise UsageError(f"{name} must be {described}, not {given[name]!r:.80}.")
    if type(given.get("executor")).__module__.startswith("distributed."):
        raise UsageError(
            "Dask's own executor reruns a dead worker's rollouts unseen, past the budget. "
            "Use adapters.dask.DaskExecutor(client)."
        )
    concurrency = given.setdefault("concurrency", 2 * CONCURRENCY if "executor" in given else CONCURRENCY)
    if not 1 <= concurrency <= MAX_CONCURRENCY:
        raise UsageError(f"concurrency must be from 1 to {MAX_CONCURRENCY:,}, not {concurrency}.")
    return Settings(**given)


def refuse_unknown(options: Iterable[str], known: Iterable[str], what: str = "option") -> None:
    """Raise `UsageError` for a name that is not known, and suggest the nearest that is."""
    if unknown := sorted(set(options) - set(known)):
        raise UsageError(f"There is no {what} {unknown[0]!r}. {nearest(unknown[0], sorted(known))}")


def default_calls(model_calls: int) -> int:
    """The budget for runs that made so many model calls. A search usually spends a fifth of it."""
    return min(max(150 * model_calls, 1_000), 6_000)


def longest_rollout(model_calls: int) -> int:
    """The live calls after which one rollout is stopped, for a run that made so many."""
    return 4 * model_calls + 25


def whole_number(name: str, value: object, least: int = 1) -> int:
    """The value of the option `name`. It raises `UsageError` unless that is an integer of `least` or more."""
    if not isinstance(value, int) or value < least:
        raise UsageError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return value
