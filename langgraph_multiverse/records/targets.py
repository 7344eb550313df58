"""The things in a run that an intervention can target."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal

from jsonpointer import escape

from langgraph_multiverse.providers.tools import one_by_one, tool_description, tool_name
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.render.digests import is_message
from langgraph_multiverse.values.hashing import ROLES, as_message, digest, is_plain_message, plain

if TYPE_CHECKING:
    from langgraph_multiverse.records.run import Call, Step

TargetKind = Literal["message", "prompt", "clause", "tool", "tool_result", "chunk", "memory", "state", "human"]

# A clause is a line or a sentence. The full stop of a list number ("1. ") ends none.
_CLAUSE_END = re.compile(
    r"(?:(?<=[^\d\s][.!?])|(?<=\d\d[.!?])|(?<=[ $]\d[.!?]))\s+(?=[^a-z\s])|(?<=[。\uff01\uff1f])|\s*\n\s*"
)


class Targetable(Record):
    """Something in a run that an intervention can change, with a `target` that selects it."""

    kind: TargetKind
    id: str
    hash: str
    """What `artifact` and `expected_base_hash` are compared with."""
    step: int
    """Where it first appears."""
    text: str
    target: dict[str, Any]
    role: str | None = None


def clauses(prompt: str) -> list[str]:
    """A prompt's lines and sentences, each of which can be masked by itself."""
    return [clause.strip() for clause in _CLAUSE_END.split(prompt) if clause.strip()]


def text_of(content: object) -> str:
    """The text of plain message content, given as a string or as blocks."""
    if isinstance(content, list):
        texts = (block.get("text") if isinstance(block, dict) else block for block in content)
        return "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else "" if content is None else str(content)


def list_targets(steps: Sequence["Step"], values: object) -> list[Targetable]:
    """All that can be targeted in a run with these steps and this final state, each at its first step."""
    found: dict[tuple[str, str], Targetable] = {}
    for step in steps:
        for call in step.calls:
            for item in _in_call(call):
                found.setdefault((item.kind, item.id), item)
    written: dict[str, list[int]] = {}
    for step in steps:
        for message in _written(step.update):
            written.setdefault(digest(message), []).append(step.index)
    in_state = set()
    for name, value in values.items() if isinstance(values, dict) else ():
        pointer = f"/{escape(name)}"
        first = next((s.index for s in steps if isinstance(s.update, dict) and name in s.update), 0)
        found["state", pointer] = _item("state", pointer, value, first, str(value)[:200], pointer=pointer)
        for message in filter(is_message, value if isinstance(value, list) else ()):
            known = found.get(("message", str(message["id"]))) if message.get("id") else None
            item = known or _message(message, len(steps) - 1)
            in_state.add(item.id)
            found.setdefault((item.kind, item.id), item)
    listed: dict[tuple[str, str], Targetable] = {}
    for item in (_at_its_writer(item, written, in_state) for item in found.values()):
        listed.setdefault((item.kind, item.id), item)
    return sorted(listed.values(), key=lambda item: item.step)


def _at_its_writer(item: Targetable, written: dict[str, list[int]], in_state: set[str]) -> Targetable:
    """A message is found in a request or the final state, but first appears in the step that wrote it."""
    writers = written.get(item.hash, []) if item.kind == "message" else []
    if item.kind == "message" and item.hash not in written and item.id not in in_state:
        # A node built it for one request, and gives it a new id each time it runs.
        return item.model_copy(update={"id": item.hash, "target": {"artifact": item.hash}})
    return item.model_copy(update={"step": writers.pop(0)}) if writers and writers[0] <= item.step else item


def _item(kind: TargetKind, id: str, value: object, step: int, label: str, /, **target: object) -> Targetable:
    return Targetable(kind=kind, id=id, hash=digest(value), step=step, text=label, target=target)


def _written(update: object) -> Iterator[Any]:
    if is_plain_message(update):
        yield update
    elif isinstance(update, dict | list) and (message := as_message(update)) is not None:
        yield plain(message)
    elif isinstance(update, dict | list):
        for item in update.values() if isinstance(update, dict) else update:
            yield from _written(item)


def _message(message: dict[str, Any], step: int) -> Targetable:
    content_hash = digest(message)
    return Targetable(
        kind="message",
        id=str(message.get("id") or content_hash),
        hash=content_hash,
        step=step,
        text=text_of(message["content"]),
        role=ROLES.get(message["role"], message["role"]),
        target={"message": message["id"]} if message.get("id") else {"artifact": content_hash},
    )


def _in_call(call: "Call") -> Iterator[Targetable]:
    step = call.step
    if call.kind == "model":
        news = call.news
        for message in news["messages"]:
            if not is_message(message):
                continue  # Its class is not built here.
            if message["role"] != "system":
                yield _message(message, step)
                continue
            prompt = text_of(message["content"])
            yield _item("prompt", digest(message), message, step, prompt, artifact=digest(message))
            for clause in clauses(prompt):
                yield _item("clause", digest(clause), clause, step, clause, text=clause)
        for schema in one_by_one(news["tools"]):
            name = tool_name(schema)
            description = tool_description(schema) if isinstance(schema, dict) else ""
            yield _item("tool", name, schema, step, description, tool=name)
    elif call.error is not None:
        return
    elif call.kind in ("tool", "effect"):
        yield _item("tool_result", call.id, call.response, step, text_of(call.response), call=call.id)
    elif call.kind == "human":
        yield _item("human", call.id, call.response, step, str(call.request), call=call.id)
    elif call.kind == "retriever":
        for chunk in call.response if isinstance(call.response, list) else ():
            text = text_of(chunk.get("page_content") if isinstance(chunk, dict) else chunk)
            yield _item("chunk", digest(chunk), chunk, step, text, artifact=digest(chunk))
    elif call.kind == "store" and call.name in ("get", "search"):
        for memory in filter(None, call.response if isinstance(call.response, list) else [call.response]):
            namespace, key = memory["namespace"], memory["key"]
            label = str(memory["value"])
            yield _item("memory", "/".join([*namespace, key]), memory, step, label, namespace=namespace, key=key)
