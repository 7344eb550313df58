"""Reaching a private name of LangGraph or LangChain, which any release may take away."""

import pkgutil
from importlib.metadata import version
from typing import Any

from langgraph_multiverse.errors import UnsupportedError

_ABSENT = object()


def find(path: str, default: Any = None) -> Any:
    """What "module:name" stands for, or the default in a version that lacks it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return default


def need(path: str, purpose: str = "Replay") -> Any:
    """What "module:name" stands for. In a version that lacks it, the error says that `purpose` is unsupported."""
    if (found := find(path, _ABSENT)) is _ABSENT:
        raise unsupported([path], purpose)
    return found


def unsupported(paths: list[str], purpose: str) -> UnsupportedError:
    """The error for missing private names. It gives the installed versions, and clears the user's graph."""
    installed = ", ".join(f"{name} {version(name)}" for name in ("langgraph", "langchain-core"))
    return UnsupportedError(
        f"{purpose} does not support {installed}, where it misses {', '.join(paths)}. Your graph is not at fault, and "
        "the saver goes on working. Upgrade langgraph-multiverse, or debug in an environment with earlier versions."
    )
