"""The steps and calls that are running now, by LangChain run id."""

import random
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar
from uuid import UUID

from langchain_core.runnables.config import var_child_runnable_config
from langsmith import get_current_run_tree

from langgraph_multiverse.capture.injected import InjectedContainers
from langgraph_multiverse.capture.redaction import Withheld
from langgraph_multiverse.journal.entries import CallEntry, Kept, StepStart, call_label
from langgraph_multiverse.records.run import CallKind, Source

if TYPE_CHECKING:
    from langgraph_multiverse.capture.recorder import Recorder

T = TypeVar("T")


class Frame:
    """A turn that is being recorded, and the base of its steps and calls."""

    __slots__ = ("began", "label", "recorder", "run_id", "scopes", "scratch", "step")

    def __init__(self, recorder: "Recorder", run_id: UUID | None, step: "StepFrame | None", label: str = "") -> None:
        self.recorder = recorder
        self.run_id = run_id
        self.step = step
        """The step that it is, or is in. None for a turn."""
        self.label = label
        """Of a call, its name within its step."""
        self.began = time.perf_counter()
        self.scopes: dict[UUID | None, int] = {}
        self.scratch: dict[Any, Any] = {}
        """Room for what other modules keep while it runs, such as its random generator."""

    @property
    def virtual_time(self) -> bool:
        """Whether the standard clock and `random` are recorded here."""
        return self.recorder.virtual_time

    def draw(self, kind: str, fresh: Callable[[], T]) -> T:
        """Record `fresh()`; in a replay, serve what was recorded."""
        return self.recorder.draw(self, kind, fresh)

    def scope_of(self, graph_run_id: UUID | None) -> str:
        """Names one invocation of a subgraph among those made from this frame."""
        if self.step is None:
            return ""
        number = self.scopes.setdefault(graph_run_id, len(self.scopes))
        return f"{self.label}/{number}" if self.label else str(number)


class LatestSteps(dict[str, list["StepFrame"]]):
    """By namespace, the steps of a graph's latest superstep. They are also in `LATEST_STEPS` meanwhile."""

    def add(self, step: "StepFrame") -> None:
        """Add a step, and forget those of its graph's earlier superstep."""
        steps = self.setdefault(step.entry.ns, [])
        if steps and steps[0].entry.superstep != step.entry.superstep:
            self._forget(steps)
        steps.append(step)
        LATEST_STEPS[step.run_id] = step

    def forget_all(self) -> None:
        """Take all these steps, and those inside them, out of `LATEST_STEPS`."""
        for steps in self.values():
            self._forget(steps)

    @staticmethod
    def _forget(steps: list["StepFrame"]) -> None:
        while steps:
            LATEST_STEPS.pop((step := steps.pop()).run_id, None)
            step.latest.forget_all()


class StepFrame(Frame):
    """A step that is under way."""

    __slots__ = ("claimed", "entry", "identical", "is_cut_off", "latest", "ns", "open_calls", "patch", "path", "replay")

    def __init__(self, recorder: "Recorder", run_id: UUID, entry: StepStart, ns: str, path: tuple[str, ...]) -> None:
        super().__init__(recorder, run_id, self)
        self.entry = entry
        self.ns = ns
        self.path = path
        self.identical: dict[tuple[str, str], int] = {}
        """How many calls it has made with each name and request hash."""
        self.open_calls: dict[int, CallFrame] = {}
        self.claimed = 0
        """How many of the task's channel writes belong to tool calls that have ended."""
        self.patch: dict[str, Any] | None = None
        self.is_cut_off = False
        self.latest = LatestSteps()
        self.replay: object = None
        """What a replay knows about this step."""


class CallFrame(Frame):
    """A call that is under way."""

    __slots__ = (
        "chunks",
        "extra",
        "id",
        "injected",
        "inside",
        "kind",
        "name",
        "nth",
        "pieces",
        "request",
        "request_hash",
        "served",
        "source",
        "time",
        "tool_call_id",
        "withheld",
        "writes",
    )

    def __init__(
        self,
        owner: Frame,
        run_id: UUID | None,
        kind: CallKind,
        name: str,
        request: list[Kept],
        request_hash: str,
    ) -> None:
        step = owner.step
        assert step is not None
        with owner.recorder.lock:
            self.nth = step.identical.get((name, request_hash), 0)
            step.identical[name, request_hash] = self.nth + 1
        super().__init__(owner.recorder, run_id, step, call_label(name, request_hash, self.nth))
        self.id: int = next(owner.recorder.ids)
        step.open_calls[self.id] = self
        self.kind = kind
        self.name = name
        self.request: Any = request
        self.request_hash = request_hash
        self.inside = owner.label
        self.time = wall_clock()
        self.source: Source | None = None
        """Who answers it. In a replay, one that ends with none has gone round the responders."""
        self.tool_call_id: str | None = None
        self.served: CallEntry | None = None
        """The recorded call whose outcome this one repeats unchanged."""
        self.extra: dict[str, Any] = {}
        self.withheld: Withheld | None = None
        """What an effect was given that its record must not hold."""
        self.pieces: list[int] = []
        """The length of the text in each chunk of a model's stream."""
        self.chunks: list[Any] | None = None
        """The chunks so far, if the node reads that stream itself."""
        self.injected: InjectedContainers | None = None
        self.writes: tuple[Any, int] | None = None
        """A tool's task's list of channel writes, and its length when the tool began."""

    @property
    def is_live(self) -> bool:
        """Whether it really ran, so that its result must survive a crash."""
        return self.source in (None, "live")

    def take_request_of(self, recorded: CallEntry) -> None:
        """Go on record as that call, which this one stands for although its request differs."""
        self.request, self.request_hash, self.nth = recorded.request, recorded.request_hash, recorded.nth


FRAMES: dict[UUID, Frame] = {}
"""For each LangChain run that is being recorded, the frame that it began or runs in."""
LATEST_STEPS: dict[UUID | None, StepFrame] = {}
"""Steps that may have ended, since a `@task` that its step did not wait for can start after that."""
EFFECT: ContextVar[tuple[Frame, CallFrame] | None] = ContextVar("multiverse_effect", default=None)
"""An `@effect` has no LangChain run, so the calls made inside it find it here, beside the frame it began in."""

wall_clock = time.time
"""The real clock, taken before `virtual_time` can replace it."""
_tokens = random.SystemRandom()


def new_token() -> bytes:
    """A random name for a turn. It is drawn from the system, which no seed affects."""
    return _tokens.randbytes(5)


def frame_under(parent_run_id: UUID | None) -> Frame | None:
    """The frame in which a run with this parent starts. None if that is not being recorded."""
    if parent_run_id is None:
        return current_frame()  # Code that passes callbacks of its own cuts the run off from its parent.
    frame = FRAMES.get(parent_run_id) or _frame_around_traced(parent_run_id)
    effect = EFFECT.get()
    return effect[1] if effect and effect[0] is frame else frame


def _frame_around_traced(run_id: UUID) -> Frame | None:
    """The frame around a `@traceable` function, such as middleware.

    While LangSmith traces, such a function is a parent that no callback has seen.
    """
    tree = get_current_run_tree()
    # A step that has ended is no such function: a `@task` that starts late is that step's, and not the graph's.
    if tree is None or tree.id != run_id or run_id in LATEST_STEPS:
        return None
    ancestors = (UUID(part.partition("Z")[2]) for part in reversed(tree.dotted_order.split(".")))
    return next(filter(None, map(FRAMES.get, ancestors)), None)


def current_frame() -> Frame | None:
    """The node or tool that the calling code runs in, if it is being recorded."""
    config = var_child_runnable_config.get()
    run_id = getattr(config.get("callbacks"), "parent_run_id", None) if config else None
    frame = frame_under(run_id) if run_id else None
    return frame if frame is not None and frame.step is not None else None
