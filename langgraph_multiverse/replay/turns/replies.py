"""What a user and an agent said to each other, read from a run's turns."""

from collections.abc import Iterator, Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from langgraph_multiverse.journal.merkle import exact_input, exact_update
from langgraph_multiverse.journal.message_ids import map_messages, map_updates
from langgraph_multiverse.journal.tree import RunTree, TreeStep, Turn


def reply_in(tree: RunTree, number: int) -> str | None:
    """The last thing that the agent said in answer to the input with this number. None if it wrote no message."""
    for step in reversed(_last_attempts(tree, number)):
        written = _messages(exact_update(step.end)) if step.end else []
        if said := [message.text for message in written if message.type == "ai" and message.text.strip()]:
            return str(said[-1])
    return None


def has_same_reply(tree: RunTree, base: RunTree, number: int) -> bool:
    """Whether the user got the same back in both runs. Where no message is written, that is the last update."""
    ended = [[turn.status for turn in each.turns if turn.number == number][-1:] for each in (tree, base)]
    now, then = reply_in(tree, number), reply_in(base, number)
    if ended[0] != ended[1] or now is not None or then is not None:
        return ended[0] == ended[1] and now == then
    return _last_updates(tree, number) == _last_updates(base, number)


def said_in(fed: Any) -> str | None:
    """The user's words in a graph's input: its last message, or its only text."""
    if spoken := [message.text for message in _messages(fed) if message.type == "human"]:
        return str(spoken[-1])
    texts = [value for value in (fed.values() if isinstance(fed, dict) else [fed]) if isinstance(value, str)]
    return texts[0] if len(texts) == 1 else None


def inputs_of(turns: Sequence[Turn]) -> list[Turn]:
    """The turns that began with a new input, and not with a resume or an edit."""
    return [turn for turn in turns if turn.start.kind == "input"]


def dialogue(tree: RunTree) -> Iterator[dict[str, str]]:
    """What was said, in order, each as `{"user": text}` or `{"agent": text}`."""
    for turn in inputs_of(tree.turns):
        if (said := said_in(exact_input(turn.start))) is not None:
            yield {"user": said}
        if (reply := reply_in(tree, turn.number)) is not None:
            yield {"agent": reply}


def _messages(update: Any) -> list[BaseMessage]:
    found: list[BaseMessage] = []

    def note(message: BaseMessage) -> BaseMessage:
        found.append(message)
        return message

    map_updates(update, lambda name, value: map_messages(value, note, loose=name == "messages"))
    return found


def _last_attempts(tree: RunTree, number: int) -> list[TreeStep]:
    layers = (layer for turn in tree.turns if turn.number == number for layer in turn.root.ordered_layers())
    return [attempts[-1] for layer in layers for attempts in layer]


def _last_updates(tree: RunTree, number: int) -> list[str]:
    steps = _last_attempts(tree, number)
    last = [step for step in steps if (step.turn, step.start.superstep) == (steps[-1].turn, steps[-1].start.superstep)]
    return [step.end.update_hash for step in last if step.end]
