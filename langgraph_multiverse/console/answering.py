"""What a branch's replay waits for, and the answer that a person types for it."""

import json
from contextlib import suppress
from typing import Any

from langgraph_multiverse.console.edits import parse_json
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import NotFoundError, NotRecordedError
from langgraph_multiverse.history.answers import waiting_places


def ending_of(workspace: Workspace, thread_id: str) -> dict[str, Any] | None:
    """How a replay ended, for `answering.html`. None if it completed, or has not written anything."""
    try:
        if workspace.run(thread_id).status == "completed":
            return None
        run = workspace.shown(thread_id)
    except (NotFoundError, NotRecordedError):
        return None
    places = waiting_places(run) if workspace.can_run else []
    blocked = run.trust.blocked if run.trust else None
    return {
        "thread_id": thread_id,
        "status": run.status,
        # The lines after a blocked call's first say how to allow it in Python.
        "error": run.error and (run.error.partition("\n")[0] if blocked else run.error),
        "tool": blocked if places else None,
        "questions": [] if blocked else workspace.withholder(run).rewritten([asked for _, asked in places]),
    }


def typed_value(text: str) -> Any:
    """The value that was typed as a tool's result or an answer: text, unless it is plainly JSON.

    JSON, if it begins as an object, a list or a string, or is a number or constant spelled as JSON spells it.
    """
    if text.lstrip().startswith(("{", "[", '"')):
        return parse_json(text)
    with suppress(ValueError):
        if json.dumps(value := json.loads(text), allow_nan=False) == text.strip():
            return value
    return text
