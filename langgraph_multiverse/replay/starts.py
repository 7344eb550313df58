"""Where a replay begins, so that it need not run all that its fork point keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, copy_checkpoint

from langgraph_multiverse.compat.loops import Loop
from langgraph_multiverse.errors import NotRecordedError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.runs import as_recorded
from langgraph_multiverse.journal.entries import Entry
from langgraph_multiverse.journal.sinks import Held, clone
from langgraph_multiverse.journal.state import address, self_contained_values
from langgraph_multiverse.journal.tree import Turn
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.state.replay import ReplayState


@dataclass(frozen=True)
class Start:
    """The record and the state that a replay begins with."""

    turn: int = 0
    """The position of the recorded turn that is played first."""
    entries: Sequence[Entry] = ()
    """The record of all that came before, which is not run again."""
    checkpoint: Checkpoint | None = None
    superstep: int = -2
    """That of the checkpoint. LangGraph numbers a thread's first -1, so this is before any."""
    mid_turn: tuple[int, int] | None = None
    """Where that turn is under way already: the superstep it may not pass, and how often it has been carried on."""
    head: str | None = None
    """The thread's latest checkpoint, if it has one already."""

    def seed(self, saver: BaseCheckpointSaver[Any], thread_id: str, *, in_memory: bool) -> None:
        """Give an empty thread its first checkpoint."""
        assert self.checkpoint is not None
        checkpoint = copy_checkpoint(self.checkpoint)
        checkpoint.pop("pending_sends", None)  # type: ignore[typeddict-item]
        if in_memory:
            checkpoint["channel_values"] = {name: Held(value) for name, value in checkpoint["channel_values"].items()}
        metadata: Any = {"source": "fork", "step": self.superstep, "parents": {}}
        saver.put(address(thread_id), checkpoint, metadata, checkpoint["channel_versions"])


def first_turn(base_run: BaseRun, index: int) -> Turn:
    """The last fresh turn at or before a step.

    A turn begins by loading a checkpoint, so that is exactly the state it had. One from within a turn is not: nodes
    edit state in place, which a checkpoint can miss or catch too early.
    """
    turn = base_run.tree.turn_at(index) if index and not base_run.has_stateful_subgraph else base_run.tree.turns[0]
    while turn.previous and not (turn.start.kind == "input" and turn.previous.status == "completed"):
        turn = turn.previous
    return turn


def start_before(base_run: BaseRun, turn: Turn, specs: Mapping[str, Any]) -> Start:
    """The start of a recorded turn, from its stored checkpoint. If that was pruned, it is the start of the run."""
    if turn.start.checkpoint_id is None:
        return Start()
    history = base_run.history
    if (saved := history.checkpoint(base_run.run, turn.start.checkpoint_id)) is None:
        if turn.previous:
            return start_before(base_run, base_run.tree.turns[0], specs)
        raise NotRecordedError(f"The checkpoint that run {base_run.run.thread_id!r} began from has been deleted.")
    checkpoint: Any = {
        **saved.checkpoint,
        "channel_values": self_contained_values(history.saver, saved, specs),
    }
    entries = [as_recorded(entry) for entry in base_run.tree.entries[: turn.offset]]
    return Start(turn.position, entries, checkpoint, saved.metadata["step"])


def start_within(replay: ReplayState, loop: Loop, turn: Turn) -> Start | None:
    """An exact copy of a running graph, just before a superstep. None if it has state that cannot be copied."""
    if (checkpoint := loop.copy_state(clone)) is None:
        return None
    mid_turn = loop.last_superstep, replay.invocation.input.position
    return Start(turn.position, tuple(replay.tree.entries), checkpoint, loop.superstep - 1, mid_turn)


def start_after(run: Run, head: str | None) -> Start:
    """The start for going on in the run's own thread, whose latest checkpoint is `head`."""
    return Start(len(run.tree.turns), run.tree.entries, head=head)
