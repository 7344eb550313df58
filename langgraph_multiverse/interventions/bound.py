"""Matching one intervention's target, in the base run and in a replay alike."""

import copy
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence, Set
from typing import Any, Literal, NamedTuple, TypeVar

from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.patch import PatchError
from langgraph_multiverse.values.hashing import digest

T = TypeVar("T")

Part = Literal[
    "request",  # What goes to a model: `requests.edit_request`
    "reply",  # A model's answer: `responses.edit_reply`
    "arguments",  # Of a tool call, proposed or made: `responses.edit_proposals` and `edit_arguments`
    "execution",  # Whether a tool may be called: `responses.is_masked`
    "result",  # Of a tool or an effect: `responses.edit_result`
    "documents",  # From a retriever: `responses.edit_documents`
    "memories",  # From the memory store: `responses.hide_memories`
    "decision",  # A human's answer: `responses.edit_answer`
    "fault",  # Whether any call is slow or fails: `responses.faults`
    "policy",  # Who answers any call: `responses.policy_at`
    "written",  # Messages as they enter the state: `messages.edit_written`
    "state",  # Before a step: `states.edit_state`
    "input",  # Of a turn: `states.edit_input`
]
"""What of a run can be edited. A replay passes each through the function named, and a dry run does the same with
what was recorded."""


class Kind(NamedTuple):
    """What one kind of intervention is: a row of `kinds.TABLE`."""

    edits: Set[Part]
    subject: str = ""
    """The text that it changes, as a diff names it. Without one, a diff names the kind."""
    edit_request: Callable[["BoundIntervention", "Location", Any], Any] | None = None
    """If it edits requests: its function from a `ModelRequest` to the edited one."""
    carries_over: Literal["always", "by_content", "never"] = "never"
    """Whether it means the same in other runs of the agent. `by_content`: only with a `text` or `artifact` target."""
    proposable: bool = False
    """Whether a proposer of fixes may use it."""
    reaches_task: bool = False
    """Whether it can change what the user asked for."""
    outlasts_its_match: bool = False
    """Whether one occurrence has to be edited again in each later turn, because the state keeps the original."""
    at_the_source: str = ""
    """How to ship it as a fix, if it carries over but is no edit of a request."""


class Location(NamedTuple):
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
    """One thing that a dry run found: where, which occurrence, and why the payload does not fit, if it does not."""

    location: Location
    key: Hashable
    value: Any
    misfit: PatchError | None


class BoundIntervention:
    """An intervention, with its target resolved against a base run.

    An edit function asks `covers` whether the target holds at a location, and then hands each candidate to `apply`,
    which compares the content, counts occurrences and makes the change. A dry run goes through the same code, and
    collects `matches`. Each replay works on a copy of its own, from `for_replay`.
    """

    def __init__(
        self, intervention: Intervention, kind: Kind, position: int = 0, fork_point: ForkPoint | None = None
    ) -> None:
        self.intervention = intervention
        self.kind = kind
        self.target = intervention.target
        self.payload = intervention.payload
        self.position = position
        self.fork_point = fork_point
        self.inherited = False
        """It shaped the record that is being replayed, so what is served from there is patched already."""
        self.address: str | None = None
        """With `step`, `snapshot` or `call`: the address of that step."""
        self.label: str | None = None
        """With `call`: the label of that call."""
        self.pinned: Match | None = None
        self.ordinal = 0
        self.earlier: list[Match] = []
        """With `occurrence`: the match that it picks in the base run, its number, and those before it."""
        self.first: Match | None = None
        """Its first match from the fork point on that the payload fits."""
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

    def locate(self, address: str | None, label: str | None) -> None:
        """Hold it to the step, and the call in that step, which its target names."""
        self.address, self.label = address, label

    def pin(self, occurrences: Sequence[Match], ordinal: int) -> None:
        """Hold it to one of its distinct matches in the base run."""
        self.ordinal, self.pinned, self.earlier = ordinal, occurrences[ordinal], list(occurrences[:ordinal])

    def settle(self, matches: Sequence[Match], fitting: Sequence[Match]) -> None:
        """Keep what a replay needs of a dry run. `fitting` are the matches that it can edit, of which there is one."""
        self.first = fitting[0]
        if "arguments" in self.kind.edits:
            self.take_proposals(match.key for match in matches if match.location.call_kind == "model")
        if "written" in self.kind.edits:
            self.in_requests = any(match.location.moment == "call" for match in fitting)

    def take_proposals(self, keys: Iterable[Hashable]) -> None:
        """Have it edit these tool calls where a model proposes them, though its target names their execution."""
        self.proposals = set(keys)

    def note_done(self, *keys: Hashable) -> None:
        self.done.update(keys)

    def for_later_turns(self) -> "BoundIntervention":
        """A copy for turns after the recorded ones, none of which it has shaped yet."""
        binding = self.for_replay()
        binding.inherited = False
        return binding

    def for_replay(self, skipped: ForkPoint | None = None, *, inherited: bool = False) -> "BoundIntervention":
        """A copy for one replay, which has not fired yet. What `skipped` keeps counts towards `occurrence` unseen."""
        binding = copy.copy(self)
        binding._reset()
        binding.inherited = inherited or self.inherited
        for match in self.earlier if skipped else ():
            if skipped and skipped.keeps(match.location.address):
                binding._ordinals.setdefault(match.key, len(binding._ordinals))
        return binding

    def for_dry_run(self) -> "BoundIntervention":
        """A copy that edits every match, and collects them in `matches`."""
        binding = self.for_replay()
        binding.matches = []
        return binding

    @property
    def reads_content(self) -> bool:
        """Whether its target selects by what a value says, and so has to see that value."""
        target = self.target
        return any(key is not None for key in (target.text, target.artifact, target.message))

    @property
    def is_standing(self) -> bool:
        """Whether it still has work to do in turns after the recorded ones."""
        once = "state" in self.kind.edits and self.target.node is None
        return not once and (self.target.occurrence is None or self.kind.outlasts_its_match)

    def patches_answer_at(self, location: Location) -> bool:
        """Whether its first match is the answer of this model call, or a message that the call's step wrote."""
        first = self.first.location if self.first else None
        if first is None or first.address != location.address:
            return False
        if self.kind.edits & {"reply", "arguments"}:
            return first.call == location.call
        return "written" in self.kind.edits and first.moment == "end"

    def is_before_fork(self, location: Location) -> bool:
        """Whether this location is part of what the branch keeps, and so is never edited."""
        if self.fork_point is None:
            return False
        if location.moment == "call":
            return self.fork_point.keeps_call(location.address, location.call)
        return (self.fork_point.keeps_start if location.moment == "start" else self.fork_point.keeps)(location.address)

    def covers(self, location: Location) -> bool:
        """Whether the target's keys of location hold. A step or node includes what runs inside it."""
        target, exact = self.target, location.moment == "start" or self.label is not None
        if self.address is not None and location.address != self.address:
            # A turn's address leads those of all its steps, but the step that it names is the input alone.
            inside = location.address.startswith(f"{self.address}/")
            if exact or not inside or ("/" not in self.address and not location.address.endswith("0:__start__")):
                return False
        if target.node is not None:
            route = f"/{'/'.join(location.path)}/"
            if not (route.endswith(f"/{target.node}/") if location.moment == "start" else f"/{target.node}/" in route):
                return False
        return (
            (self.label is None or self.label == location.call)
            and target.turn in (None, location.turn)
            and target.call_kind in (None, location.call_kind)
        )

    def selects(self, subject: Subject) -> bool:
        """Whether the target's keys of content hold."""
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

    def apply(self, location: Location, subject: Subject, change: Callable[[], T], otherwise: T) -> T:
        """`change()` if the target picks this subject and the payload fits it. The caller checks `covers`."""
        if not self.selects(subject):
            return otherwise
        with self._lock:
            counted = self.matches is not None or self.target.occurrence is not None
            key = self._key(location, subject) if counted else None
            if self.matches is None and (not self._is_the_occurrence(location, key) or self.is_before_fork(location)):
                return otherwise
            try:
                changed, misfit = change(), None
                self.fired = True
            except PatchError as error:
                changed, misfit = otherwise, error
            if self.matches is not None:
                self.matches.append(Match(location, key, subject.value, misfit))
            return changed

    def hits(self, location: Location, subject: Subject) -> bool:
        """Whether the target picks this subject, for a kind that changes nothing in it. It counts as firing."""
        return self.apply(location, subject, lambda: True, False)

    def _key(self, location: Location, subject: Subject) -> Hashable:
        """What tells this occurrence from the others, in the base run and in a replay alike."""
        if subject.identity:
            return subject.identity()
        site = location.address, location.call
        self._counts[site] = self._counts.get(site, -1) + 1
        return *site, self._counts[site]

    def _is_the_occurrence(self, location: Location, key: Hashable) -> bool:
        """Whether this is the one occurrence that the target names, if it names one."""
        if self.target.occurrence is None:
            return True
        ordinal = self._ordinals.setdefault(key, len(self._ordinals))
        if self._chosen is None:
            # Counting follows a run that took another route, but parallel steps arrive in any order.
            pinned = self.pinned
            by_key = pinned and (
                not location.diverged or (isinstance(key, tuple) and _parallel(location, pinned.location))
            )
            if (
                key == pinned.key
                if pinned and by_key
                else ordinal == (self.ordinal if pinned else self.target.occurrence)
            ):
                self._chosen = key
        return key == self._chosen


def _parallel(one: Location, other: Location) -> bool:
    return one.address.partition(":")[0] == other.address.partition(":")[0] and one.call is not None


def covering(bindings: Sequence[BoundIntervention], part: Part, location: Location) -> list[BoundIntervention]:
    """Those that edit this part of a run, and whose target holds at this location."""
    return [binding for binding in bindings if part in binding.kind.edits and binding.covers(location)]
