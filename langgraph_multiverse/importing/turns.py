"""Feeding today's graph a source's inputs, answers and edits."""

import dataclasses
from collections import deque
from functools import partial
from typing import Any

from langgraph.types import Command

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.errors import DivergenceError
from langgraph_multiverse.importing.in_order import matcher_of, where
from langgraph_multiverse.importing.source import SourceRecord
from langgraph_multiverse.journal.merkle import answers_of, thaw
from langgraph_multiverse.journal.tree import Turn
from langgraph_multiverse.records.origin import Difference, DifferenceKind
from langgraph_multiverse.replay import error_messages
from langgraph_multiverse.replay.state.invocation import EditTurn, TurnInput
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.scopes import HelperScope, apart
from langgraph_multiverse.replay.turns import questions
from langgraph_multiverse.replay.turns.questions import Question
from langgraph_multiverse.replay.turns.source import ReadState, TurnSource, recorded_input
from langgraph_multiverse.sync_async import Work, complete
from langgraph_multiverse.values.hashing import digest, plain


class SourceTurns(TurnSource):
    """Every invocation that the source has, in order. The answers are the source's, so its later turns still fit."""

    def __init__(self, record: SourceRecord) -> None:
        self._record = record
        self._waiting = deque((turn, n) for turn in record.base_run.tree.turns for n in range(len(turn.starts)))
        self.notes: list[Difference] = []

    def next_turn(self, replay: ReplayState, read_state: ReadState) -> Work[TurnInput | None]:
        if self._record.kind != "run":
            replay.leave_record()  # Nothing of its timing or its cut-off steps can be repeated.
        while replay.ending is None:
            own = replay.latest_turn
            if own and own.status == "interrupted" and self._went_further(replay):
                return (yield from self._past_new_pause(replay))
            if not self._waiting:
                break
            turn, position = self._waiting.popleft()
            fed = self._repeated(replay, own, turn, position)
            if fed is not ...:
                sources = dict.fromkeys(fed.resume or (), "recorded") if isinstance(fed, Command) else None
                return TurnInput(fed, thaw(turn.starts[position].settings), turn, position, answer_sources=sources)  # type: ignore[arg-type]
        return None

    def _went_further(self, replay: ReplayState) -> bool:
        """True if the source did not pause where today's graph has."""
        given = replay.invocation.input
        if given.recorded is None or replay.invocation.is_cut_off:
            return False
        if self._waiting and (self._waiting[0][1] or self._waiting[0][0].start.kind == "resume"):
            return False
        if self._record.kind != "run" and not questions.waiting_in(replay):
            # Other tools do not note a breakpoint.
            return not replay.matcher.is_past_end(given.recorded, 0)
        end = given.recorded.ends.get(given.recorded.starts[given.position].turn)
        if end is None or end.status == "stopped":
            return any(matcher_of(replay).unused(given.recorded.number, kind) for kind in ("model", "tool"))
        return end.status != "interrupted"

    def _past_new_pause(self, replay: ReplayState) -> Work[TurnInput | None]:
        """Go on from a pause that the source did not have. A question there goes to the policy's `human`."""
        asked, human, answers = questions.waiting_in(replay), replay.policy.human, {}
        for question in asked:
            value = question.value.thaw()
            if not callable(human):
                self._refuse(replay, question)
                return None
            answers[question.id] = yield from apart(HelperScope(replay), partial(complete, human, value))
            self._note("lacking", f"The policy's `human` answered a question of {question.asker.start.node!r}.")
        fed: Any = Command(resume=answers) if answers else None
        return dataclasses.replace(replay.invocation.input, value=fed, answer_sources=dict.fromkeys(answers, "stub"))

    def _refuse(self, replay: ReplayState, question: Question) -> None:
        """End the import at a question that the source has no answer to."""
        asked = f"{where(question.asker)} asked {plain(question.value.thaw())!r:.200}"
        problem = f"{asked}, which {self._record.name} has no answer to. If you know the answer, give "
        replay.end(DivergenceError(Advice(problem, way_out("human"), ".")))

    def _repeated(self, replay: ReplayState, own: Turn | None, turn: Turn, position: int) -> Any:
        """What to feed for one of the source's invocations, or `...` if today's graph has no use for it."""
        start = turn.starts[position]
        fed = recorded_input(turn, start)
        if start.kind == "edit":
            return EditTurn({**fed, "ns": fed["ns"] and _namespace_today(replay, fed["ns"])})
        if start.kind == "continue":
            is_over = own and own.status == "completed" and not (own.start.kind == "edit" and len(own.starts) == 1)
            return ... if is_over else None
        if not start.answers:
            return replay.id_assigner.assign(fed)
        if asked := questions.waiting_in(replay):
            if answers := self._answers(turn, asked):
                return dataclasses.replace(replay.id_assigner.assign(fed), resume=answers)
            if not questions.is_answered_later(asked, deque([turn, *(later for later, _ in self._waiting)])):
                self._refuse(replay, asked[0])
                return ...
        self._note("unused", f"Today's code does not ask a question that was answered in turn {turn.number}.")
        if fed.update or fed.goto:
            return replay.id_assigner.assign(fed)
        return None if own and own.status == "interrupted" and not asked else ...

    def _answers(self, turn: Turn, asked: list[Question]) -> dict[str, Any]:
        """By interrupt id: the answers to equal questions, or else to those that the same tasks asked."""
        given = answers_of(turn)
        paired = {id: answer for id, (_, answer) in questions.match_answers(given, asked).items()}
        left = [answer for answer in given if not any(answer is other for other in paired.values())]
        is_only_one = len(asked) == len(turn.start.answers) == 1
        if is_only_one and not given:
            return {asked[0].id: turn.start.answers[0][1].thaw()}
        for question in (question for question in asked if question.id not in paired):
            task = question.asker.path, tuple(question.asker.start.indices)
            same = [each for each in left if is_only_one or (each.asker.path, tuple(each.asker.start.indices)) == task]
            if same:
                left.remove(paired.setdefault(question.id, same[0]))
                then, now = plain(same[0].question.thaw()), plain(question.value.thaw())
                if then is not None and digest(then) != digest(now):  # A source may lack the question.
                    summary = f"Node {question.asker.start.node!r} asks another question, and got the old answer."
                    self._note("question", summary, error_messages.request_diff(then, now))
        return {id: answer.answer.thaw() for id, answer in paired.items()}

    def _note(self, kind: DifferenceKind, summary: str, detail: str = "") -> None:
        self.notes.append(Difference(kind=kind, summary=summary, detail=detail))


def _namespace_today(replay: ReplayState, recorded: str) -> str | None:
    """The checkpoint namespace of the step that stands for the source's step in this one."""
    pairs = matcher_of(replay).counterparts.items()
    return next((now.start.ns for now, then in pairs if then and then.start.ns == recorded), None)
