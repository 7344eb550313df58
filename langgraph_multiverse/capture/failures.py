"""Exceptions as plain data, and back. Retries and fallbacks choose their path by an exception's class."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from langgraph_multiverse.hashing import link

_RANDOM = re.compile(r"0x[0-9a-f]{6,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_CREDENTIAL = re.compile(r"(?i:(?<=bearer )|(?<=api_key=)|(?<=[?&]key=))[\w.~+/-]{8,}|\bsk-[\w-]{16,}")
_SIMPLE_ATTRIBUTES = ("status_code", "code", "errno", "retry_after")


def describe(error: BaseException) -> list[Any]:
    """`[class name, message, repr, "module:class" of it and its bases, simple attributes]`."""
    classes = [f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__[:-1]]
    attributes = {name: getattr(error, name, None) for name in _SIMPLE_ATTRIBUTES}
    simple = {name: value for name, value in attributes.items() if type(value) in (int, float, str)}
    message, shown = (_CREDENTIAL.sub("***", text) for text in (str(error), repr(error)))
    return [type(error).__name__, message, shown, classes, simple]


def summary(described: Sequence[Any]) -> str | None:
    if not described:
        return None
    name, message = described[:2]
    return f"{name}: {message}" if name and message else name or message


def failure_hash(described: Sequence[Any]) -> str:
    return link(described[0], _RANDOM.sub("", described[1]))


def imported_exception(path: str) -> type[Exception] | None:
    """The exception class at `module:name`, if that module is loaded already. Nothing is imported."""
    module, _, qualified = path.partition(":")
    found: Any = sys.modules.get(module)
    for name in qualified.split("."):
        found = vars(found).get(name) if hasattr(found, "__dict__") else None
    if "<locals>" in qualified:
        found = next((k for k in _subclasses(Exception) if f"{k.__module__}:{k.__qualname__}" == path), None)
    return found if isinstance(found, type) and issubclass(found, Exception) else None


def rebuild(described: Sequence[Any]) -> Exception:
    """An exception that is caught and printed as the recorded one was. No constructor of its class runs."""
    name, message, shown, classes, attributes = described
    looks = {"__str__": lambda _: message, "__repr__": lambda _: shown}
    for kind in filter(None, map(imported_exception, classes)):
        for disguised in (False, True):
            try:
                built: Any = type(name, (kind,), {**looks, "__module__": kind.__module__}) if disguised else kind
                error: Exception = built.__new__(built)
                error.args = (message,)
                for attribute in attributes.keys() & _SIMPLE_ATTRIBUTES:
                    setattr(error, attribute, attributes[attribute])
                if (type(error).__name__, str(error), repr(error)) == (name, message, shown):
                    return error
            except Exception:
                continue  # A class that is final, or that prints from attributes we lack: try the next.
    unknown: Exception = type(name, (Exception,), looks)(message)
    return unknown


def _subclasses(kind: type) -> list[type]:
    """Newest first: a function that is called twice defines its local classes twice."""
    children: list[type] = kind.__subclasses__()
    return [found for child in reversed(children) for found in (child, *_subclasses(child))]
