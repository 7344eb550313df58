"""What counts as a fix, and how far one reaches."""

from collections.abc import Collection, Iterable

from langchain_core.messages import BaseMessage

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.analysis.user_words import UserWords, leaves, task_of
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.repair import Scope
from langgraph_multiverse.records.run import Call, Run
from langgraph_multiverse.repair.changes import TextChange, shown
from langgraph_multiverse.values.hashing import plain, role_of

_OF_ONE_RUN = frozenset({"step", "call", "turn", "snapshot", "occurrence", "message", "tool_call_id"})
"""The keys of a target that name a place in one run, and mean nothing in another."""


def scope_of(fix: Iterable[Intervention]) -> Scope:
    """`agent` if every intervention of the fix would act in other runs too, and else `run`."""
    return "agent" if all(map(_carries_over, fix)) else "run"


def final_answer(run: Run) -> Call | None:
    """The last model call of a finished run, unless the run acted on it."""
    last = next((call for call in reversed(run.calls) if call.kind in ("model", "tool", "effect")), None)
    return last if last and last.kind == "model" and run.status == "completed" else None


class Rules:
    """What no fix of one run may do, however well it would score.

    The cheapest ways to pass a verifier are to ask an easier question, to have the user agree, or to write the answer
    oneself. None of them mends the agent. `allow` permits the first as `task` and the last as `answer`.
    """

    def __init__(self, run: Run, allow: Collection[str]) -> None:
        self._allow = allow
        self._task = task_of(run).strip()
        self._words = UserWords(run)
        self._answer = final_answer(run)
        messages = run.values.get("messages") if isinstance(run.values, dict) else None
        endings = messages[-1:] if isinstance(messages, list) and run.status == "completed" else []
        self._endings = {shown(ending) for ending in [*endings, self._answer and self._answer.response]} - {""}
        self._last_decision = max((call.step for call in run.calls if call.kind == "model"), default=0)

    def objection(self, changes: Iterable[TextChange]) -> str | None:
        """Why these changes are no fix, as a sentence. None if they may be tried."""
        for change in changes:
            if self._rewrites_task(change):
                if "task" not in self._allow:
                    return "It rewrites the user's task. " + way_out("allow_one", what="task") + " permits that."
            elif self._changes_what_was_said(change):
                return "It changes what a user or an approver said, which is never a fix. To see its effect, fork."
            if "answer" not in self._allow and self._forges_answer(change):
                return "It writes the final answer itself. " + way_out("allow_one", what="answer") + " permits that."
        return None

    def _rewrites_task(self, change: TextChange) -> bool:
        """Whether it edits the run's input, or takes the user's last request out of what a model is shown."""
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

    def _changes_what_was_said(self, change: TextChange) -> bool:
        """Whether it edits a user's words or an approver's answer, wherever those have been copied to."""
        kind = kind_of(change.intervention)
        if "decision" in kind.edits:
            return True
        if "result" in kind.edits:
            return self._words.are_changed(change.before, change.after, "tool")
        if "state" in kind.edits:
            kept = set(leaves(plain(change.new)))
            return any(self._words.are_changed(text, "", None) for text in set(leaves(plain(change.old))) - kept)
        role = role_of(change.old) if isinstance(change.old, BaseMessage) else None
        return kind.reaches_task and self._words.are_changed(change.before, change.after, role)

    def _forges_answer(self, change: TextChange) -> bool:
        """Whether it writes the run's final answer, or ends the agent's loop with an answer of its own."""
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


def _tool_calls(reply: object) -> object:
    data = plain(reply)
    return data.get("tool_calls") if isinstance(data, dict) else None
