"""What the console's buttons do. Each answers with the URL to go to next."""

from functools import partial
from typing import Any, Literal

from pydantic import NonNegativeInt

from langgraph_multiverse.console.edits import EditLocation, editable
from langgraph_multiverse.console.jobs import Job
from langgraph_multiverse.console.web import url
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.policy import ReplayPolicy

Answer = dict[str, Any]

TASKS = {
    "attribute": "Finding the cause",
    "repair": "Looking for a fix",
    "shapley": "Sharing the blame",
    "drift": "Charting the drift",
    "faithfulness": "Testing the reasoning",
}


def open_editor(workspace: Workspace, place: EditLocation) -> Answer:
    run = workspace.run(place.id)
    edit = editable(workspace, run, place)
    return {
        "text": edit._replace(value=workspace.withholder(run).rewritten(edit.value)).text,
        "is_json": edit.is_json or edit.holds_json,
        "kind": edit.kind,
    }


def fork(workspace: Workspace, place: EditLocation, text: str, name: str = "") -> Answer:
    run = workspace.run(place.id)
    edit = editable(workspace, run, place)
    text = workspace.withholder(run).restored(text, as_json=edit.is_json or edit.holds_json)
    branch = workspace.multiverse.fork(run, edit.changed_to(text), name=name.strip() or f"edited {edit.label}")
    return _start_replay(workspace, branch, {})


def redo(workspace: Workspace, id: str, step: int) -> Answer:
    run, policy = workspace.run(id), ReplayPolicy(models="resample")
    at = workspace.step(run, step)
    return _start_replay(workspace, workspace.multiverse.fork(run, at=at, name=f"redo step {step}", policy=policy), {})


def replay(workspace: Workspace, branch: str) -> Answer:
    return _start_replay(workspace, workspace.multiverse.branch(branch), {})


def stub(workspace: Workspace, job: str, text: str) -> Answer:
    """Run a blocked branch again, with the user's result for the tool that blocked it."""
    blocked = workspace.jobs.get(job)
    if not (blocked.branch and blocked.blocked):
        raise UsageError("This job was not blocked by a tool.")
    return _start_replay(workspace, blocked.branch, {**blocked.stubs, blocked.blocked: text})


def _start_replay(workspace: Workspace, branch: Branch, stubs: dict[str, Any]) -> Answer:
    mv = workspace.multiverse
    # Only stubs are added. To state the branch's own live tools again would approve those of a loaded export.
    added = ReplayPolicy(stubs={**workspace.policy(branch).stubs, **stubs}) if stubs else ReplayPolicy()
    policy = (workspace.settings.policy or ReplayPolicy()).overridden_by(added)
    earlier = len(mv.history.replays(branch))
    job = Job(f"Branch “{branch.name}”", branch.base_run_id, branch=branch, stubs=stubs, earlier_replays=earlier)

    def work() -> str:
        for _ in mv.stream_replay(branch, policy=policy, stream_mode="tasks", subgraphs=True):
            job.carry_on()
        thread_id = mv.history.replays(branch)[earlier].thread_id
        for judged in (branch.base_run_id, thread_id):
            workspace.judge(workspace.run(judged))
        return url("compare", a=branch.base_run_id, b=thread_id)

    workspace.jobs.start(job, work)
    return {"url": url("job", id=job.id)}


def analyse(
    workspace: Workspace,
    id: str,
    task: str,
    budget: NonNegativeInt,
    guard: str = "",
    over: Literal["steps", "inputs"] = "steps",
) -> Answer:
    mv, run = workspace.multiverse, workspace.run(id)
    if workspace.verifier is None:
        raise UsageError("Start the console with --verifier module:attribute, to tell passing runs from failing ones.")
    if task not in TASKS:
        raise UsageError(f"There is no analysis {task!r}. Choose from {', '.join(TASKS)}.")
    job = Job(TASKS[task], run.thread_id, budget=budget)
    limits = workspace.settings.budget.model_copy(update={"calls": budget})
    options = {**workspace.options, "budget": limits, "progress": job.report}
    if task == "repair":
        guards = [workspace.run(name.strip()) for name in guard.split(",") if name.strip()]
        options.update(proposer=workspace.proposer, guard=guards)
    if task == "shapley":
        options["over"] = over
    start = partial(getattr(mv, task), run, workspace.verifier, **options)
    workspace.jobs.start(job, lambda: url("result", id=start().id))
    return {"url": url("job", id=job.id)}


def stop(workspace: Workspace, job: str) -> Answer:
    workspace.jobs.get(job).is_stopping = True
    return {"url": url("job", id=job)}


def publish(workspace: Workspace, a: str, b: str) -> Answer:
    from langgraph_multiverse.adapters.langsmith import publish_comparison

    base, other, reference = workspace.run(a), workspace.run(b), workspace.settings.reference_outputs
    published = publish_comparison(workspace.reader, base, [other], workspace.verifier, reference_outputs=reference)
    return {"link": published.url, "text": "Open the comparison in LangSmith"}


def trace(workspace: Workspace, id: str, step: int) -> Answer:
    from langgraph_multiverse.adapters.langsmith import trace_url

    run = workspace.run(id)
    return {"link": trace_url(run, workspace.step(run, step)), "text": "Open the trace"}
