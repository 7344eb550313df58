"""The run view: a timeline, one step of it, and the pieces of that step that load on demand."""

from typing import Any

from jsonpointer import JsonPointerException, resolve_pointer
from pydantic import NonNegativeInt
from starlette.responses import Response

from langgraph_multiverse.console.edits import input_messages
from langgraph_multiverse.console.findings import Findings
from langgraph_multiverse.console.web import render_fragment, render_page
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import NotFoundError, NotRecordedError
from langgraph_multiverse.records.changes import changes
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.records.views import abridged, changes_view, detail, head, outline, written
from langgraph_multiverse.render.tree import StateItem
from langgraph_multiverse.values.hashing import digest, noted

TIMELINE_STEPS = 300
"""The timeline holds this many steps around the open one, and moves along with it."""
LATEST_MESSAGES = 2
MOST_MESSAGES = 12
EARLIER_MESSAGES = 40


def run_page(
    workspace: Workspace,
    id: str,
    step: int | None = None,
    at: str = "",
    q: str = "",
    after: bool = False,
    latest: bool = False,
) -> Response:
    """A run's timeline, with one step open.

    `at` is the step's address, which outlasts its index. With no step given, `latest` asks for the last.
    """
    run = workspace.shown(id)
    findings = workspace.findings(run)
    opened = _step_at(workspace, run, _most_telling(run, findings, latest) if step is None else step, at)
    start = max(min(opened.index - TIMELINE_STEPS // 2, len(run.steps) - TIMELINE_STEPS), 0)
    steps = [outline(run, each) for each in run.steps[start : start + TIMELINE_STEPS]]
    shown = _shown(workspace, run, opened, findings, q, after)
    return render_page(workspace, "run.html", run=head(run), findings=findings, steps=steps, shown=shown)


def step_panels(workspace: Workspace, id: str, step: int, at: str = "", q: str = "", after: bool = False) -> Response:
    """The panels of one step, which the page swaps in when the user moves."""
    run = workspace.shown(id)
    shown = _shown(workspace, run, _step_at(workspace, run, step, at), workspace.findings(run), q, after)
    return render_fragment("step.html", "panels", shown)


def _most_telling(run: Run, findings: Findings, latest: bool) -> int:
    """The step that a result blames, or else the one at which the run failed, waits or has got to."""
    if run.status == "completed" and not latest:
        return next(reversed(findings.marks), 0)
    last = run.steps[-1]
    final = [step for step in run.steps if step.address.partition("/")[0] == last.address.partition("/")[0]]
    attempts = {step.task: step for step in final}.values()  # A failure that a retry got over ended nothing.
    alike = max((step.index for step in attempts if step.status == run.status), default=last.index)
    return alike if latest else next(reversed(findings.marks), alike)


def _step_at(workspace: Workspace, run: Run, index: int, address: str) -> Step:
    if not address:
        return workspace.step(run, index)
    if (found := next((step for step in run.steps if step.address == address), None)) is None:
        raise NotFoundError(f"Run {run.thread_id!r} has no step at {address!r}.")
    return found


def earlier_items(workspace: Workspace, id: str, step: int, name: str, end: NonNegativeInt) -> Response:
    """More of a long list that a step wrote: the items before `end`."""
    update = written(workspace.step(workspace.shown(id), step))
    if not (isinstance(update, dict) and isinstance(items := update.get(name), list)):
        raise NotFoundError(f"Step {step} wrote no list {name!r}.")
    start = max(end - EARLIER_MESSAGES, 0)
    return render_fragment("step.html", "earlier_written", items[start:end], name, start, {"id": id, "step": step})


def _can_edit(workspace: Workspace, run: Run) -> bool:
    """An edit names its step by index, and those of a running run may still move."""
    return workspace.can_run and run.status != "running"


def state_level(
    workspace: Workspace, id: str, step: int, pointer: str, after: bool = False, skip: NonNegativeInt = 0
) -> Response:
    """One level of the state's tree, when it is opened."""
    run = workspace.shown(id)
    try:
        value = resolve_pointer(workspace.shown_state(run, step, after), pointer)
    except JsonPointerException:
        raise NotFoundError(f"The state at step {step} has nothing at {pointer!r}.") from None
    source, place = _state_links(workspace, run, run.steps[step], after)
    return render_fragment("state.html", "inside", StateItem("", pointer, value), source, place, 1, skip)


def earlier_messages(workspace: Workspace, id: str, step: int, call: NonNegativeInt, end: NonNegativeInt) -> Response:
    """More of a model call's conversation: the messages before `end`."""
    calls = workspace.step(workspace.shown(id), step).calls
    if call >= len(calls) or calls[call].kind != "model":
        raise NotFoundError(f"Step {step} has no model call {call}.")
    messages = calls[call].request["messages"]
    first = next((at for at, message in enumerate(messages) if message["role"] != "system"), 0)
    start = max(end - EARLIER_MESSAGES, first)
    where = {"id": id, "step": step, "call": call}
    return render_fragment("step.html", "earlier", messages[start:end], start, start - first, where, workspace.can_run)


def _state_links(
    workspace: Workspace, run: Run, step: Step, after: bool
) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The parameters with which the state's tree loads more, and those of its editor if it has one.

    A state patch acts before a node runs, so only that state can be edited.
    """
    where = {"id": run.thread_id, "step": step.index}
    is_editable = _can_edit(workspace, run) and step.kind == "node" and not after
    return {**where, "after": after}, {**where, "part": "state"} if is_editable else None


def _shown(workspace: Workspace, run: Run, step: Step, findings: Findings, query: str, after: bool) -> dict[str, Any]:
    """All that `step.html` draws of one step."""
    data = detail(run, step)
    for shown, call in zip(data["calls"], step.calls, strict=True):
        if call.kind == "model":
            messages = call.request["messages"][len(shown["prompts"]) :]
            latest = min(max(len(shown["messages"]), LATEST_MESSAGES), MOST_MESSAGES)
            shown.update(messages=messages[-latest:], earlier=max(len(messages) - latest, 0))
    states = [workspace.shown_state(run, step.index, side) for side in (False, True)]
    is_held = not any(isinstance(state, NotRecordedError) for state in states)
    source, place = _state_links(workspace, run, step, after)
    wrote, omitted = (step.update, {}) if step.kind == "input" else abridged(step)
    send = workspace.reader.history.send_to(run, step)
    return {
        # A page that follows the run swaps the panels only when this has changed.
        "version": digest([step.index, step.hash, run.status, data["under_way"], is_held]),
        "is_last": step.index + 1 == len(run.steps) and run.status != "running",
        "sent": [workspace.withholder(run).rewritten(noted(send.arg))] if send else [],
        "id": run.thread_id,
        "step": data,
        "mark": findings.marks.get(step.index),
        "can_run": _can_edit(workspace, run),
        "fed": input_messages(step.update) if step.kind == "input" else [],
        "wrote": wrote,
        "omitted": omitted,
        "changes": changes_view(list(changes(*_with_fields(*states)))) if is_held else None,
        "is_parallel": len({other.task for other in run.steps if other.layer == step.layer} - {None}) > 1,
        "state": None if isinstance(states[after], NotRecordedError) else StateItem("", "", states[after]),
        "no_state": str(states[after]) if isinstance(states[after], NotRecordedError) else None,
        "query": query.strip(),
        "source": source,
        "place": place,
    }


def _with_fields(before: object, after: object) -> tuple[object, object]:
    """Two states, made ready to compare.

    A list that is new counts as having been empty, so that its items show one by one.
    """
    if isinstance(before, dict) and isinstance(after, dict):
        before = {name: [] for name, value in after.items() if isinstance(value, list)} | before
    return before, after
