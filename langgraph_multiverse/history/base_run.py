"""A base run as replays use it."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any

from langgraph_multiverse.errors import InterventionError, NotRecordedError
from langgraph_multiverse.history.runs import HOW_TO_RECORD, History
from langgraph_multiverse.interventions.schemas import input_types, state_types
from langgraph_multiverse.journal.message_ids import KnownIds
from langgraph_multiverse.journal.tree import RunTree, TreeCall, TreeStep, Turn
from langgraph_multiverse.records.run import Run


class BaseRun:
    """The recorded run behind a replay or a branch, with the indexes by which its calls are found."""

    def __init__(self, history: History, run: Run) -> None:
        self.history = history
        self.run = run
        self.tree: RunTree = run.tree

    def require_whole(self) -> None:
        """Raise unless all of the run was recorded, as a replay needs."""
        gaps = list(self.run.gaps)
        if self.tree.turns[0].start.answers:
            gaps.append("it begins by answering a question of a turn that was not recorded")
        if gaps:
            raise NotRecordedError(
                f"Run {self.run.thread_id!r} is incomplete, so it cannot be replayed: {gaps[0]}. {HOW_TO_RECORD} "
                "To use the turns before that one, pass mv.run a config with an earlier checkpoint_id."
            )

    @property
    def ids(self) -> KnownIds:
        """The ids that its messages had, which a replay gives them again."""
        if "ids" not in self.tree.notes:
            state_before = partial(self.history.state_before, self.run, guess=True)
            self.tree.notes["ids"] = KnownIds(self.tree, self.run.values, state_before)
        known: KnownIds = self.tree.notes["ids"]
        return known

    @cached_property
    def by_request(self) -> dict[tuple[str, str], list[TreeCall]]:
        """Its calls, in order, by name and request hash."""
        index: dict[tuple[str, str], list[TreeCall]] = {}
        for step in self.tree.steps:
            for call in step.calls:
                index.setdefault((call.entry.name, call.entry.request_hash), []).append(call)
        return index

    @cached_property
    def actions(self) -> list[TreeCall]:
        """Its calls of tools and effects, in order."""
        return [call for step in self.tree.steps for call in step.calls if call.entry.kind in ("tool", "effect")]

    @cached_property
    def store_writes(self) -> list[TreeCall]:
        """Its puts and deletes in the memory store that succeeded."""
        calls = (call for step in self.tree.steps for call in step.calls if call.entry.kind == "store")
        return [call for call in calls if call.entry.name in ("put", "delete") and not call.entry.error]

    @cached_property
    def was_awaited(self) -> bool:
        """Whether any of its turns ran on an event loop."""
        return any(turn.start.awaited for turn in self.tree.turns)

    @cached_property
    def has_recorded_store(self) -> bool:
        """Whether its operations on the memory store are on record, as they are through `mv.graph`."""
        return any(turn.start.store_recorded for turn in self.tree.turns)

    @cached_property
    def has_stateful_subgraph(self) -> bool:
        """Whether a `checkpointer=True` subgraph ran. It carries state that no checkpoint of its parent holds."""
        spaces = {step.start.ns for step in self.tree.steps if step.outer and step.start.ns != step.outer.start.ns}
        return any(ns and ":" not in ns for ns in spaces)

    @cached_property
    def visible_thread_id(self) -> str:
        """The thread id that the graph's code saw, and sees again in a replay."""
        origin = self.history.origin(self.root_thread_id)
        return origin.shown_thread_id if origin else self.root_thread_id

    @cached_property
    def root_thread_id(self) -> str:
        """The id of its own thread or, for a replay, of the real run behind it."""
        return self.history.ancestry(self.run.thread_id)[-1]

    def with_bases(self) -> list["BaseRun"]:
        """This run and, if it is a replay, the real run behind it."""
        real = self.root_thread_id
        return (
            [self]
            if real == self.run.thread_id and not self.run.base_thread_id
            else [self, BaseRun(self.history, self.history.run(real))]
        )

    def state_before(self, step: Turn | TreeStep) -> Any:
        """The state before a step, to find targets and ids in. A replay edits the state that its graph has made."""
        return self.history.state_before(self.run, step, guess=True)

    def types_at(self, step: Turn | TreeStep) -> Mapping[str, Any]:
        """By field, the type of the state before a step, or of a turn's input."""
        path = () if isinstance(step, Turn) else step.path[:-1]
        types = input_types if isinstance(step, Turn) else state_types
        return types(self.history.specs_at(path) or {}, None if path else self.history.schema)

    def snapshot_step(self, name: str) -> int:
        """The index of the step that one of its named snapshots comes before."""
        snapshot = self.history.find_snapshot(name, self.run.thread_id)
        if snapshot.thread_id != self.run.thread_id:
            raise InterventionError(f"Snapshot {name!r} is of another run. Use checkpoint_resume to go on from it.")
        return snapshot.step
