"""Feeding a graph the turns of a recorded run."""

import dataclasses
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

from langgraph.types import Command

from langgraph_multiverse.capture.frames import wall_clock
from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.hashing import digest
from langgraph_multiverse.interventions.bound import Location
from langgraph_multiverse.interventions.dry_run import question_location
from langgraph_multiverse.interventions.messages import edit_written
from langgraph_multiverse.interventions.responses import UNANSWERED, edit_answer
from langgraph_multiverse.interventions.states import edit_input
from langgraph_multiverse.journal.edits import edit_hash, edited_values, make_edit
from langgraph_multiverse.journal.entries import TurnEnd, TurnStart
from langgraph_multiverse.journal.merkle import answers_of, exact_input, thaw
from langgraph_multiverse.journal.message_ids import mentions_old_messages, retarget
from langgraph_multiverse.journal.state import address, snapshot_of
from langgraph_multiverse.journal.tree import Turn
from langgraph_multiverse.records.run import Source
from langgraph_multiverse.replay.calls.tools import apart
from langgraph_multiverse.replay.invoker import Invoker
from langgraph_multiverse.replay.questions import Question, is_answered_later, match_answers, went_unanswered
from langgraph_multiverse.replay.recorder import ReplayRecorder
from langgraph_multiverse.replay.starts import Start
from langgraph_multiverse.sync_async import Work, blocking, complete


class Player(Invoker):
    carried_on = 0
    """Which invocation of the recorded turn the replay has reached."""

    def play(self, start: Start) -> Work[None]:
        replay = self.replay
        turns = deque(replay.base_run.tree.turns[start.turn :])
        self.head = yield from self._stored(start.seed, self.saver, self.shown, in_memory=self.target.in_memory)
        replay.take_ids(start.checkpoint)
        if start.mid_turn:
            replay.turn, (replay.stop_at, self.carried_on) = turns.popleft(), start.mid_turn
            yield from self.turn(None, thaw(replay.turn.starts[self.carried_on].settings))
            yield from self._carry_on(replay.turn)
        while replay.ending is None:
            own, upcoming = self._own, turns[0] if turns else None
            asked = self._questions()
            if asked and not went_unanswered(asked, upcoming):
                if not (yield from self._answer(asked, turns)):
                    return
            elif upcoming is None or (own and own.status != "completed" and _follows_completion(upcoming)):
                return
            else:
                yield from self._feed(turns.popleft())

    def _questions(self) -> list[Question]:
        own = self._own
        asked: Any = own.open_questions() if own and own.status == "interrupted" else {}
        found = [Question(id, asker, question[1], question[2]) for id, (asker, question) in asked.items()]
        return sorted(found, key=lambda question: question.asker.address)

    def _location(self, turn: Turn) -> Location:
        return Location("end", turn.root.address, (START,), turn.number, diverged=self.replay.diverged)

    def next_location(self) -> Location:
        """Where a turn stands that the record does not have."""
        turn = self._own.number + 1 if self._own else 0
        return Location("end", f"{turn}.0", (START,), turn, diverged=True)

    def _feed(self, turn: Turn, answers: Mapping[str, tuple[Any, Source]] | None = None) -> Work[None]:
        replay, start = self.replay, turn.start
        fed = exact_input(start)
        if start.answers and not answers and not (fed.update or fed.goto):
            # The replay never asked this question. It may stand at a breakpoint, which a resume also passes.
            if self._own is None or self._own.status != "interrupted":
                return
            fed = None
        if isinstance(fed, dict) and "$plain" in fed:
            raise UsageError(f"The input of turn {turn.number} could not be stored, so it cannot be fed again.")
        if replay.diverged:
            replay.counts.late_turns.append(turn.number)
        replay.turn, self.carried_on = turn, 0
        if start.kind == "edit":
            yield from self._edit(turn, fed)
        else:
            fed = replay.id_assigner.assign((yield from self._fitted(turn, fed)))
            if replay.new_bindings:
                location = self._location(turn)
                fed = (
                    edit_input(replay.new_bindings, location, fed, replay.base_run.types_at(turn))
                    if start.kind == "input"
                    else fed
                )
                fed = edit_written(replay.new_bindings, location, fed)
                replay.diverged |= digest(replay.id_assigner.as_written(fed)) != start.input_hash and fed is not None
            yield from (
                self._resume(fed, answers, thaw(start.settings)) if answers else self.turn(fed, thaw(start.settings))
            )
        yield from self._carry_on(turn)

    def _fitted(self, turn: Turn, fed: Any) -> Work[Any]:
        """What the base run was fed, with the ids of its messages mapped to the replay's."""
        if not (self.replay.diverged and mentions_old_messages(fed)):
            return fed
        then = yield from blocking(self.replay.base_run.state_before, turn)
        now = yield from self._stored(snapshot_of, self.graph, self.shown)
        return retarget(fed, then, now.values)

    def _carry_on(self, turn: Turn) -> Work[None]:
        """Go on with `None` wherever the base run did: past a breakpoint, after a failure or an edit."""
        replay = self.replay
        while replay.ending is None and (own := self._own):
            just_edited = own.start.kind == "edit" and len(own.starts) == 1
            if own.status == "completed" and not just_edited:
                return
            if (position := self._next_carrying_on(turn, own)) is not None:
                self.carried_on = position
            elif not (own.status == "interrupted" and turn.status == "completed" and (yield from self._may_pass())):
                return
            yield from self.turn(None, thaw(turn.starts[self.carried_on].settings))

    def _next_carrying_on(self, turn: Turn, own: Turn) -> int | None:
        """Which of the turn's later invocations went on from where the replay now stands.

        One that followed a crash or a caller's breakpoint, which the replay ran through, must not be spent on a
        failure or a question that comes later.
        """
        failed, asking = own.status == "failed", bool(self._questions())
        for position in range(self.carried_on + 1, len(turn.starts)):
            token = turn.starts[position - 1].turn
            end = turn.ends.get(token)
            asked = asking and any(
                step.start.turn == token and step.end and step.end.questions for step in turn.root.walk()
            )
            if (failed, asking) == (end is not None and end.status == "failed", asked):
                return position
        return None

    def _may_pass(self) -> Work[bool]:
        """A breakpoint that the base run never met is a question for the policy's `human`."""
        human, loop = self.replay.policy.human, self.replay.loop
        if not callable(human) or loop is None or self._questions():
            return False
        question = {"breakpoint_before": sorted({task.name for task in loop.tasks.values()})}
        return bool((yield from apart(partial(complete, human, question))))

    def _answer(self, asked: list[Question], turns: deque[Turn]) -> Work[bool]:
        """Answer open questions as the record did, if they are the same ones. Returns whether the replay can go on."""
        replay, own = self.replay, self._own
        assert own is not None
        turn = turns[0] if turns and turns[0].start.answers else None
        matched = match_answers(answers_of(turn) if turn else [], asked)
        if turn and not matched and is_answered_later(asked, turns):
            turns.popleft()
            return True
        answers: dict[str, tuple[Any, Source]] = {}
        for question in asked:
            position, found = matched.get(question.id, (None, None))
            if found is None and matched:
                continue
            here = turn.root.address if turn else f"{own.number}.{own.part + 1}"
            location = question_location(here, own.number, question.asker, position)._replace(diverged=replay.diverged)
            given = found.answer.thaw() if found else UNANSWERED
            source: Source = found.source if found and replay.plan.keeps_sources else "recorded"
            answer = edit_answer(
                replay.new_bindings if found else replay.bindings, location, question.value.thaw(), given
            )
            if answer is not given:
                source = "patched"
            elif found is None and callable(human := replay.policy.human):
                answer, source = (yield from apart(partial(complete, human, question.value.thaw()))), "stub"
            if answer is not UNANSWERED:
                answers[question.id] = answer, source
                if found is None or digest(answer) != found.answer_hash:
                    replay.changed_answers.add(question.hash)
                    replay.diverged = True
        if answers and turn:
            yield from self._feed(turns.popleft(), answers)
        elif answers:
            replay.turn = None
            yield from self._resume(Command(), answers, thaw(own.start.settings))
        return bool(answers)

    def _resume(self, command: Command[Any], answers: Mapping[str, tuple[Any, Source]], settings: Any) -> Work[None]:
        resume = dataclasses.replace(command, resume={id: answer for id, (answer, _) in answers.items()})
        return self.turn(resume, settings, {id: source for id, (_, source) in answers.items()})

    def _edit(self, turn: Turn, edit: dict[str, Any]) -> Work[None]:
        replay = self.replay
        values = edited_values(edit) if edit["ns"] else (yield from self._fitted(turn, edited_values(edit)))
        values = edit_written(replay.new_bindings, self._location(turn), values)
        edit["values"] = {name: [how, values[name]] for name, (how, _) in edit["values"].items()}
        if edit["ns"]:
            edit["ns"] = self._own_namespace(edit["ns"])
        recorder = self.recorder = ReplayRecorder(replay)
        start = TurnStart(recorder.turn, "edit", wall_clock(), self.head, edit_hash(edit), replay.sink.freeze(edit))
        replay.diverged |= start.input_hash != turn.start.input_hash
        if edit["ns"] is not None:
            specs = None if edit["ns"] else self.graph.channels
            yield from self._stored(make_edit, self.saver, address(self.shown, ns=edit["ns"]), edit, specs)
            recorder.emit(start)
            recorder.emit(TurnEnd(recorder.turn, "completed", wall_clock(), *recorder.checkpoint_ids))
            replay.loop = None

    def _own_namespace(self, recorded: str) -> str | None:
        addresses = {step.address for step in self.replay.base_run.tree.steps if step.start.ns == recorded}
        steps = (step for turn in self.replay.own.turns for step in turn.root.walk())
        return next((step.start.ns for step in steps if step.address in addresses), None)


def _follows_completion(turn: Turn) -> bool:
    return turn.previous is not None and turn.previous.status == "completed"
