"""Finding an intervention's matches in the base run, by trying it on what was recorded."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Protocol

from langchain_core.messages import AIMessage
from langgraph.store.base import Item

from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.interventions import responses
from langgraph_multiverse.interventions.bound import Aim, Match, Place, Subject
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.interventions.requests import REQUEST_KINDS, ModelRequest, edit_request
from langgraph_multiverse.interventions.responses import UNANSWERED, Action
from langgraph_multiverse.interventions.states import STATE_KINDS, edit_input, edit_state
from langgraph_multiverse.journal.edits import edited_values
from langgraph_multiverse.journal.merkle import answers_of, thaw
from langgraph_multiverse.journal.message_ids import IdDealer, KnownIds
from langgraph_multiverse.journal.requests import request_messages
from langgraph_multiverse.journal.tree import Feed, Tape, TapeCall, TapeStep
from langgraph_multiverse.records import interventions as kinds
from langgraph_multiverse.records.patch import check_pointer
from langgraph_multiverse.records.run import Run


class Base(Protocol):
    """A base run, and what its tape alone cannot tell."""

    run: Run
    tape: Tape

    @property
    def ids(self) -> KnownIds: ...

    def state_before(self, step: Feed | TapeStep) -> Any: ...

    def types_at(self, step: Feed | TapeStep) -> Mapping[str, Any]: ...

    def snapshot_step(self, name: str) -> int: ...


def place_of(step: TapeStep, moment: Any, call_kind: str | None = None, call: str | None = None) -> Place:
    return Place(moment, step.address, step.path, step.feed.turn, call_kind, call)


def feed_place(feed: Feed) -> Place:
    return Place("end", feed.root.address, (START,), feed.turn)


def question_place(address: str, turn: int, asker: TapeStep, position: int | None) -> Place:
    return Place("call", address, asker.path, turn, "human", None if position is None else f"human-{position}")


def reaches(base: Base, aim: Aim, calls: Iterable[TapeCall], steps: Iterable[TapeStep] = ()) -> bool:
    """Whether an intervention matches among recorded calls and steps that a replay would skip."""
    survey = Survey(base, aim)
    for call in calls:
        survey.call(call)
    for step in steps:
        survey.state(step)
        survey.written(step)
    pinned = aim.pinned
    return any(
        not match.misfit and not aim.is_before_cut(match.place) and (pinned is None or match.key == pinned.key)
        for match in survey.found
    )


class Survey:
    def __init__(self, base: Base, aim: Aim) -> None:
        self.base = base
        self.aim = aim.for_survey()
        self.aims = [self.aim]
        self.kind = aim.intervention
        self.found: list[Match] = self.aim.matches  # type: ignore[assignment]
        self.read: set[tuple[str, ...]] = set()
        """Nodes whose history has been gone through, so that only what is new need be."""
        by_id = isinstance(self.kind, kinds.MessagePatch) and (aim.target.message or aim.target.occurrence is not None)
        self.dealer = IdDealer(base.ids) if by_id else None

    def of_run(self) -> Iterator[Match]:
        for part in self._parts():
            if isinstance(part, Feed):
                self.feed(part)
            else:
                self.state(part)
                for call in part.calls:
                    self.call(call)
                self.written(part)
            yield from self.found
            self.found.clear()
        last = self.base.tape.feeds[-1]
        if isinstance(self.kind, kinds.HumanDecisionSubstitution) and last.status == "interrupted":
            for asker, question in last.open_questions().values():
                place = question_place(f"{last.turn}.{last.number + 1}", last.turn, asker, None)
                responses.edit_answer(self.aims, place, thaw(question[1]), UNANSWERED)  # type: ignore[arg-type]
            yield from self.found

    def _parts(self) -> Iterator[Feed | TapeStep]:
        tape, aim = self.base.tape, self.aim
        if aim.address in tape.by_address and not self.dealer:
            yield from tape.by_address[aim.address].walk()
            return
        counted = aim.target.occurrence is not None or self.dealer
        start = tape.feed_at(aim.cut.index).position if aim.cut and not counted else 0
        for position in range(start, len(tape.feeds)):
            yield tape.feeds[position]
            yield from tape.feeds[position].root.walk()
        # Nothing fitted from the fork point on, or the caller wants all. Earlier matches make a better error.
        for feed in tape.feeds[:start]:
            yield feed
            yield from feed.root.walk()

    def feed(self, feed: Feed) -> None:
        if isinstance(self.kind, kinds.InputPatch) and feed.start.kind == "input":
            edit_input(self.aims, feed_place(feed), thaw(feed.start.input), self.base.types_at(feed))
        elif isinstance(self.kind, kinds.MessagePatch):
            fed = thaw(feed.start.input)
            self._messages(feed_place(feed), edited_values(fed) if feed.start.kind == "edit" else fed)
        elif isinstance(self.kind, kinds.HumanDecisionSubstitution):
            for position, answer in enumerate(answers_of(feed)):
                place = question_place(feed.root.address, feed.turn, answer.asker, position)
                responses.edit_answer(self.aims, place, answer.question.thaw(), answer.answer.thaw())

    def state(self, step: TapeStep) -> None:
        place = place_of(step, "start")
        if not isinstance(self.kind, STATE_KINDS) or step.start.node == START or not self.aim.covers(place):
            return
        if self.aim.is_before_cut(place):
            self.found.append(Match(place, (place.address, None, 0), None, None))
            return
        state, types = self.base.state_before(step), self.base.types_at(step)
        field = next(iter(check_pointer(self.aim.target.pointer or "")), None)
        if isinstance(state, dict) and not (step.start.payload_hash and field not in state):
            edit_state(self.aims, place, state, types)
        elif field is None or field in types or not types or step.start.payload_hash:
            self.aim.hits(place, Subject())  # No checkpoint holds this state, so the replay will tell.

    def written(self, step: TapeStep) -> None:
        if isinstance(self.kind, kinds.MessagePatch) and step.end:
            self._messages(place_of(step, "end"), thaw(step.end.update))

    def _messages(self, place: Place, update: Any) -> None:
        edit_written(self.aims, place, self.dealer.deal(update) if self.dealer else update)

    def call(self, call: TapeCall) -> None:
        entry, aims, kind = call.entry, self.aims, self.kind
        place = place_of(call.step, "call", entry.kind, call.label)
        if not self.aim.covers(place):
            return
        acts = entry.kind in ("tool", "effect")
        if acts and self.aim.target.tool not in (None, entry.name):
            return
        action = Action(entry.name, entry.tool_call_id, thaw(entry.request[0])) if acts else Action()
        if isinstance(kind, kinds.LatencyOrErrorInjection):
            responses.faults(aims, place, action)
        elif isinstance(kind, kinds.PolicyOverride):
            responses.policy_at(aims, place, action, kind.policy)
        elif entry.kind == "model":
            self._model_call(call, place)
        elif acts and isinstance(kind, kinds.ToolArgsPatch):
            self._arguments(call, place, action)
        elif acts and isinstance(kind, kinds.ToolMask):
            responses.is_masked(aims, place, action)
        elif acts and isinstance(kind, kinds.ToolResultSubstitution):
            responses.edit_result(aims, place, action, thaw(entry.response))
        elif entry.kind == "retriever" and isinstance(kind, kinds.RetrievalSubstitution):
            responses.edit_documents(aims, place, thaw(entry.response) or [])
        elif entry.kind == "store" and isinstance(kind, kinds.MemoryMask):
            responses.hide_memories(aims, place, stored_items(entry.name, thaw(entry.response)))

    def _model_call(self, call: TapeCall, place: Place) -> None:
        if isinstance(self.kind, REQUEST_KINDS):
            messages = request_messages(call.entry, only_new=call.step.path in self.read)
            if not self.aim.is_before_cut(place):
                self.read.add(call.step.path)
            settings = call.entry.request[0].thaw()
            edit_request(self.aims, place, ModelRequest(messages, settings["tools"], params=settings["params"]))
        elif isinstance(self.kind, kinds.ModelResponseSubstitution):
            responses.edit_reply(self.aims, place, thaw(call.entry.response))
        elif isinstance(self.kind, kinds.ToolArgsPatch):
            responses.edit_proposals(self.aims, place, thaw(call.entry.response))

    def _arguments(self, call: TapeCall, place: Place, action: Action) -> None:
        """A target that picks an execution reaches back to the model call that proposed it."""
        if action.tool_call_id is None or action.tool_call_id not in self.aim.done:
            for proposer, position in self._proposals(call):
                proposed = place_of(proposer.step, "call", "model", proposer.label)
                if not self.aim.is_before_cut(proposed):
                    self.aim.proposals = {(proposed.address, proposed.call, position)}
                    responses.edit_proposals(self.aims, proposed, thaw(proposer.entry.response))
                break
        responses.edit_arguments(self.aims, place, action)

    def _proposals(self, call: TapeCall) -> Iterator[tuple[TapeCall, int]]:
        steps = self.base.tape.steps
        for step in reversed(steps[: steps.index(call.step) + 1]) if call.entry.tool_call_id else ():
            for other in reversed(step.calls):
                reply = thaw(other.entry.response) if other.entry.kind == "model" else None
                for position, proposed in enumerate(reply.tool_calls if isinstance(reply, AIMessage) else ()):
                    if proposed["id"] == call.entry.tool_call_id:
                        yield other, position


def stored_items(operation: str, response: Any) -> Any:
    return response if isinstance(response, Item) or operation == "search" else None
