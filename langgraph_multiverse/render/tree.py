"""A state as a tree that is opened a level at a time, and searched."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from jsonpointer import escape

from langgraph_multiverse.render.digests import compact, gist, is_message, shorten
from langgraph_multiverse.render.formats import count

PAGE = 40
LATEST = 12
MOST_MATCHES = 100
SHORT = 90
_CONTEXT = 50


class StateItem(NamedTuple):
    """One row of a state's tree."""

    key: str
    pointer: str
    value: Any

    @property
    def is_branch(self) -> bool:
        """Whether it holds other rows."""
        return isinstance(self.value, dict | list) and bool(self.value)

    @property
    def is_long(self) -> bool:
        """Whether it is text that does not fit on its row."""
        return isinstance(self.value, str) and (len(self.value) > SHORT or "\n" in self.value)

    @property
    def role(self) -> str | None:
        """Who speaks, if it is a message."""
        return self.value["role"] if is_message(self.value) else None

    @property
    def preview(self) -> str:
        """What its row shows while it is closed."""
        if self.role:
            return gist(self.value, SHORT)
        if isinstance(self.value, dict):
            return shorten(", ".join(islice(self.value, 12)), SHORT)
        return count(len(self.value), "item") if isinstance(self.value, list) else shorten(compact(self.value), SHORT)


class Level(NamedTuple):
    """The rows that are shown of one container, and how many are left out."""

    nodes: list[StateItem]
    left: int
    """How many are on later pages. A list is paged from its end, where its news is."""


class SearchHit(NamedTuple):
    """A row that holds the searched text, and the text around it."""

    node: StateItem
    before: str
    text: str
    after: str


def level(node: StateItem, skip: int = 0, *, is_paged: bool = False) -> Level:
    """One page of a container's rows.

    Where more can be loaded, a list begins with so few items that its last is in sight.
    """
    size = len(node.value)
    page = LATEST if is_paged and not skip and isinstance(node.value, list) else PAGE
    left = max(size - skip - page, 0)
    start, end = (left, max(size - skip, 0)) if isinstance(node.value, list) else (skip, skip + page)
    return Level(list(_children(node, start, end)), left)


def search(root: StateItem, query: str) -> tuple[list[SearchHit], bool]:
    """The keys and values that hold the text, in any letter case, and whether there are more."""
    found = list(islice(_matches(root, re.compile(re.escape(query), re.IGNORECASE)), MOST_MATCHES + 1))
    return found[:MOST_MATCHES], len(found) > MOST_MATCHES


def _children(node: StateItem, start: int = 0, end: int | None = None) -> Iterator[StateItem]:
    items = node.value.items() if isinstance(node.value, dict) else enumerate(node.value)
    return (
        StateItem(str(key), f"{node.pointer}/{escape(str(key))}", value) for key, value in islice(items, start, end)
    )


def _matches(node: StateItem, pattern: re.Pattern[str]) -> Iterator[SearchHit]:
    text = "" if node.is_branch else compact(node.value)
    if found := pattern.search(text):
        start, end = max(found.start() - _CONTEXT, 0), found.end() + _CONTEXT
        before = "…" * (start > 0) + text[start : found.start()]
        yield SearchHit(node, before, found[0], text[found.end() : end] + "…" * (end < len(text)))
    elif not node.key.isdecimal() and pattern.search(node.key):
        yield SearchHit(node, node.preview, "", "")
    if node.is_branch:
        for child in _children(node):
            yield from _matches(child, pattern)
