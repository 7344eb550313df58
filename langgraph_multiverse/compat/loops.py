"""LangGraph's running graph, its `PregelLoop`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from langgraph._internal import _constants as constants


def set_channels(loop: Any, values: Mapping[str, Any]) -> None:
    """Change a running graph's state past its reducers, so that this superstep and its checkpoint see it."""
    from langgraph.channels import DeltaChannel
    from langgraph.channels.transcript import TranscriptChannel
    from langgraph.pregel._algo import _proc_input

    versions = loop.checkpoint["channel_versions"]
    version = loop.checkpointer_get_next_version(max(versions.values(), default=None), None)
    for name, value in values.items():
        channel = loop.channels[name]
        if isinstance(channel, DeltaChannel):
            loop._delta_channels_forced_snapshot.add(name)
        loop.channels[name] = channel.from_checkpoint(list(value) if isinstance(channel, TranscriptChannel) else value)
        versions[name] = version
    for id, task in loop.tasks.items():
        if task.path[0] == constants.PULL:
            scratchpad = task.config["configurable"][constants.CONFIG_KEY_SCRATCHPAD]
            state = _proc_input(
                loop.nodes[task.name],
                loop.managed,
                loop.channels,
                for_execution=True,
                scratchpad=scratchpad,
                input_cache=None,
            )
            loop.tasks[id] = dataclasses.replace(task, input=state)


def save_now(loop: Any) -> None:
    """What a loop with `durability="exit"` does as it exits, but leaves out for a subgraph that has completed."""
    if loop.is_nested and constants.NS_END in loop_namespace(loop):
        loop._put_exit_delta_writes()
        loop._put_checkpoint(loop.checkpoint_metadata)
        loop._put_pending_writes()


def has_untracked_value(loop: Any) -> bool:
    """Whether a loop's channels hold something that no checkpoint would."""
    from langgraph.channels import UntrackedValue

    return any(isinstance(channel, UntrackedValue) and channel.is_available() for channel in loop.channels.values())


def holds_whole_state(loop: Any) -> bool:
    """Whether a loop's channels are what its last checkpoint would be."""
    return loop.status == "done" and not has_untracked_value(loop)


def skip_exit_checkpoint(loop: Any) -> None:
    loop.durability = "async"


def loop_namespace(loop: Any) -> str:
    return "|".join(loop.checkpoint_ns)
