"""A base run as replays use it."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from langgraph_multiverse.errors import InterventionError, NotRecordedError
from langgraph_multiverse.history.runs import HOW_TO_RECORD, History
from langgraph_multiverse.interventions.schemas import input_types, state_types
from langgraph_multiverse.journal.message_ids import KnownIds
from langgraph_multiverse.journal.tree import Feed, Tape, TapeCall, TapeStep
from langgraph_multiverse.records.run import Run


class Source:
    def __init__(self, history: History, run: Run, schema: Any = None) -> None:
        self.history = history
        self.run = run
        self.tape: Tape = run.tape
        self.schema = schema

    def require_whole(self) -> None:
        gaps = list(self.run.gaps)
        if self.tape.feeds[0].start.answers:
            gaps.append("it begins by answering a question of a turn that was not recorded")
        if gaps:
            raise NotRecordedError(
                f"Run {self.run.thread_id!r} is incomplete, so it cannot be replayed: {gaps[0]}. {HOW_TO_RECORD} "
                "To use the turns before that one, pass mv.run a config with an earlier checkpoint_id."
            )

    @property
    def ids(self) -> KnownIds:
        if "ids" not in self.tape.notes:
            self.tape.notes["ids"] = KnownIds(self.tape, self.run.values, partial(self.history.state_before, self.run))
        known: KnownIds = self.tape.notes["ids"]
        return known

    @cached_property
    def by_request(self) -> dict[tuple[str, str], list[TapeCall]]:
        index: dict[tuple[str, str], list[TapeCall]] = {}
        for step in self.tape.steps:
            for call in step.calls:
                index.setdefault((call.entry.name, call.entry.request_hash), []).append(call)
        return index

    @cached_property
    def actions(self) -> list[TapeCall]:
        return [call for step in self.tape.steps for call in step.calls if call.entry.kind in ("tool", "effect")]

    @cached_property
    def store_writes(self) -> list[TapeCall]:
        calls = (call for step in self.tape.steps for call in step.calls if call.entry.kind == "store")
        return [call for call in calls if call.entry.name in ("put", "delete") and not call.entry.error]

    @cached_property
    def was_awaited(self) -> bool:
        return any(feed.start.awaited for feed in self.tape.feeds)

    @cached_property
    def has_stateful_subgraph(self) -> bool:
        """A `checkpointer=True` subgraph carries state that no checkpoint of its parent holds."""
        spaces = {step.start.ns for step in self.tape.steps if step.outer and step.start.ns != step.outer.start.ns}
        return any(ns and ":" not in ns for ns in spaces)

    @cached_property
    def visible_thread_id(self) -> str:
        """The thread id that the graph's code saw, and sees again in a replay."""
        return self.history.ancestry(self.run.thread_id)[-1]

    def with_bases(self) -> list["Source"]:
        """This run and, if it is a replay, the real run behind it."""
        real = self.visible_thread_id
        return (
            [self]
            if real == self.run.thread_id and not self.run.base_thread_id
            else [self, Source(self.history, self.history.run(real))]
        )

    def state_before(self, step: Feed | TapeStep) -> Any:
        return self.history.state_before(self.run, step)

    def types_at(self, step: Feed | TapeStep) -> Mapping[str, Any]:
        path = () if isinstance(step, Feed) else step.path[:-1]
        types = input_types if isinstance(step, Feed) else state_types
        return types(self.history.specs_at(path) or {}, None if path else self.schema)

    def snapshot_step(self, name: str) -> int:
        snapshot = self.history.find_snapshot(name, self.run.thread_id)
        if snapshot.thread_id != self.run.thread_id:
            raise InterventionError(f"Snapshot {name!r} is of another run. Use checkpoint_resume to go on from it.")
        return snapshot.step
