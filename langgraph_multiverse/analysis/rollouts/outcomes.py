"""Ways of rolling a run out, and what is remembered of each rollout."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from langgraph_multiverse.advice import Advice, advice_of, way_out
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.advised import AdviceText
from langgraph_multiverse.records.analysis import ModelRole
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.interventions import Intervention, ModelResponseSubstitution, Target
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Cost, Run, Step


@dataclass(frozen=True)
class Arm:
    """One way of rolling a run out. Arms with the same key are the same arm."""

    key: str = field(repr=False)
    run: Run = field(compare=False, repr=False)
    interventions: tuple[Intervention, ...] = field(compare=False)
    at: int | Call = field(compare=False)
    policy: ReplayPolicy = field(compare=False, repr=False)
    price: int = field(compare=False)
    """The live calls that one rollout is expected to make."""
    reference_outputs: Any = field(default=None, compare=False, repr=False)
    """For an arm that changes the run's input, and so what the right answer is."""

    @property
    def step(self) -> int:
        return self.at.step if isinstance(self.at, Call) else self.at


class Outcome(Record):
    """How one rollout ended. This, and not the rollout, is stored for later analyses."""

    passed: bool | None = None
    """None if undecided."""
    score: float | None = None
    need: AdviceText | None = None
    """Why it is undecided, and what would decide it."""
    accident: bool = False
    """Undecided through an outage, a verifier error or the budget. It is not stored, so it is tried again."""
    blocked: str | None = None
    stale_tools: tuple[str, ...] = ()
    unfired: tuple[int, ...] = ()
    model_roles: tuple[ModelRole, ...] = ()
    departed: int = 0
    """The first of the base run's decisions that it did not repeat, or the number of steps."""
    answer: str | None = None
    """A hash of what it answered."""
    started: float = 0.0
    cost: Cost = Cost()
    run: Run | None = Field(default=None, repr=False, exclude=True)

    @property
    def trusted(self) -> bool | None:
        """As `passed`, but undecided if it leaned on a tool result that may be stale."""
        return None if self.stale_tools else self.passed


CUT_SHORT = Outcome(
    need=Advice("Rollouts were cut short by the budget. Raise ", way_out("budget"), ".", code="out_of_budget"),
    accident=True,
)


def own_model_calls(step: Step) -> list[Call]:
    """Not those made inside a tool: its recorded result is served whole."""
    return [call for call in step.calls if call.kind == "model" and call.parent is None]


def decisions(run: Run) -> list[Step]:
    """The steps that can come out differently when redone."""
    return [step for step in run.steps if own_model_calls(step)]


def chosen(run: Run, steps: Iterable[Step | int], option: str) -> list[Step]:
    """The decisions that an option names."""
    known = {step.index: step for step in decisions(run)}
    indices = [step.index if isinstance(step, Step) else step for step in steps]
    if stray := [index for index in indices if not isinstance(index, int) or index not in known]:
        raise UsageError(f"{option} names {stray[0]!r:.80}, but the steps that called a model are {list(known)}.")
    return [known[index] for index in sorted(set(indices))]


def held(call: Call, **changes: Any) -> Intervention:
    """Makes a model call answer as it did, whatever it is asked now."""
    return ModelResponseSubstitution(target=Target(call=call.id), value=call.response | changes)


def undecided(run: Run) -> Outcome | None:
    """The outcome of a run that no verifier can judge."""
    trust = run.trust
    if trust and trust.undecided:
        # All but a missing user may be mended without a change that the fingerprint would see.
        return Outcome(need=trust.undecided, accident=advice_of(trust.undecided).code != "lacks_user")
    if trust and (name := trust.blocked):
        need: str = Advice(
            f"Rollouts were blocked at {name!r}, which would have run for real. Give it a ",
            way_out("sandbox"),
            ", answer it with ",
            way_out("stub", name=name),
            ", or allow it by name ",
            way_out("in_live_lists"),
            ".",
            code="blocked",
        )
        return Outcome(need=need, blocked=name)
    if trust and trust.out_of_budget:
        return CUT_SHORT
    if trust and trust.live_error:
        need = f"The model's provider failed ({trust.live_error:.200}). Run the analysis again to continue."
        return Outcome(need=need, accident=True)
    if run.status == "stopped":
        return Outcome(need=f"Rollouts were stopped by the policy: {(run.error or '').splitlines()[0]}")
    if run.status == "interrupted":
        need = "Rollouts ended at a question with no recorded answer. Give " + way_out("human") + "."
        return Outcome(need=need)
    return None
