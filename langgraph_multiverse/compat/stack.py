"""Whose code is running: the user's, or a library's."""

import asyncio
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import PurePath
from types import FrameType
from typing import Any, NamedTuple

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseLanguageModel, BaseLLM

from langgraph_multiverse.compat.graphs import RUNNABLES

_OURS = "langgraph_multiverse."
_MODELS = "langchain_core.language_models."
_MODEL_METHODS = frozenset({"_generate", "_agenerate", "_stream", "_astream", "_call", "_acall"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_TASK_STARTS = frozenset({"run_with_retry", "arun_with_retry", "stream", "astream", "_run", "run"})
_TASK_RUNNERS = ("langgraph.pregel", "asyncio.events", "asyncio.runners")
"""The modules in which a node's or a coroutine's own stack begins. What lies beyond did not call it."""


def module_of(frame: FrameType) -> str:
    """The name of the module whose code a frame runs."""
    return frame.f_globals.get("__name__") or ""


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The stack from this frame outwards, as far as the running task reaches."""
    while frame is not None and not module_of(frame).startswith(_TASK_RUNNERS):
        yield frame
        frame = frame.f_back


def dispatcher() -> FrameType | None:
    """The frame of LangChain's that is handing an event to our handler."""
    return next((frame for frame in callers(sys._getframe(1)) if not module_of(frame).startswith(_OURS)), None)


def own_metadata(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """The metadata of the run that is starting.

    The `@task`s that one step calls share its callback manager, and each writes its metadata there as it starts.
    So what an event carries can be a sibling's.
    """
    return starting_config().get("metadata") or given


def starting_config() -> Mapping[str, Any]:
    """The config of the node or task whose start callback is under way. It is empty for any other run."""
    frame = _starting()
    return frame.f_locals["config"] if frame and module_of(frame) == RUNNABLES else {}


def starting_tool_input() -> Any:
    """The input of the tool whose start callback is under way, with its injected arguments."""
    return frame.f_locals.get("tool_input") if (frame := _starting()) else None


def _starting() -> FrameType | None:
    frame = dispatcher()
    while frame is not None and module_of(frame).startswith("langchain_core.callbacks."):
        frame = frame.f_back
    return frame


def in_model_or_handler() -> bool:
    """Whether the calling code is part of a chat model's implementation, or of a user's callback handler."""
    return _implementer(sys._getframe(2)) is not None


class ModelStart(NamedTuple):
    """What a model's start callback is not told."""

    model: object
    """None if it could not be found."""
    options: Mapping[str, Any]
    """Those of a text-completion model's call."""
    is_nested: bool
    """It is called by another model's implementation, or by a user's callback handler."""
    is_read: bool
    """Its caller reads the answer as a stream."""


def model_start(params: Mapping[str, Any]) -> ModelStart:
    """For the start callback that is under way, and was given these `invocation_params`."""
    frame = event = dispatcher()
    while frame and (module_of(frame).startswith("langchain_core.callbacks.") or frame.f_code.co_name == "<listcomp>"):
        frame = frame.f_back
    if frame is not None and module_of(frame).startswith(_MODELS):
        is_nested = _implementer(frame) is not None
    else:
        *outer, frame = _awaiting_start(params) or [None]
        is_nested = _implementer(event) is not None or any(each and _owner(each) for each in outer)
    variables = frame.f_locals if frame else {}
    model = variables.get("self")
    is_read = frame is not None and frame.f_code.co_name in ("stream", "astream")
    return ModelStart(model, variables.get("kwargs", {}) if isinstance(model, BaseLLM) else {}, is_nested, is_read)


def _awaiting_start(params: Mapping[str, Any]) -> list[FrameType | None]:
    """An async text-completion model fires its callbacks in tasks of their own. This is the stack of its own task."""
    try:
        tasks = asyncio.all_tasks()
    except RuntimeError:
        return []
    for task in tasks:
        awaited: Any = task.get_coro()
        frames = []
        while (frame := getattr(awaited, "cr_frame", None)) is not None:
            frames.append(frame)
            if module_of(frame).startswith(_MODELS) and frame.f_locals.get("params") is params:
                return frames
            awaited = awaited.cr_await
    return []


def in_handler(frame: FrameType) -> bool:
    """Whether this frame is, or was called by, a method of a callback handler."""
    return isinstance(_implementer(frame), BaseCallbackHandler)


def _implementer(start: FrameType | None) -> object:
    """The nearest model or callback handler on the stack whose own method is running, if any."""
    # This runs for every model call, so it looks at a frame's module only where a task can begin.
    frame = start
    while frame is not None:
        name = frame.f_code.co_name
        if name in _TASK_STARTS and module_of(frame).startswith(_TASK_RUNNERS):
            break
        if (name in _MODEL_METHODS or name.startswith("on_")) and (owner := _owner(frame)) is not None:
            return owner
        frame = frame.f_back
    return None


def _owner(frame: FrameType) -> object:
    name = frame.f_code.co_name
    owner = frame.f_locals.get("self") if name in _MODEL_METHODS or name.startswith("on_") else None
    return owner if isinstance(owner, BaseLanguageModel | BaseCallbackHandler) else None


def is_user_code(frame: FrameType) -> bool:
    """Whether a frame runs code of the user's own project."""
    return is_user_module(module_of(frame), frame.f_globals.get("__file__"))


@lru_cache(maxsize=4096)
def is_user_module(name: str, file: str | None) -> bool:
    """Whether a module is anything but Python's, an installed package's or ours. A notebook has no file."""
    if name.partition(".")[0] == "langgraph_multiverse":
        return False
    if file is None:
        return True
    installed = {"site-packages", "dist-packages"}.intersection(PurePath(file).parts)
    return not installed and not file.startswith(_STANDARD_LIBRARY)


def runs_within(modules: tuple[str, ...], functions: frozenset[str] = frozenset()) -> bool:
    """Whether the running task is inside one of these functions, or a module whose name, plus a dot, starts so."""
    return any(
        f"{module_of(frame)}.".startswith(modules) or frame.f_code.co_name in functions
        for frame in callers(sys._getframe(1))
    )


def library_locals(module: str, function: str) -> Mapping[str, Any] | None:
    """The variables of a library's function that the running task is inside, or None if it is not."""
    for frame in callers(sys._getframe(1)):
        if frame.f_code.co_qualname == function and module_of(frame).partition(".")[0] == module:
            return frame.f_locals
    return None


def called_by_library() -> bool:
    """Whether the nearest caller that is neither Python's nor ours is an installed package's code."""
    for frame in callers(sys._getframe(1)):
        package = module_of(frame).partition(".")[0]
        if package not in sys.stdlib_module_names and package != "langgraph_multiverse":
            return not is_user_code(frame)
    return False
