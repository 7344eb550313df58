"""The guard's scopes in a replay. Which one is current tells the hooks whose code is running."""

from collections.abc import Callable
from typing import TypeVar

from langchain_core.runnables.config import var_child_runnable_config

from langgraph_multiverse.errors import BlockedCallError
from langgraph_multiverse.replay.guard.scope import SCOPE, Action, GuardScope
from langgraph_multiverse.replay.state import ReplayState
from langgraph_multiverse.replay.step import StepReplay
from langgraph_multiverse.sync_async import Work

T = TypeVar("T")


class ReplayScope:
    """The scope of code that may reach outside: a live call that the policy allows, or any code in a resume."""

    def __init__(self, replay: ReplayState) -> None:
        self.replay = replay

    @property
    def isolated(self) -> bool:
        return self.replay.plan.isolated

    def outbound(self, action: Action) -> None:
        if action.by_handler and self.replay.plan.isolated:
            # An ordinary error, which LangChain logs: a handler only watches, so the replay goes on without it.
            raise BlockedCallError(f"A replay does not let a callback handler make {action} again.")


class GuardedScope(ReplayScope):
    """The scope of the graph's own code. Subclasses say what becomes of its actions."""

    def __init__(self, replay: ReplayState, running: StepReplay | None = None) -> None:
        super().__init__(replay)
        self.running = running

    def outbound(self, action: Action) -> None:
        super().outbound(action)
        self.decide(action)

    def decide(self, action: Action) -> None:
        raise NotImplementedError


def current_scope() -> ReplayScope | None:
    """None outside a replay. A thread or task that a node left running stays in it, unless a live call began it."""
    scope = SCOPE.get()
    if isinstance(scope, ReplayScope) and (not scope.replay.is_over or isinstance(scope, GuardedScope)):
        return scope
    return None


def guarded_scope() -> GuardedScope | None:
    return scope if isinstance(scope := SCOPE.get(), GuardedScope) else None


def within(scope: GuardScope | None, work: Callable[[], Work[T]]) -> Work[T]:
    token = SCOPE.set(scope)
    try:
        return (yield from work())
    finally:
        SCOPE.reset(token)


def permitted(replay: ReplayState, work: Callable[[], Work[T]]) -> Work[T]:
    """Run a live call past the guard."""
    replay.check()
    return (yield from within(ReplayScope(replay), work))


def apart(work: Callable[[], Work[T]]) -> Work[T]:
    """Run the debugger's own code, such as a stub, outside the graph's context: unguarded and unrecorded."""
    token = var_child_runnable_config.set(None)
    try:
        return (yield from within(None, work))
    finally:
        var_child_runnable_config.reset(token)
