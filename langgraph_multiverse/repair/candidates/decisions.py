"""Candidates that make the run decide as a passing one did."""

from collections.abc import Collection, Iterator
from typing import Any

from langgraph_multiverse.analysis.rollouts.outcomes import asked_for, counterpart, decisions, own_model_calls
from langgraph_multiverse.records.interventions import Intervention, ModelResponseSubstitution, Target, ToolArgsPatch
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.repair.changes import Fix, shown
from langgraph_multiverse.repair.rules import final_answer
from langgraph_multiverse.values.hashing import digest


def borrowed(run: Run, donor: Run, *, same_task: bool, with_answer: bool) -> Iterator[Fix]:
    """The donor's first different decision and then, in case later ones go wrong too, all from there on."""
    answer = None if with_answer else final_answer(donor)
    pairs = [(own, other) for own, other in side_by_side(run, donor) if other is not answer]
    pairs = [(own, other) for own, other in pairs if same_task or _transfers(own, other)]
    first = next((i for i, (own, other) in enumerate(pairs) if own.response_hash != other.response_hash), None)
    if first is None:
        return
    if patches := tuple(_arguments(run, *pairs[first])):
        yield patches
    yield (_response(*pairs[first]),)
    if pairs[first + 1 :]:
        yield tuple(_response(own, other) for own, other in pairs[first:])


def last_action(run: Run, pure_tools: Collection[str]) -> Step:
    """The last decision that asked for a tool which may change something or, in a run that never did, the very last."""
    made = decisions(run)
    return next((step for step in reversed(made) if dict(asked_for(step)).keys() - pure_tools), made[-1])


def choice_of(step: Step) -> str:
    """A hash of what a step decided: the tools that it asks for or, if there are none, what it says."""
    asked = asked_for(step)
    return digest(asked if asked else [call.response_hash for call in own_model_calls(step)])


def pasted(own: Step, other: Step) -> Fix:
    """Makes a step answer as its counterpart did. Empty if that one gave no answer."""
    pairs = zip(own_model_calls(own), own_model_calls(other), strict=False)
    return tuple(_response(call, theirs) for call, theirs in pairs if theirs.response)


def other_choices(run: Run, donor: Run) -> list[tuple[Step, Step]]:
    """The steps that the donor decided otherwise, each with the donor's. Other words come after other actions."""
    pairs = [(own, other) for own in decisions(run) if (other := counterpart(own, donor))]
    differing = [(own, other) for own, other in pairs if choice_of(own) != choice_of(other)]
    return sorted(differing, key=lambda pair: asked_for(pair[0]) == asked_for(pair[1]))


def side_by_side(run: Run, other: Run) -> list[tuple[Call, Call]]:
    """The model calls that two runs made at the same location."""
    theirs = dict(_decisions(other))
    return [(call, theirs[location]) for location, call in _decisions(run) if location in theirs]


def _decisions(run: Run) -> Iterator[tuple[tuple[str, int], Call]]:
    for step in run.steps:
        made = [call for call in step.calls if call.kind == "model" and call.response]
        yield from (((step.address, position), call) for position, call in enumerate(made))


def _transfers(own: Call, other: Call) -> bool:
    """Another task's arguments, such as its customer's id, must not be tried on this one."""
    if own.request_hash == other.request_hash:
        return True
    known = "\n".join(map(shown, [*own.request["messages"], *own.request["tools"], own.response]))
    return all(shown(value) in known for call in _tool_calls(other) for value in call["args"].values())


def _tool_calls(call: Call) -> list[dict[str, Any]]:
    return list(call.response.get("tool_calls") or ())


def _response(own: Call, other: Call) -> Intervention:
    calls = [{"name": call["name"], "args": call["args"]} for call in _tool_calls(other)]
    content = other.response["content"]
    value = {"content": content, "tool_calls": calls} if calls else content
    return ModelResponseSubstitution(target=Target(call=own.id), value=value)


def _arguments(run: Run, own: Call, other: Call) -> Iterator[Intervention]:
    """Where both called the same tools, only the arguments that differ."""
    was, now = _tool_calls(own), _tool_calls(other)
    if [call["name"] for call in was] != [call["name"] for call in now]:
        return
    later = [call for call in reversed(run.calls) if call.kind == "tool" and call.step >= own.step]
    executions = {call.tool_call_id: call.id for call in later}
    for old, new in zip(was, now, strict=True):
        if old["args"] != new["args"] and old.get("id") in executions:
            changed = {key: value for key, value in new["args"].items() if (key, value) not in old["args"].items()}
            payload = {"merge": changed} if old["args"].keys() <= new["args"].keys() else {"value": new["args"]}
            yield ToolArgsPatch(target=Target(call=executions[old["id"]]), **payload)
