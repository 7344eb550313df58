"""The interface by which the driver gets each turn."""

from collections.abc import Callable
from typing import Any, Protocol

from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.journal.entries import TurnStart
from langgraph_multiverse.journal.merkle import exact_input
from langgraph_multiverse.journal.tree import Turn
from langgraph_multiverse.replay.state.invocation import TurnInput
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.sync_async import Work

ReadState = Callable[[], Work[Any]]
"""Gives the graph's state as it is now."""


class TurnSource(Protocol):
    """Says what the graph is fed next. Each replay has one of its own."""

    def next_turn(self, replay: ReplayState, read_state: ReadState) -> Work[TurnInput | None]:
        """`replay.tree` is the run so far. None ends the replay."""


class OneTurn(TurnSource):
    """A single turn that is made when it is due: a resume's, or one that a caller adds to a replay's thread."""

    def __init__(self, make: Callable[[ReplayState], TurnInput]) -> None:
        self._left = [make]

    def next_turn(self, replay: ReplayState, read_state: ReadState) -> Work[TurnInput | None]:
        yield from ()
        return self._left.pop()(replay) if self._left else None


def recorded_input(turn: Turn, start: TurnStart) -> Any:
    """What one of a recorded turn's invocations was fed. It raises if only its plain form could be stored."""
    fed = exact_input(start)
    if isinstance(fed, dict) and "$plain" in fed:
        raise UsageError(f"The input of turn {turn.number} could not be stored, so it cannot be fed again.")
    return fed


def new_turn(replay: ReplayState, value: object, **fields: Any) -> TurnInput:
    """An input that the record does not have, as the replay's interventions change it."""
    number = replay.tree.turns[-1].number + 1 if replay.tree.turns else 0
    location = Location("end", f"{number}.0", (START,), number, diverged=True)
    return TurnInput(edit_written(replay.bindings, location, value), **fields)
