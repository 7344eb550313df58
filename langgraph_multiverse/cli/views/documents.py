"""What --json prints. A run's document grows with the run, not with its square."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

from langgraph_multiverse.records.diff import Diff
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.records.withheld import withheld_diff, withheld_run
from langgraph_multiverse.values.hashing import plain
from langgraph_multiverse.values.withholding import Withholder


def dumps(value: object, *, exact: bool = False) -> str:
    """A value as JSON, with stand-ins for its secrets unless it is to be `exact`."""
    data = _data(value) if exact else Withholder()(_data(value))
    # Escaping all but printable ASCII also keeps control characters from the terminal.
    return json.dumps(data, indent=2, ensure_ascii=True)


def _data(value: object) -> Any:
    if isinstance(value, Run):
        return run_document(withheld_run(value))
    if isinstance(value, Diff):
        value = withheld_diff(value)
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return plain(value)
    if isinstance(value, dict):
        return {key: _data(item) for key, item in value.items()}
    return [_data(item) for item in value] if isinstance(value, list | tuple) else value


def run_document(run: Run) -> dict[str, Any]:
    """A run as plain data, in which each request and update has only what is new in it."""
    offered = None

    def news(call: Call) -> Any:
        nonlocal offered
        if call.kind != "model":
            return call.request
        request = dict(call.news)
        before, offered = offered, request.pop("tools", None)
        return request if offered == before else {**request, "tools": offered}

    steps = [
        {**_outline(step), "update": update, "calls": [_call(call, news=news(call)) for call in step.calls]}
        for step, update in zip(run.steps, _fresh_updates(run), strict=True)
    ]
    return {**run.model_dump(mode="json", exclude={"steps", "values"}), "steps": steps, "values": plain(run.values)}


def step_document(step: Step) -> dict[str, Any]:
    """One step, with its whole requests."""
    return {
        **_outline(step),
        "update": step.update,
        "calls": [_call(call, request=call.request) for call in step.calls],
    }


def _outline(step: Step) -> dict[str, Any]:
    return {**step.model_dump(mode="json", exclude={"calls", "update", "patch"}), "patch": step.patch}


def _call(call: Call, **request: Any) -> dict[str, Any]:
    return {**call.model_dump(mode="json", exclude={"request", "response"}), **request, "response": call.response}


def _fresh_updates(run: Run) -> Iterator[Any]:
    """Each step's update, less the items of a list that its last writer had written.

    A subgraph, or a node without a reducer, returns a whole list each time. Only its new items are given.
    """
    written: dict[tuple[str, ...], list[Any]] = {}
    for step in run.steps:
        update = dict(step.update) if isinstance(step.update, dict) else step.update
        for key, items in step.update.items() if isinstance(step.update, dict) else ():
            if isinstance(items, list):
                before, written[*step.path, key] = written.get((*step.path, key), []), items
                if len(before) > 1 and items[: len(before)] == before:
                    update[key] = {"$kept": len(before), "$added": items[len(before) :]}
        yield update
