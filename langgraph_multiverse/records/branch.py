"""Branches and named snapshots."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, SerializeAsAny, computed_field, field_serializer

from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.interventions import Intervention, parse_intervention
from langgraph_multiverse.records.policy import ReplayPolicy

AnyIntervention = Annotated[SerializeAsAny[Intervention], BeforeValidator(parse_intervention)]
"""The type of a record's field that holds an intervention, given in either form."""


class Snapshot(Record):
    """A named point in a run: just before a step."""

    name: str
    thread_id: str
    base_checkpoint_id: str | None = None
    base_turn: str | None = Field(default=None, repr=False)
    step: int
    checkpoint_id: str | None = None


class TypedAnswer(Record):
    """A person's result for one blocked call of a branch, or answer to one question."""

    replay: str
    """The thread id of the replay that waited for it."""
    place: str
    value: Any


class Branch(Record):
    """A hypothesis about a run. It copies nothing, and can be replayed any number of times."""

    id: str
    name: str
    base_run_id: str
    """The base run's thread id."""
    base_checkpoint_id: str | None = Field(default=None, repr=False)
    base_turn: str | None = Field(default=None, repr=False)
    """Where the base run ended when it was forked. Later turns of its thread are no part of the branch."""
    checkpoint_id: str | None = Field(default=None, repr=False)
    """The last checkpoint before the fork point."""
    step: int = 0
    """The fork point: just before this step of the base run."""
    call: str | None = None
    """Set where the fork point is inside that step: just before this call."""
    parent_branch_id: str | None = None
    policy: ReplayPolicy = Field(default_factory=ReplayPolicy, repr=False)
    interventions: tuple[AnyIntervention, ...] = ()
    resumes: Snapshot | None = Field(default=None, repr=False)
    """Set by `checkpoint_resume`: the branch goes on from there, and `step` counts in that run."""
    answers: tuple[TypedAnswer, ...] = Field(default=(), repr=False)
    """Those that `answer` has added, oldest first."""
    created: datetime = Field(repr=False)

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def isolates_cause(self) -> bool:
        """False for a bundle of interventions: its outcome cannot be put down to any one of them."""
        return len(self.interventions) <= 1

    @field_serializer("policy")
    def _stated_fields(self, policy: ReplayPolicy) -> dict[str, Any]:
        return policy.to_mapping()
