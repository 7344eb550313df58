"""Whose code is running: the user's, or a library's."""

import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from functools import lru_cache
from pathlib import PurePath
from types import FrameType
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import BaseLanguageModel

from langgraph_multiverse.compat.graphs import RUNNABLES

_OURS = "langgraph_multiverse."
_MODEL_METHODS = frozenset({"_generate", "_agenerate", "_stream", "_astream", "_call", "_acall"})
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_TASK_STARTS = frozenset({"run_with_retry", "arun_with_retry", "stream", "astream", "_run", "run"})
_TASK_RUNNERS = ("langgraph.pregel", "asyncio.events", "asyncio.runners")


def module_of(frame: FrameType) -> str:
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
    frame = dispatcher()
    while frame is not None and module_of(frame).startswith("langchain_core.callbacks."):
        frame = frame.f_back
    if frame is None or module_of(frame) != RUNNABLES:
        return given
    return frame.f_locals["config"].get("metadata") or given


def in_model_or_handler() -> bool:
    """Whether the calling code is part of a chat model's implementation, or of a user's callback handler."""
    return _implementer(sys._getframe(2)) is not None


def in_handler(frame: FrameType) -> bool:
    return isinstance(_implementer(frame), BaseCallbackHandler)


def _implementer(start: FrameType) -> object:
    # This runs for every model call, so it looks at a frame's module only where a task can begin.
    frame: FrameType | None = start
    while frame is not None:
        name = frame.f_code.co_name
        if name in _TASK_STARTS and module_of(frame).startswith(_TASK_RUNNERS):
            break
        fits = name in _MODEL_METHODS or name.startswith("on_")
        if fits and isinstance(owner := frame.f_locals.get("self"), BaseLanguageModel | BaseCallbackHandler):
            return owner
        frame = frame.f_back
    return None


def is_user_code(frame: FrameType) -> bool:
    return is_user_module(module_of(frame), frame.f_globals.get("__file__"))


@lru_cache(maxsize=4096)
def is_user_module(name: str, file: str | None) -> bool:
    """Anything but the standard library, installed packages and this package. A notebook has no file."""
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
