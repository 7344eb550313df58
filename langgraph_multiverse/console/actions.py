"""What the console's buttons do. Each answers with the URL to go to next."""

from collections.abc import Callable
from functools import partial
from typing import Any

from pydantic import NonNegativeInt

from langgraph_multiverse.console.answering import typed_value
from langgraph_multiverse.console.edits import EditLocation, editable
from langgraph_multiverse.console.jobs import Job
from langgraph_multiverse.console.web import url
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.policy import ReplayPolicy

Answer = dict[str, Any]

PROMPT_SECONDS = 3.0
"""How long a button waits for another service. Ctrl-C waits as long for that request."""


def open_editor(workspace: Workspace, place: EditLocation) -> Answer:
    """The text with which the editor of a value opens."""
    run = workspace.run(place.id)
    edit = editable(workspace, run, place)
    return {
        "text": edit._replace(value=workspace.withholder(run).rewritten(edit.value)).text,
        "is_json": edit.is_json or edit.holds_json,
        "kind": edit.kind,
    }


def fork(workspace: Workspace, place: EditLocation, text: str, name: str = "") -> Answer:
    """Make a branch in which a value is as it was typed, and replay it."""
    run = workspace.run(place.id)
    edit = editable(workspace, run, place)
    text = workspace.withholder(run).restored(text, as_json=edit.is_json or edit.holds_json)
    branch = workspace.multiverse.fork(run, edit.changed_to(text), name=name.strip() or f"edited {edit.label}")
    return _start_replay(workspace, branch)


def redo(workspace: Workspace, id: str, step: int) -> Answer:
    """Make a branch that asks the model again from this step on, and replay it."""
    run, policy = workspace.run(id), ReplayPolicy(models="resample")
    at = workspace.step(run, step)
    return _start_replay(workspace, workspace.multiverse.fork(run, at=at, name=f"redo step {step}", policy=policy))


def replay(workspace: Workspace, branch: str) -> Answer:
    """Run a stored branch again."""
    return _start_replay(workspace, workspace.multiverse.branch(branch))


def answer(workspace: Workspace, replay: str, text: str, question: NonNegativeInt = 0, as_text: bool = False) -> Answer:
    """Go on with a branch, given the result of the call that blocked this replay, or the answer to its question."""
    mv, run = workspace.multiverse, workspace.run(replay)
    if workspace.jobs.running_with_key(run.branch_id):
        raise UsageError("This branch is running. Wait for it, or stop it.")
    is_json = not as_text and typed_value(text) != text
    text = workspace.withholder(run).restored(text, as_json=is_json)
    return _start_replay(workspace, mv.answer(run, typed_value(text) if is_json else text, question=question))


def _start_replay(workspace: Workspace, branch: Branch) -> Answer:
    """Replay a branch as a job, which then judges both runs and leads to their comparison."""
    mv, policy = workspace.multiverse, workspace.settings.policy
    earlier = len(mv.history.replays(branch))
    job = Job(f"Branch “{branch.name}”", branch.base_run_id, branch=branch, key=branch.id, earlier_replays=earlier)

    def work() -> str:
        for _ in mv.stream_replay(branch, policy=policy, stream_mode="tasks", subgraphs=True):
            job.raise_if_stopped()
        thread_id = mv.history.replays(branch)[earlier].thread_id
        for judged in map(workspace.run, (branch.base_run_id, thread_id)):
            try:
                workspace.judge(judged)
            except Exception as error:
                raised = f"{type(error).__name__}: {error}"
                job.warning = f"The branch ran, but the verifier raised on {judged.thread_id}. {raised}"
        return url("compare", a=branch.base_run_id, b=thread_id)

    return {"url": url("job", id=workspace.jobs.start(job, work).id)}


def stop(workspace: Workspace, job: str) -> Answer:
    """Ask a job to stop."""
    workspace.jobs.get(job).stop()
    return {"url": url("job", id=job)}


def publish(workspace: Workspace, a: str, b: str) -> Answer:
    """Send two runs to LangSmith as a comparison."""
    from langgraph_multiverse.adapters.langsmith import publish_comparison

    base, other, reference = workspace.run(a), workspace.run(b), workspace.settings.reference_outputs
    start = partial(
        publish_comparison, workspace.reader, base, [other], workspace.verifier, reference_outputs=reference
    )
    job = Job("Publishing to LangSmith", base.thread_id, key=("publish", a, b), is_remote=True)
    return _link_from(workspace, job, lambda: start().url, "Open the comparison in LangSmith")


def trace(workspace: Workspace, id: str, step: int) -> Answer:
    """Ask LangSmith for the link to a step's trace."""
    from langgraph_multiverse.adapters.langsmith import trace_url

    run = workspace.run(id)
    job = Job("Asking LangSmith for the trace", run.thread_id, key=("trace", id, step), is_remote=True)
    return _link_from(workspace, job, partial(trace_url, run, workspace.step(run, step)), "Open the trace")


def _link_from(workspace: Workspace, job: Job, find: Callable[[], str], text: str) -> Answer:
    """Get a link from another service, as a job.

    A service that answers at once gives its link in place. For a slow one there is the job's page.
    """

    def work() -> str:
        if not (link := find()).startswith(("http://", "https://")):
            raise UsageError(f"LangSmith gave no web address, but: {link}")
        return link

    job = workspace.jobs.start(job, work)
    workspace.jobs.wait(job, PROMPT_SECONDS)
    if job.error:
        raise UsageError(job.error)
    return {"link": job.destination, "text": text} if job.destination else {"url": url("job", id=job.id)}
