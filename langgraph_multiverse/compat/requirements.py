"""Every private name and hook that a replay needs. They are checked together, before any is patched."""

import inspect
from functools import cache

from langgraph_multiverse.compat import runnables
from langgraph_multiverse.compat.upstream import find, unsupported

_LOOP = "langgraph.pregel._loop:PregelLoop"
_MODELS = "langchain_core.language_models"


def _members(owner: str, *names: str) -> list[str]:
    return [f"{owner}{'.' if ':' in owner else ':'}{name}" for name in names]


REQUIRED = {
    "Reading and restoring state": [
        "langgraph.checkpoint.serde.types:_DeltaSnapshot",
        "langgraph._internal._typing:MISSING",
        "langgraph.pregel._checkpoint:channels_from_checkpoint",
        "langgraph.pregel._io:read_channels",
        "langgraph.pregel._algo:_proc_input",
    ],
    "Following a running graph": [
        *_members("langgraph._internal._constants", "CONFIG_KEY_CHECKPOINTER", "CONFIG_KEY_DURABILITY", "RESUME"),
        *_members("langgraph._internal._constants", "CONFIG_KEY_RUNTIME", "CONFIG_KEY_SCRATCHPAD", "CONFIG_KEY_SEND"),
        *_members("langgraph._internal._runnable", "RunnableSeq", "RunnableCallable"),
        *_members(_LOOP, "tick", "_put_checkpoint", "_put_exit_delta_writes", "_put_pending_writes"),
        "langgraph.pregel:Pregel._defaults",
        "langgraph.pregel._write:ChannelWrite.is_writer",
    ],
    "Serving model calls": [
        *_members(f"{_MODELS}:BaseChatModel", *runnables.MODEL_ANSWERS, *runnables.MODEL_EVENT_STREAMS),
        *_members(f"{_MODELS}:BaseChatModel", "_get_invocation_params"),
        *_members(f"{_MODELS}:BaseLLM", *runnables.MODEL_BODIES, "_convert_input"),
    ],
    "Serving tool calls": [
        *_members("langchain_core.tools:BaseTool", *runnables.TOOL_BODIES, "_filter_injected_args"),
        *_members("langchain_core.retrievers:BaseRetriever", *runnables.RETRIEVER_BODIES),
        *_members("langchain_core.tools.base", "_format_output", "_get_runnable_config_param"),
        "langgraph.prebuilt.tool_node:_get_all_injected_args",
    ],
}
"""By what they are needed for, the private names, each as "module:name"."""

LOOP_ATTRIBUTES = (
    *("channels", "checkpoint", "checkpoint_metadata", "checkpoint_ns", "checkpoint_pending_writes", "config"),
    *("checkpointer_get_next_version", "durability", "is_nested", "managed", "manager", "nodes", "status", "step"),
    *("stop", "tasks", "updated_channels"),
)
"""The attributes that `compat.loops` reads or sets on a running loop. Its class declares them."""


@cache
def require_supported() -> None:
    """Raise `UnsupportedError`, naming all that is missing, unless the installed libraries have everything."""
    missing = {part: [path for path in paths if find(path) is None] for part, paths in REQUIRED.items()}
    declared = _declared(find(_LOOP, object))
    missing["Following a running graph"] += _members(_LOOP, *(name for name in LOOP_ATTRIBUTES if name not in declared))
    if parts := [part.lower() for part, paths in missing.items() if paths]:
        raise unsupported([path for paths in missing.values() for path in paths], f"Replay ({'; '.join(parts)})")


def _declared(kind: type) -> set[str]:
    return {*dir(kind), *(name for base in kind.__mro__ for name in inspect.get_annotations(base))}
