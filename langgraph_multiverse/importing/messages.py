"""A list of messages as a source: the user's are the turns, and the others the answers and results."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from uuid import uuid4

from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    HumanMessage,
    SystemMessage,
    ToolMessage,
    convert_to_messages,
    message_chunk_to_message,
    messages_from_dict,
)

from langgraph_multiverse.errors import LimitError, UsageError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.importing.source import RecordWriter, Source, SourceRecord
from langgraph_multiverse.journal.tree import TreeStep
from langgraph_multiverse.records.origin import Difference

MAX_MESSAGES = 20_000
"""Each step of a graph reads its whole history, so a longer conversation would take hours."""


class Messages(Source):
    """A conversation, as LangChain's messages or their dicts, or as OpenAI's or Anthropic's dicts."""

    def __init__(self, given: Iterable[Any], name: str = "the conversation", thread_id: str | None = None) -> None:
        self._given, self._name, self._thread_id = list(given), name, thread_id

    def read(self, history: History) -> SourceRecord:
        if len(self._given) > MAX_MESSAGES:
            raise LimitError(f"An import takes {MAX_MESSAGES:,} messages, and {self._name} has {len(self._given):,}.")
        messages = [each for n, given in enumerate(self._given) for each in self._parsed(n, given)]
        lead = next((n for n, each in enumerate(messages) if not isinstance(each, SystemMessage)), len(messages))
        prompt, turns, notes = messages[:lead], _turns(messages[lead:]), []
        if turns and not turns[-1][1]:
            unanswered = "\n".join(f"  -{message.text}" for message in turns.pop()[0])
            summary = "The last message has no answer, and is left out."
            notes.append(Difference(kind="lacking", summary=summary, detail=unanswered))
        if not turns:
            raise UsageError(f"There is nothing to import: {self._name} has no user's message with an answer.")
        channels = history.specs_at(()) or {}
        if "messages" not in channels and "__root__" not in channels:
            raise UsageError("This graph's state has no `messages`, so a list of messages does not give its input.")
        writer, calls = RecordWriter(), MessageCalls()
        for fed, replies in turns:
            writer.turn("input", {"messages": fed} if "messages" in channels else fed)
            calls.write(writer, step := writer.step(), replies, prompt)
            writer.end_step(step, {"messages": replies})
            last = replies[-1]
            if replies is not turns[-1][1] or (isinstance(last, AIMessage) and not last.tool_calls):
                writer.end_turn()
            else:
                summary = "The messages end before the agent's last reply, so the run is stopped there."
                notes.append(Difference(kind="lacking", summary=summary))
        whole = [message for turn in turns for part in turn for message in part]
        values = {"messages": whole} if "messages" in channels else whole
        return writer.record(history, "messages", self._name, self._thread_id, values, notes)

    def _parsed(self, position: int, given: object) -> list[BaseMessage]:
        """One item of the list as messages with ids. Anthropic's tool results make several of one."""
        try:
            found = _without_result_blocks(message_from(given))
        except (ValueError, KeyError, TypeError, AttributeError, NotImplementedError) as error:
            why = str(error).partition("\n")[0]
            raise UsageError(f"Item {position} of {self._name} is no message ({why:.200}): {given!r:.200}") from None
        return [each.model_copy(update={"id": each.id or str(uuid4())}) for each in found]


class MessageCalls:
    """Writes an assistant's message as a model call, and a tool's as the call that it answers."""

    def __init__(self) -> None:
        self._asked: dict[str | None, Any] = {}

    def note(self, message: BaseMessage) -> None:
        """Remember the tool calls that a message asks for, so that their results can be paired with them."""
        self._asked.update({call["id"]: call for call in getattr(message, "tool_calls", ())})

    def write(
        self,
        writer: RecordWriter,
        step: TreeStep,
        messages: Sequence[BaseMessage],
        prompt: Sequence[BaseMessage] = (),
        result: object = None,
    ) -> None:
        """Write messages as calls of a step.

        `result` is what the tool returned, where that is more than its message.
        """
        for message in messages:
            self.note(message)
            if isinstance(message, AIMessage):
                writer.model_call(step, message, prompt)
            elif isinstance(message, ToolMessage) and (call := self._asked.get(message.tool_call_id)):
                message.name = message.name or call["name"]
                writer.call(step, "tool", call["name"], call["args"], result or message, tool_call_id=call["id"])


def message_from(given: Any) -> BaseMessage:
    """A message, in any of the forms that LangChain and the providers write. No class that it names is imported."""
    if isinstance(given, BaseMessage):
        return message_chunk_to_message(given)
    if not isinstance(given, Mapping):
        return convert_to_messages([tuple(given) if isinstance(given, list) else given])[0]
    if given.get("type") == "constructor":
        kind = given["id"][-1].removesuffix("Chunk").removesuffix("Message").lower()
        given = {**given["kwargs"], "type": kind}
    if "role" not in given:
        data = given.get("data", given)
        kind = str(given["type"]).removesuffix("MessageChunk").lower()
        if kind in ("ai", "human", "system", "tool", "remove"):
            fields = {key: value for key, value in data.items() if key not in ("tool_call_chunks", "chunk_position")}
            return messages_from_dict([{"type": kind, "data": {**fields, "type": kind}}])[0]
    fields = {key: value for key, value in given.items() if value is not None}
    calls = fields.pop("tool_calls", ())
    message = convert_to_messages([{"content": "", **fields}])[0]
    return _with_calls(message, calls) if isinstance(message, AIMessage) else message


def _with_calls(message: AIMessage, calls: Iterable[Mapping[str, Any]]) -> AIMessage:
    """An answer with these tool calls, or with those of its Anthropic blocks. One that is no JSON is invalid."""
    blocks = [block for block in message.content if isinstance(block, dict) and block.get("type") == "tool_use"]
    for call in calls or blocks:
        named = call.get("function", call)
        args = next((named[key] for key in ("arguments", "args", "input") if key in named), None) or {}
        known: Any = {"name": named["name"], "id": call.get("id")}
        try:
            parsed = json.loads(args) if isinstance(args, str) else args
            message.tool_calls.append({**known, "args": dict(parsed), "type": "tool_call"})  # type: ignore[typeddict-item]
        except (ValueError, TypeError):
            message.invalid_tool_calls.append({**known, "args": args, "error": None, "type": "invalid_tool_call"})  # type: ignore[typeddict-item]
    return message


def _without_result_blocks(message: BaseMessage) -> list[BaseMessage]:
    """A message with its `tool_result` blocks as messages of their own. Anthropic puts them in a user's."""
    blocks = message.content if isinstance(message, HumanMessage) and isinstance(message.content, list) else []
    results = [block for block in blocks if isinstance(block, dict) and block.get("type") == "tool_result"]
    if not results:
        return [message]
    found: list[BaseMessage] = [
        ToolMessage(
            block.get("content", ""),
            tool_call_id=block["tool_use_id"],
            status="error" if block.get("is_error") else "success",
        )
        for block in results
    ]
    rest = [block for block in blocks if block not in results]
    return [*found, HumanMessage(rest)] if rest else found


def _turns(messages: Sequence[BaseMessage]) -> list[tuple[list[BaseMessage], list[BaseMessage]]]:
    """A conversation as turns: what was fed, and what followed. A greeting before the first input is part of that."""
    first = next((n for n, message in enumerate(messages) if isinstance(message, HumanMessage)), None)
    if first is None:
        return []
    turns: list[tuple[list[BaseMessage], list[BaseMessage]]] = [(list(messages[: first + 1]), [])]
    for message in messages[first + 1 :]:
        if isinstance(message, HumanMessage) and turns[-1][1]:
            turns.append(([], []))
        is_reply = isinstance(message, AIMessage | ToolMessage) or bool(turns[-1][1])
        turns[-1][is_reply].append(message)
    return turns
