"""Whether a recorded `@effect` call was given what this one is, beyond the arguments that the record shows.

A secret or a client differs between processes for no reason that matters. It matters if it comes from the run's data.
"""

import inspect
import json
import os
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

from pydantic import SecretBytes, SecretStr

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.capture.redaction import Marks, Withheld, WithheldPart
from langgraph_multiverse.hashing import plain
from langgraph_multiverse.journal.entries import CallEntry, Entry, Kept, StepEnd, TurnStart
from langgraph_multiverse.journal.tree import RunTree, TreeCall
from langgraph_multiverse.replay.state import ReplayState
from langgraph_multiverse.replay.step import StepReplay

_KEY_NAME = re.compile(r"key|secret|credential|authorization|cookie|bearer|jwt|dsn", re.IGNORECASE)
_KEY_LENGTH = 20
_SCHEME = re.compile(r"^(bearer|basic|token) ", re.IGNORECASE)
_WORD = re.compile(r"\w+")


class Gap(IntEnum):
    NONE = 0
    DOUBT = 1
    """It differs as keys and connections do, or cannot be compared."""
    CHOICE = 2
    """It is another short text, as a name or an id would be."""
    DATA = 3
    """It differs, and comes from the run's data."""


class EffectMatch(NamedTuple):
    call: TreeCall | None
    is_doubtful: bool = False
    obstacle: str | None = None
    """Why the call that has the same arguments is not this one."""


def match(running: StepReplay, frame: CallFrame, hint: TreeCall | None, withheld: Withheld) -> EffectMatch:
    replay, matcher = running.replay, running.replay.matcher
    with replay.lock:
        found = running.lookup(frame, hint)
        if found is None:
            return EffectMatch(None)
        as_recorded = replay.is_real or (running.on_record and running.has_same_input())
        as_recorded &= replay.is_real or found.step is running.recorded
        if _marks(found)[:2] != withheld.marks[:2]:
            alike = replay.base_run.by_request.get((frame.name, frame.request_hash), ())
            free = (call for call in alike if call not in matcher.used and not (replay.is_real and call.entry.error))
            near = (call for call in free if call.step is found.step or not (as_recorded or matcher.is_kept(call)))
            if better := next((call for call in near if _marks(call)[:2] == withheld.marks[:2]), None):
                running.release(found)
                matcher.used.add(found := better)
        gap, name = (Gap.NONE, "") if matcher.is_kept(found) else _widest_gap(running, withheld, _marks(found))
        # Given the same input, the same code makes the same call, so what differs is this process's set-up.
        if gap >= Gap.CHOICE and (not as_recorded or (replay.is_real and gap is Gap.DATA)):
            running.release(found)
            return EffectMatch(None, obstacle=f"whose `{name}` is not the recorded call's")
    frame.extra["withheld"] = _marks(found).stored()
    return EffectMatch(found, not replay.is_real and gap >= (Gap.CHOICE if as_recorded else Gap.DOUBT))


def any_like(replay: ReplayState, frame: CallFrame) -> TreeCall | None:
    """A call that was given just the same and did not fail, used or not."""
    withheld = frame.scratch.get("withheld")
    calls = replay.base_run.by_request.get((frame.name, frame.request_hash), ())
    same = (call for call in calls if not withheld or _marks(call)[:2] == withheld.marks[:2])
    return next((call for call in same if call.entry.kind == frame.kind and not call.entry.error), None)


def wanted_by(stub: Any, frame: CallFrame) -> dict[str, Any]:
    """The withheld arguments that a stub names. `**args` gets no key, which it might well put in its result."""
    withheld = frame.scratch.get("withheld")
    if not withheld or not callable(stub):
        return {}
    try:
        parameters = inspect.signature(stub).parameters
    except ValueError:
        return {}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {
        name: value
        for name, value in withheld.given.items()
        if name in parameters or (takes_any and _is_secret_in_name_only(name, value))
    }


def _is_secret_in_name_only(name: str, value: Any) -> bool:
    return name.endswith("token") and name.isidentifier() and not _looks_like_a_key(name, value)


def _looks_like_a_key(name: str, value: Any) -> bool:
    if isinstance(value, SecretStr | SecretBytes) or _KEY_NAME.search(name.rpartition(".")[2]):
        return True
    return isinstance(value, str | None) and (not value or len(value) >= _KEY_LENGTH or _is_in_environment(value))


def _marks(call: TreeCall) -> Marks:
    return Marks.read((call.entry.extra or {}).get("withheld"))


def _widest_gap(running: StepReplay, withheld: Withheld, then: Marks) -> tuple[Gap, str]:
    now, is_comparable = withheld.marks, withheld.marks.key == then.key
    gaps = [(Gap.DOUBT if then.values.keys() - now.values.keys() else Gap.NONE, "")]
    for mark, part in withheld.parts.items():
        if is_comparable and now.values[mark] and now.values[mark] == then.values.get(mark):
            continue
        if mark in then.changed:
            gap = Gap.DATA if part.is_scalar and _holds_data(running, part, new=True) else Gap.NONE
        elif not (is_comparable and part.is_scalar):
            gap = Gap.DATA if _holds_data(running, part, new=True) else Gap.DOUBT
        elif _holds_data(running, part, new=False):
            gap = Gap.DATA
        else:
            is_choice = isinstance(part.value, str | type) or hasattr(type(part.value), "__members__")
            gap = Gap.CHOICE if is_choice and not _looks_like_a_key(part.name, part.value) else Gap.DOUBT
        gaps.append((gap, part.name))
    return max(gaps, key=lambda pair: pair[0])


def _holds_data(running: StepReplay, part: WithheldPart, *, new: bool) -> bool:
    """Whether a leaf is made of words that this replay has been fed or has written; if `new`, and the base run not."""
    replay = running.replay
    known = _words_of(replay.own) | _words(running.step.patch)
    for leaf in part.leaves:
        if isinstance(leaf, tuple | bool | None) or (isinstance(leaf, str) and _is_in_environment(leaf)):
            continue
        words = _words(_SCHEME.sub("", leaf) if isinstance(leaf, str) else leaf)
        if words and words <= known and not (new and words <= _words_of(replay.base_run.tree)):
            return True
    return False


def _is_in_environment(text: str) -> bool:
    return _SCHEME.sub("", text) in os.environ.values()


def _words(value: Any) -> set[str]:
    text = json.dumps(plain(value), ensure_ascii=False) if value is not None else ""
    return set(_WORD.findall(re.sub(r"\\[nrt]", " ", text).casefold()))


def _words_of(tree: RunTree) -> set[str]:
    known: tuple[set[str], int] = tree.notes.get("words", (set(), 0))
    words, read = known
    entries = tree.entries[read:]
    for kept in filter(None, (kept for entry in entries for kept in _data_in(entry))):
        words |= _words(kept.thaw())
    tree.notes["words"] = words, read + len(entries)
    return words


def _data_in(entry: Entry) -> Iterator[Kept | None]:
    if type(entry) is TurnStart:
        yield from (entry.input, entry.settings, *(answer[1] for answer in entry.answers))
    elif type(entry) is StepEnd:
        yield from (entry.update, entry.patch)
    elif type(entry) is CallEntry:
        yield entry.response
