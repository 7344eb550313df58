"""The entries of a thread's journal: everything that is recorded, in the order in which it happened.

Entries are stored by position, so a new field goes last and has a default.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from langgraph_multiverse.errors import CorruptionError
from langgraph_multiverse.records.run import CallKind, Source

TurnKind = Literal["input", "resume", "continue", "edit"]
Ending = Literal["completed", "interrupted", "failed", "stopped"]


class Kept(Protocol):
    """A snapshot of a value."""

    def thaw(self, start: int = 0) -> Any:
        """Fresh objects; of a list, the items from `start` on."""


class TurnStart(NamedTuple):
    """One invocation of the graph, or one `update_state`."""

    turn: bytes
    kind: TurnKind
    time: float
    checkpoint_id: str | None
    input_hash: str
    input: Kept | None = None
    settings: Kept | None = None
    """`configurable` and `metadata` less secrets; `recursion_limit`, `max_concurrency` and `durability`."""
    answers: Sequence[Any] = ()
    """For each question that a resume answers: `[interrupt id or None, answer, its hash, source]`."""
    store_recorded: bool = False
    virtual_time: bool = False
    trace: Sequence[Any] = ()
    """`[trace id, run id, project]` where LangSmith traced the turn."""
    tuples: list[Any] | None = None
    awaited: bool = False
    """It ran on an event loop. Middleware, tools and models may have no other form."""
    had_context: bool = False
    edition: int = 0
    """The `hashing.EDITION` of its hashes."""


class TurnEnd(NamedTuple):
    """How a turn ended, and which checkpoints it wrote."""

    turn: bytes
    status: Ending
    time: float
    first_checkpoint_id: str | None = None
    last_checkpoint_id: str | None = None
    error: Sequence[Any] = ()
    gaps: Sequence[str] = ()


class StepStart(NamedTuple):
    """A node began to run."""

    turn: bytes
    id: int
    """Steps and calls are numbered together within a turn, in the order in which they began."""
    node: str
    superstep: int
    time: float
    indices: Sequence[int] = ()
    """Tells apart the `Send`s or tasks of one superstep."""
    payload_hash: str = ""
    enclosing: int | None = None
    scope: str = ""
    """Which of the enclosing step's subgraph invocations this is: `"0"`, or `"<call label>/0"` inside a call."""
    ns: str = ""
    run_id: bytes | None = None


class StepEnd(NamedTuple):
    """A node ended, with its update, its error or its questions."""

    turn: bytes
    id: int
    duration: float
    update_hash: str
    update: Kept | None = None
    status: Ending = "completed"
    error: Sequence[Any] = ()
    questions: Sequence[Any] = ()
    """`[interrupt id, question, its hash]` for each `interrupt()` that reached this step."""
    patch: Kept | None = None
    """State fields that an intervention set just before the step."""
    patch_hash: str = ""
    raised: bool = False
    """The update is a `Command` that a subgraph raised for its parent."""
    tuples: list[Any] | None = None
    is_final: bool = False
    """The update holds the fields of an `entrypoint.final`, which a serializer cannot build."""


class CallEntry(NamedTuple):
    """A call that has ended, with its request and its response."""

    turn: bytes
    id: int
    step: int
    kind: CallKind
    name: str
    time: float
    duration: float
    request_hash: str
    response_hash: str
    request: Sequence[Any]
    """`[value]`; for a model, `[settings, system messages, other messages, how many of those were sent before]`."""
    response: Kept | None = None
    source: Source = "live"
    tokens: int = 0
    tool_call_id: str | None = None
    nth: int = 0
    """How many identical requests the step had made before."""
    inside: str = ""
    """The label of the call within which this one was made."""
    error: Sequence[Any] = ()
    extra: dict[str, Any] | None = None
    """`pieces`, `partial`, `custom`, `changed`, `writes`, `before`, `questions`, `raised`, `tuples`,
    `artifact`, `scores`, `unfinished`, `withheld`, `paid`, `usage` and `stale`, where they apply."""
    run_id: bytes | None = None


class Draw(NamedTuple):
    """A reading of the clock, or something random."""

    turn: bytes
    step: int
    kind: str
    value: Any
    inside: str = ""


Entry: TypeAlias = TurnStart | TurnEnd | StepStart | StepEnd | CallEntry | Draw

_TYPES: tuple[Any, ...] = (TurnStart, TurnEnd, StepStart, StepEnd, CallEntry, Draw)
"""An entry's type is stored as its position here."""
_TAGS = {kind: tag for tag, kind in enumerate(_TYPES)}
_HASHES = [[i for i, name in enumerate(kind._fields) if name.endswith("_hash")] for kind in _TYPES]
_DEFAULTS = [[kind._field_defaults.get(name, ...) for name in kind._fields] for kind in _TYPES]


def encode(entry: Entry) -> list[Any]:
    """The entry as the journal holds it: a type tag, then its fields without the trailing defaults."""
    tag = _TAGS[type(entry)]
    fields: list[Any] = list(entry)
    defaults = _DEFAULTS[tag]
    while fields[-1] == defaults[len(fields) - 1]:
        fields.pop()
    for position in _HASHES[tag]:
        if position < len(fields):
            fields[position] = bytes.fromhex(fields[position])
    return [tag, *fields]


def decode(row: Sequence[Any]) -> Entry:
    """The inverse of `encode`."""
    try:
        tag, *fields = row
        for position in _HASHES[tag]:
            if position < len(fields):
                fields[position] = fields[position].hex()
        entry: Entry = _TYPES[tag](*fields)
    except (TypeError, ValueError, IndexError, AttributeError) as error:
        raise CorruptionError(f"A journal entry is not in a form that this release knows: {error}") from None
    return entry


def call_label(name: str, request_hash: str, nth: int) -> str:
    """Names a call within its step, whatever the order in which concurrent calls began."""
    return f"{name}-{request_hash[:8]}-{nth}"
