"""Steps and calls as the tree of runs that LangSmith shows. To keep the words apart, those are called spans."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import groupby
from typing import Any
from uuid import UUID, uuid5

from langgraph_multiverse import Call, Step, plain

Span = dict[str, Any]

_RUN_TYPES = {"model": "llm", "retriever": "retriever", "tool": "tool"}
_TICK = timedelta(microseconds=1)


def as_fields(value: object, key: str = "output") -> dict[str, Any]:
    """A value as a mapping, which LangSmith's inputs and outputs must be."""
    return dict(value) if isinstance(value, Mapping) else {} if value is None else {key: value}


def spans(steps: Sequence[Step], id: UUID, start: datetime, **root_fields: Any) -> Iterator[Span]:
    """A root and all below it, parents first. The same arguments give the same ids and times.

    LangSmith refuses old timestamps, so the run is moved to `start`, without the waits between its turns.
    """
    inside: dict[int | None, list[Step]] = defaultdict(list)
    for step in steps:
        inside[step.enclosing].append(step)
    shifts: dict[int, timedelta] = {}
    clock = start + _TICK
    for _, group in groupby(inside[None], lambda step: step.layer):
        parallel = list(group)
        shift = clock - min(step.time for step in parallel)
        shifts |= {step.index: shift for step in parallel}
        clock = max(step.time + timedelta(seconds=step.duration) for step in parallel) + shift + _TICK
    order = _order(start, id)
    root = {"id": id, "trace_id": id, "dotted_order": order, "start_time": start, "end_time": clock}
    yield {**root, "run_type": "chain", **root_fields}

    def below(parent: Span, step: Step, shift: timedelta) -> Iterator[Span]:
        place = _place(parent, f"step {step.index}", step, shift)
        yield place | _step_fields(step)
        yield from calls_below(place, step, None, shift)
        for inner in inside[step.index]:
            yield from below(place, inner, shift)

    def calls_below(parent: Span, step: Step, outer: str | None, shift: timedelta) -> Iterator[Span]:
        for call in step.calls:
            if call.parent == outer:
                place = _place(parent, f"call {call.id}", call, shift)
                yield place | _call_fields(call)
                yield from calls_below(place, step, call.id, shift)

    for step in inside[None]:
        yield from below(root, step, shifts[step.index])


def _order(start: datetime, id: UUID) -> str:
    return f"{start:%Y%m%dT%H%M%S%fZ}{id}"


def _place(parent: Span, key: str, part: Step | Call, shift: timedelta) -> Span:
    # What lies inside a served call keeps the times of its recording.
    start = min(max(part.time + shift, parent["start_time"]), parent["end_time"])
    id = uuid5(parent["trace_id"], key)
    return {
        "id": id,
        "trace_id": parent["trace_id"],
        "parent_run_id": parent["id"],
        "dotted_order": f"{parent['dotted_order']}.{_order(start, id)}",
        "start_time": start,
        "end_time": min(start + timedelta(seconds=part.duration), parent["end_time"]),
        **({"error": part.error} if part.error else {}),
    }


def _step_fields(step: Step) -> Span:
    is_node = step.kind == "node"
    return {
        "name": step.node,
        "run_type": "chain",
        "inputs": as_fields(step.patch if is_node else step.update, "input"),
        "outputs": as_fields(step.update if is_node else None),
        "tags": ["multiverse:patched"] if step.patch else [],
        "extra": {"metadata": {"langgraph_node": step.node, "multiverse_step": step.index}},
    }


def _call_fields(call: Call) -> Span:
    request, response = call.request, call.response
    metadata: dict[str, Any] = {"multiverse_call": call.id, "multiverse_source": call.source}
    extra = {"metadata": metadata}
    if call.kind == "model":
        inputs = {"messages": [_as_openai(message) for message in request["messages"]], "tools": request["tools"]}
        answers = response if isinstance(response, list) else [response] if response else []
        outputs: dict[str, Any] = {"choices": [{"message": _as_openai(answer)} for answer in answers]}
        is_live = call.source == "live"
        usage = {"total_tokens": call.tokens} if is_live else {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
        metadata |= {"ls_model_name": call.name, "usage_metadata": usage}
        extra["invocation_params"] = request["params"]
    else:
        inputs = as_fields(request, "input")
        outputs = {"documents" if call.kind == "retriever" else "output": response}
    return {
        "name": f"store.{call.name}" if call.kind == "store" else call.name,
        "run_type": _RUN_TYPES.get(call.kind, "chain"),
        "inputs": inputs,
        "outputs": outputs,
        "tags": [f"multiverse:{call.source}"],
        "extra": extra,
    }


def _as_openai(message: dict[str, Any]) -> dict[str, Any]:
    """LangSmith draws a conversation only from the formats that it knows."""
    calls = [
        {"id": call["id"], "type": "function", "function": {"name": call["name"], "arguments": _json(call["args"])}}
        for call in message.get("tool_calls", ())
    ]
    return {**message, "tool_calls": calls} if calls else message


def _json(value: object) -> str:
    return json.dumps(plain(value), ensure_ascii=False)
