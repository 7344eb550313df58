"""Runs, their steps and their calls."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import Field, WrapValidator, computed_field, model_serializer, model_validator

from langgraph_multiverse.compat.graphs import ERROR_HANDLER
from langgraph_multiverse.providers.prices import Usage
from langgraph_multiverse.records.advised import AdviceText
from langgraph_multiverse.records.base import NOTHING, Lazy, LazyRecord, Record, collector_paused
from langgraph_multiverse.records.origin import Difference, Origin
from langgraph_multiverse.records.targets import Targetable, TargetKind, list_targets
from langgraph_multiverse.records.viewable import Viewable
from langgraph_multiverse.values.hashing import plain
from langgraph_multiverse.values.reply_notes import without_notes

CallKind = Literal["model", "tool", "retriever", "embedding", "store", "effect", "human"]
Source = Literal["live", "recorded", "patched", "stub", "simulated", "sandbox"]
Status = Literal["completed", "interrupted", "failed", "stopped", "running"]
StepKind = Literal["input", "resume", "edit", "node"]


def _shared(hashes: Any, validate: Any) -> Any:
    """All the steps of a wide superstep have the same parents, and a copy for each would be quadratic."""
    return hashes if type(hashes) is tuple else validate(hashes)


class Cost(Record):
    """What ran live."""

    model_calls: int = 0
    tokens: int = 0
    rollouts: int = 0
    seconds: float = 0.0
    input_tokens: int = 0
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from the provider's prompt cache."""
    output_tokens: int = 0
    dollars: float | None = Field(default_factory=lambda given: None if given.get("model_calls") else 0.0)
    """At list prices. None if a model that was called has no known price, or reported no usage."""

    @classmethod
    def of_call(cls, usage: Usage, tokens: int) -> "Cost":
        """`tokens` is the provider's own total."""
        return cls(
            model_calls=1,
            tokens=tokens,
            input_tokens=usage.input,
            cached_tokens=usage.cached,
            output_tokens=usage.output,
            dollars=usage.dollars if usage.input or usage.output else None,
        )

    def __add__(self, other: "Cost") -> "Cost":
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in Cost.model_fields}
        return Cost.model_validate({name: None if None in pair else sum(pair) for name, pair in pairs.items()})


class Call(LazyRecord):
    """One exchange with the outside.

    | kind | request | response |
    |---|---|---|
    | model | `{"messages", "tools", "params"}` | the assistant message |
    | tool, effect | the arguments | the result |
    | retriever | `{"query"}` | a list of `{"page_content", "metadata"}` |
    | embedding | `{"text" or "texts", "params"}` | the vector, or the vectors |
    | store | `{"namespace", "key", ...}` | the item, the items or None |
    | human | the question | the answer |

    A model's response also has `invalid_tool_calls`, `refusal`, `reasoning` and `finish_reason`, where it gave any.
    """

    id: str
    kind: CallKind
    name: str
    source: Source
    step: int
    request_hash: str
    response_hash: str
    time: datetime
    duration: float = 0.0
    tokens: int = 0
    error: str | None = None
    tool_call_id: str | None = None
    parent: str | None = None
    """The id of the call, a tool's for instance, inside which this one was made."""
    stale: bool = False
    """Served from the record although an earlier action had changed."""
    trace_run_id: str | None = None
    lazy_request: Lazy = Field(default=NOTHING, exclude=True, repr=False)
    lazy_response: Lazy = Field(default=NOTHING, exclude=True, repr=False)
    lazy_news: Lazy = Field(default=NOTHING, exclude=True, repr=False)
    lazy_exception: Lazy = Field(default=NOTHING, exclude=True, repr=False)

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def request(self) -> Any:
        return self.lazy_request.peek()

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def response(self) -> Any:
        return self.lazy_response.get()

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def exception(self) -> Any:
        """What it raised, in the form of `Step.exception`."""
        return self.lazy_exception.get()

    @property
    def plain_response(self) -> Any:
        """The response as `plain` gives it: a model's without the four notes."""
        return without_notes(self.response) if self.kind == "model" else self.response

    @property
    def news(self) -> Any:
        """The request less the leading messages that an earlier request held too. Linear over a whole run."""
        return self.lazy_news.get() or self.request


class CallUnderWay(Record):
    """A call that a running step has begun, and that has not ended."""

    kind: CallKind
    name: str
    time: datetime


class Step(LazyRecord):
    """One execution of one node, at any depth. A turn's input, a resume and a state edit are steps too."""

    index: int
    node: str
    path: tuple[str, ...]
    """The nodes from the top-level graph down to this one."""
    kind: StepKind = "node"
    status: Status = "completed"
    turn: int = 0
    address: str = ""
    """Where the step stands in the run. Runs that took the same route have the same addresses."""
    layer: int = 0
    """Steps with the same layer ran in parallel."""
    enclosing: int | None = None
    """The index of the step whose subgraph or task this one belongs to."""
    parent_hashes: Annotated[tuple[str, ...], WrapValidator(_shared)] = Field(repr=False)
    action_hash: str = Field(repr=False)
    output_hash: str = Field(repr=False)
    hash: str
    calls: tuple[Call, ...] = Field(default=(), repr=False)
    time: datetime = Field(repr=False)
    duration: float = Field(default=0.0, repr=False)
    error: str | None = None
    attempt: int = Field(default=0, repr=False)
    """How often its task had been tried before: by a retry policy, or until a failure or a question."""
    paused: bool = Field(default=False, repr=False)
    """The run paused after it without asking anything, as `interrupt_before` and `interrupt_after` make it."""
    under_way: tuple[CallUnderWay, ...] = Field(default=(), repr=False)
    """While it is running: its open calls, from about a second after they began."""
    trace_id: str | None = Field(default=None, repr=False)
    trace_run_id: str | None = Field(default=None, repr=False)
    trace_project: str | None = Field(default=None, repr=False)
    lazy_update: Lazy = Field(default=NOTHING, exclude=True, repr=False)
    lazy_patch: Lazy = Field(default=NOTHING, exclude=True, repr=False)
    lazy_exception: Lazy = Field(default=NOTHING, exclude=True, repr=False)

    @property
    def task(self) -> str | None:
        """What its attempts share, and no step beside it. None for an error handler, which follows the failed one."""
        if self.node.startswith(ERROR_HANDLER):
            return None
        return self.address.removesuffix(f"#{self.attempt}") if self.attempt else self.address

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def exception(self) -> Any:
        """What it raised: `error`, the `traceback`'s lines, and the errors `inside` it, each with its `relation`."""
        return self.lazy_exception.get()

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def patch(self) -> Any:
        """The state fields that an intervention set just before this step, if any."""
        return self.lazy_patch.get()

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def update(self) -> Any:
        """What the node returned, or what the turn fed in, as plain data."""
        return self.lazy_update.get()


class Trust(Record):
    """How far a replay can be trusted."""

    faithful: bool
    """It took the base run's steps to the same final state, with no live call and none that escaped the replay."""
    live: tuple[str, ...] = ()
    stubbed: tuple[str, ...] = ()
    sandboxed: tuple[str, ...] = ()
    simulated: tuple[str, ...] = ()
    """The ids of the calls that were answered in each way."""
    stale_tools: tuple[str, ...] = ()
    """Tools whose recorded result was served after an earlier action had changed."""
    fired: tuple[int, ...] = ()
    unfired: tuple[int, ...] = ()
    """Positions among the branch's interventions."""
    served_nodes: tuple[str, ...] = ()
    """Nodes that were stopped before a connection or subprocess, and given their recorded output."""
    turns_after_divergence: tuple[int, ...] = ()
    """Turns that were fed as recorded, although what they answer has changed."""
    simulated_turns: tuple[int, ...] = ()
    """Turns that the policy's user or the assistant gave, after a reply that is not on record."""
    user_cost: Cost = Cost()
    """What a model that played the user was paid. It is part of the run's cost."""
    escaped: tuple[str, ...] = ()
    """Calls made from the graph's own threads, which no record holds."""
    blocked: str | None = None
    """The tool, effect or node that ended the replay because the policy does not allow it."""
    blocked_call: str | None = Field(default=None, repr=False)
    """Where that tool's or effect's call stands, if `answer` can give its result."""
    live_error: str | None = None
    """The last live model call's error, if it failed: the provider's fault rather than the graph's."""
    out_of_budget: bool = False
    """It is a rollout that was stopped because its analysis had spent its budget."""
    undecided: AdviceText | None = None
    """Why its end is no outcome of the agent's: a stub raised, say, or nobody could answer as the user."""


class ReplayInfo(Record):
    """Which replay the running code is in, as `current_replay()` gives it."""

    id: str
    """A replay's thread id. A rollout has no thread, and gets an id of the same form."""
    base_thread_id: str
    branch_id: str | None = None
    is_rollout: bool = False


class Run(LazyRecord, Viewable):
    """One thread's history up to a checkpoint, all turns."""

    thread_id: str
    checkpoint_id: str | None = None
    status: Status
    error: str | None = None
    root_hash: str
    steps: tuple[Step, ...]
    gaps: tuple[str, ...] = ()
    """Why the record is incomplete, if it is."""
    base_thread_id: str | None = None
    branch_id: str | None = None
    trust: Trust | None = None
    """These three are set on replays."""
    imported_from: str | None = None
    """The kind of source, if it was imported: `messages`, `checkpoints` or `langsmith`."""
    rebased_from: str | None = None
    """The original's thread id, if it was rebased."""
    differences: tuple[Difference, ...] = ()
    """Where the requests and states of an imported or rebased run differ from its source's."""
    lazy_cost: Lazy = Field(default=NOTHING, exclude=True)
    lazy_values: Lazy = Field(default=NOTHING, exclude=True)
    lazy_inputs: Lazy = Field(default=NOTHING, exclude=True)
    tree: Any = Field(default=None, exclude=True)
    """The exact record, which replays are served from."""

    @property
    def id(self) -> str:
        """Its thread id."""
        return self.thread_id

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cost(self) -> Cost:
        """Worked out when it is asked for, since that reads every answer and loads the price list."""
        return Cost.model_validate(self.lazy_cost.get() or {})

    @property
    def values(self) -> Any:
        """The final state, as the graph's own objects."""
        return self.lazy_values.get()

    @property
    def inputs(self) -> Any:
        """The first turn's input."""
        return self.lazy_inputs.get()

    @property
    def calls(self) -> tuple[Call, ...]:
        """Those of all its steps, in order."""
        return tuple(call for step in self.steps for call in step.calls)

    @property
    def incomplete(self) -> bool:
        """Whether recording failed at some point. `gaps` says where."""
        return bool(self.gaps)

    @property
    def configurable(self) -> dict[str, Any]:
        """The plain `configurable` values of its latest turn, less its thread id and those named like secrets."""
        starts = (start for turn in reversed(self.tree.turns) for start in reversed(turn.starts)) if self.tree else ()
        settings = next((start.settings for start in starts if start.kind != "edit"), None)
        return dict(settings.thaw().get("configurable", {})) if settings else {}

    def with_trust(self, trust: Trust | None) -> "Run":
        if trust is None:
            return self
        return self.model_copy(update={"trust": trust, "lazy_cost": Lazy(lambda: self.cost + trust.user_cost)})

    def with_origin(self, origin: Origin | None) -> "Run":
        if origin is None:
            return self
        source = {"rebased_from": origin.name} if origin.kind == "run" else {"imported_from": origin.kind}
        gaps = self.gaps if origin.is_whole else (*self.gaps, "its import has not ended")
        return self.model_copy(update={**source, "differences": origin.differences, "gaps": gaps})

    def targets(self, kind: TargetKind | None = None) -> list[Targetable]:
        """What interventions can aim at, each with a stable id, its hash and a target that selects it."""
        with collector_paused():
            return [found for found in list_targets(self.steps, plain(self.values)) if kind in (None, found.kind)]

    @model_serializer(mode="wrap")
    def _with_values(self, dump: Any, info: Any) -> Any:
        wanted = "values" not in (info.exclude or ()) and (info.include is None or "values" in info.include)
        return {**dump(self), "values": plain(self.values)} if wanted else dump(self)

    def _view(self, *, whole: bool) -> tuple[str, Any]:
        from langgraph_multiverse.records.views import run_view
        from langgraph_multiverse.records.withheld import withheld_run

        return "run", run_view(withheld_run(self), whole=whole)

    @model_validator(mode="before")
    @classmethod
    def _read_values(cls, data: Any) -> Any:
        return {**data, "lazy_values": Lazy.of(data["values"])} if isinstance(data, dict) and "values" in data else data

    def __getstate__(self) -> dict[Any, Any]:
        """The tree belongs to an open store. Without it, a replay reads the run again."""
        state = super().__getstate__()
        return {**state, "__dict__": {**state["__dict__"], "tree": None}}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Run) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @property
    def _identity(self) -> tuple[str | None, ...]:
        return self.thread_id, self.checkpoint_id, self.root_hash

    def __repr_args__(self) -> Iterator[tuple[str, Any]]:
        yield from (("thread_id", self.thread_id), ("status", self.status), ("steps", len(self.steps)))
        yield "root_hash", self.root_hash
        if self.error:
            yield "error", self.error
        if self.trust and self.trust.unfired:
            yield "unfired", self.trust.unfired
