"""The run view: a timeline, one step of it, and the pieces of that step that load on demand."""

from typing import Any

from jsonpointer import JsonPointerException, resolve_pointer
from pydantic import NonNegativeInt
from starlette.responses import Response

from langgraph_multiverse.console.edits import input_messages
from langgraph_multiverse.console.findings import Findings
from langgraph_multiverse.console.web import page, piece
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import NotFoundError, NotRecordedError
from langgraph_multiverse.records.changes import changes
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.records.views import abridged, changes_view, detail, head, outline
from langgraph_multiverse.render.tree import StateItem

TIMELINE_STEPS = 300
"""The timeline holds this many steps around the open one, and moves along with it."""
LATEST_MESSAGES = 2
MOST_MESSAGES = 12
EARLIER_MESSAGES = 40


def run_page(workspace: Workspace, id: str, step: int | None = None, q: str = "", after: bool = False) -> Response:
    run = workspace.shown(id)
    findings = workspace.findings(run)
    failed = (each.index for each in reversed(run.steps) if each.status == "failed" and run.status == "failed")
    opened = workspace.step(run, next(reversed(findings.marks), next(failed, 0)) if step is None else step)
    start = max(min(opened.index - TIMELINE_STEPS // 2, len(run.steps) - TIMELINE_STEPS), 0)
    steps = [outline(run, each) for each in run.steps[start : start + TIMELINE_STEPS]]
    shown = _shown(workspace, run, opened, findings, q, after)
    return page(workspace, "run.html", run=head(run), findings=findings, steps=steps, shown=shown)


def step_panels(workspace: Workspace, id: str, step: int, q: str = "", after: bool = False) -> Response:
    run = workspace.shown(id)
    shown = _shown(workspace, run, workspace.step(run, step), workspace.findings(run), q, after)
    return piece("step.html", "panels", shown)


def state_level(
    workspace: Workspace, id: str, step: int, pointer: str, after: bool = False, skip: NonNegativeInt = 0
) -> Response:
    run = workspace.shown(id)
    try:
        value = resolve_pointer(workspace.shown_state(run, step, after), pointer)
    except JsonPointerException:
        raise NotFoundError(f"The state at step {step} has nothing at {pointer!r}.") from None
    source, place = _state_links(workspace, run, run.steps[step], after)
    return piece("state.html", "inside", StateItem("", pointer, value), source, place, 1, skip)


def earlier_messages(workspace: Workspace, id: str, step: int, call: NonNegativeInt, end: NonNegativeInt) -> Response:
    calls = workspace.step(workspace.shown(id), step).calls
    if call >= len(calls) or calls[call].kind != "model":
        raise NotFoundError(f"Step {step} has no model call {call}.")
    messages = calls[call].request["messages"]
    first = next((at for at, message in enumerate(messages) if message["role"] != "system"), 0)
    start = max(end - EARLIER_MESSAGES, first)
    where = {"id": id, "step": step, "call": call}
    return piece("step.html", "earlier", messages[start:end], start, start - first, where, workspace.can_run)


def _state_links(workspace: Workspace, run: Run, step: Step, after: bool) -> tuple[dict[str, Any], Any]:
    """A state patch acts before a node runs, so only that state can be edited."""
    where = {"id": run.thread_id, "step": step.index}
    is_editable = workspace.can_run and step.kind == "node" and not after
    return {**where, "after": after}, {**where, "part": "state"} if is_editable else None


def _shown(workspace: Workspace, run: Run, step: Step, findings: Findings, query: str, after: bool) -> dict[str, Any]:
    data = detail(run, step)
    for shown, call in zip(data["calls"], step.calls, strict=True):
        if call.kind == "model":
            messages = call.request["messages"][len(shown["prompts"]) :]
            latest = min(max(len(shown["messages"]), LATEST_MESSAGES), MOST_MESSAGES)
            shown.update(messages=messages[-latest:], earlier=max(len(messages) - latest, 0))
    states = [workspace.shown_state(run, step.index, side) for side in (False, True)]
    is_held = not any(isinstance(state, NotRecordedError) for state in states)
    source, place = _state_links(workspace, run, step, after)
    return {
        "id": run.thread_id,
        "length": len(run.steps),
        "step": data,
        "mark": findings.marks.get(step.index),
        "can_run": workspace.can_run,
        "fed": input_messages(step.update) if step.kind == "input" else [],
        "wrote": step.update if step.kind == "input" else abridged(step),
        "changes": changes_view(list(changes(*_with_fields(*states)))) if is_held else None,
        "is_parallel": sum(other.layer == step.layer for other in run.steps) > 1,
        "state": None if isinstance(states[after], NotRecordedError) else StateItem("", "", states[after]),
        "no_state": str(states[after]) if isinstance(states[after], NotRecordedError) else None,
        "query": query.strip(),
        "source": source,
        "place": place,
    }


def _with_fields(before: Any, after: Any) -> tuple[Any, Any]:
    """A list that is new counts as having been empty, so that its items show one by one."""
    if isinstance(before, dict) and isinstance(after, dict):
        before = {name: [] for name, value in after.items() if isinstance(value, list)} | before
    return before, after
