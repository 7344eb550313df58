"""One invocation of a replay's graph: what it is fed, and what is known of it while it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph_multiverse.compat.loops import Loop
from langgraph_multiverse.journal.tree import Turn
from langgraph_multiverse.records.run import Source


class EditTurn(NamedTuple):
    """An `update_state`, in the form that `journal.edits` reads and makes."""

    edit: dict[str, Any]


@dataclass(frozen=True)
class TurnInput:
    """What a turn source says next."""

    value: Any
    """The graph's input, a `Command`, an `EditTurn`, or None to go on."""
    settings: Mapping[str, Any] | None = None
    """The config to give it, as `TurnStart.settings` holds it."""
    recorded: Turn | None = None
    """The base run's turn that it repeats."""
    position: int = 0
    """Which of that turn's invocations it is."""
    is_last: bool = False
    """If it completes, no other follows."""
    last_superstep: int | None = None
    """For a start in mid-turn: where the turn's recursion limit runs out."""
    answer_sources: Mapping[str | None, Source] | None = None
    """For a resume: where each answer came from, by interrupt id."""
    config: Mapping[str, Any] = field(default_factory=dict)
    """The caller's own config, for a turn that a caller gave."""


@dataclass
class Invocation:
    """A `TurnInput` under way."""

    input: TurnInput
    in_memory: bool = False
    """Its checkpoints are a rollout's, which nothing reads once that has ended."""
    top: Loop | None = None
    """The top-level graph, once it has begun."""
    loops: dict[str, Loop] = field(default_factory=dict)
    """By checkpoint namespace, the graph that runs there."""
    failing: set[str] = field(default_factory=set)
    """The addresses of steps that have failed as they did in the base run, and may not have ended yet."""
    is_cut_off: bool = False
    """It has come to where a crash or a cancellation ended the recorded turn."""

    @property
    def recorded(self) -> Turn | None:
        return self.input.recorded

    def cut_off(self) -> None:
        """Note that it ends here because the recorded turn did."""
        self.is_cut_off = self.recorded is not None and self.recorded.status == "stopped"

    def note_failing(self, address: str) -> None:
        self.failing.add(address)

    def enter(self, loop: Loop, *, is_top: bool) -> None:
        """Note a graph or subgraph that is about to begin a superstep."""
        self.loops[loop.namespace] = loop
        if is_top:
            self.top = loop
            if self.input.last_superstep:
                loop.stop_at(self.input.last_superstep)
