"""A run in brief, and the verdicts that are kept with it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.run import Status


class Label(Record):
    """A person's verdict on a run."""

    thread_id: str
    """The run."""
    passed: bool
    """Whether it did what it should."""
    note: str | None = None
    """What should have happened. It can serve as the sentence for a judge."""


class Score(Record):
    """What a verifier last said of a run."""

    thread_id: str
    root_hash: str
    """Of the run that was judged. Its thread may have gone on since."""
    value: float
    passed: bool
    verifier: str
    """A fingerprint of the verifier and its reference."""


class RunSummary(Record):
    """A run as a search finds it."""

    thread_id: str
    """The run. The summary itself can be given wherever a run is taken."""
    status: Status | Literal["unrecorded", "unreadable", "unread"]
    """The run's status; or `unrecorded` if it has checkpoints only, `unreadable` (see `errors`), or `unread` so far."""
    created: datetime
    """When its thread was first written."""
    updated: datetime
    """When it was last written."""
    task: str = ""
    """The start of the first input, on one line."""
    errors: tuple[str, ...] = ()
    """The exceptions of all its turns, also those that it went on from."""
    tools: tuple[str, ...] = ()
    """The names of the tools that it called."""
    metadata: dict[str, Any] = Field(default_factory=dict)
    """The plain `metadata` and `configurable` values of its turns."""
    label: Label | None = None
    """A person's verdict on it, if it has one."""
