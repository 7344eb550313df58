"""What to replay, and how."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

from langchain_core.messages import BaseMessage

from langgraph_multiverse.history.answers import BranchAnswers
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.interventions.bound import BoundIntervention
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.assistant import Assistant
from langgraph_multiverse.replay.sandbox import OpenSandbox
from langgraph_multiverse.replay.state.matcher import CallMatcher
from langgraph_multiverse.sync_async import Work

T = TypeVar("T")


class LiveRequest(NamedTuple):
    """What a model is about to be sent, for a meter to weigh."""

    model: Any
    messages: Any
    options: Mapping[str, Any]


class Meter(Protocol):
    """Makes the live model calls of many replays, within one budget."""

    def call(
        self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], BaseMessage | None]
    ) -> Work[T]:
        """Make one call, or raise `Stop`. `reply` finds the message in what `attempt` gives."""


@dataclass(frozen=True)
class Plan:
    """All that is settled before a replay begins.

    The kinds of replay differ in this, their responders and their turns.
    """

    base_run: BaseRun
    policy: ReplayPolicy
    fork_point: ForkPoint
    bindings: Sequence[BoundIntervention] = ()
    """The interventions, each with its target resolved."""
    branch_id: str | None = None
    strict: bool = False
    """The run itself rather than a branch: it ends where the record ends."""
    keeps_sources: bool = False
    """A rollout is being stored, so served calls keep saying how the rollout came by them."""
    keeps_times: bool = False
    """It takes the base run's place, so its turns are dated as that run's were: a sandbox is built as of then."""
    goes_on: bool = False
    """It begins where the record ends, so nothing in it is expected to be as recorded."""
    isolated: bool = True
    """It runs under the guard, on an overlay of the memory store and on the recorded clock. Only a resume does not."""
    is_rollout: bool = False
    """An analysis draws it, so it ends as soon as it can have no outcome."""
    until: int | None = None
    """The index of the step after which it ends, for a rollout of one decision."""
    sandbox: OpenSandbox | None = None
    """The policy's sandbox, once it is open."""
    assistant: Assistant = field(default_factory=Assistant)
    answers: BranchAnswers = field(default_factory=BranchAnswers)
    """What a person has typed for the branch's blocked calls and open questions."""
    kept_from: Run | None = None
    """For a rollout that is being stored, and so is the base run here: the run that it is a rollout of."""
    meter: Meter | None = None
    """The budget that it shares with the other rollouts of an analysis."""
    virtual_time: bool = False
    matcher: Callable[[BaseRun, ForkPoint], CallMatcher] = CallMatcher
    """Makes what pairs its steps and calls with the record's. A resume and an import have their own."""

    @property
    def latest_start(self) -> int:
        """The index of the last step that it may start at, with the steps before it left as they are on record."""
        index = self.fork_point.index
        return min(index, self.sandbox.first_step(self.base_run)) if self.sandbox else index

    @property
    def original(self) -> Run:
        """The base run, as the user's functions are given it."""
        return self.kept_from or self.base_run.run
