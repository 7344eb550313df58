"""Keeping Anthropic's `cache_control` marks through edits. Without them every rollout pays for its whole prompt.

A mark is put back only where an edit has left none, so their number never grows and their order stays.
"""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage
from langchain_core.tools import BaseTool

from langgraph_multiverse.providers.messages import Content
from langgraph_multiverse.values.hashing import role_of

MARK = "cache_control"


def content_with_mark(new: Content, old: Content) -> Content:
    """New content, with the old content's mark on its last text if it has lost it."""
    mark = _last_mark(old) if isinstance(old, list) else None
    if not mark or not new or (isinstance(new, list) and _last_mark(new)):
        return new
    blocks = [
        {"type": "text", "text": b} if isinstance(b, str) else b for b in ([new] if isinstance(new, str) else new)
    ]
    for at in reversed(range(len(blocks))):
        if blocks[at].get("type") == "text" and blocks[at].get("text"):
            return [*blocks[:at], {**blocks[at], MARK: mark}, *blocks[at + 1 :]]
    return new


def messages_with_marks(new: list[BaseMessage], old: Sequence[BaseMessage]) -> list[BaseMessage]:
    """The prompt and the conversation each end in their old mark, if what bore it has gone."""
    for is_prompt in (True, False):
        before, after = ([m for m in side if isinstance(m.content, list)] for side in (old, new))
        was, now = (
            [block for m in side if (role_of(m) == "system") == is_prompt for block in m.content]
            for side in (before, after)
        )
        if _last_mark(was) and not _last_mark(now):
            for at in reversed([at for at, m in enumerate(new) if (role_of(m) == "system") == is_prompt and m.text]):
                marked = new[at].model_copy(update={"content": content_with_mark(new[at].content, was)})
                new = [*new[:at], marked, *new[at + 1 :]]
                break
    return new


def tools_with_mark(new: list[Any], old: Sequence[Any]) -> list[Any]:
    """The tools, with the old mark on the last if the tool that bore it has gone or lost it."""
    if not new or not (mark := _last_mark(old)) or _last_mark(new):
        return new
    *others, last = new
    if isinstance(last, BaseTool):
        return [*others, last.model_copy(update={"extras": {**(last.extras or {}), MARK: mark}})]
    return [*others, {**last, MARK: mark}] if isinstance(last, dict) else new


def _last_mark(items: Sequence[Any]) -> Any:
    holders = (item.extras if isinstance(item, BaseTool) else item for item in reversed(items))
    return next((holder[MARK] for holder in holders if isinstance(holder, dict) and holder.get(MARK)), None)
