"""Answering the call or the question at which a branch's replay ended, and replaying the branch with such answers."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.journal.tree import RunTree, TreeCall, TreeStep, Turn
from langgraph_multiverse.records.base import check_storable
from langgraph_multiverse.records.branch import Branch, TypedAnswer
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.values.hashing import plain

# Not what the record, an intervention or a sandbox gave: each of those gives it again by itself.
_NOT_REPEATABLE = ("live", "stub", "simulated")


def place_of(step: TreeStep, name: str) -> str:
    """A name for one call, by its label, or one question, by its hash, in every replay that takes the same route."""
    return f"{step.address} {name}"


def waiting_places(run: Run) -> list[tuple[str, Any]]:
    """What a branch's replay waits for: the place of its blocked call, or of each open question, with the question."""
    if run.branch_id is None or run.trust is None:
        return []
    if run.trust.blocked_call:
        return [(run.trust.blocked_call, None)]
    asked = run.tree.turns[-1].open_questions().values() if run.status == "interrupted" else ()
    return [(place_of(asker, question[2]), plain(question[1].thaw())) for asker, question in asked]


def answer(history: History, run: Run, value: object, question: int) -> Branch:
    """Store the answer with the replay's branch. Those given to it or after it before are dropped."""
    if not (places := waiting_places(run)) or run.branch_id is None:
        raise UsageError(
            f"{run.thread_id!r} waits for no answer. Give a branch's replay that ended at a blocked tool call or at a "
            "question."
        )
    if not 0 <= question < len(places):
        raise UsageError(f"{run.thread_id!r} waits for answers 0 to {len(places) - 1}, and not for {question}.")
    branch = history.branch(run.branch_id)
    given = TypedAnswer(replay=run.thread_id, place=places[question][0], value=plain(value))
    try:
        check_storable(given.value)
    except ValueError as error:
        raise UsageError(f"This answer cannot be stored: {error}") from None
    earlier = takewhile(lambda each: each.replay != run.thread_id, branch.answers)
    branch = branch.model_copy(update={"answers": (*earlier, given)})
    history.store.put_document("branch", branch.id, branch.base_run_id, branch.model_dump(mode="json"))
    if branch.id in history.in_process:
        history.in_process[branch.id] = branch
    history.store.audit("answer", branch.base_run_id, {"branch_id": branch.id, "thread_id": run.thread_id})
    return branch


class BranchAnswers:
    """A branch's typed answers, and how the replays that waited for them had got there.

    A live model might not ask for the same call a second time. So what those replays were told is told again, each
    thing in its own place only, and the answer meets the very call that it was typed for.
    """

    def __init__(self, answers: Sequence[TypedAnswer] = (), replays: Sequence[RunTree] = ()) -> None:
        self.typed = {each.place: each.value for each in answers}
        self.calls: dict[str, TreeCall] = {
            place_of(step, call.label): call
            for tree in replays
            for step in tree.steps
            for call in step.calls
            if call.entry.source in _NOT_REPEATABLE and call.entry.kind != "store" and not call.has_subgraph
        }
        self.inputs: dict[int, Turn] = {
            turn.number: turn for tree in replays for turn in tree.turns if turn.start.kind == "input"
        }

    @classmethod
    def of(cls, history: History, branch: Branch) -> "BranchAnswers":
        """The answers of a stored branch, with those of its waiting replays that still exist."""
        kept = [each.replay for each in branch.answers if history.store.thread(each.replay)]
        return cls(branch.answers, [history.run(thread_id).tree for thread_id in kept])
