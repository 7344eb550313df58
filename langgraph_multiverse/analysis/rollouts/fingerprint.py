"""A hash of functions and the data they use. Stored rollouts are reused only while it stays the same."""

import functools
import hashlib
import re
import sys
import types
import uuid
from collections.abc import Iterator, Mapping

from langchain_core.language_models import BaseLanguageModel
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langgraph.pregel import Pregel
from pydantic import BaseModel

from langgraph_multiverse.compat.runnables import identifying_settings
from langgraph_multiverse.compat.stack import is_user_module
from langgraph_multiverse.values.hashing import digest

MAX_OBJECTS = 50_000
"""How many objects are read for one hash, so that a function which refers to a large table stays quick."""
_SCALARS = (str, bytes, int, float, complex, type(None))


def fingerprint(*values: object, mutable: bool = True) -> str:
    """A hash of these values, with the code and the data that any function among them uses.

    With `mutable=False`, lists, sets and mappings are searched for code only: agents keep logs in them.

    What is too large to read gets a random hash, so that nothing is reused on a guess.
    """
    hashed = hashlib.sha256()
    seen: dict[int, object] = {}
    pending = list(values)
    for _ in range(MAX_OBJECTS):
        if not pending:
            return hashed.hexdigest()[:32]
        value = pending.pop()
        if isinstance(value, _SCALARS):
            hashed.update(f"{value!a},".encode())
        elif id(value) not in seen:
            seen[id(value)] = value
            if isinstance(value, list | set | Mapping) and not mutable:
                items = list(value.values() if isinstance(value, Mapping) else value)
                pending += [item for item in items if callable(item) or isinstance(item, Runnable)]
            else:
                pending += _parts(value, mutable)
    return uuid.uuid4().hex


def _parts(value: object, mutable: bool) -> Iterator[object]:
    """What to hash in place of one object, by its kind."""
    yield type(value).__qualname__
    if isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, types.FunctionType):
        yield from _used_by(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, tuple(value.keywords.items()))
    elif isinstance(value, Mapping):
        yield from list(value.items())
    elif isinstance(value, set | frozenset):
        yield from sorted(map(digest, value))
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, types.ModuleType | types.BuiltinFunctionType):
        yield from (value.__name__, getattr(value, "__self__", None))
    elif isinstance(value, re.Pattern):
        yield from (value.pattern, value.flags)
    elif isinstance(value, type):
        yield value.__qualname__
        if not _is_library(value):
            yield from (item for item in vars(value).values() if isinstance(item, types.FunctionType))
    elif isinstance(value, BaseLanguageModel):
        yield digest(identifying_settings(value))
        yield from (item for item in vars(value).values() if isinstance(item, types.FunctionType))
    elif isinstance(value, Pregel):
        yield from (part for node in value.nodes.values() for part in (node.bound, *node.writers))
    elif isinstance(value, BaseTool):
        yield from (value.name, type(value), getattr(value, "func", None), getattr(value, "coroutine", None))
    elif hasattr(value, "__dict__") and (callable(value) or _holds_logic(value, mutable)):
        yield from (type(value), *vars(value).values())
    elif mutable and not hasattr(value, "__dict__"):
        yield digest(value)
    elif mutable:
        yield vars(value) if isinstance(value, BaseModel) else re.sub("0x[0-9a-f]+", "", repr(value))


def _holds_logic(value: object, mutable: bool) -> bool:
    """Whether an object's attributes are hashed. Clients, savers and stores change as they work, so theirs are not."""
    return isinstance(value, Runnable) or (mutable and not _is_library(type(value)))


def _used_by(function: types.FunctionType) -> Iterator[object]:
    """A function's code, defaults and closure and, if it is the user's own, the globals that it names."""
    yield from (function.__code__, function.__defaults__, tuple((function.__kwdefaults__ or {}).items()))
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
    if not _is_library(function):
        yield from (function.__globals__.get(name) for name in _names(function.__code__))


def _names(code: types.CodeType) -> Iterator[str]:
    """The global and attribute names in some code and in the functions inside it."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_library(thing: type | types.FunctionType) -> bool:
    name = thing.__module__ or ""
    file = getattr(sys.modules.get(name), "__file__", None)
    return name in sys.builtin_module_names or not is_user_module(name, file)
