"""A run's entries as a tree of turns, steps and calls, with the addresses by which runs are compared.

An address is `turn.part/layer:node[indices]`, then `#attempt` after a failure, then `/scope/layer:node...` for
each subgraph. It holds nothing random, and no superstep number: time travel and crashes shift those.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from langgraph_multiverse.compat.graphs import ERROR_HANDLER, START
from langgraph_multiverse.journal.entries import (
    CallEntry,
    Draw,
    Ending,
    Entry,
    StepEnd,
    StepStart,
    TurnEnd,
    TurnStart,
    call_label,
)

Checkpoints = dict[Any, tuple[str, str, str]]
"""By id, and by namespace and superstep: a checkpoint's thread, id and namespace."""


class TreeCall:
    """A call's entry, with the step that made it and what ran inside it."""

    __slots__ = ("entry", "label", "step")

    def __init__(self, entry: CallEntry, step: "TreeStep") -> None:
        self.entry = entry
        self.step = step
        self.label = call_label(entry.name, entry.request_hash, entry.nth)

    def holds(self, scope_or_label: str) -> bool:
        """Whether a subgraph's scope, or a call's label, is one of this call's own."""
        return scope_or_label.partition("/")[0] == self.label

    @property
    def has_subgraph(self) -> bool:
        """Whether a graph ran inside it, as in a tool that is a sub-agent."""
        return any(map(self.holds, self.step.scopes)) or any(call.has_subgraph for call in self.inner_calls)

    def namespaces(self) -> Iterator[str]:
        """The checkpoint namespaces of the subgraphs that it invoked in its own step's task."""
        for label, scope in self.step.scopes.items():
            if self.holds(label) and (first := next(scope.walk(), None)) and not first.is_task:
                yield first.start.ns
        for call in self.inner_calls:
            yield from call.namespaces()

    @property
    def inner_calls(self) -> list["TreeCall"]:
        """The calls that its own code made."""
        return [call for call in self.step.calls if call.entry.inside == self.label]

    def nested_calls(self) -> Iterator["TreeCall"]:
        """Every call made while this one ran, at any depth."""
        for call in self.inner_calls:
            yield call
            yield from call.nested_calls()
        for step in self.nested_steps():
            yield from step.calls

    def nested_steps(self) -> Iterator["TreeStep"]:
        """The steps of the subgraphs that it invoked, at any depth."""
        for label, scope in self.step.scopes.items():
            if self.holds(label):
                yield from scope.walk()


class TreeStep:
    """A step's entries, with its calls, its subgraphs and its address in the run."""

    __slots__ = (
        "address",
        "calls",
        "draws",
        "end",
        "index",
        "leftovers",
        "outer",
        "patch",
        "path",
        "scope",
        "scopes",
        "start",
        "turn",
    )

    def __init__(self, start: StepStart, address: str, scope: "Scope", outer: "TreeStep | None", turn: "Turn") -> None:
        self.start = start
        self.end: StepEnd | None = None
        self.address = address
        self.scope = scope
        self.outer = outer
        self.turn = turn
        self.path: tuple[str, ...] = (*outer.path, start.node) if outer else (start.node,)
        self.calls: list[TreeCall] = []
        self.draws: list[Draw] = []
        self.scopes: dict[str, Scope] = {}
        self.leftovers: list[TreeStep] = []
        """Earlier executions that a crash cut off, or whose writes it lost."""
        self.patch: dict[str, Any] | None = None
        """While it runs in a replay: the state fields that an intervention set before it."""
        self.index = -1
        """Its place among the run's steps. LangGraph's own `__start__` node has that of the turn's input."""

    @property
    def status(self) -> Ending:
        """How it ended. One with no end on record was stopped."""
        return self.end.status if self.end else "stopped"

    @property
    def is_task(self) -> bool:
        """Whether it is a `@task`, which runs in the superstep of the step that called it."""
        if self.outer is None or not self.start.indices:
            return False
        return (self.start.ns, self.start.superstep) == (self.outer.start.ns, self.outer.start.superstep)

    @property
    def is_shown(self) -> bool:
        """Whether it is among the run's steps. LangGraph's `__start__` node is only if it made calls in a subgraph."""
        return self.start.node != START or (self.outer is not None and bool(self.calls))

    def walk(self) -> Iterator["TreeStep"]:
        """This step, and then those of its subgraphs."""
        yield self
        for label in sorted(self.scopes, key=lambda label: self.scopes[label].first_id):
            yield from self.scopes[label].walk()


class Scope:
    """One invocation of a graph: layers of parallel tasks, each with its attempts."""

    def __init__(self, address: str, first_id: int = 0) -> None:
        self.address = address
        self.first_id = first_id
        self.layers: dict[int, dict[tuple[tuple[int, ...], str], list[TreeStep]]] = {}
        self._numbers: dict[int, int] = {}

    def slot(self, superstep: int, node: str, indices: Sequence[int]) -> tuple[str, list[TreeStep]]:
        """The address of a task's first attempt, and its attempts so far."""
        # `__start__` is seen only where it has a router, so it takes no number from the others.
        number = 0 if node == START else self._numbers.setdefault(superstep, len(self._numbers) + 1)
        suffix = f"[{','.join(map(str, indices))}]" if indices else ""
        attempts = self.layers.setdefault(number, {}).setdefault((tuple(indices), node), [])
        return f"{self.address}/{number}:{node}{suffix}", attempts

    def number_of(self, superstep: int) -> int:
        """The number that a superstep's layer has, or will get."""
        return self._numbers.get(superstep, len(self._numbers) + 1)

    def ordered_layers(self) -> Iterator[list[list[TreeStep]]]:
        """Each layer's tasks, each as its attempts, in an order that does not depend on timing."""
        for number in sorted(self.layers):
            layer = self.layers[number]
            if tasks := [layer[task] for task in sorted(layer, key=_handlers_last) if layer[task]]:
                yield tasks

    def walk(self) -> Iterator[TreeStep]:
        """Every step in it and in its subgraphs, in the run's order."""
        for layer in self.ordered_layers():
            for attempts in layer:
                for step in attempts:
                    yield from step.walk()

    @property
    def depth(self) -> int:
        """How many supersteps it has run."""
        return len(self._numbers)


class Turn:
    """An input, a resume or an edit, and all that ran until the next. Going on with `None` begins no new turn.

    `number` counts the inputs, and `part` the resumes and edits since the last input.
    """

    def __init__(self, start: TurnStart, previous: "Turn | None", position: int, offset: int) -> None:
        self.start = start
        self.previous = previous
        self.position = position
        self.offset = offset
        """How many entries come before it."""
        fresh = previous is None or start.kind == "input"
        self.number: int = (previous.number + fresh) if previous else 0
        self.part: int = 0 if fresh or previous is None else previous.part + 1
        self.root = Scope(f"{self.number}.{self.part}")
        self.starts = [start]
        self.ends: dict[bytes, TurnEnd] = {}
        self.index = -1

    @property
    def end(self) -> TurnEnd | None:
        """The end of its last invocation, if that is on record."""
        return self.ends.get(self.starts[-1].turn)

    @property
    def status(self) -> Ending:
        """How it ended. An edit leaves the run as the turn before it did."""
        if self.start.kind == "edit" and len(self.starts) == 1:
            return self.previous.status if self.previous else "completed"
        return self.end.status if self.end else "stopped"

    def open_questions(self) -> dict[str, tuple[TreeStep, Sequence[object]]]:
        """By interrupt id, the questions that waited when this turn ended, each with the step that asked."""
        if self.start.kind == "edit" and len(self.starts) == 1:
            return self.previous.open_questions() if self.previous else {}
        asked: dict[str, tuple[TreeStep, Sequence[object]]] = {}
        for layer in list(self.root.ordered_layers())[-1:]:
            for step in (
                step for attempts in layer if attempts[-1].status == "interrupted" for step in attempts[-1].walk()
            ):
                asked.update({question[0]: (step, question) for question in (step.end.questions if step.end else ())})
        return asked


class RunTree:
    """A run's journal entries as a tree: turns hold steps, which hold calls and subgraphs.

    It grows an entry at a time, so a replay keeps one of its own as it runs. Each step gets its address as it starts,
    and the step at the same address in the base run is its counterpart. Indices come only once the tree is whole, from
    `steps`, since parallel steps start in any order. A step that runs again after a crash takes the place of the one
    that was lost, and keeps that among its `leftovers`.
    """

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self.entries: list[Entry] = []
        self.turns: list[Turn] = []
        self.gaps: list[str] = []
        self.checkpoints: Checkpoints | None = None
        self.by_address: dict[str, TreeStep] = {}
        self.by_index: dict[int, TreeStep] = {}
        self.turn_by_address: dict[str, Turn] = {}
        """Filled when the steps are numbered."""
        self.notes: dict[str, Any] = {}
        """What readers of a whole tree have worked out about it, for the next reader."""
        self._turns: dict[bytes, Turn] = {}
        self._steps: dict[tuple[bytes, int], TreeStep] = {}
        for entry in entries:
            self.add(entry)

    def step_of(self, turn: bytes, id: int) -> TreeStep:
        """The step that has this id within the turn of this token."""
        return self._steps[turn, id]

    def retime(self, start: StepStart, time: float) -> StepStart:
        """Give another time to the step that was added last."""
        self.entries[-1] = self._steps[start.turn, start.id].start = start = start._replace(time=time)
        return start

    def add(self, entry: Entry) -> None:
        """Add the next entry. One whose turn or step is not in the tree is only listed in `entries`."""
        self.entries.append(entry)
        if type(entry) is TurnStart:
            self._add_turn(entry)
        elif (turn := self._turns.get(entry.turn)) is None:
            return
        elif type(entry) is StepStart:
            self._add_step(entry, turn)
        elif type(entry) is TurnEnd:
            turn.ends[entry.turn] = entry
            self.gaps.extend(entry.gaps)
        elif type(entry) is StepEnd:
            if step := self._steps.get((entry.turn, entry.id)):
                step.end = entry
        elif step := self._steps.get((entry.turn, entry.step)):  # type: ignore[union-attr]
            if type(entry) is Draw:
                step.draws.append(entry)
            elif type(entry) is CallEntry:
                step.calls.append(TreeCall(entry, step))
                if len(step.calls) > 1 and step.calls[-2].entry.id > entry.id:
                    step.calls.sort(key=lambda call: call.entry.id)

    def _add_turn(self, start: TurnStart) -> None:
        if start.kind == "continue" and self.turns:
            self.turns[-1].starts.append(start)
        else:
            previous = self.turns[-1] if self.turns else None
            self.turns.append(Turn(start, previous, len(self.turns), len(self.entries) - 1))
        self._turns[start.turn] = self.turns[-1]

    def scope_in(self, outer: TreeStep | None, label: str, first_id: int = 0) -> Scope:
        """The scope of a subgraph that a step invokes, made if need be. With no step, that of the last turn."""
        if outer is None:
            return self.turns[-1].root
        return outer.scopes.get(label) or outer.scopes.setdefault(label, Scope(f"{outer.address}/{label}", first_id))

    def _add_step(self, start: StepStart, turn: Turn) -> None:
        outer = None if start.enclosing is None else self._steps.get((start.turn, start.enclosing))
        if start.enclosing is not None and outer is None:
            return
        scope = self.scope_in(outer, start.scope, start.id) if outer else turn.root
        first, attempts = scope.slot(start.superstep, start.node, start.indices)
        lost = attempts.pop() if _was_lost(attempts, start.turn) else None
        step = TreeStep(start, attempt_address(first, len(attempts)), scope, outer, turn)
        if lost:
            step.leftovers, step.scopes = [*lost.leftovers, lost], lost.scopes
        attempts.append(step)
        self._steps[start.turn, start.id] = step

    @cached_property
    def steps(self) -> list[TreeStep]:
        """All steps in the run's order. Reading it numbers them, so it is only for a tree that is whole."""
        steps, index = [], 0
        for turn in self.turns:
            turn.index = index
            index += 1
            for step in turn.root.walk():
                step.index = index if step.is_shown else (step.outer or turn).index
                index += step.is_shown
                steps.append(step)
        self.by_address = {step.address: step for step in steps}
        self.by_index = {step.index: step for step in steps if step.is_shown}
        self.turn_by_address = {turn.root.address: turn for turn in self.turns}
        return steps

    @property
    def length(self) -> int:
        """How many steps the run has."""
        return len(self.by_index) + len(self.turns)

    def turn_at(self, index: int) -> Turn:
        """The turn to which the step with this index belongs."""
        return self.turns[bisect_right(self.turns, index, key=lambda turn: turn.index) - 1]


def _handlers_last(task: tuple[tuple[int, ...], str]) -> tuple[object, ...]:
    """The order of a layer's tasks. A node's error handler runs in the same superstep, and comes after it."""
    return task[1].startswith(ERROR_HANDLER), task


def attempt_address(first: str, earlier_attempts: int) -> str:
    """The address of a task's attempt, from that of its first."""
    return f"{first}#{earlier_attempts}" if earlier_attempts else first


def _was_lost(attempts: list[TreeStep], turn: bytes) -> bool:
    """Whether a task runs again because an earlier invocation's attempt was lost, and not as a retry."""
    return bool(attempts) and attempts[-1].start.turn != turn and attempts[-1].status in ("completed", "stopped")
