"""Whether the threads of a file are such as a recording leaves, so that no later read trips over them.

Each entry, checkpoint and value is looked at once. Whatever is malformed raises an exception, of any class.
"""

from collections.abc import Iterable
from functools import cache
from graphlib import TopologicalSorter
from typing import Annotated, Any, Literal, NotRequired, get_args

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import CheckpointTuple
from langgraph.types import Command
from pydantic import ConfigDict, Field, StrictBool, StrictBytes, StrictInt, StrictStr, TypeAdapter
from typing_extensions import TypedDict

from langgraph_multiverse.journal.edits import edit_hash
from langgraph_multiverse.journal.entries import CallEntry, Draw, Ending, Entry, StepEnd, TurnStart
from langgraph_multiverse.journal.merkle import exact_input, exact_response, exact_update, thaw
from langgraph_multiverse.providers.tools import tool_name
from langgraph_multiverse.records.run import CallKind, Source
from langgraph_multiverse.store.codec.ids import sort_key, unpack_id
from langgraph_multiverse.store.codec.nodes import fields_of
from langgraph_multiverse.store.codec.thawing import Frozen
from langgraph_multiverse.store.tables.log import TRANSCRIPT
from langgraph_multiverse.store.transfer import PortableRow
from langgraph_multiverse.values.hashing import plain

_Time = Annotated[float, Field(strict=True, ge=0, lt=1e11)]
_Count = Annotated[int, Field(strict=True, ge=0, lt=2**31)]
_Uuid = Annotated[bytes, Field(strict=True, min_length=16, max_length=16)]
_Absent = tuple[()]
_ClassName = Annotated[str, Field(strict=True, pattern=r"^[^\x00]*$")]
_Error = _Absent | tuple[_ClassName, StrictStr, StrictStr, list[StrictStr], dict[StrictStr, StrictStr]]
_Questions = list[tuple[StrictStr, Frozen, StrictStr]]
_Versions = dict[StrictStr, int | float] | dict[StrictStr, StrictStr]


class _Extra(TypedDict, total=False):
    pieces: list[_Count]
    partial: Frozen
    custom: list[Frozen]
    changed: Frozen
    writes: Frozen
    before: Frozen
    artifact: Frozen
    questions: _Questions
    scores: list[float | None]
    paid: _Count
    usage: tuple[StrictStr, StrictStr, _Count, _Count, _Count, _Count, _Count]
    withheld: tuple[StrictBytes, list[StrictBytes], list[StrictBytes]]


_FIELDS: dict[str, Any] = {
    "turn": StrictBytes,
    **dict.fromkeys(["id", "step", "nth", "tokens", "superstep"], StrictInt),
    **dict.fromkeys(["time", "duration"], _Time),
    **dict.fromkeys(["node", "name", "scope", "ns", "inside"], StrictStr),
    **dict.fromkeys(["checkpoint_id", "first_checkpoint_id", "last_checkpoint_id", "tool_call_id"], StrictStr | None),
    **dict.fromkeys(["input", "settings", "update", "patch", "response"], Frozen | None),
    **dict.fromkeys(["store_recorded", "virtual_time", "awaited", "had_context", "raised", "is_final"], StrictBool),
    "enclosing": StrictInt | None,
    "indices": list[StrictInt],
    "gaps": list[StrictStr],
    "run_id": _Uuid | None,
    "trace": _Absent | tuple[_Uuid, _Uuid, StrictStr | None],
    "status": Ending,
    "source": Source,
    "error": _Error,
    "questions": _Questions,
    "answers": list[tuple[StrictStr | None, Frozen, StrictStr, Source]],
    "request": tuple[Frozen] | tuple[Frozen, Frozen | None, Frozen, _Count],
    "extra": _Extra | None,
}
"""By name, the shape of each field of any kind of entry."""
_KINDS: dict[type, Any] = {TurnStart: Literal["input", "resume", "continue", "edit"], CallEntry: CallKind, Draw: str}


class _Settings(TypedDict, total=False):
    configurable: dict[str, Any]
    metadata: dict[Any, Any]
    recursion_limit: StrictInt
    max_concurrency: StrictInt
    durability: Literal["exit"]


class _Edit(TypedDict):
    ns: StrictStr | None
    values: dict[StrictStr, tuple[Literal["writes", "clear", "messages", "append", "merge", "set"], Any]]
    deltas: list[StrictStr]
    control: dict[StrictStr, list[Any]]
    seen: list[tuple[StrictStr, StrictStr]]


class _ModelSettings(TypedDict):
    tools: list[Any]
    params: dict[str, Any]


class _Item(TypedDict):
    namespace: list[StrictStr]
    key: StrictStr
    value: Any


class _Checkpoint(TypedDict):
    v: StrictInt
    channel_values: dict[StrictStr, Any]
    channel_versions: _Versions
    versions_seen: dict[StrictStr, _Versions]
    updated_channels: NotRequired[list[StrictStr] | None]


class _Metadata(TypedDict):
    source: StrictStr
    step: StrictInt
    parents: NotRequired[dict[StrictStr, StrictStr]]
    counters_since_delta_snapshot: NotRequired[dict[StrictStr, tuple[StrictInt, StrictInt]]]


_DRAWN: dict[str, Any] = {
    "time": _Time,
    "clock": _Time,
    "uuid": _Uuid,
    "seed": StrictInt,
    "random": float,
    "cache": tuple[StrictStr, Frozen | None],
}
_FOUND: dict[str, Any] = {"get": _Item | None, "search": list[_Item] | None}


@cache
def _adapter(shape: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[shape], config=ConfigDict(arbitrary_types_allowed=True))


def _require(shape: Any, value: object) -> None:
    """Raise unless a value has this shape."""
    _adapter(shape).validate_python((value,))


def _shape_of(kind: Any) -> Any:
    """The shape of one kind of entry."""
    fields = _FIELDS | {"kind": _KINDS.get(kind)}
    return TypedDict(kind.__name__, {name: fields[name] for name in kind._fields if name in fields})  # type: ignore[operator]


_ENTRIES = {kind: _shape_of(kind) for kind in get_args(Entry)}


def check_entries(entries: Iterable[Entry], *, trusted: bool) -> None:
    """Check each entry's fields and, unless the file is trusted, the values that it holds."""
    read: set[bytes] = set()
    for entry in entries:
        _require(_ENTRIES[type(entry)], entry._asdict())
        if trusted:
            continue  # Its values may be in a form that only the user's serializer reads.
        if type(entry) is TurnStart:
            _check_turn(entry)
        elif type(entry) is StepEnd:
            exact_update(entry)
            _require(dict[str, Any] | None, thaw(entry.patch))
        elif type(entry) is CallEntry:
            _check_call(entry, read)
        elif type(entry) is Draw:
            _require(_DRAWN.get(entry.kind, StrictBytes), entry.value)


def _check_turn(start: TurnStart) -> None:
    fed = exact_input(start)
    _require(_Settings, thaw(start.settings) or {})
    if start.kind == "edit":
        _require(_Edit, fed)
        edit_hash(fed)
    if (start.kind == "resume" or start.answers) and not isinstance(fed, Command) and "$plain" not in fed:
        raise ValueError("a turn resumes with no command")


def _check_call(call: CallEntry, read: set[bytes]) -> None:
    """Check a call's values. `read` holds the model settings that are checked already, which many calls share."""
    extra = call.extra or {}
    response = thaw(call.response)
    if "tuples" in extra or ("artifact" in extra and not _is_message(response)):
        exact_response(call)
    _require(list[tuple[str, Any]], thaw(extra.get("writes")) or ())
    _require(_Item | None, thaw(extra.get("before")))
    _require(list[tuple[list[Any], Literal["extend", "set", "delete", "fill"], Any]], thaw(extra.get("changed")) or ())
    _require(BaseMessage | None, thaw(extra.get("partial")))
    if call.kind != "model":
        (request,) = call.request
        is_write = call.kind == "store" and call.name in ("put", "delete") and not call.error
        _require(_Item if is_write else dict[str, Any], request.thaw())
        if call.kind == "store" and call.name in _FOUND:
            _require(_FOUND[call.name], plain(response))
        return
    settings, system, rest, repeated = call.request
    if settings.node.data not in read:
        read.add(settings.node.data)
        _require(_ModelSettings, given := settings.thaw())
        list(map(tool_name, given["tools"]))
    said = [*(thaw(system) or ()), *rest.thaw(start=repeated)]
    if response is not None:
        said += response if isinstance(response, list) else [response]
    if not all(map(_is_message, said)):
        raise ValueError("a model call holds something other than messages")


def _is_message(value: object) -> bool:
    """Whether a value is a message, or the fields of one whose class is not built here."""
    return isinstance(value, BaseMessage) or (isinstance(value, dict) and {"type", "content"} <= value.keys())


def check_checkpoints(hollow: Iterable[CheckpointTuple]) -> None:
    """Check the form of checkpoints, which were read without their channels' values."""
    for saved in hollow:
        _require(_Checkpoint, saved.checkpoint)
        _require(_Metadata, saved.metadata)


def check_transcripts(rows: Iterable[PortableRow]) -> None:
    """Refuse transcripts whose parents go in a circle, since reading one follows them."""
    lineage = TopologicalSorter[tuple[bytes, bytes]]()
    for row in rows:
        if row.kind == TRANSCRIPT and (parent := unpack_id(fields_of(row.record.data)[0])):
            lineage.add((row.space, row.item), (row.space, sort_key(parent)))
    lineage.prepare()
