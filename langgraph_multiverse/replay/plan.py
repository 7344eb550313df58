"""What to replay, and how."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.interventions.bound import BoundIntervention
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.replay.matcher import CallMatcher
from langgraph_multiverse.sync_async import Work

T = TypeVar("T")


class LiveRequest(NamedTuple):
    """What a model is about to be sent, for a meter to weigh."""

    model: Any
    messages: Any
    options: Mapping[str, Any]


class Meter(Protocol):
    """Makes the live model calls of many replays, within one budget."""

    def call(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]:
        """Make one call, or raise `Stop`. `reply` finds the message in what `attempt` gives."""


@dataclass(frozen=True)
class Plan:
    """All that is settled before a replay begins. One plan can be replayed any number of times."""

    base_run: BaseRun
    policy: ReplayPolicy
    fork_point: ForkPoint
    bindings: Sequence[BoundIntervention] = ()
    branch_id: str | None = None
    strict: bool = False
    """The run itself rather than a branch: it ends where the record ends."""
    keeps_sources: bool = False
    """A rollout is being stored, so served calls keep saying how the rollout came by them."""
    goes_on: bool = False
    """It begins where the record ends, so nothing in it is expected to be as recorded."""
    isolated: bool = True
    """It runs under the guard, on an overlay of the memory store and on the recorded clock. Only a resume does not."""
    meter: Meter | None = None
    virtual_time: bool = False
    matcher: Callable[[BaseRun, ForkPoint], CallMatcher] = CallMatcher
