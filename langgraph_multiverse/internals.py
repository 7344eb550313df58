"""Every private LangGraph name that this package needs.

LangGraph's graph runtime is imported within functions, because the saver alone has no use for it.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.runnables.config import var_child_runnable_config
from langchain_core.utils.utils import _is_auto_id
from langgraph._internal import _constants as constants
from langgraph.checkpoint.serde.types import _DeltaSnapshot as DeltaSnapshot
from langgraph.checkpoint.serde.types import _Transcript as Transcript
from langgraph.checkpoint.serde.types import _TranscriptEntry as TranscriptEntry
from langgraph.checkpoint.serde.types import _TranscriptRef as TranscriptRef
from langgraph.checkpoint.serde.types import _TranscriptWrite as TranscriptWrite

__all__ = ["DeltaSnapshot", "Transcript", "TranscriptEntry", "TranscriptRef", "TranscriptWrite"]

START = "__start__"
END = "__end__"
ERROR_HANDLER = "__error_handler__"
DURABILITY = constants.CONFIG_KEY_DURABILITY
RESUME = constants.RESUME
RUNTIME = constants.CONFIG_KEY_RUNTIME


def is_interrupt_id(key: Any) -> bool:
    return isinstance(key, str) and re.fullmatch(r"[0-9a-f]{32}", key) is not None


def is_automatic_id(id: str | None) -> bool:
    """Whether a message's constructor made this id up."""
    return _is_auto_id(id)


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


def schema_classes(graph: Any) -> frozenset[tuple[str, ...]]:
    """The classes that the schemas of a graph and its subgraphs name, as LangGraph's strict mode collects them."""
    from langgraph._internal._serde import build_serde_allowlist

    found: set[tuple[str, ...]] = set()
    for each in (graph, *(subgraph for _, subgraph in graph.get_subgraphs(recurse=True))):
        builder = getattr(each, "builder", None)
        schemas = [getattr(builder, f"{name}_schema", None) for name in ("state", "input", "output", "context")]
        schemas += [node.input_schema for node in getattr(builder, "nodes", {}).values()]
        schemas += _response_schemas(each)
        found |= build_serde_allowlist(schemas=schemas, channels=getattr(each, "channels", None))  # type: ignore[arg-type]
    return frozenset(found)


def _response_schemas(graph: Any) -> list[Any]:
    """`create_agent` keeps its `response_format` nowhere but in its model node's closure."""
    function: Any = getattr(getattr(getattr(graph, "nodes", {}).get("model"), "bound", None), "func", None)
    names = getattr(getattr(function, "__code__", None), "co_freevars", ())
    if "initial_response_format" not in names:
        return []
    return [getattr(function.__closure__[names.index("initial_response_format")].cell_contents, "schema", None)]


def listed_classes(serde: Any) -> frozenset[tuple[str, ...]]:
    """The classes that a serializer was given by name, as `allowed_msgpack_modules`."""
    listed = getattr(serde, "_allowed_msgpack_modules", None)
    return frozenset(listed) if isinstance(listed, set | tuple) else frozenset()


def seams() -> tuple[Any, Any]:
    """The class of a node's runnable with its writers, and that of the loop whose `tick` begins a superstep."""
    from langgraph._internal._runnable import RunnableSeq
    from langgraph.pregel._loop import PregelLoop

    return RunnableSeq, PregelLoop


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


MODEL_ANSWERS = ("_generate_with_cache", "_agenerate_with_cache")
"""Called once a chat model's start callback has fired, and before its cache and rate limiter."""

MODEL_EVENT_STREAMS = ("_chat_model_stream_v3", "_achat_model_stream_v3")


def invocation_params(model: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    callback_options = ("callbacks", "tags", "metadata", "run_name", "run_id")
    return dict(model._get_invocation_params(**{k: v for k, v in options.items() if k not in callback_options}))


def visible_arguments(tool: Any, given: dict[str, Any]) -> dict[str, Any]:
    """A tool's arguments without the injected ones, as callbacks see them."""
    return dict(tool._filter_injected_args(given))


def injected_arguments(tool: Any) -> tuple[Mapping[str, str | None], str | None, str | None]:
    """The parameters that take the state (and which field), the store and the runtime."""
    from langgraph.prebuilt.tool_node import _get_all_injected_args

    found = _get_all_injected_args(tool)
    return found.state, found.store, found.runtime


def config_parameter(function: Any) -> str | None:
    from langchain_core.tools.base import _get_runnable_config_param

    return _get_runnable_config_param(function)


def format_tool_output(content: Any, artifact: Any, tool_call_id: str | None, name: str) -> Any:
    from langchain_core.tools.base import _format_output

    return _format_output(content, artifact, tool_call_id, name, "success")


def with_durability(config: Any, of_subgraphs: str) -> Any:
    """A task's config, with the durability that the graphs which it calls will inherit."""
    return {**config, "configurable": {**config["configurable"], DURABILITY: of_subgraphs}}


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
