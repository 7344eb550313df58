"""Where an imported or rebased run came from, and how it differs from that."""

from collections.abc import Sequence
from typing import Literal

from langgraph_multiverse.records.base import Record

DifferenceKind = Literal["request", "question", "steps", "unused", "update", "state", "ending", "lacking"]
SourceKind = Literal["messages", "checkpoints", "langsmith", "run"]

_TOLD = 3
"""How many differences a sentence names. More would bury the verdict that it stands beside."""


class Difference(Record):
    """One way in which today's code went otherwise than a run's source. The same change at many steps is one."""

    kind: DifferenceKind
    """What differs, such as a `request`, the `steps` taken or the final `state`."""
    summary: str
    """The difference, in a sentence."""
    steps: tuple[int, ...] = ()
    """The steps of the new run at which it shows."""
    detail: str = ""
    """The lines that differ: the source's begin with `-`, and today's with `+`."""

    def __str__(self) -> str:
        return f"{self.summary}\n{self.detail}".rstrip()


class Origin(Record):
    """What a thread was imported or rebased from."""

    kind: SourceKind
    name: str
    """The source's thread id, trace id or file name."""
    digest: str
    """A hash of the source, by which a second import of it is known."""
    shown_thread_id: str
    """The thread id that the graph's code saw, and sees again in a replay."""
    differences: tuple[Difference, ...] = ()
    is_whole: bool = False
    """False until the import has ended."""


def in_short(differences: Sequence[Difference]) -> str:
    """A few sentences on what differs."""
    more = [f"`run.differences` has {len(differences) - _TOLD} more."] if len(differences) > _TOLD else []
    return " ".join([*(each.summary for each in differences[:_TOLD]), *more]) or "Nothing that it records differs."
