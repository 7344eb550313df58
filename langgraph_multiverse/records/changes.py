"""What differs between two sequences, two texts or two pieces of plain data."""

import json
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, TypeVar

from jsonpointer import escape
from pydantic import computed_field
from rapidfuzz.distance import Indel, Levenshtein

from langgraph_multiverse.records.base import Record

T = TypeVar("T")
Piece = tuple[Literal["same", "removed", "added"], str]

_WORD = re.compile(r"\w+(?:['\u2019]\w+)?|\s+|[^\w\s]")
_LARGEST_TABLE = 20_000**2
"""A longest common subsequence takes a bit for each pair of items. Edit distance needs no such table."""
_MOST_WORDS = 200_000
_CONTEXT = 30
_LINE = 80


class Change(Record):
    """One difference between two pieces of plain data."""

    op: Literal["add", "remove", "replace"]
    path: str
    """A JSON Pointer, valid once the changes before this one are made."""
    before: Any = None
    after: Any = None
    subject: str = ""
    """What changed, such as `get_fare result` or `update`."""

    @computed_field(repr=False)  # type: ignore[prop-decorator]
    @property
    def words(self) -> list[Piece] | None:
        """Where a text became another: both, as runs of words that are the same, removed or added."""
        is_text = isinstance(self.before, str) and isinstance(self.after, str)
        return changed_words(self.before, self.after) if is_text else None

    def as_operation(self) -> dict[str, Any]:
        """The change as an operation of JSON Patch (RFC 6902)."""
        return {"op": self.op, "path": self.path, **({} if self.op == "remove" else {"value": self.after})}

    def __str__(self) -> str:
        """Changed words in the marks of `git diff --word-diff`. What is long and mostly new takes a line a side."""
        place = printable(f"{self.subject} {self.path}").strip() or "value"
        words, before, after = self.words, self.before, self.after
        if words and not _is_rewritten(words):
            return f"{place}: {_marked(words)}"
        if words and words[0][0] == "same" and (skipped := len(words[0][1]) - _CONTEXT) > 0:
            before, after = f"...{before[skipped:]}", f"...{after[skipped:]}"
        removed = "" if self.op == "add" else f"[-{brief(before)}-]"
        added = "" if self.op == "remove" else f"{{+{brief(after)}+}}"
        if removed and added and len(removed + added) > _LINE:
            return f"{place}:\n  {removed}\n  {added}"
        return f"{place}: {removed}{added}"


def align(
    first: Sequence[T], second: Sequence[T], *keys: Callable[[T], Hashable]
) -> Iterator[tuple[T | None, T | None]]:
    """Pair items in order. Each key pairs what the stricter keys before it have left between their matches."""
    if not (keys and first and second):
        yield from ((item, None) for item in first)
        yield from ((None, item) for item in second)
        return
    key, *looser = keys
    i = j = 0
    for start, other, size in _matches([key(item) for item in first], [key(item) for item in second]):
        yield from align(first[i:start], second[j:other], *looser)
        i, j = start + size, other + size
        yield from zip(first[start:i], second[other:j], strict=True)


def _matches(first: Sequence[Hashable], second: Sequence[Hashable]) -> list[tuple[int, int, int]]:
    """Equal stretches as `(start, other start, size)`, ending with an empty one at the ends of both."""
    numbers: dict[Hashable, int] = {}
    a, b = ([numbers.setdefault(key, len(numbers)) for key in keys] for keys in (first, second))
    small = len(a) * len(b) <= _LARGEST_TABLE
    edits = Indel.editops(a, b) if small else Levenshtein.editops(a, b, score_hint=64)
    return [(block.a, block.b, block.size) for block in edits.as_matching_blocks()]


def changed_words(before: str, after: str) -> list[Piece]:
    """Two texts as one list of pieces, each the same in both, removed or added."""
    a, b = _split(before, after)
    pieces: list[Piece] = []
    i = j = 0
    for start, other, size in _matches(a, b):
        same = "".join(a[start : start + size])
        is_inside = (start > i or other > j) and start + size < len(a) and other + size < len(b)
        # A lone space or short word that two rewritten passages share is chance, and chops them up.
        if size and is_inside and len(same.strip()) <= 3:
            continue
        pieces += [("removed", "".join(a[i:start])), ("added", "".join(b[j:other])), ("same", same)]
        i, j = start + size, other + size
    return [piece for piece in pieces if piece[1]]


def _split(before: str, after: str) -> tuple[list[str], list[str]]:
    """Into words; or, where there are too many to align quickly, into lines or not at all."""
    for split in (_WORD.findall, lambda text: text.splitlines(keepends=True)):
        a, b = split(before), split(after)
        if len(a) + len(b) <= _MOST_WORDS:
            return a, b
    return [before], [after]


def changes(before: object, after: object, subject: str = "", path: str = "") -> Iterator[Change]:
    """The changes that turn one piece of plain data into another. Lists are aligned, so an insertion is one."""
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            place = f"{path}/{escape(key)}"
            if key not in after:
                yield Change(op="remove", path=place, before=before[key], subject=subject)
            elif key not in before:
                yield Change(op="add", path=place, after=after[key], subject=subject)
            else:
                yield from changes(before[key], after[key], subject, place)
    elif isinstance(before, list) and isinstance(after, list):
        yield from _list_changes(before, after, subject, path)
    elif type(before) is not type(after) or before != after:
        yield Change(op="replace", path=path, before=before, after=after, subject=subject)


def _list_changes(before: list[Any], after: list[Any], subject: str, path: str) -> Iterator[Change]:
    a, b = ([(repr(item), item) for item in items] for items in (before, after))
    position = 0
    for old, new in align(a, b, lambda item: item[0], lambda item: _shape(item[1])):
        if old and new and old[0] != new[0]:
            yield from changes(old[1], new[1], subject, f"{path}/{position}")
        elif old and not new:
            yield Change(op="remove", path=f"{path}/{position}", before=old[1], subject=subject)
        elif new and not old:
            yield Change(op="add", path=f"{path}/{position}", after=new[1], subject=subject)
        position += new is not None


def _shape(item: object) -> Hashable:
    """Equal for items that are worth comparing, such as two results of one tool."""
    if isinstance(item, dict):
        return repr(item.get("role")), repr(item.get("name")), "tool_calls" in item
    return type(item).__name__


def brief(value: object, width: int = 160) -> str:
    """Plain data on one line that is safe for a terminal. A message is what it calls and says."""
    if isinstance(value, dict) and "role" in value and "content" in value:
        calls = [
            f"{call.get('name')}({brief(call.get('args'), width)})"
            for call in (value["tool_calls"] if isinstance(value.get("tool_calls"), list) else ())
            if isinstance(call, dict)
        ]
        said = [brief(value["content"], width)] if value["content"] or not calls else []
        value = f"{value['role']}: {' '.join([*calls, *said])}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return printable(text if len(text) <= width else f"{text[: width - 3]}...")


def printable(text: str) -> str:
    """Text with all that is not printable, line breaks too, spelled out as escapes."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _is_rewritten(words: Sequence[Piece]) -> bool:
    same, removed, added = (
        sum(len(text) for kind, text in words if kind == each) for each in ("same", "removed", "added")
    )
    return same < removed + added and min(removed, added) > _CONTEXT


def _marked(words: Sequence[Piece], most: int = 18) -> str:
    parts = []
    for position, (kind, text) in enumerate(words[:most]):
        if kind != "same":
            parts.append(f"[-{brief(text)}-]" if kind == "removed" else f"{{+{brief(text)}+}}")
            continue
        head = text[:_CONTEXT] if position else ""
        tail = text[-_CONTEXT:] if position + 1 < len(words) else ""
        parts.append(printable(text if len(text) <= len(head + tail) + 3 else f"{head}...{tail}"))
    return "".join(parts) + (" ... and more" if len(words) > most else "")
