"""Noting where a value holds tuples, to put them back after a serializer has turned them into lists.

Code can tell the difference: rows print differently, and `("user", "hi")` is one message.
"""

import dataclasses
from typing import Any

from langchain_core.messages import ToolMessage
from langgraph.types import Command

Places = list[Any] | None
"""Where a value holds tuples: `[is it one itself, [key, places within that item], ...]`."""

_CONTAINERS = frozenset({dict, list, tuple, Command, ToolMessage})


def find_tuples(value: Any) -> Places:
    """Where a value holds tuples. None if nowhere."""
    kind = type(value)
    if kind not in _CONTAINERS:
        return None
    if kind is Command or kind is ToolMessage:
        return find_tuples(value.update if kind is Command else value.artifact)
    inner = [
        [key, places]
        for key, item in (value.items() if kind is dict else enumerate(value))
        if type(item) in _CONTAINERS and type(key) in (str, int) and (places := find_tuples(item))
    ]
    return [kind is tuple, *inner] if inner or kind is tuple else None


def restore_tuples(value: object, places: Places) -> Any:
    """A freshly thawed value with its tuples back. It may be changed in place."""
    if not places:
        return value
    if isinstance(value, Command):
        return dataclasses.replace(value, update=restore_tuples(value.update, places))
    if isinstance(value, ToolMessage):
        return value.model_copy(update={"artifact": restore_tuples(value.artifact, places)})
    if not isinstance(value, dict | list) or (isinstance(value, dict) and "$plain" in value):
        return value
    is_tuple, *inner = places
    for key, within in inner:
        value[key] = restore_tuples(value[key], within)
    return tuple(value) if is_tuple else value
