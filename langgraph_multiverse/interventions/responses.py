"""Editing a call's arguments, and what comes back from it."""

import builtins
import dataclasses
import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.store.base import Item
from langgraph.types import Command

from langgraph_multiverse.hashing import digest, plain
from langgraph_multiverse.interventions.bound import Aim, Place, Subject, covering
from langgraph_multiverse.interventions.objects import (
    Payload,
    patch_message,
    patch_object,
    with_fields,
    with_tool_calls,
)
from langgraph_multiverse.journal.failures import imported_exception, rebuild
from langgraph_multiverse.journal.merkle import result_of
from langgraph_multiverse.journal.message_ids import map_own_result
from langgraph_multiverse.records import interventions as kinds
from langgraph_multiverse.records.patch import PatchError, apply_payload
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.targets import text_of

UNANSWERED: Any = object()
"""Stands for a response that is not known yet. Only an intervention that need not see it can replace it."""


class Action(NamedTuple):
    """A call, as far as targets can tell."""

    name: str | None = None
    tool_call_id: str | None = None
    arguments: Any = None

    def subject(self, value: Any = None, text: str = "") -> Subject:
        return Subject(value, text, tools=[self.name], tool_call_ids=[self.tool_call_id])


def as_text(value: Any) -> str:
    data = plain(value)
    return data if isinstance(data, str) else text_of(data) if _has_text(data) else json.dumps(data, ensure_ascii=False)


def _has_text(data: Any) -> bool:
    return isinstance(data, list) and any(isinstance(block, dict) and block.get("type") == "text" for block in data)


def _applicable(aims: Sequence[Aim], kind: Any, place: Place, response: Any) -> list[Aim]:
    """Those that give a value whatever the response go first, and save the call; the rest wait for it."""

    def blind(aim: Aim) -> bool:
        of_reply = kind is kinds.ModelResponseSubstitution and (aim.target.tool or aim.target.tool_call_id)
        return "value" in aim.payload and not aim.reads_content and not of_reply

    found = covering(aims, kind, place)
    return [aim for aim in found if aim.matches is not None or blind(aim) == (response is UNANSWERED)]


def edit_reply(aims: Sequence[Aim], place: Place, reply: Any) -> Any:
    for aim in _applicable(aims, kinds.ModelResponseSubstitution, place, reply):
        old = reply if isinstance(reply, AIMessage) else AIMessage("")
        calls = old.tool_calls
        subject = Subject(old, old.text, "assistant", old.id, [c["name"] for c in calls], [c["id"] for c in calls])
        reply = aim.apply(place, subject, partial(_replace_reply, aim.payload, old), reply)
    return reply


def _replace_reply(payload: Payload, reply: AIMessage) -> BaseMessage:
    if "value" not in payload:
        return patch_message(payload, reply)
    value = plain(payload["value"])
    fields = value if isinstance(value, dict) and value.keys() & {"content", "tool_calls"} else {"content": value}
    return with_fields(AIMessage("", id=reply.id), fields)


def edit_proposals(aims: Sequence[Aim], place: Place, reply: Any) -> Any:
    """Patch the arguments of the tool calls that a model proposed."""
    for aim in aims:
        if not isinstance(aim.intervention, kinds.ToolArgsPatch) or not isinstance(reply, AIMessage):
            continue
        calls = list(reply.tool_calls)
        for position, call in enumerate(calls):
            key = place.address, place.call, position
            if key in aim.proposals or (aim.covers(place) and not aim.is_before_cut(place)):
                aim.done.add(call["id"])
                arguments = _patch_arguments(aim, place, Action(call["name"], call["id"], call["args"]), key)
                calls[position] = {**call, "args": arguments}
        if calls != reply.tool_calls:
            reply = with_tool_calls(reply, calls)
    return reply


def edit_arguments(aims: Sequence[Aim], place: Place, action: Action) -> Any:
    """Patch the arguments of a call whose proposal was not."""
    for aim in covering(aims, kinds.ToolArgsPatch, place):
        if action.tool_call_id is None or (action.tool_call_id not in aim.done and not aim.inherited):
            action = action._replace(arguments=_patch_arguments(aim, place, action))
    return action.arguments


def _patch_arguments(aim: Aim, place: Place, action: Action, key: Any = None) -> Any:
    def patch() -> Any:
        patched = patch_object(aim.payload, action.arguments)
        if not isinstance(patched, dict):
            raise PatchError("a tool's arguments must be a mapping.")
        return patched

    subject = action.subject(action.arguments, as_text(action.arguments))
    return aim.apply(place, subject._replace(identity=key and (lambda: key)), patch, action.arguments)


def is_masked(aims: Sequence[Aim], place: Place, action: Action) -> bool:
    """A mask that is aimed at a model call also holds for the tool call that may follow."""
    for aim in aims:
        if isinstance(aim.intervention, kinds.ToolMask):
            subject = action.subject()._replace(identity=lambda: action.name)
            if action.name in aim.done or (not aim.reads_content and aim.covers(place) and aim.hits(place, subject)):
                return True
    return False


def edit_result(aims: Sequence[Aim], place: Place, action: Action, result: Any) -> Any:
    for aim in _applicable(aims, kinds.ToolResultSubstitution, place, result):
        content = None if result is UNANSWERED else result_of(result)
        text = f"{as_text(content)}\n{as_text(action.arguments)}" if aim.target.text else ""
        result = aim.apply(place, action.subject(content, text), partial(_replace_result, aim.payload, result), result)
    return result


def _replace_result(payload: Payload, result: Any) -> Any:
    if "value" in payload:
        return apply_payload(payload, None)
    if isinstance(result, ToolMessage):
        return with_fields(result, {**plain(result), "content": patch_object(payload, result.content)})
    if not isinstance(result, Command):
        return patch_object(payload, result)

    if any(op.get("path", "").startswith("/update/") for op in payload.get("ops", ())):
        return dataclasses.replace(result, update=patch_object(payload, {"update": result.update})["update"])
    patched = map_own_result(result, partial(_replace_result, payload))
    if patched is result:
        raise PatchError("this tool returned a Command with no message; use ops with a path under /update.")
    return patched


def edit_documents(aims: Sequence[Aim], place: Place, documents: Any) -> Any:
    for aim in _applicable(aims, kinds.RetrievalSubstitution, place, documents):
        if aim.reads_content:
            chunks = [
                aim.apply(place, _chunk_subject(chunk), partial(_replace_chunk, aim.payload, chunk), [chunk])
                for chunk in documents
            ]
            documents = [chunk for replaced in chunks for chunk in replaced]
        else:
            documents = aim.apply(place, Subject(documents), partial(_replace_all, aim.payload, documents), documents)
    return documents


def _chunk_subject(chunk: Document) -> Subject:
    return Subject(chunk, chunk.page_content, identity=partial(digest, chunk))


def _replace_chunk(payload: Payload, chunk: Document) -> list[Document]:
    """`value=None` or `[]` drops the chunk."""
    if "value" in payload:
        return _documents(payload["value"], chunk.metadata)
    ops = {"ops": [{"path": "/page_content", **op} for op in payload["ops"]]} if "ops" in payload else payload
    return _documents(apply_payload(ops, plain(chunk)))


def _replace_all(payload: Payload, documents: Any) -> list[Document]:
    if "merge" in payload:
        return [new for chunk in documents for new in _replace_chunk(payload, chunk)]
    return _documents(apply_payload(payload, None if "value" in payload else plain(documents)))


def _documents(value: Any, metadata: Mapping[str, Any] | None = None) -> list[Document]:
    documents = []
    for item in plain(value if isinstance(value, list | tuple) else [] if value is None else [value]):
        fields = {"page_content": item} if isinstance(item, str) else item
        if not isinstance(fields, dict) or not isinstance(fields.get("page_content"), str):
            raise PatchError("a chunk is a string, a Document or a mapping with 'page_content'.")
        documents.append(Document(fields["page_content"], metadata=fields.get("metadata", dict(metadata or {}))))
    return documents


def hide_memories(aims: Sequence[Aim], place: Place, result: Any) -> Any:
    def hidden(item: Any) -> bool:
        if not isinstance(item, Item):
            return False
        name = "/".join([*item.namespace, item.key])
        subject = Subject(item, as_text(item.value), namespace=item.namespace, key=item.key, identity=lambda: name)
        return sum(aim.hits(place, subject) for aim in masks) > 0

    masks = covering(aims, kinds.MemoryMask, place)
    if not masks or not isinstance(result, list):
        return None if masks and hidden(result) else result
    shown = [item for item in result if not hidden(item)]
    return result if len(shown) == len(result) else shown


def edit_answer(aims: Sequence[Aim], place: Place, question: Any, answer: Any) -> Any:
    for aim in covering(aims, kinds.HumanDecisionSubstitution, place):
        if answer is not UNANSWERED or "value" in aim.payload:
            known = None if answer is UNANSWERED else answer
            subject = Subject(known, f"{as_text(question)}\n{as_text(known)}")
            answer = aim.apply(place, subject, partial(patch_object, aim.payload, known), answer)
    return answer


class Fault(NamedTuple):
    delay: float
    error: Exception | None


def faults(aims: Sequence[Aim], place: Place, action: Action) -> list[Fault]:
    found = [
        aim.apply(place, action.subject(), partial(_fault, aim.payload.get("merge") or aim.payload["value"]), None)
        for aim in covering(aims, kinds.LatencyOrErrorInjection, place)
        if place.call_kind != "store" or aim.target.call_kind or aim.label
    ]
    return [fault for fault in found if fault]


def _fault(spec: Any) -> Fault:
    if (
        not isinstance(spec, dict)
        or not spec.keys() & {"error", "delay"}
        or spec.keys() - {"error", "delay", "message"}
    ):
        raise PatchError("give value={'error': 'TimeoutError'} (and a 'message' if you like) or {'delay': 2.0}.")
    delay = spec.get("delay", 0)
    if type(delay) not in (int, float) or not 0 <= delay <= 86_400:
        raise PatchError("'delay' is a number of seconds, up to a day.")
    if (name := spec.get("error")) is None:
        return Fault(delay, None)
    if isinstance(name, type):
        name = f"{name.__module__}:{name.__qualname__}"
    module, _, short = str(name).rpartition(":" if ":" in str(name) else ".")
    path = f"{module or builtins.__name__}:{short}"
    if imported_exception(path) is None:
        raise PatchError(f"{name!r} is no built-in exception, nor a 'module.Class' of a module that is imported.")
    message = str(spec.get("message", f"injected {short}"))
    return Fault(delay, rebuild([short, message, f"{short}({message!r})", [path], {}]))


def policy_at(aims: Sequence[Aim], place: Place, action: Action, policy: ReplayPolicy) -> ReplayPolicy:
    for aim in covering(aims, kinds.PolicyOverride, place):
        if not aim.inherited and isinstance(aim.intervention, kinds.PolicyOverride):
            override = aim.intervention.policy
            policy = aim.apply(place, action.subject(), partial(policy.overridden_by, override), policy)
    return policy
