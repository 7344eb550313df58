"""LangGraph's `Send`, `Command` and `Overwrite`, which hold state and so are taken apart like a list or a dict.

They belong to `langgraph`, which the saver does not depend on. So they are recognised by name, and imported only to
build one, as LangGraph's own serializer does.
"""

import dataclasses
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

from langgraph_multiverse.store.codec import nodes

MODULE = "langgraph.types"

_STORED = {
    nodes.SEND: ("Send", ("node", "arg")),
    nodes.COMMAND: ("Command", ("graph", "update", "resume", "goto")),
    nodes.OVERWRITE: ("Overwrite", ("value",)),
}
"""For each extension type, its class and the fields that it holds."""
_TAGS = {name: tag for tag, (name, _) in _STORED.items()}


def take_apart(value: object) -> tuple[int, list[object]] | None:
    """The value's extension type and fields. None for any other class, or if it sets a field that is not stored."""
    kind: type = type(value)
    if kind.__module__ != MODULE or (tag := _TAGS.get(kind.__name__)) is None:
        return None
    stored, defaults = _STORED[tag][1], _defaults(kind)
    if not all(name in defaults for name in stored):
        return None
    if any(getattr(value, name, None) != default for name, default in defaults.items() if name not in stored):
        return None
    return tag, [getattr(value, name) for name in stored]


def put_together(tag: int, fields: Sequence[object]) -> object:
    """The value that `take_apart` was given."""
    name, stored = _STORED[tag]
    return graph_type(name)(**dict(zip(stored, fields, strict=True)))


@lru_cache
def graph_type(name: str) -> Any:
    """The class of this name in `langgraph.types`."""
    return getattr(import_module(MODULE), name)


@lru_cache
def _defaults(kind: type) -> dict[str, object]:
    """Each field of the class as it is installed, with the value that means that it is not set."""
    if dataclasses.is_dataclass(kind):
        return {field.name: field.default for field in dataclasses.fields(kind)}
    return dict.fromkeys(getattr(kind, "__slots__", ()))
