"""Applying payloads, which speak of plain data, to a graph's own objects."""

import copy
import dataclasses
import json
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError

from langgraph_multiverse.providers.cache_marks import content_with_mark
from langgraph_multiverse.providers.messages import as_edited, without_call_copies, without_reasoning
from langgraph_multiverse.records.base import explain, index_in, nearest
from langgraph_multiverse.records.patch import PatchError, apply_payload, check_pointer, map_text
from langgraph_multiverse.values.hashing import as_message, plain

Payload = Mapping[str, Any]

_MESSAGE_FIELDS = frozenset({"role", "content", "id", "name", "tool_calls", "tool_call_id", "status", "artifact"})


def patch_object(payload: Payload, value: object) -> Any:
    """A value as a payload changes it, in the types that it had. JSON in a string is patched as JSON."""
    if isinstance(value, BaseMessage):
        return patch_message(payload, value)
    if "value" in payload:
        return _restore(value, copy.deepcopy(payload["value"]))
    if isinstance(value, str) and ("merge" in payload or not _is_textual(payload["ops"])):
        # Tools mostly answer with JSON in a string.
        try:
            parsed = json.loads(value)
        except ValueError:
            return apply_payload(payload, value)
        return json.dumps(apply_payload(payload, parsed), ensure_ascii=False)
    return _restore(value, apply_payload(payload, plain(value)))


def _is_textual(ops: Sequence[Mapping[str, Any]]) -> bool:
    return all(not op.get("path") for op in ops)


def patch_message(payload: Payload, message: BaseMessage) -> BaseMessage:
    """A message as a payload changes it. One that names a message's fields edits those, and any other its content."""
    value = payload.get("value")
    if isinstance(value, BaseMessage) or (isinstance(value, dict) and _names_fields(value)):
        return with_fields(message, {**plain(message), **plain(value), "id": message.id})
    heads = [next(iter(check_pointer(op.get("path", ""))), "") for op in payload.get("ops", ())]
    if _names_fields(payload.get("merge") or heads):
        return with_fields(message, apply_payload(payload, plain(message)))
    return with_fields(message, {**plain(message), "content": patch_object(payload, message.content)})


def _names_fields(names: Collection[str]) -> bool:
    return bool(names) and set(names) <= _MESSAGE_FIELDS and bool(set(names) & {"content", "tool_calls"})


def with_fields(message: BaseMessage, fields: Mapping[str, Any]) -> BaseMessage:
    """A copy of the message that has the given plain form."""
    content = fields.get("content") or ""
    if not isinstance(content, str) and not _is_blocks(content):
        content = json.dumps(plain(content), ensure_ascii=False)
    if not isinstance(fields.get("name"), str | None) or fields.get("status", "success") not in ("success", "error"):
        raise PatchError("a message's 'name' is text, and its 'status' is 'success' or 'error'.")
    update: dict[str, Any] = {"content": content_with_mark(content, message.content), "name": fields.get("name")}
    if isinstance(message, ToolMessage):
        update["status"] = fields.get("status", "success")
        update["artifact"] = _restore(message.artifact, fields.get("artifact"))
    changed = message.model_copy(update=update)
    if isinstance(changed, AIMessage) and isinstance(message, AIMessage):
        if content != message.content:
            changed.additional_kwargs = {k: v for k, v in changed.additional_kwargs.items() if k != "parsed"}
        if fields.get("tool_calls", []) != plain(message).get("tool_calls", []):
            return with_tool_calls(changed, fields.get("tool_calls") or [])
        if content != message.content:
            return as_edited(changed, message)
    return changed


def _is_blocks(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(block, dict) and "type" in block for block in content)


def with_tool_calls(message: AIMessage, calls: Sequence[Mapping[str, Any]]) -> AIMessage:
    """An answer with other tool calls. Its provider's own copies of the old ones go, since they would win."""
    if not isinstance(calls, list | tuple) or not all(map(_is_tool_call, calls)):
        raise PatchError("'tool_calls' is a list, and each has a 'name', a mapping of 'args' and perhaps an 'id'.")
    tool_calls = [
        {
            "name": c["name"],
            "args": c.get("args", {}),
            "id": c.get("id") or f"call_{uuid4().hex[:24]}",
            "type": "tool_call",
        }
        for c in calls
    ]
    bare = without_call_copies(message)
    kept = ("content", "id", "name", "additional_kwargs", "response_metadata", "usage_metadata")
    return as_edited(AIMessage(tool_calls=tool_calls, **{name: getattr(bare, name) for name in kept}), message)


def _is_tool_call(call: object) -> bool:
    if not isinstance(call, Mapping) or not isinstance(arguments := call.get("args", {}), dict):
        return False
    return all(isinstance(name, str) for name in (call.get("name"), call.get("id") or "", *arguments))


def _restore(old: Any, new: Any) -> Any:
    """Plain data as objects of the types that stood in its place."""
    if old is None or not isinstance(new, dict | list | str) or type(old) in (str, int, float, bool):
        return new
    if plain(old) == new:
        return old
    if isinstance(old, BaseMessage):
        same_role = isinstance(new, dict) and new.get("role") == plain(old)["role"] and new.get("id") == old.id
        return with_fields(old, new) if same_role else as_message(new) or new  # type: ignore[arg-type]
    if isinstance(old, dict):
        keys = {_spelled(key): key for key in old}
        return (
            {keys.get(k, k): _restore(old.get(keys.get(k)), v) for k, v in new.items()}
            if isinstance(new, dict)
            else new
        )
    if _is_sequence(old):
        return _with_items(old, _restore_items(old, new)) if isinstance(new, list) else new
    if _is_array(old) and isinstance(new, list):
        return _array_like(old, new)
    return conform(type(old), new, exact=False)


def _restore_items(old: Sequence[Any], new: list[Any]) -> list[Any]:
    """A list's new items, each in the type of the old message with its id, or of the old item in its place."""
    by_id = {item.id: item for item in old if isinstance(item, BaseMessage) and item.id}

    def model(position: int, item: object) -> Any:
        if by_id and isinstance(item, dict) and item.get("id") in by_id:
            return by_id[item["id"]]
        return old[min(position, len(old) - 1)] if old else None

    return [_restore(model(position, item), item) for position, item in enumerate(new)]


def conform(annotation: Any, value: object, *, exact: bool = True) -> Any:
    """The value, checked against a type. With `exact`, a conversion that would lose data is not used."""
    try:
        converted = TypeAdapter(annotation).validate_python(value)
    except PydanticUserError:
        return value  # A type that pydantic cannot describe sets no rule.
    except ValidationError as error:
        raise PatchError(f"the schema rejects this value: {explain(error)}") from None
    lossy = isinstance(value, dict | list) and isinstance(converted, dict | list) and plain(converted) != plain(value)
    return value if exact and lossy else converted


def change_at(value: Any, parts: Sequence[str], change: Callable[[Any], Any]) -> Any:
    """A copy of an object with the part at a pointer changed."""
    if not parts:
        return change(value)
    head, *rest = parts
    if head == "content" and not isinstance(value, dict) and (message := as_message(value)) is not None:
        return with_fields(message, {**plain(message), "content": change_at(message.content, rest, change)})
    if head == "tool_calls" and isinstance(value, AIMessage):
        return with_tool_calls(value, change_at(value.tool_calls, rest, change))
    if isinstance(value, Mapping) and (keys := [key for key in value if head in (_spelled(key), str(key))]):
        return {**value, keys[0]: change_at(value[keys[0]], rest, change)}
    if _is_sequence(value) and (at := index_in(head, len(value))) is not None:
        return _with_items(value, [change_at(item, rest, change) if i == at else item for i, item in enumerate(value)])
    if _is_array(value):
        return _array_like(value, change_at(value.tolist(), parts, change))
    if head in (fields := _fields(value)):
        return _replace(value, {head: change_at(fields[head], rest, change)})
    known = [_spelled(key) for key in (value if isinstance(value, Mapping) else _fields(value))]
    offer = nearest(head, known) if known else f"It has {len(value)} items." if _is_sequence(value) else ""
    raise PatchError(f"the pointer leads to {head!r}, which is not there. {offer}")


def blank(value: Any) -> Any:
    """The same structure with empty leaves."""
    if isinstance(value, AIMessage):
        bare = without_reasoning(value)
        return as_edited(bare.model_copy(update={"content": map_text(bare.content, lambda _: "")}), value)
    if isinstance(value, BaseMessage):
        return value.model_copy(update={"content": map_text(value.content, lambda _: "")})
    if isinstance(value, Mapping):
        return {key: blank(item) for key, item in value.items()}
    if _is_sequence(value):
        return _with_items(value, [blank(item) for item in value])
    if _is_array(value):
        return _array_like(value, blank(value.tolist()))
    if fields := _fields(value):
        return _replace(value, blank(fields))
    return type(value)() if type(value) in (str, bytes, int, float, bool, set, frozenset) else None


def _spelled(key: object) -> str:
    """A mapping's key as the record shows it, which for an enum is its value."""
    return str(plain(key))


def _is_sequence(value: object) -> bool:
    return type(value) in (list, tuple, deque)


def _with_items(sequence: Any, items: list[Any]) -> Any:
    return deque(items, sequence.maxlen) if type(sequence) is deque else type(sequence)(items)


def _is_array(value: object) -> bool:
    return type(value).__module__ == "numpy" and getattr(value, "ndim", 0) > 0


def _array_like(array: Any, cells: Any) -> Any:
    """An array of these cells with the old one's type, unless that type would change them."""
    import numpy  # Loaded already, since the state holds an array.

    try:
        made = numpy.array(cells, dtype=str if array.dtype.kind == "U" else array.dtype)
        is_exact = made.dtype.kind in "fc" or made.tolist() == cells
    except (ValueError, TypeError, OverflowError):
        is_exact = False
    if not is_exact:
        raise PatchError(f"an array of {array.dtype} cannot hold this value.")
    return made


def _fields(value: object) -> dict[str, Any]:
    """The fields of a named tuple, a pydantic model or a dataclass. Any other value has none."""
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return dict(value._asdict())
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return {}


def _replace(value: Any, fields: dict[str, Any]) -> Any:
    if isinstance(value, tuple) and hasattr(value, "_replace"):
        return value._replace(**fields)
    return value.model_copy(update=fields) if isinstance(value, BaseModel) else dataclasses.replace(value, **fields)
