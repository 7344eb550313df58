"""Opening and closing a replay's sandbox."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, TypeVar

from langgraph_multiverse.errors import SandboxError, UsageError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.journal.tree import TreeStep
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.sandbox import Sandbox
from langgraph_multiverse.replay.generated_ids import GeneratedIds
from langgraph_multiverse.replay.guard.allowlist import Allowlist
from langgraph_multiverse.sync_async import Entered, Work, complete

T = TypeVar("T")


class SetUpError(SandboxError):
    """The sandbox function raised. That says nothing of the agent, so an analysis goes on without this rollout."""


class OpenSandbox:
    """A `Sandbox` during its one replay."""

    def __init__(self, given: Sandbox) -> None:
        self.given = given
        self.allowlist = Allowlist(given.allow)
        self.ids = GeneratedIds()

    def runs_node(self, step: TreeStep) -> bool:
        """Whether the sandbox names this step's node, or one that encloses it."""
        return not self.given.nodes.isdisjoint((*step.path, "/".join(step.path)))

    def is_used_by(self, step: TreeStep) -> bool:
        """Whether a recorded step ran one of the sandbox's nodes or called one of its tools."""
        acts = (call for call in step.calls if call.entry.kind in ("tool", "effect"))
        return self.runs_node(step) or any(call.entry.name in self.given.tools for call in acts)

    def first_step(self, base_run: BaseRun) -> int:
        """The index of the first recorded step that it has to follow, so that a replay must not start after it."""
        return next((step.index for step in base_run.tree.steps if self.is_used_by(step)), base_run.tree.length)


def in_sandbox(
    function: Callable[[Run], object] | None, run: Run, body: Callable[[OpenSandbox | None], Work[T]]
) -> Work[T]:
    """Do `body` in the sandbox that the policy's function makes for this run, if there is one. It is always closed."""
    if function is None:
        return (yield from body(None))
    entered = Entered()
    try:
        given = yield from _blaming_the_sandbox(_open(entered, function, run))
        if not isinstance(given, Sandbox):
            raise SandboxError(
                f"The sandbox function gave {type(given).__name__}. Decorate it with @contextmanager or "
                "@asynccontextmanager, and yield a Sandbox."
            )
        return (yield from body(OpenSandbox(given)))
    finally:
        yield from _blaming_the_sandbox(entered.close())


def _open(entered: Entered, function: Callable[[Run], Any], run: Run) -> Work[Any]:
    made = yield from complete(function, run)
    is_manager = isinstance(made, AbstractContextManager | AbstractAsyncContextManager)
    return (yield from entered.open(made if is_manager else nullcontext(made)))


def _blaming_the_sandbox(work: Work[T]) -> Work[T]:
    """Do the sandbox function's set-up or clean-up, and raise what goes wrong in it as a `SetUpError`."""
    try:
        return (yield from work)
    except UsageError:
        raise
    except Exception as error:
        raise SetUpError(f"The sandbox function raised {type(error).__name__}: {error!s:.300}") from error
