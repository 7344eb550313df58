"""Exceptions as plain data, and back. Retries and fallbacks choose their path by an exception's class."""

import json
import re
import sys
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from langgraph_multiverse.hashing import link
from langgraph_multiverse.journal.requests import without_secrets

_RANDOM = re.compile(r"0x[0-9a-f]{6,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_CREDENTIAL = re.compile(r"(?i:(?<=bearer )|(?<=api_key=)|(?<=[?&]key=))[\w.~+/-]{8,}|\bsk-[\w-]{16,}")
_COMPUTED = ("status_code", "code", "errno", "strerror", "filename", "retry_after")

_ORIGINS = "_origins"  # Among the attributes, where a name with an underscore is never put on a rebuilt exception.
_MAX_ORIGINS = 16  # Deeper than libraries wrap one another's errors. It also ends a chain that is a loop.

MAX_ATTRIBUTE = 20_000
"""Characters of JSON. A larger attribute of an exception is not kept."""


def describe(error: BaseException) -> list[Any]:
    """`[class name, message, repr, "module:class" of it and its bases, attributes as JSON]`."""
    described = _describe_alone(error)
    if origins := [failure_hash(_describe_alone(origin)) for origin in islice(_origins(error), _MAX_ORIGINS)]:
        described[4][_ORIGINS] = json.dumps(origins)
    return described


def _origins(error: BaseException) -> Iterator[BaseException]:
    """The errors that this one passes on, nearest first: its cause, its members, or the one its `except` had caught."""
    waiting = deque([error])
    while waiting:
        error = waiting.popleft()
        found = [*error.exceptions] if isinstance(error, BaseExceptionGroup) else []
        if error.__cause__:
            found.append(error.__cause__)
        elif (caught := error.__context__) and caught.__traceback__:
            # Not if it comes from something that the `except` block went on to call.
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            found += [caught] if frames[-1:] == [caught.__traceback__.tb_frame] else []
        yield from found
        waiting += found


def _describe_alone(error: BaseException) -> list[Any]:
    classes = [f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__[:-1]]
    message, shown = (_CREDENTIAL.sub("***", text) for text in (str(error), repr(error)))
    return [type(error).__name__, message, shown, classes, dict(_attributes(error, message))]


def _attributes(error: BaseException, message: str) -> Iterator[tuple[str, str]]:
    """What an `except` clause may look at, as far as that is small, plain and no secret."""
    found = {name: value for name, value in vars(error).items() if not name.startswith("_")}
    found |= {name: value for name in _COMPUTED if (value := getattr(error, name, None)) is not None}
    if len(error.args) != 1 or type(error.args[0]) is not str or error.args[0] != message:
        found["args"] = error.args
    if isinstance(status := getattr(found.get("response"), "status_code", None), int):
        # Not `.text`, which would read a stream to its end.
        body = getattr(found["response"], "_content", None) or b""
        found["response"] = {"status_code": status, "text": body[: MAX_ATTRIBUTE // 6].decode(errors="replace")}
    for name, value in without_secrets(found).items():
        with suppress(TypeError, ValueError):
            if len(text := json.dumps(value)) <= MAX_ATTRIBUTE:
                yield name, _CREDENTIAL.sub("***", text)


class _Response(NamedTuple):
    """What is kept of the HTTP response that an error carried."""

    status_code: int
    text: str

    @property
    def headers(self) -> dict[str, str]:
        return {}

    def json(self) -> Any:
        return json.loads(self.text)


def _restore(error: Exception, attributes: Mapping[str, str]) -> None:
    for name, text in attributes.items():
        value = json.loads(text)
        if name == "response" and isinstance(value, dict) and value.keys() == set(_Response._fields):
            value = _Response(**value)
        if name in ("args", "errno", "strerror", "filename"):
            setattr(error, name, value)
        elif not name.startswith("_"):
            vars(error)[name] = value


def summary(described: Sequence[Any]) -> str | None:
    if not described:
        return None
    name, message = described[:2]
    return f"{name}: {message}" if name and message else name or message


def failure_hash(described: Sequence[Any]) -> str:
    return link(described[0], _RANDOM.sub("", described[1]))


def failure_hashes(described: Sequence[Any]) -> list[str]:
    """That of an error, and those of the errors that it passes on."""
    return [failure_hash(described), *json.loads(described[4].get(_ORIGINS, "[]"))]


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
                _restore(error, attributes)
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
