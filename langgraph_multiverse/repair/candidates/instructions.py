"""Candidates that tell the agent, in general words, to do what a passing rollout did.

A pasted decision mends one run, since it holds that run's ids and amounts. An instruction says where the passing
rollout took those values from, so it carries over. No model writes it.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from langgraph_multiverse.analysis.rollouts.outcomes import asked_for
from langgraph_multiverse.records.interventions import PromptPatch, Target, ToolSchemaPatch
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.repair import wording
from langgraph_multiverse.repair.candidates.decisions import other_choices
from langgraph_multiverse.repair.changes import Fix, shown

_NAME = r"[A-Za-z_][A-Za-z_-]{0,29}"
_LABEL = rf"{_NAME}(?: {_NAME})?"
"""A label comes from a tool's result and goes into the prompt, so it is at most two plain words."""


class Field(NamedTuple):
    """Where a value stands in what a tool returned."""

    tool: str
    label: str


def instructions(run: Run, donor: Run) -> Iterator[Fix]:
    """One sentence on the first decision that the donor made otherwise: in the prompt, or in the tool's description."""
    for own, other in other_choices(run, donor)[:1]:
        for tool, arguments in asked_for(other)[:1]:
            if sentence := _on_order(own, other, tool, donor) or _on_arguments(run, own, tool, arguments):
                if run.targets("prompt"):
                    yield (added_clause(run, sentence),)
                for target in [each for each in run.targets("tool") if each.id == tool][:1]:
                    yield (ToolSchemaPatch(target=Target(tool=tool), value=f"{target.text} {sentence}".strip()),)


def added_clause(run: Run, clause: str) -> PromptPatch:
    """Puts a clause at the end of the run's first system prompt."""
    prompt = run.targets("prompt")[0].text
    return PromptPatch(ops=wording.replacements(prompt, f"{prompt}\n{clause}"))


def _on_order(own: Step, other: Step, tool: str, donor: Run) -> str | None:
    """For a run that went straight to a tool which the donor called only later."""
    asked = [name for name, _ in asked_for(own)]
    later = {call.name for call in donor.calls if call.kind == "tool" and call.step > other.index}
    early = [name for name in asked if name in later and name not in dict(asked_for(other))]
    return f"Call {tool} before {early[0]}." if early and tool not in asked else None


def _on_arguments(run: Run, own: Step, tool: str, arguments: Mapping[str, Any]) -> str | None:
    """None unless an argument that the run got wrong can be traced to an earlier result."""
    given = next((each for name, each in asked_for(own) if name == tool), None)
    results = [call for call in run.calls if call.kind == "tool" and call.step < own.index and not call.error]
    wrong = {name: value for name, value in arguments.items() if given is None or given.get(name) != value}
    fields = {name: field for name, value in wrong.items() if (field := _source(value, results))}
    if not fields:
        return None
    settings = " and ".join(f'{name} set to "{each.label}" from {each.tool}' for name, each in fields.items())
    if given is not None:
        return f"Call {tool} with {settings}."
    # The condition stays, since the same agent also gets requests for which this tool is wrong.
    return f"If the request calls for {tool}, call it once {results[-1].name} has returned, with {settings}."


def _source(value: object, results: list[Call]) -> Field | None:
    """The one field that holds a value. If several do, any of them may be a coincidence."""
    text = f"{value:g}" if isinstance(value, float) else str(value)
    found = {Field(call.name, label) for call in results for label in _labels(text, shown(call.response))}
    return found.pop() if len(found) == 1 and len(text) > 1 else None


def _labels(value: str, result: str) -> list[str]:
    """The keys under which a value stands in JSON, or the words that lead up to it in prose."""
    return re.findall(
        rf'(?<![\w-])({_LABEL})"?[:=]? ?["$€£]?(?<![\w.-]){re.escape(value)}(?:\.0+)?(?!\w|[.,]\d)', result
    )
