"""What counts as a fix, and how far one reaches."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from langchain_core.messages import BaseMessage

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.hashing import as_message, plain, role_of
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.repair import Scope
from langgraph_multiverse.records.run import Call, Run
from langgraph_multiverse.repair.changes import TextChange, leaves, shown

_OF_ONE_RUN = frozenset({"step", "call", "turn", "snapshot", "occurrence", "message", "tool_call_id"})


def scope_of(fix: Iterable[Intervention]) -> Scope:
    return "agent" if all(map(_carries_over, fix)) else "run"


def final_answer(run: Run) -> Call | None:
    """The last model call of a finished run, unless the run acted on it."""
    last = next((call for call in reversed(run.calls) if call.kind in ("model", "tool", "effect")), None)
    return last if last and last.kind == "model" and run.status == "completed" else None


def task_of(run: Run) -> str:
    """The last thing that the user said or, in an input with no messages, its longest text."""
    given = [step.update for step in run.steps if step.kind == "input" and step.enclosing is None]
    for update in reversed(given):
        if said := list(_said(update)):
            return said[-1]
    return max(leaves(given[-1:]), key=len, default="")


class Rules:
    def __init__(self, run: Run, allow: Collection[str]) -> None:
        self._allow = allow
        self._task = task_of(run).strip()
        self._answer = final_answer(run)
        messages = run.values.get("messages") if isinstance(run.values, dict) else None
        endings = messages[-1:] if isinstance(messages, list) and run.status == "completed" else []
        self._endings = {shown(ending) for ending in [*endings, self._answer and self._answer.response]} - {""}
        self._last_decision = max((call.step for call in run.calls if call.kind == "model"), default=0)

    def objection(self, changes: Iterable[TextChange]) -> str | None:
        for change in changes:
            if "task" not in self._allow and self._rewrites_task(change):
                return "It rewrites the user's task. " + way_out("allow_one", what="task") + " permits that."
            if "answer" not in self._allow and self._forges_answer(change):
                return "It writes the final answer itself. " + way_out("allow_one", what="answer") + " permits that."
        return None

    def _rewrites_task(self, change: TextChange) -> bool:
        intervention, task, before = change.intervention, self._task, change.before.strip()
        kind = kind_of(intervention)
        if "input" in kind.edits:
            return True
        if not task or not kind.reaches_task:
            return False
        if isinstance(change.old, BaseMessage) and role_of(change.old) not in ("user", "system"):
            return False
        if before == task or (kind.subject == "prompt" and not intervention.payload and before in task):
            return change.after.strip() != before
        return any(task in text for text in leaves(plain(change.old))) and not any(
            task in text for text in leaves(plain(change.new))
        )

    def _forges_answer(self, change: TextChange) -> bool:
        kind = kind_of(change.intervention)
        if kind.carries_over == "always" or "policy" in kind.edits:
            return False  # It changes what a model is asked, and leaves the answer to the model.
        at_the_end = change.step >= self._last_decision
        if "reply" in kind.edits:
            acted, acts = (bool(_tool_calls(reply)) for reply in (change.old, change.new))
            # An answer in place of a tool call ends an agent's loop there. The reverse lets it go on.
            return acted if acted != acts else at_the_end and change.before in self._endings
        if "arguments" in kind.edits:
            return at_the_end and self._answer is not None
        lost = self._endings & {change.before, *leaves(plain(change.old))} - {*leaves(plain(change.new))}
        return at_the_end and bool(lost)


def _carries_over(intervention: Intervention) -> bool:
    keys = intervention.target.to_mapping().keys()
    when = kind_of(intervention).carries_over
    by_content = when == "by_content" and bool(keys & {"text", "artifact"})
    return (by_content or when == "always") and not keys & _OF_ONE_RUN


def _tool_calls(reply: Any) -> Any:
    data = plain(reply)
    return data.get("tool_calls") if isinstance(data, dict) else None


def _said(value: Any, *, loose: bool = False) -> Iterator[str]:
    if (message := as_message(("user", value) if loose and isinstance(value, str) else value)) is not None:
        yield from [message.text] if role_of(message) == "user" else ()
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _said(item, loose=name == "messages")
    elif isinstance(value, list):
        for item in value:
            yield from _said(item, loose=loose)
