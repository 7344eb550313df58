"""Ways of rolling a run out, and what is remembered of each rollout."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.advised import AdviceText
from langgraph_multiverse.records.analysis import ModelRole
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.interventions import Intervention, ModelResponseSubstitution, Target
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Cost, Run, Step
from langgraph_multiverse.values.hashing import digest

PROSE_WORDS = 4
"""A text of more words is no name or id, and a model will seldom write it the same way twice."""


@dataclass(frozen=True)
class Arm:
    """One way of rolling a run out. Arms with the same key are the same arm."""

    key: str = field(repr=False)
    """A hash of all that its outcomes depend on: the run, the agent's code, the verifier, and the fields below."""
    run: Run = field(compare=False, repr=False)
    interventions: tuple[Intervention, ...] = field(compare=False)
    at: int | Call = field(compare=False)
    """The step or call from which a rollout is live. All before it is kept."""
    policy: ReplayPolicy = field(compare=False, repr=False)
    price: int = field(compare=False)
    """The live calls that one rollout is expected to make."""
    reference_outputs: Any = field(default=None, compare=False, repr=False)
    """For an arm that changes the run's input, and so what the right answer is."""
    until: int | None = field(default=None, compare=False)
    """The step after which a rollout ends, for an arm that tests one decision."""
    is_judged: bool = field(default=True, compare=False)
    """False where only what was decided is of interest, and the verifier might not fit an unfinished run."""

    @property
    def options(self) -> dict[str, Any]:
        """The keywords of `RolloutRunner.rollout` that make one."""
        return {"interventions": self.interventions, "at": self.at, "policy": self.policy, "until": self.until}

    @property
    def step(self) -> int:
        """The index of the step at which its rollouts start."""
        return self.at.step if isinstance(self.at, Call) else self.at


class Outcome(Record):
    """How one rollout ended. This, and not the rollout, is stored for later analyses."""

    passed: bool | None = None
    """None if undecided."""
    seemed: bool | None = None
    """What the verifier said of one that is undecided for a stale result. It is shown, and counts towards nothing."""
    score: float | None = None
    """What the verifier gave it, in 0..1."""
    need: AdviceText | None = None
    """Why it is undecided, and what would decide it."""
    accident: bool = False
    """Undecided through an outage, a verifier error or the budget. It is not stored, so it is tried again."""
    blocked: str | None = None
    """The tool or effect that it was blocked at."""
    stale_tools: tuple[str, ...] = ()
    unfired: tuple[int, ...] = ()
    """The positions of the interventions that met nothing to change."""
    model_roles: tuple[ModelRole, ...] = ()
    departed: int = 0
    """The first of the base run's decisions that it did not repeat, or the number of steps."""
    unlike: int = 0
    """The first at which it did something else, and not only the same in other words."""
    answer: str | None = None
    """A hash of what it answered."""
    tools: str | None = None
    actions: str | None = None
    """Hashes of which tools it called, and of those calls with their arguments. See `actions_of`."""
    started: float = 0.0
    """When it began, in seconds since the epoch."""
    cost: Cost = Cost()
    run: Run | None = Field(default=None, repr=False, exclude=True)
    """The rollout itself, if it has just been drawn."""


CUT_SHORT = Outcome(
    need=Advice("Rollouts were cut short by the budget. Raise ", way_out("budget"), ".", code="out_of_budget"),
    accident=True,
)
"""The outcome of a rollout that the budget ended."""


def own_model_calls(step: Step) -> list[Call]:
    """A step's model calls, but for those made inside a tool, whose recorded result is served whole."""
    return [call for call in step.calls if call.kind == "model" and call.parent is None]


def count_model_calls(run: Run) -> int:
    """All of a run's model calls, those inside tools included. The default budget is a multiple of it."""
    return sum(call.kind == "model" for call in run.calls)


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


def held(call: Call, **changes: object) -> Intervention:
    """The intervention that makes a model call answer as it did, but for `changes`, whatever it is asked now."""
    return ModelResponseSubstitution(target=Target(call=call.id), value=call.plain_response | changes)


def acts(run: Run, pure_tools: Collection[str]) -> list[Call]:
    """The calls by which a run may have changed something."""
    return [call for call in run.calls if call.kind in ("tool", "effect") and call.name not in pure_tools]


def counterpart(step: Step, run: Run) -> Step | None:
    """The step of another run that stands where this one does."""
    return next((other for other in reversed(run.steps) if other.address == step.address), None)


def asked_for(step: Step | None) -> list[tuple[str, Any]]:
    """The tools that a decision asks for, with their arguments."""
    answers = [call.response for call in own_model_calls(step) if isinstance(call.response, dict)] if step else []
    return [(each["name"], each["args"]) for answer in answers for each in answer.get("tool_calls") or ()]


def actions_of(run: Run, arm: Arm) -> dict[str, str]:
    """`Outcome.tools` and `Outcome.actions`. Neither depends on the order of calls, or on how an argument is worded."""
    if arm.until is None:
        calls = [(call.name, call.request) for call in acts(run, arm.policy.pure_tools)]
    else:
        calls = asked_for(counterpart(arm.run.steps[arm.until], run))
    made = sorted((name, digest(_without_prose(arguments))) for name, arguments in calls)
    return {"tools": digest([name for name, _ in made]), "actions": digest(made)}


def _without_prose(value: object) -> object:
    """A tool's arguments, with each text of more than `PROSE_WORDS` words emptied."""
    if isinstance(value, dict):
        return {key: _without_prose(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_prose(item) for item in value]
    return "" if isinstance(value, str) and len(value.split(maxsplit=PROSE_WORDS)) > PROSE_WORDS else value


def only_one_decision(step: int | None) -> str:
    """The end of a summary, if `step=` was given."""
    return "" if step is None else f" Only the decision at step {step} was tested."
