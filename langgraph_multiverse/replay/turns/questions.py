"""Matching the questions that a replay asks with those that its base run answered."""

from collections import deque
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from langgraph_multiverse.history.answers import place_of
from langgraph_multiverse.interventions.dry_run import question_location
from langgraph_multiverse.interventions.responses import UNANSWERED, edit_answer
from langgraph_multiverse.journal.merkle import Answer, answers_of
from langgraph_multiverse.journal.tree import TreeStep, Turn
from langgraph_multiverse.records.run import Source
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.scopes import HelperScope, apart
from langgraph_multiverse.sync_async import Work, complete
from langgraph_multiverse.values.hashing import digest


class Question(NamedTuple):
    """An `interrupt()` that waits for its answer."""

    id: str
    asker: TreeStep
    value: Any
    hash: str


class GivenAnswer(NamedTuple):
    """What a replay answers to one question."""

    value: Any
    source: Source


def waiting_in(replay: ReplayState) -> list[Question]:
    """The questions at which the replay's latest turn was interrupted, in the order of their steps."""
    own = replay.latest_turn
    asked: Any = own.open_questions() if own and own.status == "interrupted" else {}
    found = [Question(id, asker, question[1], question[2]) for id, (asker, question) in asked.items()]
    return sorted(found, key=lambda question: question.asker.address)


def answer(
    replay: ReplayState, asked: list[Question], turn: Turn | None, matched: Mapping[str, tuple[int, Answer]]
) -> Work[dict[str, GivenAnswer]]:
    """By a question's id: the `matched` answer on record, an intervention's, or that of the policy's `human`.

    `turn` is the recorded resume that stands here, if there is one.
    """
    own, answers = replay.tree.turns[-1], {}
    here = turn.root.address if turn else f"{own.number}.{own.part + 1}"
    for question in asked:
        position, found = matched.get(question.id, (None, None))
        if found is None and matched:
            continue
        location = question_location(here, own.number, question.asker, position)._replace(diverged=replay.diverged)
        given = found.answer.thaw() if found else UNANSWERED
        source: Source = found.source if found and replay.plan.keeps_sources else "recorded"
        value = edit_answer(replay.new_bindings if found else replay.bindings, location, question.value.thaw(), given)
        if (place := place_of(question.asker, question.hash)) in replay.plan.answers.typed:
            value, source = deepcopy(replay.plan.answers.typed[place]), "patched"
        elif value is not given:
            source = "patched"
        elif found is None and not replay.plan.strict and callable(human := replay.policy.human):
            value, source = (
                (yield from apart(HelperScope(replay), partial(complete, human, question.value.thaw()))),
                "stub",
            )
        if value is not UNANSWERED:
            answers[question.id] = GivenAnswer(value, source)
            if found is None or digest(value) != found.answer_hash:
                replay.notes.note_changed_answer(question.hash)
                replay.leave_record()
    return answers


def match_answers(recorded: list[Answer], asked: list[Question]) -> dict[str, tuple[int, Answer]]:
    """By a question's id, the recorded answer to an equal one, and its position. A task's own answer comes first."""
    matched: dict[str, tuple[int, Answer]] = {}
    left = dict(enumerate(recorded))
    for identity in (attrgetter("address"), _indices, attrgetter("path")):
        offered: dict[Any, deque[int]] = {}
        for position, answer in left.items():
            key = answer.question_hash, answer.asker.path, identity(answer.asker)
            offered.setdefault(key, deque()).append(position)
        for question in asked:
            positions = offered.get((question.hash, question.asker.path, identity(question.asker)))
            if positions and question.id not in matched:
                matched[question.id] = positions[0], left.pop(positions.popleft())
    return matched


def _indices(step: TreeStep) -> tuple[Any, ...]:
    return *(_indices(step.outer) if step.outer else ()), tuple(step.start.indices)


def is_answered_later(asked: list[Question], turns: deque[Turn]) -> bool:
    """Whether a recorded resume after the first of these turns, and before the next input, answers one of them."""
    wanted = {question.hash for question in asked}
    for turn in list(turns)[1:]:
        if turn.start.kind == "input":
            break
        if any(answer.question_hash in wanted for answer in answers_of(turn)):
            return True
    return False


def went_unanswered(asked: list[Question], upcoming: Turn | None) -> bool:
    """Whether the base run, asked the same, edited the state or moved on instead of answering."""
    if upcoming is None or upcoming.start.answers or upcoming.previous is None:
        return False
    then = {question[2] for _, question in upcoming.previous.open_questions().values()}
    return bool(then) and (upcoming.start.kind == "edit" or {question.hash for question in asked} <= then)
