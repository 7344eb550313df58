"""What a user or an approver said in a run. It is the agent's task, so it is never a cause to mask, nor a fix."""

import re
from collections.abc import Iterator

from langgraph_multiverse.records.run import Run
from langgraph_multiverse.values.hashing import as_message, role_of

QUOTE = 16
"""The fewest characters that count as a quotation. Shorter texts turn up elsewhere by chance."""


class UserWords:
    """The user's words in every turn's input, and the answers that a run was resumed with."""

    def __init__(self, run: Run) -> None:
        fed = [step for step in run.steps if step.kind != "node" and step.enclosing is None]
        self._answers = _texts(leaves([call.response for call in run.calls if call.kind == "human"]))
        self._said = self._answers | _texts(text for step in fed for text in _in_input(step.update))

    def are_changed(self, before: str, after: str, role: str | None) -> bool:
        """Whether this edit changes any of them. `role` is that of the text's message, `tool` for a tool's result."""
        before, after = before.strip(), after.strip()
        if not before or before == after or role == "assistant":
            return False
        if role == "tool":
            said = self._answers
        else:
            said = {text for text in self._said if role == "user" or text == before or len(text) >= QUOTE}
        return any(_quotes(text, before) or (_quotes(before, text) and not _quotes(after, text)) for text in said)


def task_of(run: Run) -> str:
    """The last thing that the user said or, in an input with no messages, its longest text."""
    given = [step.update for step in run.steps if step.kind == "input" and step.enclosing is None]
    for update in reversed(given):
        if said := list(_messages(update)):
            return said[-1]
    return max(leaves(given[-1:]), key=len, default="")


def leaves(data: object) -> Iterator[str]:
    """Every string in plain data, however deeply nested."""
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from leaves(item)


def _texts(texts: Iterator[str]) -> set[str]:
    return {text.strip() for text in texts} - {""}


def _quotes(text: str, part: str) -> bool:
    """Whether the text holds the part. A short part must stand there as whole words."""
    if part not in text:
        return False
    return len(part) >= QUOTE or not part.isascii() or bool(re.search(rf"(?<!\w){re.escape(part)}(?!\w)", text))


def _in_input(value: object) -> Iterator[str]:
    """Every text in it, but for the messages that someone else wrote, such as a system prompt."""
    if isinstance(value, str):
        yield value
    elif (message := as_message(value)) is not None:
        yield from [message.text] if role_of(message) == "user" else ()
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _in_input(item)


def _messages(value: object, *, loose: bool = False) -> Iterator[str]:
    """The texts of the user's messages in an input. With `loose`, a bare string counts as one."""
    if (message := as_message(("user", value) if loose and isinstance(value, str) else value)) is not None:
        yield from [message.text] if role_of(message) == "user" else ()
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _messages(item, loose=name == "messages")
    elif isinstance(value, list):
        for item in value:
            yield from _messages(item, loose=loose)
