"""What a run was given, and the mask that takes each piece away."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from langgraph_multiverse.analysis.user_words import UserWords
from langgraph_multiverse.records.interventions import (
    ContextMask,
    Intervention,
    MemoryMask,
    PromptClauseMask,
    RetrievalSubstitution,
    Target,
    ToolMask,
    ToolResultSubstitution,
)
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.targets import Targetable
from langgraph_multiverse.values.hashing import digest

NO_RESULT = "(no result)"
"""What a model is shown in place of a masked tool result."""


class Input(NamedTuple):
    """One thing that a run was given, and the intervention that takes it away."""

    target: Targetable
    mask: Intervention

    @property
    def label(self) -> str:
        """Its kind and the start of its text, for a summary."""
        target = self.target
        words = " ".join((target.id if target.kind == "tool" else target.text).split())
        return f'{target.kind.replace("_", " ")} "{words[:79] + "…" if len(words) > 80 else words}"'


def maskable(run: Run) -> list[Input]:
    """The inputs of a run that can be masked: prompt clauses, messages, tool results, chunks, memories and tools.

    Left out are what the model itself wrote, which a rollout writes anew, whatever holds the words of a user or an
    approver, and each task: a user message that no other follows in any request.
    """
    wanted, words = _context(run), UserWords(run)
    targets = (t for t in run.targets() if not _holds(t, words))
    inputs = (t for t in targets if t.kind != "message" or (t.hash in wanted and t.text.strip()))
    return list({mask: Input(target, mask) for target in inputs for mask in _mask(target)}.values())


def _holds(target: Targetable, words: UserWords) -> bool:
    """Whether masking the target would take away something that a user or an approver said."""
    roles = {"message": target.role, "clause": "system", "tool_result": "tool"}
    return target.kind in roles and words.are_changed(target.text, "", roles[target.kind])


def _context(run: Run) -> set[str]:
    """The hashes of the messages that were shown to a model as background."""
    calls = [call for call in run.calls if call.kind == "model"]
    # Reading every request whole would be quadratic. A node's last one holds the conversation so far.
    latest = {run.steps[call.step].path: call for call in calls}
    shown: set[str] = set()
    for request in chain((call.news for call in calls), (call.request for call in latest.values())):
        messages = request["messages"]
        background = [message for message in messages if message["role"] == "user"][:-1]
        shown.update(map(digest, background + [m for m in messages if m["role"] == "assistant"]))
    return shown - {digest(call.plain_response) for call in calls}


def _mask(target: Targetable) -> Iterator[Intervention]:
    """The intervention that takes the target away, if its kind has one."""
    by_content = Target(artifact=target.hash)
    match target.kind:
        case "clause":
            yield PromptClauseMask(target=by_content)
        case "message":
            yield ContextMask(target=by_content)
        case "tool":
            yield ToolMask(**target.target)
        case "tool_result":
            # Hiding the message would hide its call too, and the model would ask again without end.
            # Aimed at the call alone, the mask would also answer a changed call, in place of a missing stub.
            yield ToolResultSubstitution(target=Target(**target.target, artifact=target.hash), value=NO_RESULT)
        case "chunk":
            yield RetrievalSubstitution(**target.target, value="")
        case "memory":
            yield MemoryMask(**target.target)
