"""Exceptions as plain data, and back. Retries and fallbacks choose their path by an exception's class."""

import json
import re
import sys
import traceback
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic import ValidationError

from langgraph_multiverse.journal.error_attributes import CREDENTIAL, attributes_of, encode, restore
from langgraph_multiverse.values.hashing import link
from langgraph_multiverse.values.secret_names import URL_PASSWORD, names_a_secret

_RANDOM = re.compile(r"0x[0-9a-f]{6,}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")

_ORIGINS = "_origins"  # Among the attributes, where a name with an underscore is never put on a rebuilt exception.
_MAX_ORIGINS = 16  # Deeper than libraries wrap one another's errors. It also ends a chain that is a loop.

_LINKED = "_linked"  # The errors that it holds, each as `[position of its holder, under which name, description]`.
_MAX_LINKED = 100  # A task group seldom has more failures. It also ends a chain that is a loop.
_TRACEBACK = "_traceback"
_MAX_FRAMES = 20  # The innermost. Those above them are mostly LangGraph's.
_OWN_PACKAGE = __name__.partition(".")[0]
_RELATIONS = {"": "member", "__cause__": "cause", "__context__": "context"}
_READER_LEFT = "It was stopped from outside: its caller stopped reading its stream."
_GROUP_MESSAGE = "_message"
_VALIDATION = "_validation"  # Pydantic's `[title, errors()]`.


def describe(error: BaseException) -> list[Any]:
    """An error as the journal holds it.

    That is `[class name, message, repr, "module:class" of it and its bases, attributes as JSON]`.
    """
    described = _describe_alone(error)
    if origins := [failure_hash(_describe_alone(origin)) for origin in islice(_origins(error), _MAX_ORIGINS)]:
        described[4][_ORIGINS] = json.dumps(origins)
    if linked := [[holder, name, _describe_alone(held, is_held=True)] for holder, name, held in _linked(error)]:
        described[4][_LINKED] = json.dumps(linked)
    return described


def _linked(error: BaseException) -> list[tuple[int, str, BaseException]]:
    """Its cause, members and attributes that are errors, then theirs. The error itself has position 0."""
    found = [(0, "", error)]
    for position, (_, _, holder) in enumerate(found):
        members = holder.exceptions if isinstance(holder, BaseExceptionGroup) else ()
        held = [*(("", member) for member in members), ("__cause__", holder.__cause__)]
        held += [("__context__", _handled(holder))]
        held += [(name, value) for name, value in vars(holder).items() if not name.startswith("_")]
        found += [(position, name, value) for name, value in held if isinstance(value, BaseException)]
        del found[_MAX_LINKED + 1 :]
    return found[1:]


def _handled(error: BaseException) -> BaseException | None:
    """The error in whose `except` block this one was raised. Not one that the graph's caller was handling."""
    caught = None if error.__suppress_context__ else error.__context__
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return caught if caught and caught.__traceback__ and caught.__traceback__.tb_frame in frames else None


def _traceback(error: BaseException) -> list[str]:
    """Where an error was raised, without the lines' source, in which a secret may be spelled out."""
    return [
        f'File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}'
        for frame, line in traceback.walk_tb(error.__traceback__)
        if str(frame.f_globals.get("__name__")).partition(".")[0] != _OWN_PACKAGE
    ][-_MAX_FRAMES:]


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


def _describe_alone(error: BaseException, *, is_held: bool = False) -> list[Any]:
    """`describe`, without the errors that it holds or passes on."""
    classes = [f"{kind.__module__}:{kind.__qualname__}" for kind in type(error).__mro__[:-1]]
    message, shown = (CREDENTIAL.sub("***", text) for text in (str(error), repr(error)))
    if is_held:  # No hash stands on its text, so more can be left out.
        message, shown = URL_PASSWORD.sub("", message), URL_PASSWORD.sub("", shown)
    attributes = dict(attributes_of(error, message))
    if isinstance(error, Exception) and (lines := _traceback(error)):
        attributes[_TRACEBACK] = json.dumps(lines)
    if isinstance(error, BaseExceptionGroup):
        attributes[_GROUP_MESSAGE] = CREDENTIAL.sub("***", error.message)
    elif isinstance(error, ValidationError) and (validation := _validation(error)):
        attributes[_VALIDATION] = validation
    return [type(error).__name__, message, shown, classes, attributes]


def _validation(error: ValidationError) -> str | None:
    """The problems of a pydantic error as JSON, without inputs that are secret or too large."""
    problems: list[Any] = error.errors()
    without = [{**problem, "input": None} for problem in problems]
    safe = [b if any(map(names_a_secret, a["loc"])) else a for a, b in zip(problems, without, strict=True)]
    return encode("errors", [error.title, safe]) or encode("errors", [error.title, without])


def summary(described: Sequence[Any], status: str = "failed") -> str | None:
    """A described error in one line. None if there was no error."""
    if not described:
        return None
    name, message = described[:2]
    if status == "stopped" and name == GeneratorExit.__name__:
        return _READER_LEFT
    return f"{name}: {message}" if name and message else name or message


def details(described: Sequence[Any], status: str = "failed") -> dict[str, Any] | None:
    """A described error with its traceback and the errors inside it, as `Step.exception` has it."""
    if not described:
        return None
    found = [_details_alone(described) | {"error": summary(described, status)}]
    with suppress(Exception):  # A file may hold anything here.
        for holder, name, inner in json.loads(described[4].get(_LINKED, "[]"))[:_MAX_LINKED]:
            inside = found[holder]["inside"]
            found.append({"relation": _RELATIONS.get(name, name), **_details_alone(inner)})
            inside.append(found[-1])
    return found[0]


def _details_alone(described: Sequence[Any]) -> dict[str, Any]:
    lines: list[str] = []
    with suppress(Exception):
        lines = list(map(str, json.loads(described[4].get(_TRACEBACK, "[]"))))
    return {"error": summary(described), "traceback": lines, "inside": []}


def failure_hash(described: Sequence[Any]) -> str:
    """The hash of an error's class and message, without the addresses and ids in that."""
    return link(described[0], _RANDOM.sub("", described[1]))


def failure_hashes(described: Sequence[Any]) -> list[str]:
    """The `failure_hash` of an error, and those of the errors that it passes on."""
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
    with suppress(Exception):  # A file may hold anything here.
        linked = json.loads(described[4].get(_LINKED, "[]"))[:_MAX_LINKED]
        held: dict[int, list[tuple[str, Exception]]] = {}
        for position, (holder, name, inner) in reversed(list(enumerate(linked, 1))):
            held.setdefault(holder, []).insert(0, (name, _holding(inner, held.pop(position, []))))
        return _holding(described, held.get(0, []))
    return _holding(described, [])


def _holding(described: Sequence[Any], held: list[tuple[str, Exception]]) -> Exception:
    """A rebuilt error with the rebuilt errors that it holds, each under its name. A group's members have none."""
    error = _rebuild_alone(described, [member for name, member in held if not name])
    for name, other in held:
        if name == "__cause__":
            error.__cause__ = other
        elif name and not name.startswith("_"):
            vars(error)[name] = other
    return error


def _rebuild_alone(described: Sequence[Any], members: list[Exception]) -> Exception:
    """An instance of the nearest class that is loaded, or of a subclass made so that it prints as recorded."""
    name, message, shown, classes, attributes = described
    looks = {"__str__": lambda _: message, "__repr__": lambda _: shown}
    for kind in filter(None, map(imported_exception, classes)):
        for disguised in (False, True):
            try:
                built: Any = type(name, (kind,), {**looks, "__module__": kind.__module__}) if disguised else kind
                error = _blank(built, message, attributes, members)
                restore(error, attributes)
                if (type(error).__name__, str(error), repr(error)) == (name, message, shown):
                    return error
            except Exception:
                continue  # A class that is final, or that prints from attributes we lack: try the next.
    unknown: Exception = type(name, (Exception,), looks)(message)
    return unknown


def _blank(kind: Any, message: str, attributes: Mapping[str, str], members: list[Exception]) -> Exception:
    """An instance with what its class keeps outside its `__dict__`."""
    error: Exception
    if issubclass(kind, BaseExceptionGroup):
        error = ExceptionGroup.__new__(kind, attributes[_GROUP_MESSAGE], members)
        error.args = (attributes[_GROUP_MESSAGE], members)
    elif issubclass(kind, ValidationError):
        error = _validation_error(kind, attributes[_VALIDATION])
    else:
        error = kind.__new__(kind)
        error.args = (message,)
    return error


def _validation_error(kind: Any, stored: str) -> Exception:
    """A pydantic error that repeats the recorded problems.

    Pydantic would word each problem anew, from a context that is not all on record.
    """

    def errors(_: object, **include: bool) -> list[dict[str, Any]]:
        parts = {"url": "include_url", "ctx": "include_context", "input": "include_input"}
        return [
            {
                key: tuple(value) if key == "loc" else value
                for key, value in each.items()
                if include.get(parts.get(key, ""), True)
            }
            for each in json.loads(stored)[1]
        ]

    def as_json(self: Any, *, indent: int | None = None, **include: bool) -> str:
        separators = (",", ":") if indent is None else None
        return json.dumps(errors(self, **include), indent=indent, separators=separators, ensure_ascii=False)

    title, problems = json.loads(stored)
    methods = {"errors": errors, "json": as_json, "error_count": lambda _: len(problems), "__module__": kind.__module__}
    built: Any = type(kind.__name__, (kind,), methods)
    error: Exception = built.from_exception_data(title, [])
    return error


def _subclasses(kind: type) -> list[type]:
    """A class's subclasses, newest first: a function that is called twice defines its local classes twice."""
    children: list[type] = kind.__subclasses__()
    return [found for child in reversed(children) for found in (child, *_subclasses(child))]
