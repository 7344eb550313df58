"""Whether a recorded `@effect` call was given what this one is, beyond the arguments that the record shows.

A secret or a client differs between processes for no reason that matters. It matters if it comes from the run's data.
"""

import inspect
import json
import os
import re
from collections.abc import Callable, Iterator
from enum import IntEnum
from typing import Any

from pydantic import SecretBytes, SecretStr

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.capture.redaction import Marks, Withheld, WithheldPart
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.journal.entries import CallEntry, Entry, Kept, StepEnd, TurnStart
from langgraph_multiverse.journal.tree import RunTree, TreeCall
from langgraph_multiverse.replay.state.step import StepReplay
from langgraph_multiverse.values.hashing import plain

_KEY_NAME = re.compile(r"key|secret|credential|authorization|cookie|bearer|jwt|dsn", re.IGNORECASE)
_KEY_LENGTH = 20
"""From this many characters on, a withheld text counts as a key. An AWS access key id has just so many."""
_SCHEME = re.compile(r"^(bearer|basic|token) ", re.IGNORECASE)
_WORD = re.compile(r"\w+")


class Gap(IntEnum):
    """How far a withheld value is from the recorded call's."""

    NONE = 0
    DOUBT = 1
    """It differs as keys and connections do, or cannot be compared."""
    CHOICE = 2
    """It is another short text, as a name or an id would be."""
    DATA = 3
    """It differs, and comes from the run's data."""


def closest(
    running: StepReplay,
    frame: CallFrame,
    found: TreeCall,
    *,
    in_its_step: bool,
    among: Callable[[TreeCall], bool] = lambda call: True,
) -> tuple[TreeCall, Gap, str]:
    """`found`, or else an unused call with the same arguments and the same marks, which is then used in its place.

    With it come the widest gap between what it was given and what this call is, and the name of that part.
    """
    matcher, withheld = running.replay.matcher, frame.withheld
    assert withheld is not None
    if _marks(found)[:2] != withheld.marks[:2]:
        alike = running.replay.base_run.by_request.get((frame.name, frame.request_hash), ())
        free = (call for call in alike if call not in matcher.used and among(call))
        near = (call for call in free if call.step is found.step or not (in_its_step or matcher.is_kept(call)))
        if better := next((call for call in near if _marks(call)[:2] == withheld.marks[:2]), None):
            running.release(found)
            matcher.use(found := better)
    return found, *((Gap.NONE, "") if matcher.is_kept(found) else _widest_gap(running, withheld, _marks(found)))


def take_marks(frame: CallFrame, served: TreeCall) -> None:
    """Record for this call the marks of the one that it is served, so that the replay's record matches that."""
    frame.extra["withheld"] = _marks(served).stored()


def any_like(base_run: BaseRun, frame: CallFrame) -> TreeCall | None:
    """A call that was given just the same and did not fail, used or not."""
    withheld = frame.withheld
    calls = base_run.by_request.get((frame.name, frame.request_hash), ())
    same = (call for call in calls if not withheld or _marks(call)[:2] == withheld.marks[:2])
    return next((call for call in same if call.entry.kind == frame.kind and not call.entry.error), None)


def wanted_by(stub: object, frame: CallFrame) -> dict[str, Any]:
    """The withheld arguments that a stub names. `**args` gets no key, which it might well put in its result."""
    withheld = frame.withheld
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


def _is_secret_in_name_only(name: str, value: object) -> bool:
    """Whether an argument was withheld only for being called a token, as a page's or a currency's may be."""
    return name.endswith("token") and name.isidentifier() and not _looks_like_a_key(name, value)


def _looks_like_a_key(name: str, value: object) -> bool:
    if isinstance(value, SecretStr | SecretBytes) or _KEY_NAME.search(name.rpartition(".")[2]):
        return True
    return isinstance(value, str | None) and (not value or len(value) >= _KEY_LENGTH or _is_in_environment(value))


def _marks(call: TreeCall) -> Marks:
    return Marks.read((call.entry.extra or {}).get("withheld"))


def _widest_gap(running: StepReplay, withheld: Withheld, then: Marks) -> tuple[Gap, str]:
    """Compare each withheld part with the recorded call's mark. It gives the worst `Gap`, and that part's name."""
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
    known = _words_of(replay.tree) | _words(running.step.patch)
    for leaf in part.leaves:
        if isinstance(leaf, tuple | bool | None) or (isinstance(leaf, str) and _is_in_environment(leaf)):
            continue
        words = _words(_SCHEME.sub("", leaf) if isinstance(leaf, str) else leaf)
        if words and words <= known and not (new and words <= _words_of(replay.base_run.tree)):
            return True
    return False


def _is_in_environment(text: str) -> bool:
    return _SCHEME.sub("", text) in os.environ.values()


def _words(value: object) -> set[str]:
    text = json.dumps(plain(value), ensure_ascii=False) if value is not None else ""
    return set(_WORD.findall(re.sub(r"\\[nrt]", " ", text).casefold()))


def _words_of(tree: RunTree) -> set[str]:
    """The words in a run's inputs, updates and responses. Each entry is read once, as the tree grows."""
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
