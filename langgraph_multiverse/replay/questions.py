"""Matching the questions that a replay asks with those that its base run answered."""

from collections import deque
from typing import Any, NamedTuple

from langgraph_multiverse.capture.merkle import Answer, answers_of
from langgraph_multiverse.capture.tape import Feed, TapeStep


class Question(NamedTuple):
    id: str
    asker: TapeStep
    value: Any
    hash: str


def take_answer(recorded: dict[int, Answer], question: Question) -> tuple[int, Answer] | None:
    """The recorded answer to an equal question, of the same task if it asked one."""
    equal = [(position, answer) for position, answer in recorded.items() if answer.question_hash == question.hash]
    equal = [pair for pair in equal if pair[1].asker.path == question.asker.path]
    equal.sort(key=lambda pair: list(pair[1].asker.start.indices) != list(question.asker.start.indices))
    return (equal[0][0], recorded.pop(equal[0][0])) if equal else None


def is_answered_later(asked: list[Question], feeds: deque[Feed]) -> bool:
    wanted = {question.hash for question in asked}
    for feed in list(feeds)[1:]:
        if feed.start.kind == "input":
            break
        if any(answer.question_hash in wanted for answer in answers_of(feed)):
            return True
    return False


def went_unanswered(asked: list[Question], upcoming: Feed | None) -> bool:
    """Whether the base run, asked the same, edited the state or moved on instead of answering."""
    if upcoming is None or upcoming.start.answers or upcoming.previous is None:
        return False
    then = {question[2] for _, question in upcoming.previous.open_questions().values()}
    return bool(then) and (upcoming.start.kind == "edit" or {question.hash for question in asked} <= then)
