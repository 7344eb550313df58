"""LangSmith's runs, called spans here, in the forms that its API, its clients and its exports give them."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from langchain_core.documents import Document
from langgraph.types import Command, Send

from langgraph_multiverse.importing.messages import message_from

EDIT = "LangGraphUpdateState"
"""The name under which `update_state` is traced."""
_MESSAGE_TYPES = ("human", "ai", "system", "tool", "remove", "AIMessageChunk")


@dataclass
class Span:
    """One traced invocation of a graph, a node, a model or a tool."""

    row: dict[str, Any]
    """Its fields, as LangSmith gives them."""
    children: list["Span"] = field(default_factory=list)

    @property
    def id(self) -> str:
        return str(self.row["id"])

    @property
    def name(self) -> str:
        return str(self.row.get("name", ""))

    @property
    def kind(self) -> str:
        """Its run type, such as `chain`, `llm` or `tool`."""
        return str(self.row.get("run_type", "")).lower()

    @property
    def extra(self) -> dict[str, Any]:
        return self.row.get("extra") or {}

    @property
    def metadata(self) -> dict[str, Any]:
        return self.extra.get("metadata") or self.row.get("metadata") or self.row.get("custom_metadata") or {}

    @property
    def inputs(self) -> dict[str, Any]:
        return self.row.get("inputs") or {}

    @property
    def outputs(self) -> dict[str, Any]:
        return self.row.get("outputs") or {}

    @property
    def error(self) -> str:
        """The exception's `repr`, without its traceback."""
        return str(self.row.get("error") or "").partition("Traceback (most recent call last)")[0].strip()

    @property
    def has_ended(self) -> bool:
        return bool(self.row.get("end_time") or self.outputs or self.error)

    @property
    def time(self) -> float:
        """When it began, in seconds since the epoch."""
        given = self.row.get("start_time") or 0.0
        if isinstance(given, int | float):
            return given / 1000  # The JavaScript client counts milliseconds.
        moment = datetime.fromisoformat(str(given))
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()

    @property
    def thread_id(self) -> str | None:
        """Its thread's id, under any of the names by which LangSmith groups traces."""
        names = ("thread_id", "session_id", "conversation_id")
        found = next((self.metadata[name] for name in names if name in self.metadata), self.row.get("thread_id"))
        return None if found in (None, "") else str(found)

    @property
    def task(self) -> str | None:
        """The checkpoint namespace of its task, which is the same for a node's span and all that it calls itself."""
        return self.metadata.get("langgraph_checkpoint_ns")

    @property
    def questions(self) -> dict[str, Any]:
        """By interrupt id, what it was interrupted to ask. One that is not a literal is None."""
        if not self.error.startswith("GraphInterrupt("):
            return {}
        try:
            calls = [node for node in ast.walk(ast.parse(self.error)) if isinstance(node, ast.Call)]
        except (SyntaxError, ValueError, RecursionError):
            return {self.id: None}
        given = ({word.arg: _literal(word.value) for word in call.keywords} for call in calls)
        return {each["id"]: each["value"] for each in given if each.keys() >= {"id", "value"}}


def _literal(node: ast.expr) -> Any:
    """The value of a Python literal, or None for any other expression."""
    with suppress(ValueError, TypeError):
        return ast.literal_eval(node)
    return None


def is_span(row: object) -> bool:
    """Whether an item of a file looks like one of LangSmith's runs."""
    return isinstance(row, Mapping) and any(key in row for key in ("run_type", "trace_id", "dotted_order"))


def invocations(rows: Iterable[Mapping[str, Any]]) -> list[Span]:
    """The outermost invocations of graphs, oldest first. A run's start and its end may be two rows."""
    spans: dict[str, Span] = {}
    for row in _flattened(rows):
        id = str(row.get("id") or row.get("run_id"))
        spans.setdefault(id, Span({"id": id})).row.update((k, v) for k, v in row.items() if v not in (None, "", {}))
    roots: list[Span] = []
    for span in sorted(spans.values(), key=lambda span: span.time):
        parent = span.row.get("parent_run_id") or [None, *span.row.get("parent_run_ids", ())][-1]
        (spans[str(parent)].children if str(parent) in spans else roots).append(span)
    return sorted(_graphs(roots), key=lambda span: span.time)


def threads(rows: Iterable[Mapping[str, Any]]) -> dict[str, list[Span]]:
    """The invocations by thread id. One that has none is a thread of its own, under its trace's id."""
    found = defaultdict(list)
    for span in invocations(rows):
        found[span.thread_id or span.id].append(span)
    return dict(found)


def _flattened(rows: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """The rows, each followed by the rows that it holds as `child_runs`."""
    for row in rows:
        yield row
        yield from _flattened({"parent_run_id": row.get("id"), **child} for child in row.get("child_runs") or ())


def _graphs(spans: Iterable[Span]) -> Iterator[Span]:
    """The outermost of these spans, or of those inside them, that are a graph's. It may run in a traced function."""
    for span in (span for span in spans if span.task is None):
        if span.name == EDIT or any(child.task for child in span.children):
            yield span
        else:
            yield from _graphs(span.children)


def revived(value: object) -> Any:
    """JSON with its messages, documents and commands as objects again. No other class is built."""
    if isinstance(value, list):
        return [revived(item) for item in value]
    if not isinstance(value, dict):
        return value
    kind = value.get("type")
    is_dumped = kind == "constructor" and "messages" in value.get("id", ())
    if is_dumped or (kind in _MESSAGE_TYPES and "content" in value):
        with suppress(ValueError, KeyError, TypeError):
            return message_from(value)
    if kind == "Document" and "page_content" in value:
        return Document(value["page_content"], metadata=value.get("metadata", {}), id=value.get("id"))
    if value.keys() == {"graph", "update", "resume", "goto"}:
        goto = [_send(each) for each in value["goto"]] if isinstance(value["goto"], list) else _send(value["goto"])
        return Command(graph=value["graph"], update=revived(value["update"]), resume=value["resume"], goto=goto or ())
    return {key: revived(item) for key, item in value.items()}


def _send(target: object) -> Any:
    """One target of a command's `goto`: a `Send` again, or a node's name."""
    return Send(target["node"], revived(target.get("arg"))) if isinstance(target, dict) else target
