"""The private names of LangGraph's graphs, tasks and channels.

Its graph runtime is imported within functions, because reading a database has no use for it.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langgraph._internal import _constants as constants

from langgraph_multiverse.compat.checkpoints import DeltaSnapshot

START = "__start__"
END = "__end__"
ERROR_HANDLER = "__error_handler__"
DURABILITY = constants.CONFIG_KEY_DURABILITY
NULL_TASK_ID = constants.NULL_TASK_ID
RESUME = constants.RESUME
RUNTIME = constants.CONFIG_KEY_RUNTIME


def is_interrupt_id(key: Any) -> bool:
    return isinstance(key, str) and re.fullmatch(r"[0-9a-f]{32}", key) is not None


def is_default_recursion_limit(limit: Any) -> bool:
    from langgraph._internal._config import _DefaultRecursionLimit

    return limit is None or isinstance(limit, _DefaultRecursionLimit)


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
    last = ns.rpartition(constants.NS_SEP)[2]
    return int(last) if last.isdecimal() else 0


def skip_subgraphs(through: int) -> None:
    """Count subgraphs that will not be invoked, or the running task's next one would load their checkpoints."""
    scratchpad = (var_child_runnable_config.get() or {}).get("configurable", {}).get(constants.CONFIG_KEY_SCRATCHPAD)
    while scratchpad and scratchpad.subgraph_counter() < through:
        pass


def current_task_writes() -> Any:
    """The list to which the running task adds its channel writes."""
    config = var_child_runnable_config.get() or {}
    return getattr(config.get("configurable", {}).get(constants.CONFIG_KEY_SEND), "__self__", None)


def restore_channels(specs: Mapping[str, Any], saved: Any, saver: Any) -> Mapping[str, Any]:
    from langgraph.pregel._checkpoint import channels_from_checkpoint

    return channels_from_checkpoint(specs, saved.checkpoint, saver=saver, config=saved.config)[0]


def storable_values(channels: Mapping[str, Any], versions: Mapping[str, Any]) -> dict[str, Any]:
    """What a checkpoint with no ancestors must hold for these channels."""
    from langgraph._internal._typing import MISSING
    from langgraph.channels import DeltaChannel
    from langgraph.channels.transcript import TranscriptChannel

    values: dict[str, Any] = {}
    for name in versions.keys() & channels.keys():
        channel = channels[name]
        if isinstance(channel, DeltaChannel):
            values[name] = DeltaSnapshot(channel.get())
        elif isinstance(channel, TranscriptChannel):
            values[name] = channel.get()
        elif (value := channel.checkpoint()) is not MISSING:
            values[name] = value
    return {name: values[name] for name in channels if name in values}


def graph_values(channels: Mapping[str, Any], keys: str | Sequence[str]) -> Any:
    from langgraph.pregel._io import read_channels

    return None if isinstance(keys, str) and not channels[keys].is_available() else read_channels(channels, keys)


def copy_graph(graph: Any, **changes: Any) -> Any:
    """`Pregel.copy` forgets which classes a strict serializer may build."""
    duplicate = graph.copy(changes)
    duplicate._serde_allowlist = graph._serde_allowlist
    return duplicate


def saver_of(graph: Any) -> Any:
    """The graph's checkpointer as its runs see it, with the graph's own types on its allow-list."""
    return graph._apply_checkpointer_allowlist(graph.checkpointer)


def node_class() -> Any:
    """The class of a node's runnable with its writers."""
    from langgraph._internal._runnable import RunnableSeq

    return RunnableSeq


def wrap_own_resources(replace: Any) -> None:
    """Pass the checkpointer, store and cache of each graph that inherits none through `replace(graph, config, ...)`."""
    from langgraph.pregel import Pregel

    original = Pregel._defaults

    def defaults(graph: Any, config: Any, **options: Any) -> Any:
        chosen = original(graph, config, **options)
        if constants.CONFIG_KEY_CHECKPOINTER in config.get("configurable", {}):
            return chosen
        return (*chosen[:4], *replace(graph, config, *chosen[4:7]), *chosen[7:])

    Pregel._defaults = defaults  # type: ignore[method-assign,assignment]


def count_body_steps(sequence: Any) -> int | None:
    """How many of a sequence's steps come before its writers. None if it has none, and so is no node."""
    from langgraph.pregel._write import ChannelWrite

    return next((i for i, step in enumerate(sequence.steps) if ChannelWrite.is_writer(step)), None)


def lacks_sync_form(runnable: Any) -> bool:
    from langgraph._internal._runnable import RunnableCallable

    if not isinstance(runnable, RunnableCallable):
        return hasattr(runnable, "afunc") and not hasattr(runnable, "func")
    router = getattr(getattr(runnable.func, "__self__", None), "path", None)
    return runnable.func is None or (router is not None and lacks_sync_form(router))


def with_durability(config: Any, of_subgraphs: str) -> Any:
    """A task's config, with the durability that the graphs which it calls will inherit."""
    return {**config, "configurable": {**config["configurable"], DURABILITY: of_subgraphs}}
