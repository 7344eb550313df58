"""What can be seen of a run for free: its exception, a loop, a tool's error, and the tools that it called."""

import re
from collections import Counter
from typing import NamedTuple

from langgraph_multiverse.records.run import Call, Run
from langgraph_multiverse.records.triage import GroupKind

LOOP = 3
"""A tool call that is made so often in one turn, with the same arguments and the same result, is a loop."""
MAX_MESSAGE = 80
_PARTICULARS = re.compile(r"""[\w.-]*\d[\w.-]*""")


class Symptom(NamedTuple):
    """One thing that can be seen of a run, worded so that runs which share it have the same text."""

    kind: GroupKind
    text: str


class Symptoms(NamedTuple):
    """All that grouping keeps of a run."""

    thread_id: str
    steps: int
    seen: frozenset[Symptom]
    tools: frozenset[str]


def symptoms_of(run: Run) -> Symptoms:
    """A run's exceptions, loops and tool errors, and the tools that it called."""
    calls = [call for call in run.calls if call.kind in ("tool", "effect")]
    same = Counter((call.name, run.steps[call.step].turn, call.request_hash, call.response_hash) for call in calls)
    seen = {
        Symptom("loop", f"The same call of {key[0]} is made again and again") for key, n in same.items() if n >= LOOP
    }
    seen |= {Symptom("tool_error", f"{call.name} answers {error}") for call in calls if (error := _tool_error(call))}
    # A subgraph's exception is that of each step around it too, and the innermost says most.
    raised = {step.error: step for step in run.steps if step.status == "failed" and step.error}
    seen |= {Symptom("exception", f"{'/'.join(step.path)} raises {_general(error)}") for error, step in raised.items()}
    if run.status == "failed" and not raised:
        kind: GroupKind = "loop" if (run.error or "").startswith("GraphRecursionError") else "exception"
        seen.add(Symptom(kind, f"The graph raises {_general(run.error or 'an exception')}"))
    return Symptoms(run.thread_id, len(run.steps), frozenset(seen), frozenset(call.name for call in calls))


def _tool_error(call: Call) -> str | None:
    """The error that a tool raised or, as many do, gave as its result."""
    text = call.error or (call.response if isinstance(call.response, str) else "")
    return repr(_general(text)) if call.error or text.lstrip()[:5].lower() == "error" else None


def _general(message: str) -> str:
    """An error's first line, without the ids and numbers in which its messages differ."""
    return _PARTICULARS.sub("#", message.strip().partition("\n")[0][: 4 * MAX_MESSAGE])[:MAX_MESSAGE]
