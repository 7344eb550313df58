"""Comparing a sandbox's result with the record, ids and times aside, and translating between their ids.

A sandbox that books again makes up another booking id. The conversation goes on with the recorded one, so each later
call is given the sandbox's id in its place, and each later result the recorded id.
"""

import json
import re
import threading
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from typing import Any, NamedTuple

from langchain_core.messages import ToolMessage

_TIME = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:?\d\d)?|\d\d?:\d\d:\d\d(?:\.\d+)?"
_TOKEN = re.compile(rf"{_TIME}|\d+\.\d+|\w+(?:-\w+)*|\S")
_MOMENT = re.compile(rf"{_TIME}|1\d{{9}}(?:\.\d+|\d{{3}})?")
_TIME_NAME = re.compile(r"(_at|[a-z]At|(?i:timestamp|elapsed|latency|took)\w*)$")
_ID_NAME = re.compile(r"(?:^|(.*?)_)(?i:id|uuid|ref)$|(.*[a-z])I[dD]$|#$")
_ID = re.compile(r"(?i)(?=.*\d)(?:[a-z][\w-]{3,}|(?=.*[a-z])[\da-z-]{6,})|[a-f]{8,}")
"""Letters with digits, as in `BK-1043`, `re_3Nx8` and a uuid. `12A` and `v2` are too short to tell from data."""


class _Difference(NamedTuple):
    name: str
    """The key, or in text the word, that stands before it."""
    recorded: Any
    actual: Any


class _ShortId(NamedTuple):
    """One such as 7, which is an id only under a name that says so."""

    subjects: str
    """The name that it came under and the tool that gave it: what it is the id of is among these words."""
    recorded: str
    actual: str


class GeneratedIds:
    """The ids that one sandbox has made up in place of the recorded ones.

    They are learned by `match`, while the sandbox follows the record. A long id is then translated wherever it stands.
    A short one, such as 7, is translated only after a name that says what it is the id of, since the same number may
    also be an amount.
    """

    def __init__(self) -> None:
        self._long: dict[str, str] = {}
        """The sandbox's for each recorded one."""
        self._short: list[_ShortId] = []
        self._lock = threading.Lock()

    def match(self, recorded: object, actual: object, *, asked: object = None, tool: str = "") -> bool:
        """Whether two plain results are the same but for times and new ids, which are then paired.

        An id that was `asked` for is no new one.
        """
        known = set(_TOKEN.findall(json.dumps(asked, default=str)))
        ids = [each for each in _differences(recorded, actual) if not _is_time(each)]
        ids = [each for each in ids if self.for_sandbox(each.recorded, each.name) != each.actual]
        pairs = {(str(each.recorded), str(each.actual)) for each in ids}
        if not all(map(_is_id, ids)) or not len(pairs) == len(dict(pairs)) == len({actual for _, actual in pairs}):
            return False
        with self._lock:
            long = [(str(each.recorded), str(each.actual)) for each in ids if _is_long(each)]
            if any(old in known or old in self._long or new in self._long.values() for old, new in long):
                return False
            self._long = {**self._long, **dict(long)}
            short = (each for each in ids if not _is_long(each))
            self._short += [_ShortId(f"{name} {tool}".lower(), str(old), str(new)) for name, old, new in short]
        return True

    def for_sandbox(self, value: object, name: str = "") -> Any:
        """An argument with the sandbox's ids in place of the recorded ones. `name` is its parameter's."""
        return self._translated(value, name, self._long, back=False) if self._long or self._short else value

    def for_graph(self, value: object) -> Any:
        """A result with the recorded ids in place of the sandbox's."""
        if not (self._long or self._short):
            return value
        return self._translated(value, "", {new: old for old, new in self._long.items()}, back=True)

    def _translated(self, value: Any, name: str, long: Mapping[str, str], *, back: bool) -> Any:
        """A value with its ids replaced. It is the same object if it holds none."""
        changed: Any
        if isinstance(value, ToolMessage):
            changed = self._translated(value.content, name, long, back=back)
            return value if changed is value.content else value.model_copy(update={"content": changed})
        if type(value) is dict:
            changed = {key: self._translated(item, str(key), long, back=back) for key, item in value.items()}
            return value if all(changed[key] is value[key] for key in value) else changed
        if type(value) in (list, tuple):
            changed = type(value)(self._translated(item, name, long, back=back) for item in value)
            return value if all(new is old for new, old in zip(changed, value, strict=True)) else changed
        if type(value) not in (str, int):
            return value
        text, pieces, end = str(value), [], 0
        for before, token in _named_tokens(text, name):
            pieces += [text[end : token.start()], long.get(token[0]) or self._short_id(before, token[0], back=back)]
            end = token.end()
        changed = "".join([*pieces, text[end:]])
        return value if changed == text else int(changed) if type(value) is int and changed.isdecimal() else changed

    def _short_id(self, name: str, token: str, *, back: bool) -> str:
        if not self._short or not (named := _ID_NAME.search(name)):
            return token
        subject = (named[1] or named[2] or "").lower()
        pairs = _permutation({each.recorded: each.actual for each in self._short if subject in each.subjects})
        return ({new: old for old, new in pairs.items()} if back else pairs).get(token, token)


def _permutation(pairs: dict[str, str]) -> dict[str, str]:
    """The pairs, and a free id for each that they displace: a sandbox may give a recorded number to something else."""
    displaced, free = sorted(set(pairs.values()) - set(pairs)), sorted(set(pairs) - set(pairs.values()))
    return pairs | dict(zip(displaced, free, strict=False))


def _named_tokens(text: str, name: str) -> Iterator[tuple[str, re.Match[str]]]:
    """Each token of a text, with the word before it as its name."""
    for token in _TOKEN.finditer(text):
        yield name, token
        if token[0] == "#" or token[0][0].isalnum():
            name = token[0]


def _differences(recorded: object, actual: object, name: str = "") -> Iterator[_Difference]:
    """The smallest parts in which two results differ: leaves of data, JSON in a text included, or words."""
    if recorded == actual:
        return
    recorded, actual = _parsed(recorded), _parsed(actual)
    if isinstance(recorded, dict) and isinstance(actual, dict) and recorded.keys() == actual.keys():
        for key in recorded:
            yield from _differences(recorded[key], actual[key], str(key))
    elif isinstance(recorded, list) and isinstance(actual, list) and len(recorded) == len(actual):
        for pair in zip(recorded, actual, strict=True):
            yield from _differences(*pair, name)
    elif isinstance(recorded, str) and isinstance(actual, str):
        then, now = list(_named_tokens(recorded, name)), _TOKEN.findall(actual)
        if len(then) != len(now):
            yield _Difference(name, recorded, actual)
        else:
            both = zip(then, now, strict=True)
            yield from (_Difference(before, old[0], new) for (before, old), new in both if old[0] != new)
    elif recorded != actual:
        yield _Difference(name, recorded, actual)


def _parsed(value: object) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and value.startswith(("{", "[")) else value
    except (ValueError, RecursionError):
        return value


def _is_time(difference: _Difference) -> bool:
    name, *values = difference
    if not all(type(value) in (str, int, float) for value in values):
        return False
    today = {str(date.today() + timedelta(days)) for days in (-1, 0, 1)}
    is_today = values[1] in today and re.fullmatch(r"\d{4}-\d\d-\d\d", str(values[0]))
    return bool(is_today or _TIME_NAME.search(name) or all(_MOMENT.fullmatch(str(value)) for value in values))


def _is_id(difference: _Difference) -> bool:
    name, *values = difference
    is_word = all(type(value) in (str, int) and _TOKEN.fullmatch(str(value)) for value in values)
    return is_word and (_is_long(difference) or bool(_ID_NAME.search(name)))


def _is_long(difference: _Difference) -> bool:
    """Whether it can be told from other words wherever it stands."""
    is_named = bool(_ID_NAME.search(difference.name))
    return all(_ID.fullmatch(str(value)) or (is_named and len(str(value)) >= 6) for value in difference[1:])
