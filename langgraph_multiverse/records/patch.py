"""Payloads: how `value`, `merge` and `ops` change plain data."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import jsonpatch
from jsonpointer import JsonPointer, JsonPointerException

from langgraph_multiverse.errors import InterventionError
from langgraph_multiverse.records.base import index_in, nearest

MAX_OPS = 1_000
MAX_COPIED = 10_000_000
"""Characters that the `copy` operations of one patch may add; each can double the document."""
MAX_RESULT_NESTING = 200
"""Each operation can add to the depth of the last. This leaves room below the store's own limit."""

_FIELDS = {
    "add": ("path", "value"),
    "remove": ("path",),
    "replace": ("path", "value"),
    "move": ("path", "from"),
    "copy": ("path", "from"),
    "test": ("path", "value"),
    "replace_text": ("old", "new"),
    "mask_span": ("start", "end"),
}
_TEXT_OPS = ("replace_text", "mask_span")
# These say what a content block, message or document is. Text operations leave them alone.
_STRUCTURAL = frozenset({"type", "role", "id", "tool_call_id", "mime_type", "base64", "signature", "cache_control"})


class PatchError(InterventionError):
    """A payload does not fit the value that it is applied to."""


def check_pointer(pointer: str) -> list[str]:
    """The parts of an RFC 6901 pointer."""
    try:
        return list(JsonPointer(pointer).parts)
    except (JsonPointerException, TypeError):
        raise PatchError(f"{pointer!r} is not a JSON pointer. Write it like '/profile/name'.") from None


def check_ops(ops: Sequence[Mapping[str, Any]]) -> None:
    """Refuse operations that could fit no value."""
    if len(ops) > MAX_OPS:
        raise PatchError(f"{len(ops):,} operations are more than the limit of {MAX_OPS:,}.")
    for op in ops:
        name = str(op.get("op"))
        if name not in _FIELDS:
            raise PatchError(f"unknown operation {name!r}. {nearest(name, _FIELDS)}")
        if missing := [field for field in _FIELDS[name] if field not in op]:
            raise PatchError(f"{name} needs {' and '.join(missing)}.")
        if name in _TEXT_OPS and (extra := op.keys() - {"op", "path", *_FIELDS[name]}):
            raise PatchError(f"{name} has no key {min(map(str, extra))!r}.")
        check_pointer(op.get("path", ""))
        check_pointer(op.get("from", ""))
        if name == "replace_text" and not (op["old"] and isinstance(op["old"], str) and isinstance(op["new"], str)):
            raise PatchError("replace_text needs strings, and 'old' cannot be empty.")
        if name == "mask_span" and not (type(op["start"]) is type(op["end"]) is int and 0 <= op["start"] < op["end"]):
            raise PatchError("mask_span needs whole numbers with 0 <= start < end.")


def apply_payload(payload: Mapping[str, Any], data: Any) -> Any:
    """The patched data. `data` itself is left as it is."""
    if "value" in payload:
        return copy.deepcopy(payload["value"])
    if "merge" in payload:
        if not isinstance(data, dict):
            raise PatchError(f"merge needs a mapping to merge into, and this is {_short(data)}. Use value or ops.")
        return {**data, **copy.deepcopy(payload["merge"])}
    try:
        patched = _apply_ops(payload["ops"], copy.deepcopy(data))
        is_shallow = _depth(patched) <= max(_depth(data), MAX_RESULT_NESTING)
    except RecursionError:
        is_shallow = False
    if not is_shallow:
        raise PatchError(f"its result is nested deeper than the limit of {MAX_RESULT_NESTING} levels.")
    return patched


def _depth(data: object) -> int:
    depth, layer = 0, [data]
    while layer := [item for each in layer if isinstance(each, dict | list) for item in _items(each)]:
        depth += 1
    return depth


def _items(container: dict[object, object] | list[object]) -> Iterable[object]:
    return container.values() if isinstance(container, dict) else container


def _apply_ops(ops: Sequence[Mapping[str, Any]], data: Any) -> Any:
    copied = 0
    for op in ops:
        if op["op"] in _TEXT_OPS:
            data = change_at(data, check_pointer(op.get("path", "")), partial(_edit_text, op))
            continue
        try:
            copied += len(repr(JsonPointer(op["from"]).resolve(data))) if op["op"] == "copy" else 0
            if copied <= MAX_COPIED:
                data = jsonpatch.apply_patch(data, [copy.deepcopy(op)], in_place=True)
        except (jsonpatch.JsonPatchException, JsonPointerException, TypeError, LookupError, ValueError) as error:
            raise PatchError(
                f"{op['op']} at {op['path']!r} does not fit {_short(data)}: {_short(str(error))}"
            ) from None
        if copied > MAX_COPIED:
            raise PatchError(f"its copy operations add more than the limit of {MAX_COPIED:,} characters.")
    return data


def change_at(data: Any, parts: Sequence[str], change: Callable[[Any], Any]) -> Any:
    """A copy of plain data with the part at a pointer changed."""
    if not parts:
        return change(data)
    head, *rest = parts
    if isinstance(data, dict) and head in data:
        return {**data, head: change_at(data[head], rest, change)}
    if isinstance(data, list) and (at := index_in(head, len(data))) is not None:
        return [*data[:at], change_at(data[at], rest, change), *data[at + 1 :]]
    offer = f" {nearest(head, map(str, data))}" if isinstance(data, dict) and data else ""
    raise PatchError(f"there is no {head!r} in {_short(data)}.{offer}")


def map_text(data: Any, change: Callable[[str], str]) -> Any:
    """A copy of plain data with each piece of text changed, in reading order."""
    if isinstance(data, str):
        return change(data)
    if isinstance(data, list):
        return [map_text(item, change) for item in data]
    if isinstance(data, dict):
        skipped = _STRUCTURAL if "type" in data or "role" in data else ()
        return {key: item if key in skipped else map_text(item, change) for key, item in data.items()}
    return data


def _edit_text(op: Mapping[str, Any], data: Any) -> Any:
    offset = 0

    def remove(text: str) -> str:
        nonlocal offset
        start, end = max(op["start"] - offset, 0), max(op["end"] - offset, 0)
        offset += len(text)
        return text[:start] + text[end:]

    if op["op"] == "replace_text":
        edited = map_text(data, lambda text: text.replace(op["old"], op["new"]))
        if edited == data and op["old"] != op["new"]:
            raise PatchError(f"replace_text finds no {op['old']!r} in {_short(data)}.")
        return edited
    edited = map_text(data, remove)
    if op["end"] > offset:
        raise PatchError(f"mask_span ends at {op['end']}, but the text has {offset} characters.")
    return edited


def _short(data: object) -> str:
    text = repr(data)
    return text if len(text) <= 120 else f"{text[:117]}..."
