"""The guard's scopes in a replay. Which one is current tells the hooks whose code is running."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from langchain_core.runnables.config import var_child_runnable_config

from langgraph_multiverse.errors import BlockedCallError
from langgraph_multiverse.records.run import ReplayInfo
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.guard.allowlist import Allowlist
from langgraph_multiverse.replay.guard.scope import SCOPE, Action, GuardScope
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.step import StepReplay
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
        """Allow all but a callback handler's actions."""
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
        """Return to allow the action, or raise to stop it."""
        raise NotImplementedError


class SandboxScope(GuardedScope):
    """The scope of a tool's or a node's own code in the sandbox."""

    def __init__(self, running: StepReplay, name: str, allowlist: Allowlist) -> None:
        super().__init__(running.replay, running)
        self._where, self._name, self._allowlist = partial(running.replay.where, running.step), name, allowlist

    def decide(self, action: Action) -> None:
        if not self._allowlist.permits(action):
            message = error_messages.left_sandbox(self._where(), self._name, str(action))
            self.replay.notes.note_undecided(message)
            self.replay.block(self._name, message)


class HelperScope:
    """The scope of what the user gave the debugger, such as a stub. It is no part of the graph, so no hook sees it."""

    isolated = True

    def __init__(self, replay: ReplayState) -> None:
        self.replay = replay

    def outbound(self, action: Action) -> None:
        """It may do anything."""


class StandInScope(HelperScope):
    """The scope of a sandbox's stand-in, which is guarded as the tool itself would be."""

    def __init__(self, running: StepReplay, name: str, allowlist: Allowlist) -> None:
        super().__init__(running.replay)
        self._guard = SandboxScope(running, name, allowlist)

    def outbound(self, action: Action) -> None:
        self._guard.outbound(action)


def current_replay() -> ReplayInfo | None:
    """The replay or rollout that the calling node, tool, stub or user runs in. None in a real run, and in a resume."""
    scope = SCOPE.get()
    if not isinstance(scope, ReplayScope | HelperScope) or not (plan := scope.replay.plan).isolated:
        return None
    base = plan.original.thread_id
    return ReplayInfo(id=scope.replay.id, base_thread_id=base, branch_id=plan.branch_id, is_rollout=plan.is_rollout)


def current_scope() -> ReplayScope | None:
    """The scope of the replay that the calling code runs in, if any.

    A thread or task that a node left running stays in it, unless a live call began it.
    """
    scope = SCOPE.get()
    if isinstance(scope, ReplayScope) and (not scope.replay.is_over or isinstance(scope, GuardedScope)):
        return scope
    return None


def guarded_scope() -> GuardedScope | None:
    """The current scope if the graph's own code is running, and so may not reach outside unasked."""
    return scope if isinstance(scope := SCOPE.get(), GuardedScope) else None


def within(scope: GuardScope | None, work: Callable[[], Work[T]]) -> Work[T]:
    """Do some work under this scope. With None, nothing that it does is guarded."""
    token = SCOPE.set(scope)
    try:
        return (yield from work())
    finally:
        SCOPE.reset(token)


def permitted(replay: ReplayState, work: Callable[[], Work[T]]) -> Work[T]:
    """Run a live call past the guard."""
    replay.check()
    return (yield from within(ReplayScope(replay), work))


def apart(scope: HelperScope, work: Callable[[], Work[T]]) -> Work[T]:
    """Run a stub or the like outside the graph's context, so that nothing it does is recorded."""
    token = var_child_runnable_config.set(None)
    try:
        return (yield from within(scope, work))
    finally:
        var_child_runnable_config.reset(token)
