"""What every source gives: its record, in the journal's own form, as far as it has one."""

import ast
import itertools
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from langchain_core.messages import BaseMessage, SystemMessage

from langgraph_multiverse.capture.frames import new_token
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.journal.edits import edit_hash
from langgraph_multiverse.journal.entries import CallEntry, Ending, StepEnd, StepStart, TurnEnd, TurnKind, TurnStart
from langgraph_multiverse.journal.failures import describe, imported_exception
from langgraph_multiverse.journal.merkle import build_run
from langgraph_multiverse.journal.sinks import Held
from langgraph_multiverse.journal.tree import RunTree, TreeCall, TreeStep, Turn
from langgraph_multiverse.records.origin import Difference, SourceKind
from langgraph_multiverse.records.run import CallKind
from langgraph_multiverse.values.hashing import LATEST_EDITION, digest, link, request_digest

UNKNOWN_NODE = "?"
"""The node of a step whose source does not say which ran."""


@dataclass(frozen=True)
class SourceRecord:
    """A source's turns, model answers and tool results."""

    kind: SourceKind
    name: str
    """What a message calls it."""
    digest: str
    """A hash of its content, by which a source that was imported before is known."""
    base_run: BaseRun
    """The record as a run that no store need hold.

    Its thread id is the one that the import is stored under, if that is free and no other is given.
    """
    notes: Sequence[Difference] = ()
    """What is known to differ before today's graph has run."""

    @property
    def is_inferred(self) -> bool:
        """True if it holds no calls, only messages. Any of those may have been written by a node's own code."""
        return self.kind in ("messages", "checkpoints")


class Source(Protocol):
    """A record of a run, in some tool's form. Reading it makes no model or tool call."""

    def read(self, history: History) -> SourceRecord:
        """Read the record. `history` is that of the store and graph that it is imported to."""


class _ForeignRun(BaseRun):
    """A base run that no store holds, so that it has no checkpoints."""

    @property
    def visible_thread_id(self) -> str:
        return self.run.thread_id

    def with_bases(self) -> list[BaseRun]:
        return [self]

    def state_before(self, step: Turn | TreeStep) -> Any:
        return None


class RecordWriter:
    """Writes another tool's record down as journal entries in memory, turn by turn and in order."""

    def __init__(self) -> None:
        self.tree = RunTree()
        self._ids = itertools.count()
        self._hashes: list[str] = []
        self._token, self._time = b"", 0.0

    def turn(
        self,
        kind: TurnKind,
        fed: Any,
        *,
        at: float | None = None,
        answers: Mapping[str | None, Any] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        """Begin a turn. `answers` are a resume's, by interrupt id. A turn that is never ended was cut off."""
        self._token, self._time = new_token(), time.time() if at is None else at
        given = [[id, Held(answer), digest(answer), "recorded"] for id, answer in (answers or {}).items()]
        hashed = edit_hash(fed) if kind == "edit" else digest(fed)
        self._hashes += [kind, hashed, *(str(answer[2]) for answer in given)]
        kept = Held(dict(settings)) if settings else None
        self.tree.add(
            TurnStart(self._token, kind, self._time, None, hashed, Held(fed), kept, given, True, edition=LATEST_EDITION)
        )

    def end_turn(self, status: Ending = "completed", error: Sequence[Any] = ()) -> None:
        """End the turn that was begun last."""
        self.tree.add(TurnEnd(self._token, status, self._time, error=error))

    def step(
        self,
        node: str = UNKNOWN_NODE,
        *,
        superstep: int | None = None,
        indices: Sequence[int] = (),
        outer: TreeStep | None = None,
        inside: TreeCall | None = None,
        invocation: int = 0,
    ) -> TreeStep:
        """Begin a step.

        `outer` is the one whose subgraph it belongs to, and `inside` the tool call that invoked that.
        """
        id = next(self._ids)
        scope = "" if outer is None else f"{inside.label}/{invocation}" if inside else str(invocation)
        layer, enclosing = id if superstep is None else superstep, outer.start.id if outer else None
        self.tree.add(StepStart(self._token, id, node, layer, self._time, indices, "", enclosing, scope))
        return self.tree.step_of(self._token, id)

    def end_step(
        self, step: TreeStep, update: object, *, error: Sequence[Any] = (), questions: Mapping[str, Any] | None = None
    ) -> None:
        """End a step: as interrupted if it has `questions`, by interrupt id, or as failed if it has an `error`."""
        asked = [[id, Held(question), digest(question)] for id, question in (questions or {}).items()]
        status: Ending = "interrupted" if asked else "failed" if error else "completed"
        self._hashes.append(hashed := digest(update))
        self.tree.add(StepEnd(step.start.turn, step.start.id, 0.0, hashed, Held(update), status, error, asked))

    def model_call(
        self,
        step: TreeStep,
        reply: BaseMessage | Sequence[BaseMessage],
        sent: Sequence[BaseMessage] = (),
        tools: Sequence[object] | None = None,
        **fields: Any,
    ) -> TreeCall:
        """Write a model's call. `sent` is what the source has of its request: all, the system prompt, or nothing."""
        system = list(itertools.takewhile(lambda message: isinstance(message, SystemMessage), sent))
        request = [Held({"tools": tools}), Held(system) if system else None, Held(list(sent[len(system) :])), 0]
        return self._call(step, "model", "", request, "", reply, **fields)

    def call(
        self, step: TreeStep, kind: CallKind, name: str, arguments: object, result: object, **fields: Any
    ) -> TreeCall:
        """Write any other call. `fields` are a `CallEntry`'s."""
        return self._call(step, kind, name, [Held(arguments)], request_digest(arguments), result, **fields)

    def _call(
        self,
        step: TreeStep,
        kind: CallKind,
        name: str,
        request: Sequence[Any],
        request_hash: str,
        result: object,
        **fields: Any,
    ) -> TreeCall:
        id = next(self._ids)
        self._hashes.append(hashed := digest(result))
        place = step.start.turn, id, step.start.id
        self.tree.add(
            CallEntry(
                *place, kind, name, self._time, 0.0, request_hash, hashed, request, Held(result), nth=id, **fields
            )
        )
        return step.calls[-1]

    def record(
        self,
        history: History,
        kind: SourceKind,
        name: str,
        thread_id: str | None,
        values: object,
        notes: Sequence[Difference] = (),
    ) -> SourceRecord:
        """All that was written, as a record. `values` is as much of the final state as the source has."""
        hashed = link(*self._hashes, *(note.detail for note in notes))
        run = build_run(self.tree, thread_id or f"{kind}-{hashed[:10]}", lambda: values)
        return SourceRecord(kind, name, hashed, _ForeignRun(history, run), notes)


def described_error(text: str) -> list[Any]:
    """An exception's `repr`, which is all that other tools keep of it, in the form of `failures.describe`.

    Only Python's own exceptions are built, and only from literals.
    """
    name, _, rest = text.partition("(")
    if not name.isidentifier():
        return ["Exception", text, f"Exception({text!r})", [], {}]
    message = rest.removesuffix(")")
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        arguments = ast.literal_eval(f"[{message}]")
        if kind := imported_exception(f"builtins:{name}"):
            return describe(kind(*arguments))
        message = str(Exception(*arguments))
    modules = ("builtins", "langchain_core.tools.base", "langchain_core.exceptions", "langgraph.errors")
    return [name, message, text, [f"{module}:{name}" for module in modules], {}]
