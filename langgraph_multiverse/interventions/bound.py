"""Matching one intervention's target, in the base run and in a replay alike."""

import copy
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from langgraph_multiverse.hashing import digest
from langgraph_multiverse.interventions.fork_point import Cut
from langgraph_multiverse.records.interventions import (
    ContextMask,
    Intervention,
    MessagePatch,
    ModelResponseSubstitution,
    StateMask,
    StatePatch,
    ToolArgsPatch,
)
from langgraph_multiverse.records.patch import PatchError

T = TypeVar("T")


class Place(NamedTuple):
    """Where in a run something happens."""

    moment: Literal["start", "call", "end"] = "call"
    address: str = ""
    path: tuple[str, ...] = ()
    turn: int | None = None
    call_kind: str | None = None
    call: str | None = None
    """The label of the recorded call that this one is, or stands for."""
    diverged: bool = False
    """Whether the replay has already left the record."""


class Subject(NamedTuple):
    """What a target's content keys are compared with."""

    value: Any = None
    text: str = ""
    role: str | None = None
    message: str | None = None
    tools: Sequence[str | None] = ()
    tool_call_ids: Sequence[str | None] = ()
    namespace: tuple[str, ...] | None = None
    key: str | None = None
    identity: Callable[[], Hashable] | None = None
    """For what is met again and again, like a message in each request, yet is one occurrence."""


class Match(NamedTuple):
    place: Place
    key: Hashable
    value: Any
    misfit: PatchError | None


class Aim:
    def __init__(self, intervention: Intervention, position: int = 0) -> None:
        self.intervention = intervention
        self.target = intervention.target
        self.payload = intervention.payload
        self.position = position
        self.cut: Cut | None = None
        self.inherited = False
        """It shaped the record that is being replayed, so what is served from there is patched already."""
        self.address: str | None = None
        self.label: str | None = None
        self.pinned: Match | None = None
        self.ordinal = 0
        self.earlier: list[Match] = []
        """With `occurrence`: the match that it picks in the base run, its number, and those before it."""
        self.first: Match | None = None
        self.proposals: set[Hashable] = set()
        self.in_requests = False
        """Whether it matches a message that is not written to state after the fork point."""
        self._reset()

    def _reset(self) -> None:
        self.fired = False
        self.matches: list[Match] | None = None
        self.done: set[Hashable] = set()
        """What a mechanism has dealt with, and must not again."""
        self._ordinals: dict[Hashable, int] = {}
        self._counts: dict[tuple[str, str | None], int] = {}
        self._chosen: Hashable | None = None
        self._lock = threading.RLock()

    def for_replay(self, skipped: Cut | None = None, *, inherited: bool = False) -> "Aim":
        """A copy with no history of its own. What `skipped` keeps counts towards `occurrence` unseen."""
        aim = copy.copy(self)
        aim._reset()
        aim.inherited = inherited or self.inherited
        for match in self.earlier if skipped else ():
            if skipped and skipped.keeps(match.place.address):
                aim._ordinals.setdefault(match.key, len(aim._ordinals))
        return aim

    def for_survey(self) -> "Aim":
        aim = self.for_replay()
        aim.matches = []
        return aim

    @property
    def reads_content(self) -> bool:
        target = self.target
        return any(key is not None for key in (target.text, target.artifact, target.message))

    @property
    def is_standing(self) -> bool:
        """Whether it still has work to do in turns after the recorded ones."""
        once = isinstance(self.intervention, StatePatch | StateMask) and self.target.node is None
        return not once and (self.target.occurrence is None or isinstance(self.intervention, ContextMask))

    def patches_answer_at(self, place: Place) -> bool:
        """Whether its first match is the answer of this model call, or a message that the call's step wrote."""
        first = self.first.place if self.first else None
        if first is None or first.address != place.address:
            return False
        if isinstance(self.intervention, ModelResponseSubstitution | ToolArgsPatch):
            return first.call == place.call
        return isinstance(self.intervention, MessagePatch) and first.moment == "end"

    def is_before_cut(self, place: Place) -> bool:
        if self.cut is None:
            return False
        if place.moment == "call":
            return self.cut.keeps_call(place.address, place.call)
        return (self.cut.keeps_start if place.moment == "start" else self.cut.keeps)(place.address)

    def covers(self, place: Place) -> bool:
        """Whether the target's keys of place hold. A step or node includes what runs inside it."""
        target, exact = self.target, place.moment == "start" or self.label is not None
        if self.address is not None and place.address != self.address:
            # A feed's address leads those of all its steps, but the step that it names is the input alone.
            inside = place.address.startswith(f"{self.address}/")
            if exact or not inside or ("/" not in self.address and not place.address.endswith("0:__start__")):
                return False
        if target.node is not None:
            route = f"/{'/'.join(place.path)}/"
            if not (route.endswith(f"/{target.node}/") if place.moment == "start" else f"/{target.node}/" in route):
                return False
        return (
            (self.label is None or self.label == place.call)
            and target.turn in (None, place.turn)
            and target.call_kind in (None, place.call_kind)
        )

    def selects(self, subject: Subject) -> bool:
        target = self.target
        namespace = target.namespace or ()
        return (
            target.role in (None, subject.role)
            and target.message in (None, subject.message)
            and target.key in (None, subject.key)
            and (target.text is None or target.text in subject.text)
            and (target.tool is None or target.tool in subject.tools)
            and (target.tool_call_id is None or target.tool_call_id in subject.tool_call_ids)
            and (subject.namespace or ())[: len(namespace)] == namespace
            and (target.artifact is None or target.artifact == digest(subject.value))
        )

    def apply(self, place: Place, subject: Subject, change: Callable[[], T], otherwise: T) -> T:
        """`change()` if the target picks this subject and the payload fits it. The caller checks `covers`."""
        if not self.selects(subject):
            return otherwise
        with self._lock:
            counted = self.matches is not None or self.target.occurrence is not None
            key = self._key(place, subject) if counted else None
            if self.matches is None and (not self._is_the_occurrence(place, key) or self.is_before_cut(place)):
                return otherwise
            try:
                changed, misfit = change(), None
                self.fired = True
            except PatchError as error:
                changed, misfit = otherwise, error
            if self.matches is not None:
                self.matches.append(Match(place, key, subject.value, misfit))
            return changed

    def hits(self, place: Place, subject: Subject) -> bool:
        return self.apply(place, subject, lambda: True, False)

    def _key(self, place: Place, subject: Subject) -> Hashable:
        if subject.identity:
            return subject.identity()
        site = place.address, place.call
        self._counts[site] = self._counts.get(site, -1) + 1
        return *site, self._counts[site]

    def _is_the_occurrence(self, place: Place, key: Hashable) -> bool:
        if self.target.occurrence is None:
            return True
        ordinal = self._ordinals.setdefault(key, len(self._ordinals))
        if self._chosen is None:
            # Counting follows a run that took another route, but parallel steps arrive in any order.
            pinned = self.pinned
            by_key = pinned and (not place.diverged or (isinstance(key, tuple) and _parallel(place, pinned.place)))
            if (
                key == pinned.key
                if pinned and by_key
                else ordinal == (self.ordinal if pinned else self.target.occurrence)
            ):
                self._chosen = key
        return key == self._chosen


def _parallel(one: Place, other: Place) -> bool:
    return one.address.partition(":")[0] == other.address.partition(":")[0] and one.call is not None


def covering(aims: Sequence[Aim], kind: Any, place: Place) -> list[Aim]:
    return [aim for aim in aims if isinstance(aim.intervention, kind) and aim.covers(place)]
