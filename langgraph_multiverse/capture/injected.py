"""What a tool changes in place in the state that it is injected with, so that serving the tool changes it too."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from operator import is_
from typing import Any

from langgraph_multiverse.compat.runnables import runtime_state

_MAX_DEPTH = 4  # The state, a field, a record in it, and a list in that.
_MAX_CONTAINERS = 200  # Copying so many takes about a tenth of a millisecond.

Path = tuple[Any, ...]


class InjectedContainers:
    """The lists, dicts and sets in a tool's injected arguments, each beside a shallow copy from before the call."""

    def __init__(self, roots: dict[str, Any]) -> None:
        found = islice(_containers(roots), _MAX_CONTAINERS)
        self._containers = {path: (container, container.copy()) for path, container in found}

    @classmethod
    def of(cls, given: object, visible: Mapping[str, Any]) -> "InjectedContainers | None":
        """Copy the containers in a tool's input that its callbacks do not show. None if there are no such arguments."""
        if not isinstance(given, dict) or len(given) <= len(visible):
            return None
        return cls({name: runtime_state(value) for name, value in given.items() if name not in visible})

    def changes(self) -> list[list[Any]]:
        """What has changed since the copies were made, each as `[path, operation, value]`."""
        return [
            [list(path), *change]
            for path, (now, before) in self._containers.items()
            for change in _changes(before, now.copy())
        ]

    def apply(self, changes: list[list[Any]]) -> None:
        """Make recorded `changes` to this call's containers."""
        for path, operation, value in changes:
            # The state is as recorded, or the tool would not be served. If not, the final state shows it.
            with suppress(LookupError, TypeError, AttributeError):
                _apply(self._containers[tuple(path)][0], operation, value)


def _containers(roots: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    """Each list, dict and set below the roots with its path, the shallowest first."""
    level: list[tuple[Path, Any]] = [((), roots)]
    seen: set[int] = set()
    for _ in range(_MAX_DEPTH):
        parents, level = level, []
        for path, parent in parents:
            items = parent.items() if type(parent) is dict else enumerate(parent) if type(parent) is list else ()
            for key, value in list(items):
                if type(value) in (list, dict, set) and type(key) in (str, int) and id(value) not in seen:
                    seen.add(id(value))
                    level.append(((*path, key), value))
                    yield level[-1]


def _changes(before: Any, now: Any) -> Iterator[tuple[str, Any]]:
    """The operations that turn one container's earlier copy into what it holds now."""
    if type(now) is dict:
        yield from (("delete", key) for key in before if key not in now)
        yield from (
            ("set", [key, value]) for key, value in now.items() if key not in before or before[key] is not value
        )
    elif type(now) is set:
        if now != before:
            yield "fill", list(now)
    elif len(now) < len(before) or not all(map(is_, before, now)):
        yield "fill", now
    elif len(now) > len(before):
        yield "extend", [len(before), now[len(before) :]]


def _apply(container: Any, operation: str, value: Any) -> None:
    """Make one change. Twice does no more than once, as tools that overlapped have each seen the other's change."""
    if operation == "extend":
        start, items = value
        container[start : start + len(items)] = items
    elif operation == "set":
        container[value[0]] = value[1]
    elif operation == "delete":
        del container[value]
    else:
        container.clear()
        (container.update if type(container) is set else container.extend)(value)
