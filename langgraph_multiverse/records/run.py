"""Runs, their steps and their calls."""

from collections.abc import Iterator
from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    computed_field,
    model_serializer,
    model_validator,
)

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


def _shared(hashes: object, validate: ValidatorFunctionWrapHandler) -> object:
    """All the steps of a wide superstep have the same parents, and a copy for each would be quadratic."""
    return hashes if type(hashes) is tuple else validate(hashes)


class Cost(Record):
    """What ran live."""

    model_calls: int = 0
    """Live model calls."""
    tokens: int = 0
    """Their tokens, as the providers total them."""
    rollouts: int = 0
    """The rollouts that an analysis drew."""
    seconds: float = 0.0
    """The time that it took."""
    input_tokens: int = 0
    """The tokens that the models read."""
    cached_tokens: int = 0
    """The part of `input_tokens` that was read from the provider's prompt cache."""
    output_tokens: int = 0
    """The tokens that they wrote."""
    dollars: float | None = Field(default_factory=lambda given: None if given.get("model_calls") else 0.0)
    """The price at list prices. None if a model that was called has no known price, or reported no usage."""

    @classmethod
    def of_call(cls, usage: Usage, tokens: int) -> "Cost":
        """The cost of one model call. `tokens` is the provider's own total."""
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
    """Its id within the run, which `call=` and `at=` take."""
    kind: CallKind
    """What was called."""
    name: str
    """The name of the model, tool, effect or operation."""
    source: Source
    """Who answered it: the real thing (`live`), the record, an intervention, a stub, the simulator or the sandbox."""
    step: int
    """The index of the step that made it."""
    request_hash: str
    """The hash by which a replay finds it in the record."""
    response_hash: str
    """The hash of its response."""
    time: datetime
    """When it began."""
    duration: float = 0.0
    """How long it took, in seconds."""
    tokens: int = 0
    """A model call's tokens, as its provider totals them."""
    error: str | None = None
    """What it raised, in a line."""
    tool_call_id: str | None = None
    """The id under which the model asked for this tool call."""
    parent: str | None = None
    """The id of the call, a tool's for instance, inside which this one was made."""
    stale: bool = False
    """Whether it was served from the record although an earlier action had changed."""
    trace_run_id: str | None = None
    """The id of its span in LangSmith, if it was traced."""
    lazy_request: Lazy = Field(default=NOTHING, exclude=True, repr=False)
    lazy_response: Lazy = Field(default=NOTHING, exclude=True, repr=False)
    lazy_news: Lazy = Field(default=NOTHING, exclude=True, repr=False)
    lazy_exception: Lazy = Field(default=NOTHING, exclude=True, repr=False)

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def request(self) -> Any:
        """What was asked, as plain data. It is read anew each time, since a long run's would fill the memory."""
        return self.lazy_request.peek()

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def response(self) -> Any:
        """What was answered, as plain data."""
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
    """Its position in `Run.steps`."""
    node: str
    """The node's name."""
    path: tuple[str, ...]
    """The nodes from the top-level graph down to this one."""
    kind: StepKind = "node"
    """Whether a node ran, or a turn's `input`, a `resume` or a state `edit` was fed in."""
    status: Status = "completed"
    """How it ended."""
    turn: int = 0
    """The turn that it belongs to, from 0."""
    address: str = ""
    """Where the step stands in the run. Runs that took the same route have the same addresses."""
    layer: int = 0
    """A number that steps share if they ran in parallel."""
    enclosing: int | None = None
    """The index of the step whose subgraph or task this one belongs to."""
    parent_hashes: Annotated[tuple[str, ...], WrapValidator(_shared)] = Field(repr=False)
    """The hashes of the steps that it follows."""
    action_hash: str = Field(repr=False)
    """The hash of what it decided."""
    output_hash: str = Field(repr=False)
    """The hash of what it observed and wrote."""
    hash: str
    """The hash of those three together, and so of the whole run up to here."""
    calls: tuple[Call, ...] = Field(default=(), repr=False)
    """Its calls, in order."""
    time: datetime = Field(repr=False)
    """When it began."""
    duration: float = Field(default=0.0, repr=False)
    """How long it took, in seconds."""
    error: str | None = None
    """What it raised, in a line."""
    attempt: int = Field(default=0, repr=False)
    """How often its task had been tried before: by a retry policy, or until a failure or a question."""
    paused: bool = Field(default=False, repr=False)
    """The run paused after it without asking anything, as `interrupt_before` and `interrupt_after` make it."""
    under_way: tuple[CallUnderWay, ...] = Field(default=(), repr=False)
    """While it is running: its open calls, from about a second after they began."""
    trace_id: str | None = Field(default=None, repr=False)
    """The id of its turn's trace in LangSmith, if that was traced."""
    trace_run_id: str | None = Field(default=None, repr=False)
    """The id of its own span there."""
    trace_project: str | None = Field(default=None, repr=False)
    """The project that holds that trace."""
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
    """The ids of the calls that ran for real."""
    stubbed: tuple[str, ...] = ()
    """The ids of the calls that a stub answered."""
    sandboxed: tuple[str, ...] = ()
    """The ids of the calls that the sandbox answered."""
    simulated: tuple[str, ...] = ()
    """The ids of the calls whose result the simulator invented."""
    stale_tools: tuple[str, ...] = ()
    """Tools whose recorded result was served after an earlier action had changed."""
    fired: tuple[int, ...] = ()
    """The positions, among the branch's interventions, of those that changed something."""
    unfired: tuple[int, ...] = ()
    """The positions of those that met nothing to change."""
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
    """The run that is being replayed."""
    branch_id: str | None = None
    """The branch that is being replayed, if it is one."""
    is_rollout: bool = False
    """Whether an analysis drew it."""


class Run(LazyRecord, Viewable):
    """One thread's history up to a checkpoint, all turns."""

    thread_id: str
    """The thread that it was read from."""
    checkpoint_id: str | None = None
    """The checkpoint at which it ends."""
    status: Status
    """How its last turn ended, or `running`."""
    error: str | None = None
    """What ended its last turn, if that failed or was stopped."""
    root_hash: str
    """One hash of all its steps. Runs that did the same have the same."""
    steps: tuple[Step, ...]
    """Its steps at every depth, in order."""
    gaps: tuple[str, ...] = ()
    """Why the record is incomplete, if it is."""
    base_thread_id: str | None = None
    """If it is a replay, the run that it replays."""
    branch_id: str | None = None
    """If it is a branch's replay, that branch."""
    trust: Trust | None = None
    """If it is a replay, how far it can be trusted."""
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
        """What ran live. It is worked out when asked for, since that reads every answer and loads the price list."""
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
        """The calls of all its steps, in order."""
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
        """A copy that is marked as a replay, and whose cost includes that of its simulated user."""
        if trust is None:
            return self
        return self.model_copy(update={"trust": trust, "lazy_cost": Lazy(lambda: self.cost + trust.user_cost)})

    def with_origin(self, origin: Origin | None) -> "Run":
        """A copy that says where it was imported or rebased from."""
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
    def _with_values(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        wanted = "values" not in (info.exclude or ()) and (info.include is None or "values" in info.include)
        return {**dump(self), "values": plain(self.values)} if wanted else dump(self)

    def _view(self, *, whole: bool) -> tuple[str, Any]:
        from langgraph_multiverse.records.views import run_view
        from langgraph_multiverse.records.withheld import withheld_run

        return "run", run_view(withheld_run(self), whole=whole)

    @model_validator(mode="before")
    @classmethod
    def _read_values(cls, data: object) -> object:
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
