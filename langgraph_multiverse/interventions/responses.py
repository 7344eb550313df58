"""Editing a call's arguments, and what comes back from it."""

import builtins
import dataclasses
import json
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.store.base import Item
from langgraph.types import Command

from langgraph_multiverse.interventions.bound import BoundIntervention, Location, Part, Subject, covering
from langgraph_multiverse.interventions.objects import (
    Payload,
    patch_message,
    patch_object,
    with_fields,
    with_tool_calls,
)
from langgraph_multiverse.journal.failures import imported_exception, rebuild
from langgraph_multiverse.journal.merkle import result_of, thaw
from langgraph_multiverse.journal.message_ids import map_own_result
from langgraph_multiverse.journal.tree import TreeCall
from langgraph_multiverse.records.interventions import PolicyOverride
from langgraph_multiverse.records.patch import PatchError, apply_payload
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.targets import text_of
from langgraph_multiverse.values.hashing import digest, plain
from langgraph_multiverse.values.reply_notes import without_notes

UNANSWERED: Any = object()
"""Stands for a response that is not known yet. Only an intervention that need not see it can replace it."""


class CallDetails(NamedTuple):
    """A call, as far as targets can tell."""

    name: str | None = None
    tool_call_id: str | None = None
    arguments: Any = None

    def subject(self, value: object = None, text: str = "") -> Subject:
        """One of the call's values, as a target's keys of content see it."""
        return Subject(value, text, tools=[self.name], tool_call_ids=[self.tool_call_id])


def as_text(value: object) -> str:
    """A value as the text in which a target's `text` is looked for."""
    data = plain(value)
    return data if isinstance(data, str) else text_of(data) if _has_text(data) else json.dumps(data, ensure_ascii=False)


def _has_text(data: object) -> bool:
    return isinstance(data, list) and any(isinstance(block, dict) and block.get("type") == "text" for block in data)


def _applicable(
    bindings: Sequence[BoundIntervention], part: Part, location: Location, response: Any
) -> list[BoundIntervention]:
    """The interventions to apply now: before the call if `response` is `UNANSWERED`, or else after it.

    Those that give a value whatever the response go first, and save the call; the rest wait for it.
    """

    def blind(binding: BoundIntervention) -> bool:
        of_reply = part == "reply" and (binding.target.tool or binding.target.tool_call_id)
        return "value" in binding.payload and not binding.reads_content and not of_reply

    found = covering(bindings, part, location)
    return [binding for binding in found if binding.matches is not None or blind(binding) == (response is UNANSWERED)]


def edit_reply(
    bindings: Sequence[BoundIntervention], location: Location, reply: object, recorded: TreeCall | None = None
) -> Any:
    """A model's answer, edited. `recorded` is the call of the base run that this one stands for."""
    for binding in _applicable(bindings, "reply", location, reply):
        old = reply if isinstance(reply, AIMessage) else AIMessage("")
        calls = old.tool_calls
        subject = Subject(old, old.text, "assistant", old.id, [c["name"] for c in calls], [c["id"] for c in calls])
        reply = binding.apply(location, subject, partial(_replace_reply, binding.payload, old, recorded), reply)
    return reply


def _replace_reply(payload: Payload, reply: AIMessage, recorded: TreeCall | None) -> BaseMessage:
    if "value" not in payload:
        return patch_message(payload, reply)
    value = plain(payload["value"])
    fields = value if isinstance(value, dict) and value.keys() & {"content", "tool_calls"} else {"content": value}
    fields = without_notes(fields)
    if recorded and isinstance(original := thaw(recorded.entry.response), AIMessage) and plain(original) == fields:
        return original  # An answer that is held as it was keeps what only its provider can give it.
    return with_fields(AIMessage("", id=reply.id), fields)


def edit_proposals(bindings: Sequence[BoundIntervention], location: Location, reply: object) -> Any:
    """Patch the arguments of the tool calls that a model proposed."""
    for binding in bindings:
        if "arguments" not in binding.kind.edits or not isinstance(reply, AIMessage):
            continue
        calls = list(reply.tool_calls)
        for position, call in enumerate(calls):
            key = location.address, location.call, position
            if key in binding.proposals or (binding.covers(location) and not binding.is_before_fork(location)):
                binding.note_done(call["id"])
                arguments = _patch_arguments(
                    binding, location, CallDetails(call["name"], call["id"], call["args"]), key
                )
                calls[position] = {**call, "args": arguments}
        if calls != reply.tool_calls:
            reply = with_tool_calls(reply, calls)
    return reply


def edit_arguments(bindings: Sequence[BoundIntervention], location: Location, details: CallDetails) -> Any:
    """Patch the arguments of a call whose proposal was not."""
    for binding in covering(bindings, "arguments", location):
        if details.tool_call_id is None or (details.tool_call_id not in binding.done and not binding.inherited):
            details = details._replace(arguments=_patch_arguments(binding, location, details))
    return details.arguments


def _patch_arguments(binding: BoundIntervention, location: Location, details: CallDetails, key: Hashable = None) -> Any:
    def patch() -> Any:
        patched = patch_object(binding.payload, details.arguments)
        if not isinstance(patched, dict):
            raise PatchError("a tool's arguments must be a mapping.")
        return patched

    subject = details.subject(details.arguments, as_text(details.arguments))
    return binding.apply(location, subject._replace(identity=(lambda: key) if key else None), patch, details.arguments)


def is_masked(bindings: Sequence[BoundIntervention], location: Location, details: CallDetails) -> bool:
    """Whether a tool's call is refused by a `tool_mask`.

    A mask that targets a model call also holds for the tool call that may follow.
    """
    for binding in bindings:
        if "execution" in binding.kind.edits:
            subject = details.subject()._replace(identity=lambda: details.name)
            if details.name in binding.done or (
                not binding.reads_content and binding.covers(location) and binding.hits(location, subject)
            ):
                return True
    return False


def edit_result(
    bindings: Sequence[BoundIntervention],
    location: Location,
    details: CallDetails,
    result: object,
    recorded: TreeCall | None = None,
) -> Any:
    """A tool's result, edited. `recorded` is the same call in the base run, if it has one."""
    for binding in _applicable(bindings, "result", location, result):
        content = None if result is UNANSWERED else result_of(result)
        text = f"{as_text(content)}\n{as_text(details.arguments)}" if binding.target.text else ""
        replace = partial(_replace_result, binding.payload, result)
        if "value" in binding.payload:
            replace = partial(_given_result, binding.payload, details, result, recorded)
        result = binding.apply(location, details.subject(content, text), replace, result)
    return result


def _given_result(payload: Payload, details: CallDetails, result: object, recorded: TreeCall | None) -> Any:
    """A tool's result with a payload's `value` in its place.

    A value replaces what the model reads. The rest of a `Command`, its update and its route, stays.
    """
    value = apply_payload(payload, None)
    if result is UNANSWERED and recorded:
        result = thaw(recorded.entry.response)
    commands = [each for each in (result if isinstance(result, list) else [result]) if isinstance(each, Command)]
    is_whole = isinstance(value, dict) and value.keys() <= {"update", "goto", "graph"} and bool(value)
    if is_whole and isinstance(result, Command):
        patched = _with_plain_form(result, value)
    elif is_whole and result is UNANSWERED and isinstance(value.get("update"), dict) and "messages" in value["update"]:
        patched = _with_plain_form(Command(update={"messages": [ToolMessage("", tool_call_id="")]}), value)
    elif isinstance(value, Command) or not commands:
        patched = value
    else:
        content = result_of(value)
        patched = map_own_result(result, lambda own: with_fields(own, {"name": own.name, "content": _text(content)}))
        patched = value if patched is result else patched
    if not isinstance(patched, Command | list) or details.tool_call_id is None:
        return patched
    return map_own_result(patched, lambda own: own.model_copy(update={"tool_call_id": details.tool_call_id}))


def _text(value: object) -> Any:
    """A result as its message's content. One that is falsy, but no empty text, is spelled as JSON."""
    return value if value or value == "" else json.dumps(value)


def _with_plain_form(command: Command[Any], fields: Mapping[str, Any]) -> Command[Any]:
    """The command that this plain form shows, with objects of the types that the old one had."""
    update = patch_object({"value": fields.get("update")}, command.update)
    goto = command.goto if plain(command.goto or None) == fields.get("goto") else fields.get("goto") or ()
    return Command(graph=Command.PARENT if fields.get("graph") else None, update=update, goto=goto)


def _replace_result(payload: Payload, result: object) -> Any:
    """A tool's result as a payload's `merge` or `ops` change it."""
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


def edit_documents(bindings: Sequence[BoundIntervention], location: Location, documents: list[Document]) -> Any:
    """A retriever's documents, edited: those that the target picks by content, or else the whole list."""
    for binding in _applicable(bindings, "documents", location, documents):
        if binding.reads_content:
            chunks = [
                binding.apply(location, _chunk_subject(chunk), partial(_replace_chunk, binding.payload, chunk), [chunk])
                for chunk in documents
            ]
            documents = [chunk for replaced in chunks for chunk in replaced]
        else:
            documents = binding.apply(
                location, Subject(documents), partial(_replace_all, binding.payload, documents), documents
            )
    return documents


def _chunk_subject(chunk: Document) -> Subject:
    return Subject(chunk, chunk.page_content, identity=partial(digest, chunk))


def _replace_chunk(payload: Payload, chunk: Document) -> list[Document]:
    """What takes one document's place. `value=None` or `[]` drops it."""
    if "value" in payload:
        return _documents(payload["value"], chunk.metadata)
    ops = {"ops": [{"path": "/page_content", **op} for op in payload["ops"]]} if "ops" in payload else payload
    return _documents(apply_payload(ops, plain(chunk)))


def _replace_all(payload: Payload, documents: list[Document]) -> list[Document]:
    if "merge" in payload:
        return [new for chunk in documents for new in _replace_chunk(payload, chunk)]
    return _documents(apply_payload(payload, None if "value" in payload else plain(documents)))


def _documents(value: object, metadata: Mapping[str, Any] | None = None) -> list[Document]:
    documents = []
    for item in plain(value if isinstance(value, list | tuple) else [] if value is None else [value]):
        fields = {"page_content": item} if isinstance(item, str) else item
        if not isinstance(fields, dict) or not isinstance(fields.get("page_content"), str):
            raise PatchError("a chunk is a string, a Document or a mapping with 'page_content'.")
        documents.append(Document(fields["page_content"], metadata=fields.get("metadata", dict(metadata or {}))))
    return documents


def hide_memories(bindings: Sequence[BoundIntervention], location: Location, result: object) -> Any:
    """What the memory store found, without the masked items. It is the same object if none is."""

    def hidden(item: object) -> bool:
        if not isinstance(item, Item):
            return False
        name = "/".join([*item.namespace, item.key])
        subject = Subject(item, as_text(item.value), namespace=item.namespace, key=item.key, identity=lambda: name)
        return sum(binding.hits(location, subject) for binding in masks) > 0

    masks = covering(bindings, "memories", location)
    if not masks or not isinstance(result, list):
        return None if masks and hidden(result) else result
    shown = [item for item in result if not hidden(item)]
    return result if len(shown) == len(result) else shown


def edit_answer(bindings: Sequence[BoundIntervention], location: Location, question: object, answer: object) -> Any:
    """A human's answer to a question, edited. It stays `UNANSWERED` unless an intervention gives one outright."""
    for binding in covering(bindings, "decision", location):
        if answer is not UNANSWERED or "value" in binding.payload:
            known = None if answer is UNANSWERED else answer
            subject = Subject(known, f"{as_text(question)}\n{as_text(known)}")
            answer = binding.apply(location, subject, partial(patch_object, binding.payload, known), answer)
    return answer


class Fault(NamedTuple):
    """What is injected into a call: a wait in seconds, and then perhaps an error."""

    delay: float
    error: Exception | None


def faults(bindings: Sequence[BoundIntervention], location: Location, details: CallDetails) -> list[Fault]:
    """The delays and errors to inject into a call. The memory store gets them only if a target names it."""
    found = [
        binding.apply(
            location, details.subject(), partial(_fault, binding.payload.get("merge") or binding.payload["value"]), None
        )
        for binding in covering(bindings, "fault", location)
        if location.call_kind != "store" or binding.target.call_kind or binding.label
    ]
    return [fault for fault in found if fault]


def _fault(spec: object) -> Fault:
    """The fault that a payload describes. No module is imported for its exception."""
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


def policy_at(
    bindings: Sequence[BoundIntervention], location: Location, details: CallDetails, policy: ReplayPolicy
) -> ReplayPolicy:
    """The policy for one call: the replay's, with the overrides that are aimed at it."""
    for binding in covering(bindings, "policy", location):
        if not binding.inherited and isinstance(binding.intervention, PolicyOverride):
            override = binding.intervention.policy
            policy = binding.apply(location, details.subject(), partial(policy.overridden_by, override), policy)
    return policy
