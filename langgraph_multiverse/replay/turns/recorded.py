"""Feeding a graph the turns of a recorded run."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

from langgraph.types import Command

from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.dry_run import turn_location
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.interventions.states import edit_input
from langgraph_multiverse.journal.edits import edit_hash, edited_values
from langgraph_multiverse.journal.merkle import Answer, answers_of, thaw
from langgraph_multiverse.journal.message_ids import mentions_old_messages, retarget
from langgraph_multiverse.journal.tree import Turn
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.plan import Plan
from langgraph_multiverse.replay.starts import Start
from langgraph_multiverse.replay.state.invocation import EditTurn, TurnInput
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.scopes import HelperScope, apart
from langgraph_multiverse.replay.turns import questions
from langgraph_multiverse.replay.turns.questions import GivenAnswer
from langgraph_multiverse.replay.turns.replies import has_same_reply
from langgraph_multiverse.replay.turns.source import ReadState, TurnSource, recorded_input
from langgraph_multiverse.replay.turns.user import user_for
from langgraph_multiverse.sync_async import Work, blocking, complete
from langgraph_multiverse.values.hashing import digest


class RecordedTurns(TurnSource):
    """The base run's inputs, resumes and edits in their order, as far as they still fit the replay.

    A replay that has left the record may ask a question that the base run did not, or skip one that it did. So
    a recorded resume is fed only to an equal question, and a new question goes to the policy's `human`. Once the
    agent has replied otherwise, the recorded inputs answer something that was not said, and the `user` takes over.
    """

    def __init__(self, plan: Plan, start: Start) -> None:
        self._waiting = deque(plan.base_run.tree.turns[start.turn :])
        self._mid_turn = start.mid_turn
        self._user = user_for(plan)
        self._has_other_reply = False
        self._spare_answers: list[Answer] = []
        """Those of the recorded resumes that the user's turns have taken the place of."""

    def next_turn(self, replay: ReplayState, read_state: ReadState) -> Work[TurnInput | None]:
        if self._mid_turn:
            (last_superstep, position), self._mid_turn = self._mid_turn, None
            going_on = self._input(None, self._waiting.popleft(), position)
            return dataclasses.replace(going_on, last_superstep=last_superstep)
        if found := (yield from self._go_on(replay)):
            return found
        own, asked = replay.latest_turn, questions.waiting_in(replay)
        while found is None:
            upcoming = self._waiting[0] if self._waiting else None
            if asked and not questions.went_unanswered(asked, upcoming):
                if not self._is_answered_later(asked):
                    return (yield from self._answer(replay, asked, read_state))
                self._waiting.popleft()
            elif own and own.status != "completed" and (upcoming is None or _follows_completion(upcoming)):
                return None
            elif (upcoming is None or upcoming.start.kind == "input") and self._has_replied_otherwise(replay):
                return (yield from self._after_other_reply(replay, read_state))
            elif upcoming is None:
                return None
            else:
                found = yield from self._repeat(replay, self._waiting.popleft(), read_state)
        return found

    def _has_replied_otherwise(self, replay: ReplayState) -> bool:
        """Whether the agent has, in this turn or an earlier one, said something that the recorded user did not hear."""
        may_matter = (self._waiting or self._user) and replay.policy.user != "recorded" and not replay.plan.strict
        if may_matter and replay.diverged and replay.tree.turns and not self._has_other_reply:
            self._has_other_reply = not has_same_reply(replay.tree, replay.base_run.tree, replay.tree.turns[-1].number)
        return self._has_other_reply

    def _after_other_reply(self, replay: ReplayState, read_state: ReadState) -> Work[TurnInput | None]:
        """The user's next turn. With no user a rollout is undecided, and a single replay gets the recorded turn."""
        if self._user:
            self._spare_answers += (answer for turn in self._waiting for answer in answers_of(turn))
            self._waiting.clear()
            return (yield from self._user.next_turn(replay, read_state))
        if self._waiting and replay.plan.is_rollout:
            replay.undecide(error_messages.lacks_user())
        elif self._waiting:
            return (yield from self._repeat(replay, self._waiting.popleft(), read_state))
        return None

    def _input(self, value: object, turn: Turn, position: int = 0) -> TurnInput:
        return TurnInput(
            value, thaw(turn.starts[position].settings), turn, position, is_last=not (self._waiting or self._user)
        )

    def _go_on(self, replay: ReplayState) -> Work[TurnInput | None]:
        """Go on with `None` wherever the base run did: past a breakpoint, after a failure or an edit."""
        own, turn, position = replay.latest_turn, replay.invocation.recorded, replay.invocation.input.position
        if own is None or turn is None:
            return None
        just_edited = own.start.kind == "edit" and len(own.starts) == 1
        if own.status == "completed" and not just_edited:
            return None
        asking = bool(questions.waiting_in(replay))
        if (later := _going_on_from(turn, position, failed=own.status == "failed", asking=asking)) is not None:
            return self._input(None, turn, later)
        is_new_breakpoint = own.status == "interrupted" and turn.status == "completed" and not asking
        return self._input(None, turn, position) if is_new_breakpoint and (yield from _may_pass(replay)) else None

    def _is_answered_later(self, asked: list[questions.Question]) -> bool:
        """True if the next recorded resume answers other questions, and one after it these."""
        turn = self._waiting[0] if self._waiting else None
        if turn is None or not turn.start.answers or questions.match_answers(answers_of(turn), asked):
            return False
        return questions.is_answered_later(asked, self._waiting)

    def _answer(
        self, replay: ReplayState, asked: list[questions.Question], read_state: ReadState
    ) -> Work[TurnInput | None]:
        """The resume that answers the waiting questions. None if nobody can, and the replay ends there."""
        turn = self._waiting[0] if self._waiting and self._waiting[0].start.answers else None
        matched = questions.match_answers(answers_of(turn) if turn else self._spare_answers, asked)
        used = [answer for _, answer in matched.values()]
        self._spare_answers = [each for each in self._spare_answers if not any(each is other for other in used)]
        if not (answers := (yield from questions.answer(replay, asked, turn, matched))):
            return None
        if turn:
            return (yield from self._repeat(replay, self._waiting.popleft(), read_state, answers))
        return _resuming(TurnInput(Command(), thaw(replay.tree.turns[-1].start.settings)), answers)

    def _repeat(
        self, replay: ReplayState, turn: Turn, read_state: ReadState, answers: Mapping[str, GivenAnswer] | None = None
    ) -> Work[TurnInput | None]:
        """A recorded turn, with the interventions applied. None for the answer to a question that was not asked."""
        start, fed = turn.start, recorded_input(turn, turn.start)
        if start.answers and not answers and not (fed.update or fed.goto):
            # The replay may stand at a breakpoint, which a resume also passes.
            if (own := replay.latest_turn) is None or own.status != "interrupted":
                return None
            fed = None
        if replay.diverged:
            replay.notes.note_turn_after_divergence(turn.number)
        if start.kind == "edit":
            return self._input((yield from _edit(replay, turn, fed, read_state)), turn)
        fed = replay.id_assigner.assign((yield from _fitted(replay, turn, fed, read_state)))
        if bindings := replay.new_bindings:
            location = _location(replay, turn)
            if start.kind == "input":
                fed = edit_input(bindings, location, fed, replay.base_run.types_at(turn))
            fed = edit_written(bindings, location, fed)
            if fed is not None and digest(replay.id_assigner.as_written(fed)) != start.input_hash:
                replay.leave_record()
        return _resuming(self._input(fed, turn), answers) if answers else self._input(fed, turn)


def _location(replay: ReplayState, turn: Turn) -> Location:
    return turn_location(turn)._replace(diverged=replay.diverged)


def _follows_completion(turn: Turn) -> bool:
    return turn.previous is not None and turn.previous.status == "completed"


def _going_on_from(turn: Turn, position: int, *, failed: bool, asking: bool) -> int | None:
    """Which of the turn's later invocations went on from where the replay now stands.

    One that followed a crash or a caller's breakpoint, which the replay ran through, must not be spent on a
    failure or a question that comes later.
    """
    for later in range(position + 1, len(turn.starts)):
        token = turn.starts[later - 1].turn
        end = turn.ends.get(token)
        asked = asking and any(
            step.start.turn == token and step.end and step.end.questions for step in turn.root.walk()
        )
        if (failed, asking) == (end is not None and end.status == "failed", asked):
            return later
    return None


def _may_pass(replay: ReplayState) -> Work[bool]:
    """A breakpoint that the base run never met is a question for the policy's `human`."""
    human, loop = replay.policy.human, replay.loop
    if not callable(human) or loop is None:
        return False
    question = {"breakpoint_before": sorted({node for _, node in loop.tasks})}
    return bool((yield from apart(HelperScope(replay), partial(complete, human, question))))


def _resuming(turn: TurnInput, answers: Mapping[str, GivenAnswer]) -> TurnInput:
    """The turn, with these answers in its `Command`."""
    command = dataclasses.replace(turn.value, resume={id: answer.value for id, answer in answers.items()})
    return dataclasses.replace(turn, value=command, answer_sources={id: each.source for id, each in answers.items()})


def _fitted(replay: ReplayState, turn: Turn, fed: Any, read_state: ReadState) -> Work[Any]:
    """What the base run was fed, with the ids of its messages mapped to the replay's."""
    if not (replay.diverged and mentions_old_messages(fed)):
        return fed
    then = yield from blocking(replay.base_run.state_before, turn)
    return retarget(fed, then, (yield from read_state()))


def _edit(replay: ReplayState, turn: Turn, edit: dict[str, Any], read_state: ReadState) -> Work[EditTurn]:
    """A recorded `update_state`, with the replay's message ids, subgraph namespace and interventions."""
    values = edited_values(edit) if edit["ns"] else (yield from _fitted(replay, turn, edited_values(edit), read_state))
    values = edit_written(replay.new_bindings, _location(replay, turn), values)
    edit["values"] = {name: [how, values[name]] for name, (how, _) in edit["values"].items()}
    if recorded := edit["ns"]:
        addresses = {step.address for step in replay.base_run.tree.steps if step.start.ns == recorded}
        steps = (step for own in replay.tree.turns for step in own.root.walk())
        edit["ns"] = next((step.start.ns for step in steps if step.address in addresses), None)
    if edit_hash(edit) != turn.start.input_hash:
        replay.leave_record()
    return EditTurn(edit)
