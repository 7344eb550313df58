"""What an `@effect` is given but its record must not hold: secrets, `self`, and objects that are no data.

Each part leaves only a mark, keyed with the database's secret. No export holds that secret, so nothing can be guessed
from one.
"""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from itertools import islice
from pathlib import PurePath
from typing import Any, NamedTuple
from uuid import UUID

from langchain_core.messages import BaseMessage
from pydantic import BaseModel, SecretBytes, SecretStr

from langgraph_multiverse.store import Store
from langgraph_multiverse.values.secret_names import URL_PASSWORD, names_a_secret

MAX_PARTS = 64
"""An object with more fields is one part."""
MAX_LEAVES = 500
"""A part with more cannot be compared."""

_OBJECT_DEPTH = 2
_MAX_DEPTH = 20
_NAME_BYTES, _VALUE_BYTES = 3, 5
_SCALARS = (str, bytes, int, float, type(None), Enum, date, time, timedelta, Decimal, UUID, PurePath)
_SECRETS = (SecretStr, SecretBytes)
_COLLECTIONS = (list, tuple, set, frozenset)


class WithheldPart(NamedTuple):
    """One argument or variable of an effect that is kept out of the record."""

    name: str
    value: Any
    """As it was given."""
    leaves: list[Any]

    @property
    def is_scalar(self) -> bool:
        """Whether it is a single value, with no parts of its own."""
        return isinstance(self.value, _SCALARS + _SECRETS + (type,))


class Marks(NamedTuple):
    """The keyed hashes of what was withheld from one call, by which a replay tells whether it is the same."""

    key: bytes
    """Tells whether two calls' marks were made with the same secret."""
    values: dict[bytes, bytes]
    """By the mark of a part's name, that of its value. It is empty if the value is too large."""
    changed: list[bytes]
    """The parts that the call itself changed, such as a client's count of requests."""

    def stored(self) -> list[Any]:
        """As a call's `extra["withheld"]` holds them."""
        return [self.key, [name + value for name, value in self.values.items()], self.changed]

    @classmethod
    def read(cls, stored: Any) -> "Marks":
        """The inverse of `stored`. A call that withheld nothing has empty marks."""
        key, pairs, changed = stored or (b"", (), [])
        return cls(key, {pair[:_NAME_BYTES]: pair[_NAME_BYTES:] for pair in pairs}, changed)


class Withheld:
    """All that is kept out of the record of one effect's call."""

    def __init__(self, given: dict[str, Any], store: Store) -> None:
        self.given = given
        self._digest = store.codec.sealer.digest
        self.parts = self._parts()
        self.marks = Marks(self._digest(b"withheld", _NAME_BYTES), self._marks(self.parts), [])

    def after_the_call(self) -> Marks:
        """The marks from before the call, with the parts that have changed since."""
        before, after = self.marks.values, self._marks(self._parts())
        return self.marks._replace(changed=[name for name in before | after if before.get(name) != after.get(name)])

    def _parts(self) -> dict[bytes, WithheldPart]:
        found = (pair for name, value in self.given.items() for pair in _spread(name, value))
        return {
            self._mark(name, _NAME_BYTES): WithheldPart(name, value, list(islice(_leaves(value), MAX_LEAVES + 1)))
            for name, value in found
        }

    def _marks(self, parts: dict[bytes, WithheldPart]) -> dict[bytes, bytes]:
        return {
            name: b"" if len(part.leaves) > MAX_LEAVES else self._mark((part.name, part.leaves), _VALUE_BYTES)
            for name, part in parts.items()
        }

    def _mark(self, value: object, size: int) -> bytes:
        return self._digest(ascii(value).encode(), size)


def shown(value: object, withheld: dict[str, Any], path: str = "") -> Any:
    """The value as it may be recorded: itself, if it holds no secret. What that leaves untold goes to `withheld`."""
    if isinstance(value, str) and "@" in value and (found := URL_PASSWORD.findall(value)):
        withheld[f"{path}.credentials"] = "".join(found)
        return URL_PASSWORD.sub("", value)
    if isinstance(value, (*_SCALARS, BaseMessage, type)):
        return value
    if isinstance(value, list | tuple):
        items = [shown(item, withheld, f"{path}.{position}") for position, item in enumerate(value)]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if isinstance(value, Mapping | BaseModel) or dataclasses.is_dataclass(value):
        fields, kept = dict(value) if isinstance(value, Mapping | BaseModel) else _fields(value), {}
        for key, item in fields.items():
            name = f"{path}.{key}" if path else str(key)
            if names_a_secret(key):
                withheld[name] = item
            else:
                kept[key] = shown(item, withheld, name)
        return value if len(kept) == len(fields) and all(kept[key] is fields[key] for key in kept) else kept
    if isinstance(value, _SECRETS) or " at 0x" in str(value):
        withheld[path] = value
    return value


def _spread(name: str, value: object) -> list[tuple[str, Any]]:
    """An object as its class and its fields, each a part with a name. Any other value is one part."""
    fields = {} if isinstance(value, _SCALARS + _SECRETS + _COLLECTIONS) else _fields(value)
    if not 0 < len(fields) <= MAX_PARTS:
        return [(name, value)]
    return [(name, type(value)), *((f"{name}.{key}", item) for key, item in fields.items())]


def _leaves(value: object, objects: int = _OBJECT_DEPTH, depth: int = _MAX_DEPTH) -> Iterator[Any]:
    """The scalars in a value, and the names that tell where each stands, as 1-tuples."""
    if isinstance(value, _SECRETS):
        yield value.get_secret_value()
    elif isinstance(value, _SCALARS):
        yield value
    elif depth and isinstance(value, _COLLECTIONS):
        for item in value if isinstance(value, list | tuple) else sorted(value, key=repr):
            yield from _leaves(item, objects, depth - 1)
    else:
        is_data = isinstance(value, dict | BaseModel) or dataclasses.is_dataclass(value)
        yield (getattr(value, "__qualname__", "") if _is_code(value) else type(value).__qualname__,)
        for key, item in _fields(value).items() if depth and (is_data or objects) else ():
            yield (key if isinstance(key, _SCALARS) else type(key).__name__,)
            yield from _leaves(item, objects if is_data else objects - 1, depth - 1)


def _is_code(value: object) -> bool:
    return inspect.isclass(value) or inspect.isroutine(value) or inspect.ismodule(value)


def _fields(value: object) -> dict[Any, Any]:
    """The fields of an object, or the items of a dict, read without running its code."""
    if _is_code(value):
        return {}
    if isinstance(value, dict):  # Any other mapping may fetch its items from elsewhere.
        return dict(islice(value.items(), MAX_LEAVES))
    if isinstance(value, BaseModel):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    state: Any = object.__getstate__(value)  # The `__dict__`, or that and the slots.
    own, slots = state if isinstance(state, tuple) else (state, None)
    return {**(own or {}), **(slots or {})}
