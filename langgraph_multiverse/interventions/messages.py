"""Editing and masking messages, as they enter state and as they go to a model."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage

from langgraph_multiverse.interventions.bound import BoundIntervention, Location, Subject, covering
from langgraph_multiverse.interventions.objects import patch_message, with_tool_calls
from langgraph_multiverse.journal.message_ids import map_messages, map_updates
from langgraph_multiverse.providers.cache_marks import content_with_mark
from langgraph_multiverse.records.patch import PatchError, map_text
from langgraph_multiverse.records.targets import clauses, text_of
from langgraph_multiverse.values.hashing import digest, role_of


def subject_of(binding: BoundIntervention, message: BaseMessage) -> Subject:
    """A message as a target's keys of content see it."""
    calls: Sequence[Any] = ()
    if isinstance(message, ToolMessage):
        calls = [{"name": message.name, "id": message.tool_call_id}]
    elif isinstance(message, AIMessage) and binding.target.role == "assistant":
        calls = message.tool_calls
    role = role_of(message)
    return Subject(
        message,
        text_of(message.content),
        role,
        message.id,
        [call["name"] for call in calls],
        [call["id"] for call in calls],
        identity=lambda: digest(message) if role == "system" else message.id or digest(message),
    )


def edit_written(bindings: Sequence[BoundIntervention], location: Location, update: Any) -> Any:
    """A node's result, or a turn's input, with its messages patched."""
    for binding in covering(bindings, "written", location):
        edit = partial(_patch_once, binding, location)
        update = map_updates(update, lambda name, value: _edit_write(name, value, edit))  # noqa: B023
    return update


def _edit_write(name: str, value: object, edit: Callable[[BaseMessage], BaseMessage]) -> Any:
    edited = map_messages(value, edit, loose=name == "messages")
    if isinstance(value, list) and edited is not value and name != "messages":
        # A field of plain dicts stays one.
        return [_like(old, new) for old, new in zip(value, edited, strict=True)]
    return edited


def _like(old: Any, new: Any) -> Any:
    """An edited message in the form that the old one had: an object, a dict or a pair."""
    if old is new or isinstance(old, BaseMessage):
        return new
    return {**old, "content": new.content} if isinstance(old, dict) else type(old)((old[0], new.content))


def _patch_once(binding: BoundIntervention, location: Location, message: BaseMessage) -> BaseMessage:
    """Patch a message that is written to the state, unless it has been patched before.

    A subgraph hands its whole history on to its parent, patched messages included.
    """
    subject = subject_of(binding, message)
    if not binding.selects(subject) or digest(message) in binding.done:
        return message
    patched = binding.apply(location, subject, partial(patch_message, binding.payload, message), message)
    if patched is not message and binding.matches is None:
        binding.note_done(digest(patched))
    elif patched is not message and not binding.is_before_fork(location):
        binding.note_done(("written", digest(message)))
    return patched


def patch_requested(binding: BoundIntervention, location: Location, messages: list[BaseMessage]) -> list[BaseMessage]:
    """Patch the messages that never entered state under this intervention."""

    def patch(message: BaseMessage) -> BaseMessage:
        subject = subject_of(binding, message)
        if (
            not binding.selects(subject)
            or (content := digest(message)) in binding.done
            or ("written", content) in binding.done
        ):
            return message
        return binding.apply(location, subject, partial(patch_message, binding.payload, message), message)

    only_in_state = binding.first is not None and binding.matches is None and not binding.in_requests
    return messages if only_in_state else [patch(message) for message in messages]


def mask_context(binding: BoundIntervention, location: Location, messages: list[BaseMessage]) -> list[BaseMessage]:
    """A request's messages without those that the target picks."""
    return [message for message in messages if not binding.hits(location, subject_of(binding, message))]


def patch_prompt(binding: BoundIntervention, location: Location, messages: list[BaseMessage]) -> list[BaseMessage]:
    """A request's messages with the prompt patched."""

    def patch(message: BaseMessage) -> BaseMessage:
        subject = subject_of(binding, message)._replace(identity=None)
        return binding.apply(location, subject, partial(patch_message, binding.payload, message), message)

    return _on_prompts(binding, messages, patch)


def mask_clause(binding: BoundIntervention, location: Location, messages: list[BaseMessage]) -> list[BaseMessage]:
    """A request's messages with the target's text, or the clause that it picks, taken out of the prompt."""

    def mask(message: BaseMessage) -> BaseMessage:
        subject = subject_of(binding, message)._replace(identity=None)
        for clause in [binding.target.text] if binding.target.text else clauses(subject.text):
            message = binding.apply(
                location, subject._replace(value=clause), partial(_without, clause, message), message
            )
        return message

    return _on_prompts(binding, messages, mask)


def _on_prompts(
    binding: BoundIntervention, messages: list[BaseMessage], change: Callable[[BaseMessage], BaseMessage]
) -> list[BaseMessage]:
    """The messages with each prompt changed, less any that this leaves empty.

    A hand-written node may have no system message, and put its instructions in a user message.
    """
    unprompted = binding.reads_content and not any(role_of(message) == "system" for message in messages)
    edited = []
    for message in messages:
        is_prompt = binding.target.role or role_of(message) == ("user" if unprompted else "system")
        changed = change(message) if is_prompt else message
        if changed is message or changed.content:
            edited.append(changed)
    return edited


def _without(clause: str, message: BaseMessage) -> BaseMessage:
    """A message without a clause, and without the bullet or spaces that it would leave behind."""
    escaped = re.escape(clause)
    # A whole line takes its bullet and its line break with it; part of a line, one run of spaces.
    pattern = re.compile(
        rf"^[ \t]*(?:[-*]|\d+[.)])?[ \t]*{escaped}[ \t]*(?:\r?\n|\Z)|(?<!\S){escaped}[ \t]+|[ \t]*{escaped}",
        re.M,
    )

    def remove(text: str) -> str:
        shorter = pattern.sub("", text)
        return shorter if text.endswith("\n") or shorter == text else shorter.rstrip("\r\n")

    content = map_text(message.content, remove)
    if content == message.content:
        raise PatchError("the clause spans several content blocks; mask each part.")
    if isinstance(content, list):
        content = [block for block in content if block and (isinstance(block, str) or block.get("text") != "")]
    return message.model_copy(update={"content": content_with_mark(content, message.content)})


def paired(messages: list[BaseMessage]) -> list[BaseMessage]:
    """The messages without tool calls that have lost their result, or results their call. Providers refuse both."""
    kept: list[BaseMessage] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        end = position + 1
        while end < len(messages) and isinstance(messages[end], ToolMessage):
            end += 1
        results: Any = messages[position + 1 : end]
        position = end
        if isinstance(message, AIMessage):
            answered = {result.tool_call_id for result in results}
            calls = [call for call in message.tool_calls if call["id"] in answered]
            if len(calls) < len(message.tool_calls):
                message = with_tool_calls(message, calls)
                if not calls and not message.text:
                    continue
            asked = {call["id"] for call in (*calls, *message.invalid_tool_calls)}
            kept.append(message)
            for result in results:
                if result.tool_call_id in asked:
                    asked.remove(result.tool_call_id)
                    kept.append(result)
        elif not isinstance(message, ToolMessage):
            kept.append(message)
    return kept
