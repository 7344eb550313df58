"""From a recorded step or call to its page in LangSmith."""

from langsmith import Client
from langsmith.utils import LangSmithNotFoundError

from langgraph_multiverse import Call, NotFoundError, NotRecordedError, Run, Step

from .service import connected


def trace_url(run: Run, at: Step | Call | int | str | None = None, client: Client | None = None) -> str:
    """The URL of a step, a call or, by default, the last traced turn. It asks LangSmith for the project's id."""
    step, call = _locate(run, at)
    if step is None or step.trace_id is None:
        raise NotRecordedError(
            f"{'Run' if step is None else f'Step {step.index} of run'} {run.thread_id!r} was not traced. "
            "Set LANGSMITH_TRACING=true before the graph runs, or upload the run with publish_comparison."
        )
    with connected(client, "look up the trace") as client:
        try:
            project = client.read_project(project_name=step.trace_project)
        except LangSmithNotFoundError:
            raise NotFoundError(
                f"This run was traced to the project {step.trace_project!r}, which this LangSmith workspace "
                "does not have. Check LANGSMITH_API_KEY and LANGSMITH_WORKSPACE_ID."
            ) from None
    # Store operations, effects and what lies inside a served call have no span of their own.
    span = (call and call.trace_run_id) or step.trace_run_id or step.trace_id
    return f"{project.url}/r/{span}?trace_id={step.trace_id}"


def _locate(run: Run, at: Step | Call | int | str | None) -> tuple[Step | None, Call | None]:
    if at is None:
        traced = [step for step in run.steps if step.trace_id]
        return next((step for step in traced if step.trace_id == traced[-1].trace_id), None), None
    name = at.id if isinstance(at, Call) else str(at.index if isinstance(at, Step) else at)
    for step in run.steps:
        call = next((call for call in step.calls if call.id == name), None)
        if call or name == str(step.index):
            return step, call
    raise NotFoundError(f"Run {run.thread_id!r} has no step or call {name!r}; its steps are 0 to {len(run.steps) - 1}.")
