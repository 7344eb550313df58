"""Finding an intervention's matches in the base run, by trying it on what was recorded."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Protocol

from langchain_core.messages import AIMessage
from langgraph.store.base import Item

from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.interventions import responses
from langgraph_multiverse.interventions.bound import BoundIntervention, Location, Match, Subject
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.interventions.requests import ModelRequest, edit_request
from langgraph_multiverse.interventions.responses import UNANSWERED, CallDetails
from langgraph_multiverse.interventions.states import edit_input, edit_state
from langgraph_multiverse.journal.edits import edited_values
from langgraph_multiverse.journal.merkle import answers_of, thaw
from langgraph_multiverse.journal.message_ids import IdAssigner, KnownIds
from langgraph_multiverse.journal.requests import request_messages
from langgraph_multiverse.journal.tree import RunTree, TreeCall, TreeStep, Turn
from langgraph_multiverse.records.patch import check_pointer
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run


class Base(Protocol):
    """A base run, and what its tree alone cannot tell."""

    run: Run
    tree: RunTree

    @property
    def ids(self) -> KnownIds:
        """The ids that the run's messages had."""

    def state_before(self, step: Turn | TreeStep) -> Any:
        """The state that a step or turn began with, or None where no checkpoint holds it."""

    def types_at(self, step: Turn | TreeStep) -> Mapping[str, Any]:
        """By field, the type of the state before a step, or of a turn's input."""

    def snapshot_step(self, name: str) -> int:
        """The index of the step that a named snapshot comes before."""


def location_of(
    step: TreeStep, moment: Literal["start", "call", "end"], call_kind: str | None = None, call: str | None = None
) -> Location:
    """The location of a recorded step's start or end, or of one of its calls."""
    return Location(moment, step.address, step.path, step.turn.number, call_kind, call)


def turn_location(turn: Turn) -> Location:
    """The location of a turn's input, which counts as what `__start__` wrote."""
    return Location("end", turn.root.address, (START,), turn.number)


def question_location(address: str, turn: int, asker: TreeStep, position: int | None) -> Location:
    """The location of a human's answer, in the resume at this address. `position` is among the recorded ones."""
    return Location("call", address, asker.path, turn, "human", None if position is None else f"human-{position}")


def reaches(base: Base, binding: BoundIntervention, calls: Iterable[TreeCall], steps: Iterable[TreeStep] = ()) -> bool:
    """Whether an intervention matches among recorded calls and steps that a replay would skip."""
    dry_run = DryRun(base, binding)
    for call in calls:
        dry_run.call(call)
    for step in steps:
        dry_run.state(step)
        dry_run.written(step)
    pinned = binding.pinned
    return any(
        not match.misfit and not binding.is_before_fork(match.location) and (pinned is None or match.key == pinned.key)
        for match in dry_run.found
    )


class DryRun:
    """Tries one intervention on what a run recorded, and collects its matches. Nothing runs.

    Each recorded part that the intervention's kind edits goes through the function that would edit it in a replay,
    so the two cannot disagree on what a target means.
    """

    def __init__(self, base: Base, binding: BoundIntervention) -> None:
        self.base = base
        self.binding = binding.for_dry_run()
        self.bindings = [self.binding]
        self.edits = binding.kind.edits
        self.found: list[Match] = self.binding.matches  # type: ignore[assignment]
        self.read: set[tuple[str, ...]] = set()
        """Nodes whose history has been gone through, so that only what is new need be."""
        by_id = "written" in self.edits and (binding.target.message or binding.target.occurrence is not None)
        self.id_assigner = IdAssigner(base.ids) if by_id else None

    def of_run(self) -> Iterator[Match]:
        """The matches in the whole run, as they are found, those from the fork point on first."""
        for part in self._parts():
            if isinstance(part, Turn):
                self.turn(part)
            else:
                self.state(part)
                for call in part.calls:
                    self.call(call)
                self.written(part)
            yield from self.found
            self.found.clear()
        last = self.base.tree.turns[-1]
        if "decision" in self.edits and last.status == "interrupted":
            for asker, question in last.open_questions().values():
                location = question_location(f"{last.number}.{last.part + 1}", last.number, asker, None)
                responses.edit_answer(self.bindings, location, thaw(question[1]), UNANSWERED)  # type: ignore[arg-type]
            yield from self.found

    def _parts(self) -> Iterator[Turn | TreeStep]:
        """The turns and steps to try. Where nothing is counted, they begin at the fork point."""
        tree, binding = self.base.tree, self.binding
        if binding.address in tree.by_address and not self.id_assigner:
            yield from tree.by_address[binding.address].walk()
            return
        counted = binding.target.occurrence is not None or self.id_assigner
        start = tree.turn_at(binding.fork_point.index).position if binding.fork_point and not counted else 0
        for position in range(start, len(tree.turns)):
            yield tree.turns[position]
            yield from tree.turns[position].root.walk()
        # Nothing fitted from the fork point on, or the caller wants all. Earlier matches make a better error.
        for turn in tree.turns[:start]:
            yield turn
            yield from turn.root.walk()

    def turn(self, turn: Turn) -> None:
        """Try it on a turn's input, its messages or its answers."""
        if "input" in self.edits and turn.start.kind == "input":
            edit_input(self.bindings, turn_location(turn), thaw(turn.start.input), self.base.types_at(turn))
        elif "written" in self.edits:
            given = thaw(turn.start.input)
            self._messages(turn_location(turn), edited_values(given) if turn.start.kind == "edit" else given)
        elif "decision" in self.edits:
            for position, answer in enumerate(answers_of(turn)):
                location = question_location(turn.root.address, turn.number, answer.asker, position)
                responses.edit_answer(self.bindings, location, answer.question.thaw(), answer.answer.thaw())

    def state(self, step: TreeStep) -> None:
        """Try it on the state before a step."""
        location = location_of(step, "start")
        if "state" not in self.edits or step.start.node == START or not self.binding.covers(location):
            return
        if self.binding.is_before_fork(location):
            self.found.append(Match(location, (location.address, None, 0), None, None))
            return
        state, types = self.base.state_before(step), self.base.types_at(step)
        field = next(iter(check_pointer(self.binding.target.pointer or "")), None)
        if isinstance(state, dict) and not (step.start.payload_hash and field not in state):
            edit_state(self.bindings, location, state, types)
        elif field is None or field in types or not types or step.start.payload_hash:
            self.binding.hits(location, Subject())  # No checkpoint holds this state, so the replay will tell.

    def written(self, step: TreeStep) -> None:
        """Try it on the messages that a step wrote."""
        if "written" in self.edits and step.end:
            self._messages(location_of(step, "end"), thaw(step.end.update))

    def _messages(self, location: Location, update: Any) -> None:
        edit_written(self.bindings, location, self.id_assigner.assign(update) if self.id_assigner else update)

    def call(self, call: TreeCall) -> None:
        """Try it on a call's request or response."""
        entry, bindings = call.entry, self.bindings
        location = location_of(call.step, "call", entry.kind, call.label)
        if not self.binding.covers(location):
            return
        acts = entry.kind in ("tool", "effect")
        if acts and self.binding.target.tool not in (None, entry.name):
            return
        details = CallDetails(entry.name, entry.tool_call_id, thaw(entry.request[0])) if acts else CallDetails()
        if "fault" in self.edits:
            responses.faults(bindings, location, details)
        elif "policy" in self.edits:
            responses.policy_at(bindings, location, details, ReplayPolicy())
        elif entry.kind == "model":
            self._model_call(call, location)
        elif acts and "arguments" in self.edits:
            self._arguments(call, location, details)
        elif acts and "execution" in self.edits:
            responses.is_masked(bindings, location, details)
        elif acts and "result" in self.edits:
            responses.edit_result(bindings, location, details, thaw(entry.response))
        elif entry.kind == "retriever" and "documents" in self.edits:
            responses.edit_documents(bindings, location, thaw(entry.response) or [])
        elif entry.kind == "store" and "memories" in self.edits:
            responses.hide_memories(bindings, location, _stored_items(entry.name, thaw(entry.response)))

    def _model_call(self, call: TreeCall, location: Location) -> None:
        if "request" in self.edits:
            messages = request_messages(call.entry, only_new=call.step.path in self.read)
            if not self.binding.is_before_fork(location):
                self.read.add(call.step.path)
            settings = call.entry.request[0].thaw()
            edit_request(self.bindings, location, ModelRequest(messages, settings["tools"], params=settings["params"]))
        elif "reply" in self.edits:
            responses.edit_reply(self.bindings, location, thaw(call.entry.response))
        elif "arguments" in self.edits:
            responses.edit_proposals(self.bindings, location, thaw(call.entry.response))

    def _arguments(self, call: TreeCall, location: Location, details: CallDetails) -> None:
        """Try it on a tool call's arguments, and first on the model call that proposed them."""
        if details.tool_call_id is None or details.tool_call_id not in self.binding.done:
            for proposer, position in self._proposals(call):
                proposed = location_of(proposer.step, "call", "model", proposer.label)
                if not self.binding.is_before_fork(proposed):
                    self.binding.take_proposals([(proposed.address, proposed.call, position)])
                    responses.edit_proposals(self.bindings, proposed, thaw(proposer.entry.response))
                break
        responses.edit_arguments(self.bindings, location, details)

    def _proposals(self, call: TreeCall) -> Iterator[tuple[TreeCall, int]]:
        """The model calls that proposed a tool call, the latest first, each with its position in that answer."""
        steps = self.base.tree.steps
        for step in reversed(steps[: steps.index(call.step) + 1]) if call.entry.tool_call_id else ():
            for other in reversed(step.calls):
                reply = thaw(other.entry.response) if other.entry.kind == "model" else None
                for position, proposed in enumerate(reply.tool_calls if isinstance(reply, AIMessage) else ()):
                    if proposed["id"] == call.entry.tool_call_id:
                        yield other, position


def _stored_items(operation: str, response: Any) -> Any:
    return response if isinstance(response, Item) or operation == "search" else None
