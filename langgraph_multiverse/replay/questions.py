"""Matching the questions that a replay asks with those that its base run answered."""

from collections import deque
from operator import attrgetter
from typing import Any, NamedTuple

from langgraph_multiverse.journal.merkle import Answer, answers_of
from langgraph_multiverse.journal.tree import TreeStep, Turn


class Question(NamedTuple):
    id: str
    asker: TreeStep
    value: Any
    hash: str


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
