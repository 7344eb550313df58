"""The private names of LangGraph's graphs, tasks and channels.

Its graph runtime is imported within functions, because reading a database has no use for it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from langchain_core.runnables.config import RunnableConfig, var_child_runnable_config
from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot
from langgraph_multiverse.compat.upstream import find, need

if TYPE_CHECKING:
    from langgraph.pregel import Pregel

START = "__start__"
END = "__end__"
SENDS = "__pregel_tasks"
"""The channel that holds the `Send`s for the next superstep."""
ERROR_HANDLER = "__error_handler__"
PULL, NS_SEP, NS_END, NULL_TASK_ID = "__pregel_pull", "|", ":", "00000000-0000-0000-0000-000000000000"
"""These are in stored checkpoints, so LangGraph cannot change them."""


def _constant(name: str, last_known: str) -> str:
    """A private constant of LangGraph's, or its last known value. Recording makes do with that; a replay does not."""
    return str(find(f"langgraph._internal._constants:{name}", last_known))


DURABILITY = _constant("CONFIG_KEY_DURABILITY", "__pregel_durability")
RESUME = _constant("RESUME", "__resume__")
RUNTIME = _constant("CONFIG_KEY_RUNTIME", "__pregel_runtime")
SCRATCHPAD = _constant("CONFIG_KEY_SCRATCHPAD", "__pregel_scratchpad")
_CHECKPOINTER = _constant("CONFIG_KEY_CHECKPOINTER", "__pregel_checkpointer")
_SEND = _constant("CONFIG_KEY_SEND", "__pregel_send")


def is_interrupt_id(key: object) -> bool:
    """Whether a key of a resume value has the form of an interrupt's id."""
    return isinstance(key, str) and re.fullmatch(r"[0-9a-f]{32}", key) is not None


def is_default_recursion_limit(limit: object) -> bool:
    """Whether the user left the limit unset. LangGraph 1.3 marks its default by a class of its own."""
    default = find("langgraph._internal._config:DEFAULT_RECURSION_LIMIT")
    return limit is None or (type(limit) is type(default) and limit == default)


RUNNABLES = "langgraph._internal._runnable"
"""The module whose methods start a node's or a task's run, each from an argument named `config`."""


def task_indices(path: Sequence[Any]) -> list[int]:
    """The numbers in a task's path: which `Send` it is, or which `@task` call of which."""
    indices = []
    for part in path:
        if type(part) is int:
            indices.append(part)
        elif isinstance(part, tuple | list):
            indices.extend(task_indices(part))
    return indices


def subgraph_number(ns: str) -> int:
    """Which of its node's subgraph invocations runs in this namespace."""
    last = ns.rpartition(NS_SEP)[2]
    return int(last) if last.isdecimal() else 0


def skip_subgraphs(through: int) -> None:
    """Count subgraphs that will not be invoked, or the running task's next one would load their checkpoints."""
    scratchpad = (var_child_runnable_config.get() or {}).get("configurable", {}).get(SCRATCHPAD)
    while scratchpad and scratchpad.subgraph_counter() < through:
        pass


def current_task_writes() -> Any:
    """The list to which the running task adds its channel writes."""
    config = var_child_runnable_config.get() or {}
    return getattr(config.get("configurable", {}).get(_SEND), "__self__", None)


def restore_channels(
    specs: Mapping[str, Any], saved: CheckpointTuple, saver: BaseCheckpointSaver[Any]
) -> Mapping[str, Any]:
    """A graph's channels, holding the state of a checkpoint."""
    restore = need("langgraph.pregel._checkpoint:channels_from_checkpoint", "Reading a step's state")
    channels: Mapping[str, Any] = restore(specs, saved.checkpoint, saver=saver, config=saved.config)[0]
    return channels


def is_transcript(channel: object) -> bool:
    """Whether it is a `TranscriptChannel`, a class that LangGraph 1.2 lacks."""
    return any(kind.__name__ == "TranscriptChannel" for kind in type(channel).__mro__)


def storable_values(channels: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint with no ancestors must hold for these channels."""
    from langgraph._internal._typing import MISSING
    from langgraph.channels import DeltaChannel

    values: dict[str, Any] = {}
    for name in versions.keys() & channels.keys():
        channel = channels[name]
        if isinstance(channel, DeltaChannel):
            values[name] = DeltaSnapshot(channel.get())
        elif is_transcript(channel):
            values[name] = channel.get()
        elif (value := channel.checkpoint()) is not MISSING:
            values[name] = value
    return {name: values[name] for name in channels if name in values}


def graph_values(channels: Mapping[str, Any], keys: str | Sequence[str]) -> Any:
    """The values of some channels as a graph returns them: a dict, or for a single key its value."""
    from langgraph.pregel._io import read_channels

    return None if isinstance(keys, str) and not channels[keys].is_available() else read_channels(channels, keys)


def copy_graph(graph: Any, **changes: Any) -> Any:
    """A copy of a graph with some fields changed. Unlike `Pregel.copy`, it keeps the serializer's allow-list."""
    duplicate = graph.copy(changes)
    duplicate._serde_allowlist = getattr(graph, "_serde_allowlist", None)
    return duplicate


def saver_of(graph: "Pregel[Any]") -> Any:
    """The graph's checkpointer as its runs see it, with the graph's own types on its allow-list."""
    return getattr(graph, "_apply_checkpointer_allowlist", lambda saver: saver)(graph.checkpointer)


def node_class() -> Any:
    """The class of a node's runnable with its writers."""
    from langgraph._internal._runnable import RunnableSeq

    return RunnableSeq


def wrap_own_resources(replace: Callable[..., Sequence[object]]) -> None:
    """Pass the checkpointer, store and cache of each graph that inherits none through `replace(graph, config, ...)`."""
    from langgraph.pregel import Pregel

    original = Pregel._defaults

    def defaults(graph: "Pregel[Any]", config: RunnableConfig, **options: Any) -> Any:
        chosen = original(graph, config, **options)
        if _CHECKPOINTER in config.get("configurable", {}):
            return chosen
        return (*chosen[:4], *replace(graph, config, *chosen[4:7]), *chosen[7:])

    Pregel._defaults = defaults  # type: ignore[method-assign,assignment]


def count_body_steps(sequence: Any) -> int | None:
    """How many of a sequence's steps come before its writers. None if it has none, and so is no node."""
    from langgraph.pregel._write import ChannelWrite

    return next((i for i, step in enumerate(sequence.steps) if ChannelWrite.is_writer(step)), None)


def lacks_sync_form(runnable: object) -> bool:
    """Whether a node's function or its router can only be awaited."""
    from langgraph._internal._runnable import RunnableCallable

    if not isinstance(runnable, RunnableCallable):
        return hasattr(runnable, "afunc") and not hasattr(runnable, "func")
    router = getattr(getattr(runnable.func, "__self__", None), "path", None)
    return runnable.func is None or (router is not None and lacks_sync_form(router))


def with_durability(config: RunnableConfig, of_subgraphs: str) -> RunnableConfig:
    """A task's config, with the durability that the graphs which it calls will inherit."""
    return {**config, "configurable": {**config["configurable"], DURABILITY: of_subgraphs}}
