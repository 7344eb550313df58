"""What a run was given, and the mask that takes each piece away."""

from collections.abc import Iterator
from typing import NamedTuple

from langgraph_multiverse.hashing import digest
from langgraph_multiverse.records.interventions import (
    ContextMask,
    Intervention,
    MemoryMask,
    PromptClauseMask,
    RetrievalSubstitution,
    ToolMask,
    ToolResultSubstitution,
)
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.targets import Targetable

NO_RESULT = "(no result)"


class Input(NamedTuple):
    target: Targetable
    mask: Intervention

    @property
    def label(self) -> str:
        target = self.target
        words = " ".join((target.id if target.kind == "tool" else target.text).split())
        return f'{target.kind.replace("_", " ")} "{words[:79] + "…" if len(words) > 80 else words}"'


def maskable(run: Run) -> list[Input]:
    """Prompt clauses, messages, tool results, chunks, memories and tools.

    Left out are the last thing that the user said, which is taken to be the task, and what the model itself
    wrote, which a rollout writes anew.
    """
    targets = run.targets()
    model_calls = [call for call in run.calls if call.kind == "model"]
    written = {digest(call.response) for call in model_calls}
    shown = {digest(message) for call in model_calls for message in call.news["messages"]}
    messages = [t for t in targets if t.kind == "message" and t.role != "tool" and t.hash in shown - written]
    task = [t.hash for t in messages if t.role == "user"][-1:]
    wanted = {t.id for t in messages if t.hash not in task and t.text.strip()}
    found = (Input(t, mask) for t in targets if t.kind != "message" or t.id in wanted for mask in _mask(t))
    return list({item.mask: item for item in found}.values())


def _mask(target: Targetable) -> Iterator[Intervention]:
    match target.kind:
        case "clause":
            yield PromptClauseMask(artifact=target.hash)
        case "message":
            yield ContextMask(artifact=target.hash)
        case "tool":
            yield ToolMask(**target.target)
        case "tool_result":
            # Hiding the message would hide its call too, and the model would ask again without end.
            yield ToolResultSubstitution(**target.target, value=NO_RESULT)
        case "chunk":
            yield RetrievalSubstitution(**target.target, value="")
        case "memory":
            yield MemoryMask(**target.target)
