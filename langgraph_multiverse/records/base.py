"""What all records share."""

import difflib
import gc
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, ValidatorFunctionWrapHandler, model_validator
from pydantic.alias_generators import to_snake

from langgraph_multiverse.errors import LimitError
from langgraph_multiverse.os_fork import at_fork

MAX_NESTING = 100
"""Levels of nesting in what people write: specs, interventions and policies."""

MOST_PROBLEMS = 20

_SURROGATE = re.compile("[\ud800-\udfff]")


class _SignatureOnceBuilt:
    """Stands for a record's signature until its model is built, which is put off so that importing is quick."""

    def __get__(self, instance: object, owner: type[BaseModel]) -> inspect.Signature:
        if instance is not None:
            raise AttributeError("__signature__")
        owner.model_rebuild()
        return inspect.signature(owner)


class Record(BaseModel):
    """The base of all records: frozen, typed and JSON-ready, so that `model_dump(mode="json")` always works."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, defer_build=True)

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        """Have `help()` and notebooks list the fields of a record that has not been used yet."""
        super().__pydantic_init_subclass__(**options)
        if not cls.__pydantic_complete__:
            type.__setattr__(cls, "__signature__", _SignatureOnceBuilt())

    def __str__(self) -> str:
        return repr(self)


class Spec(Record):
    """A record that people write. Keys may be camelCase, and an unknown one is an error."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, data: object) -> object:
        return cls.normalised(snake_keys(data)) if isinstance(data, dict) else data

    @model_validator(mode="wrap")
    @classmethod
    def _spell_keys(cls, data: object, validate: ValidatorFunctionWrapHandler) -> Any:
        """Make every key a string.

        Pydantic passes a mapping to a class's own `__init__` as keywords, before any other validator sees it.
        """
        return validate({str(key): value for key, value in data.items()} if isinstance(data, dict) else data)

    @classmethod
    def normalised(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Rewrite accepted shorthands into fields."""
        return data


def snake_keys(data: dict[Any, Any]) -> dict[str, Any]:
    """The mapping with its keys in snake_case."""
    respelled: dict[str, Any] = {}
    for key, value in data.items():
        name = to_snake(str(key).strip())
        if name in respelled:
            raise ValueError(f"{name!r} is given twice, in two spellings; keep one")
        respelled[name] = value
    return respelled


def check_storable(data: object) -> None:
    """Refuse plain data that JSON or MessagePack would, before anything recurses into it."""
    layer = [data]
    for _ in range(MAX_NESTING + 1):
        below: dict[int, Any] = {}
        for item in layer:
            if isinstance(item, dict | list | tuple):
                below.update(
                    (id(each), each) for each in (chain(item, item.values()) if isinstance(item, dict) else item)
                )
            elif isinstance(item, int) and not -(2**63) <= item < 2**64:
                raise ValueError("a whole number may take 64 bits. Give a larger one as text.")
            elif isinstance(item, str) and not item.isascii() and _SURROGATE.search(item):
                raise ValueError(f"{item!a:.60} holds half of a surrogate pair, which is no character.")
        if not (layer := list(below.values())):
            return
    raise LimitError(f"An intervention or a policy may be nested {MAX_NESTING} levels deep, and this is deeper.")


def index_in(text: str, length: int) -> int | None:
    """The position that the text spells, if there is one such among that many items."""
    return int(text) if text.isascii() and text.isdigit() and len(text) < 20 and int(text) < length else None


class Lazy:
    """A value that is loaded when first asked for. Every request of a long run at once would be quadratic."""

    __slots__ = ("_load", "_value")

    def __init__(self, load: Callable[[], Any] | None, value: Any = None) -> None:
        self._load = load
        self._value = value

    @classmethod
    def of(cls, value: Any) -> "Lazy":
        """One that is loaded already."""
        return cls(None, value)

    def get(self) -> Any:
        """The value, which is kept from then on."""
        if (load := self._load) is not None:
            self._value = load()
            self._load = None
        return self._value

    def peek(self) -> Any:
        """The value, without keeping it in memory."""
        return self._value if (load := self._load) is None else load()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Lazy) and (self is other or self.peek() == other.peek())

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Lazy, (None, self.peek())


NOTHING = Lazy.of(None)


class LazyRecord(Record):
    """A record whose property `x` is backed by a field `lazy_x`; either may be given to build it."""

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = {f"lazy_{name}": Lazy.of(data[name]) for name in cls.model_computed_fields if name in data}
        return {**data, **given} if given else data


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the closest known words, or all of them."""
    options = list(known)
    close = difflib.get_close_matches(word, options, n=3)
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else f"Known: {', '.join(options[:20]) or 'none'}."


def explain(error: ValidationError, *models: type[BaseModel]) -> str:
    """A validation error as one short sentence a problem."""
    sentences = []
    for problem in error.errors()[:MOST_PROBLEMS]:
        place = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            known = [name for model in models for name in model.model_fields]
            sentences.append(f"unknown key {place!r}. {nearest(str(problem['loc'][-1]), known)}")
        else:
            sentences.append(f"{place}: {problem['msg']}".removeprefix(": ").replace("Value error, ", ""))
    return " ".join(sentences)


_pauses: list[None] = []
at_fork(after_in_child=lambda: gc.enable() if _pauses else None)  # The thread that would have done so is not there.


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the garbage collector off for a block.

    Reading a long history makes many objects and no garbage.

    Collections on the way would promote them all, and so bring on full collections, each of which costs more than
    reading a hundred checkpoints.
    """
    if not gc.isenabled():
        yield
        return
    _pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        _pauses.pop()
