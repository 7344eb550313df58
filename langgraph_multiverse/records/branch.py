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
    """What `CheckpointResume(snapshot=...)` and `at=` call it."""
    thread_id: str
    """The run that it is in."""
    base_checkpoint_id: str | None = None
    """That run's last checkpoint when it was named."""
    base_turn: str | None = Field(default=None, repr=False)
    """That run's last turn then."""
    step: int
    """The index of the step that it comes just before."""
    checkpoint_id: str | None = None
    """The last checkpoint before that step."""


class TypedAnswer(Record):
    """A person's result for one blocked call of a branch, or answer to one question."""

    replay: str
    """The thread id of the replay that waited for it."""
    place: str
    value: Any


class Branch(Record):
    """A hypothesis about a run. It copies nothing, and can be replayed any number of times."""

    id: str
    """Its id, which is unique in the store."""
    name: str
    """What it was called. Names need not be unique."""
    base_run_id: str
    """The base run's thread id."""
    base_checkpoint_id: str | None = Field(default=None, repr=False)
    """The base run's last checkpoint when it was forked."""
    base_turn: str | None = Field(default=None, repr=False)
    """Where the base run ended when it was forked. Later turns of its thread are no part of the branch."""
    checkpoint_id: str | None = Field(default=None, repr=False)
    """The last checkpoint before the fork point."""
    step: int = 0
    """The fork point: just before this step of the base run."""
    call: str | None = None
    """Set where the fork point is inside that step: just before this call."""
    parent_branch_id: str | None = None
    """The branch that it adds to, if it was forked from one."""
    policy: ReplayPolicy = Field(default_factory=ReplayPolicy, repr=False)
    """What its replays may do, over the graph's own policy."""
    interventions: tuple[AnyIntervention, ...] = ()
    """What it changes, its parent's included."""
    resumes: Snapshot | None = Field(default=None, repr=False)
    """Set by `checkpoint_resume`: the branch goes on from there, and `step` counts in that run."""
    answers: tuple[TypedAnswer, ...] = Field(default=(), repr=False)
    """What `Reader.answer` has added, oldest first."""
    created: datetime = Field(repr=False)
    """When it was forked."""

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def isolates_cause(self) -> bool:
        """Whether it has one intervention at most. A bundle's outcome cannot be put down to any one of them."""
        return len(self.interventions) <= 1

    @field_serializer("policy")
    def _stated_fields(self, policy: ReplayPolicy) -> dict[str, Any]:
        return policy.to_mapping()
