"""What the guard asks, and whom."""

from contextvars import ContextVar
from typing import NamedTuple, Protocol

from langgraph_multiverse.replay.guard.resources import Resource


class Action(NamedTuple):
    """Something that code is about to do outside the process."""

    description: str
    """Such as "a connection to db:5432". It names only hosts, files and programs: the rest may hold credentials."""
    by_handler: bool = False
    """The code is a callback handler's."""
    resources: tuple[Resource, ...] = ()
    """All that it touches. Empty where that cannot be known, as for a subprocess."""

    def __str__(self) -> str:
        return self.description


class GuardScope(Protocol):
    """Decides what the code that is running now may do."""

    @property
    def isolated(self) -> bool:
        """False where the code runs for real, as in a resume. Its temporary files are then no replay's own."""

    def outbound(self, action: Action) -> None:
        """Return to allow the action, or raise to stop it."""


class Stopped(BaseException):
    """What `outbound` raises. Retries and fallbacks would swallow an `Exception`."""


SCOPE: ContextVar[GuardScope | None] = ContextVar("multiverse_guard_scope", default=None)
"""While this holds None, nothing is guarded."""


def is_isolated() -> bool:
    """Whether what the running code makes belongs to a replay, so that replays may change it."""
    scope = SCOPE.get()
    return scope is not None and scope.isolated
