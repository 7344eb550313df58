"""The LangSmith traces of one thread as a source: one for each time that the graph was invoked."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage
from langgraph.types import Command

from langgraph_multiverse.capture.live import settings_of
from langgraph_multiverse.compat.graphs import is_interrupt_id, task_indices
from langgraph_multiverse.errors import MultiverseError, NotRecordedError, UsageError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.importing.source import RecordWriter, Source, SourceRecord, described_error
from langgraph_multiverse.importing.spans import EDIT, Span, revived
from langgraph_multiverse.journal.message_ids import messages_in
from langgraph_multiverse.journal.sinks import Held
from langgraph_multiverse.journal.tree import TreeCall, TreeStep
from langgraph_multiverse.records.origin import Difference
from langgraph_multiverse.values.hashing import as_message, digest

_UNKNOWN_UPDATE = {"$plain": None}
"""What the journal has for an update that could not be kept, and that a replay therefore never serves."""
_TRACERS_OWN = ("LANGSMITH_", "LANGCHAIN_", "ls_", "lc_", "revision_id", "langgraph_")
"""How the keys of metadata begin that the tracer added, and that were no part of the caller's config."""


class Traces(Source):
    """One thread's traces. `invocations` are the graph's spans, oldest first."""

    def __init__(self, thread_id: str, invocations: Sequence[Span]) -> None:
        self._thread_id, self._invocations = thread_id, invocations
        self._name = f"the trace of {thread_id!r}"

    def read(self, history: History) -> SourceRecord:
        reader = _TraceReader(self._name, history)
        try:
            for span, following in zip(self._invocations, [*self._invocations[1:], None], strict=True):
                reader.write_turn(span, following)
        except MultiverseError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise UsageError(f"Cannot read {self._name} ({error!r:.200}). Export it again, with all fields.") from error
        if history.graph is not None and history.graph.cache is not None:
            summary = "A trace does not show what the node cache answered."
            reader.notes.append(Difference(kind="lacking", summary=summary))
        values = _unwrapped(self._invocations[-1].outputs, "output")
        known = {k: v for k, v in values.items() if not k.startswith("__")} if isinstance(values, dict) else values
        return reader.writer.record(history, "langsmith", self._name, self._thread_id, known, reader.notes)


class _TraceReader:
    """Writes spans down as turns, steps and calls."""

    def __init__(self, name: str, history: History) -> None:
        self.writer = RecordWriter()
        self.notes: list[Difference] = []
        self._name, self._channels = name, history.specs_at(()) or {}
        self._has_typed_state = dataclasses.is_dataclass(history.schema) or hasattr(history.schema, "model_fields")
        self._arguments: dict[str | None, Any] = {}
        self._invocations: dict[tuple[TreeStep, str], int] = {}

    def write_turn(self, span: Span, following: Span | None) -> None:
        """Write one invocation. The `following` one shows whether it had paused at a breakpoint."""
        writer, fed = self.writer, self._fed(span)
        extras = {key: value for key, value in span.metadata.items() if not key.startswith(_TRACERS_OWN)}
        turn: dict[str, Any] = {"at": span.time, "settings": settings_of({"configurable": extras})}
        if not writer.tree.turns and (fed is None or (isinstance(fed, Command) and fed.resume is not None)):
            raise self._lacks("the turn that its first invocation goes on from", "Import all traces of its thread.")
        if isinstance(fed, Command):
            by_id = isinstance(fed.resume, dict) and all(map(is_interrupt_id, fed.resume))
            answers: Any = fed.resume if by_id or fed.resume is None else {None: fed.resume}
            writer.turn("resume", dataclasses.replace(fed, resume=None), answers=answers, **turn)
        else:
            fed = fed if writer.tree.turns else self._with_history(fed, span)
            writer.turn("continue" if fed is None else "input", fed, **turn)
        if isinstance(fed, dict) and self._has_typed_state and len(writer.tree.turns) == 1:
            summary = "A trace keeps no Python types, so the input is fed as a mapping of the fields that it shows."
            self.notes.append(Difference(kind="lacking", summary=summary, steps=(0,)))
        self._write_children(span, None, None)
        if span.error:
            writer.end_turn("failed", described_error(span.error))
        elif span.has_ended:
            goes_on = following is not None and following.inputs == {"input": None}
            is_paused = goes_on or any(child.error.startswith("GraphInterrupt") for child in span.children)
            writer.end_turn("interrupted" if is_paused else "completed")

    def _fed(self, span: Span) -> Any:
        """What an invocation was fed, as far as JSON has kept it."""
        if span.name == EDIT:
            raise self._lacks("the node as which update_state was called", "Import the thread's checkpoints instead.")
        if not span.inputs and not any(child.inputs for child in span.children):
            raise self._lacks("its input, which was masked or not exported", "Import its checkpoints or messages.")
        fed = revived(span.inputs) if "input" in self._channels else _unwrapped(span.inputs, "input")
        if isinstance(fed, dict) and fed.keys() == {"input"} and isinstance(fed["input"], Command | None):
            return fed["input"]
        if isinstance(fed, dict) and "messages" in fed:
            return {**fed, "messages": _with_tuples(fed["messages"])}
        return _with_tuples(fed) if "__root__" in self._channels else fed

    def _with_history(self, fed: Any, span: Span) -> Any:
        """The first input, with the messages of any earlier turns that are not among the traces.

        A thread's later trace shows the earlier turns only as the messages that its first node was given.
        """
        first = min(span.children, key=lambda child: (child.name == "__start__", child.time), default=span)
        seen = list(messages_in(revived(first.inputs.get("messages"))))
        given = fed.get("messages", []) if isinstance(fed, dict) else seen
        if len(seen) <= (len(given) if isinstance(given, list) else 1):
            return fed
        summary = "Earlier turns are not in the trace. Their messages are part of its input, and other state is lost."
        self.notes.append(Difference(kind="lacking", summary=summary, steps=(0,)))
        return {**fed, "messages": seen}

    def _write_children(self, parent: Span, step: TreeStep | None, inside: TreeCall | None) -> None:
        """Write the steps and calls under a span. `step` and `inside` are the step and the call that it is within."""
        for span in parent.children:
            if span.kind == "chain" and span.task and span.task != parent.task:
                self._write_step(span, parent, step, inside)
            elif step and span.kind in ("llm", "tool", "retriever"):
                if span.has_ended:
                    self._write_children(span, step, self._write_call(span, step, inside))
            else:
                self._write_children(span, step, inside)

    def _write_step(self, span: Span, graph: Span, outer: TreeStep | None, inside: TreeCall | None) -> None:
        """Write a node's span as a step. `graph` is the span of the graph or subgraph that ran it."""
        metadata, number = span.metadata, 0
        if outer:
            number = self._invocations.setdefault((outer, graph.id), len(self._invocations))
        step = self.writer.step(
            metadata["langgraph_node"],
            superstep=metadata["langgraph_step"],
            indices=task_indices(metadata.get("langgraph_path", ())),
            outer=outer,
            inside=inside,
            invocation=number,
        )
        self._write_children(span, step, None)
        if span.has_ended:
            update = _unwrapped(span.outputs, "output") if span.outputs else _UNKNOWN_UPDATE
            self.writer.end_step(step, update, error=_failure(span), questions=span.questions)

    def _write_call(self, span: Span, step: TreeStep, inside: TreeCall | None) -> TreeCall:
        """Write the span of a model, a retriever or a tool as a call."""
        fields: dict[str, Any] = {"inside": inside.label if inside else "", "error": _failure(span)}
        if not span.outputs and not span.error:
            raise self._lacks(f"the output of {span.name}, which was masked", "Import its checkpoints or messages.")
        if span.kind == "llm":
            return self._write_model_call(span, step, fields)
        if span.kind == "retriever":
            documents = revived(span.outputs.get("documents"))
            return self.writer.call(step, "retriever", span.name, span.inputs, documents, **fields)
        result = _unwrapped(span.outputs, "output") if span.outputs else None
        own = [message.tool_call_id for message in messages_in(result) if isinstance(message, ToolMessage)]
        id = span.extra.get("tool_call_id") or (own[-1] if own else None)
        if asked := [[id, Held(question), digest(question)] for id, question in span.questions.items()]:
            fields["extra"] = {"questions": asked}
        # Older clients trace the arguments as their `str`.
        arguments = self._arguments.get(id, span.inputs) if span.inputs.keys() == {"input"} else span.inputs
        return self.writer.call(step, "tool", span.name, arguments, result, tool_call_id=id, **fields)

    def _write_model_call(self, span: Span, step: TreeStep, fields: dict[str, Any]) -> TreeCall:
        sent = list(messages_in(revived(span.inputs.get("messages"))))
        choices = (span.outputs.get("generations") or [[]])[0]
        replies = [revived(choice.get("message")) or AIMessage(choice["text"]) for choice in choices]
        if not all(isinstance(reply, BaseMessage) for reply in replies) or not (
            replies or span.error or fields["inside"]
        ):
            raise self._lacks(f"a LangChain message as the answer of {span.name}", "Import its messages instead.")
        self._arguments.update((call["id"], call["args"]) for reply in replies for call in reply.tool_calls)
        tools = span.extra.get("invocation_params", {}).get("tools")
        return self.writer.model_call(step, replies[0] if len(replies) == 1 else replies, sent, tools, **fields)

    def _lacks(self, what: str, way_out: str) -> NotRecordedError:
        """The error for a trace that does not hold what an import needs."""
        return NotRecordedError(f"{self._name.replace('the', 'The', 1)} cannot be imported: it lacks {what}. {way_out}")


def _failure(span: Span) -> list[Any]:
    """A span's error in the journal's form. An interrupt or a command for the parent graph is none."""
    is_signal = span.error.startswith(("GraphInterrupt(", "ParentCommand("))
    return described_error(span.error) if span.error and not is_signal else []


def _unwrapped(data: dict[str, Any], key: str) -> Any:
    """A span's inputs or outputs as the graph had them. The tracer puts whatever is not a mapping under one key."""
    return revived(data[key] if data.keys() == {key} else data)


def _with_tuples(messages: object) -> Any:
    """Messages with each `("user", "hi")` a tuple again, of which JSON has made a list."""
    if not isinstance(messages, list):
        return messages
    return tuple(messages) if as_message(messages) else [_with_tuples(each) for each in messages]
