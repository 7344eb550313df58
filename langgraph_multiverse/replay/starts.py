"""Where a replay begins, so that it need not run all that its fork point keeps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, Checkpoint, copy_checkpoint

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot
from langgraph_multiverse.compat.graphs import storable_values
from langgraph_multiverse.compat.loops import has_untracked_value
from langgraph_multiverse.errors import NotRecordedError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.runs import as_recorded
from langgraph_multiverse.journal.entries import Entry
from langgraph_multiverse.journal.sinks import Held, clone
from langgraph_multiverse.journal.state import address, self_contained_values
from langgraph_multiverse.journal.tree import Turn


@dataclass(frozen=True)
class Start:
    turn: int = 0
    """The position of the recorded turn that is played first."""
    entries: Sequence[Entry] = ()
    checkpoint: Checkpoint | None = None
    superstep: int = -2
    mid_turn: tuple[int, int] | None = None
    """Where that turn is under way already: the superstep it may not pass, and how often it has been carried on."""

    def seed(self, saver: BaseCheckpointSaver[Any], thread_id: str, *, in_memory: bool) -> str | None:
        """Give an empty thread its first checkpoint."""
        if self.checkpoint is None:
            return None
        checkpoint = copy_checkpoint(self.checkpoint)
        checkpoint.pop("pending_sends", None)  # type: ignore[typeddict-item]
        if in_memory:
            checkpoint["channel_values"] = {name: Held(value) for name, value in checkpoint["channel_values"].items()}
        metadata: Any = {"source": "fork", "step": self.superstep, "parents": {}}
        saver.put(address(thread_id), checkpoint, metadata, checkpoint["channel_versions"])
        return checkpoint["id"]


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


def start_within(loop: Any, turn: Turn, entries: Sequence[Entry], carried_on: int) -> Start | None:
    """An exact copy of a running graph, just before a superstep. None if it has state that cannot be copied."""
    if has_untracked_value(loop) or loop.checkpoint_pending_writes:
        return None
    checkpoint = copy_checkpoint(loop.checkpoint)
    try:
        checkpoint["channel_values"] = {
            name: DeltaSnapshot(clone(value.value)) if isinstance(value, DeltaSnapshot) else clone(value)
            for name, value in storable_values(loop.channels, checkpoint["channel_versions"]).items()
        }
    except TypeError:
        return None
    checkpoint["updated_channels"] = sorted(loop.updated_channels) if loop.updated_channels else None
    return Start(turn.position, entries, checkpoint, loop.step - 1, (loop.stop, carried_on))
