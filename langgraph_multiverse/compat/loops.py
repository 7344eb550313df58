"""LangGraph's running graph, its `PregelLoop`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from langgraph.checkpoint.base import Checkpoint, copy_checkpoint

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot
from langgraph_multiverse.compat.graphs import (
    NS_END,
    PULL,
    SCRATCHPAD,
    START,
    is_transcript,
    storable_values,
    task_indices,
)


@dataclasses.dataclass(frozen=True, slots=True)
class Loop:
    """One invocation of a graph or subgraph, between two of its supersteps.

    It is the only view that the package has of LangGraph's loop, all of whose attributes are private. Each one that it
    touches is listed in `requirements.LOOP_ATTRIBUTES`, or has a fallback.
    """

    _loop: Any

    @property
    def configurable(self) -> Mapping[str, Any]:
        configurable: Mapping[str, Any] = self._loop.config["configurable"]
        return configurable

    @property
    def run_id(self) -> UUID:
        run_id: UUID = self._loop.manager.run_id
        return run_id

    @property
    def is_nested(self) -> bool:
        return bool(self._loop.is_nested)

    @property
    def namespace(self) -> str:
        """Its checkpoint namespace, which is empty for the top-level graph."""
        return "|".join(self._loop.checkpoint_ns)

    @property
    def superstep(self) -> int:
        return int(self._loop.step)

    @property
    def last_superstep(self) -> int:
        """The superstep at which its recursion limit runs out."""
        return int(self._loop.stop)

    @property
    def channels(self) -> Mapping[str, Any]:
        channels: Mapping[str, Any] = self._loop.channels
        return channels

    @property
    def tasks(self) -> list[tuple[list[int], str]]:
        """The indices and the node of each task that is about to start, less LangGraph's own `__start__`."""
        return [(task_indices(task.path), task.name) for task in self._loop.tasks.values() if task.name != START]

    @property
    def holds_whole_state(self) -> bool:
        """True if it has ended, and its channels are what its last checkpoint would be."""
        return self._loop.status == "done" and not self._has_untracked_value()

    def fields_read_by(self, node: str) -> list[str] | None:
        """The fields of the state that a node is given. None if it is given the whole state."""
        reads = getattr(self._loop.nodes.get(node), "channels", None)
        return reads if isinstance(reads, list) else None

    def stop_at(self, superstep: int) -> None:
        """Have its recursion limit run out at this superstep."""
        self._loop.stop = superstep

    def pause(self) -> None:
        """Have the `GraphInterrupt` that is raised next count as a breakpoint."""
        self._loop.status = "interrupt_before"

    def skip_exit_checkpoint(self) -> None:
        """Have it end without the checkpoint that `durability="exit"` would save."""
        self._loop.durability = "async"

    def save_end(self, durability: str) -> None:
        """Save a subgraph that has completed under this very `durability` object, which `"exit"` would not."""
        loop = self._loop
        is_due = loop.durability is durability and loop.status == "done"
        if is_due and loop.is_nested and NS_END in self.namespace:
            loop._put_exit_delta_writes()
            loop._put_checkpoint(loop.checkpoint_metadata)
            loop._put_pending_writes()

    def copy_state(self, clone: Callable[[Any], Any]) -> Checkpoint | None:
        """An exact copy of its state, as a checkpoint with no ancestors. None if some of it cannot be copied."""
        loop = self._loop
        if self._has_untracked_value() or loop.checkpoint_pending_writes:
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
        return checkpoint

    def set_channels(self, values: Mapping[str, Any]) -> None:
        """Change its state past the reducers, so that this superstep and its checkpoint see it."""
        from langgraph.channels import DeltaChannel
        from langgraph.pregel._algo import _proc_input

        loop = self._loop
        versions = loop.checkpoint["channel_versions"]
        version = loop.checkpointer_get_next_version(max(versions.values(), default=None), None)
        for name, value in values.items():
            channel = loop.channels[name]
            if isinstance(channel, DeltaChannel):
                self._snapshot_next(name, channel)
            stored = list(value) if is_transcript(channel) else value
            loop.channels[name] = channel.from_checkpoint(stored)
            versions[name] = version
        for id, task in loop.tasks.items():
            if task.path[0] == PULL:
                scratchpad = task.config["configurable"][SCRATCHPAD]
                state = _proc_input(
                    loop.nodes[task.name],
                    loop.managed,
                    loop.channels,
                    for_execution=True,
                    scratchpad=scratchpad,
                    input_cache=None,
                )
                loop.tasks[id] = dataclasses.replace(task, input=state)

    def _snapshot_next(self, name: str, channel: Any) -> None:
        """Have the next checkpoint hold a `DeltaChannel`'s whole value. LangGraph 1.2 does so only by its counters."""
        if hasattr(self._loop, "_delta_channels_forced_snapshot"):
            self._loop._delta_channels_forced_snapshot.add(name)
        else:
            metadata, key = self._loop.checkpoint_metadata, "counters_since_delta_snapshot"
            counters = {**(metadata.get(key) or {}), name: (channel.snapshot_frequency, 0)}
            self._loop.checkpoint_metadata = {**metadata, key: counters}

    def _has_untracked_value(self) -> bool:
        from langgraph.channels import UntrackedValue

        return any(isinstance(each, UntrackedValue) and each.is_available() for each in self.channels.values())


def wrap_tick(around: Callable[[Loop, Callable[[], bool]], bool]) -> None:
    """Have each loop call `around(loop, tick)` to begin a superstep. `tick()` says if it found any task."""
    from langgraph.pregel._loop import PregelLoop

    tick = PregelLoop.tick

    def ticked(loop: Any) -> bool:
        return around(Loop(loop), lambda: tick(loop))

    PregelLoop.tick = ticked  # type: ignore[method-assign,assignment]
