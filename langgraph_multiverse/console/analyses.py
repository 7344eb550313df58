"""Starting an analysis, a repair or the test of an edit: the form, its preflight, and the job."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt
from starlette.responses import Response

from langgraph_multiverse.console.jobs import Job
from langgraph_multiverse.console.web import Dollars, render_fragment, render_run_page, url
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.experiment import MAX_REPETITIONS
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.triage import FailureGroup
from langgraph_multiverse.repair.options import runs_to_repair

REPETITIONS = 20
"""Rollouts with an edit, and as many without. At ten a side, 10 passes against 6 would still be inconclusive."""
_TESTED = " (test)"


class Task(NamedTuple):
    """How the console words one of the facade's methods."""

    label: str
    doing: str
    about: str


TASKS = {
    "attribute": Task("Find the cause", "Finding the cause", "The step that lost the run, or the inputs that doom it."),
    "repair": Task("Repair", "Looking for a fix", "The smallest fix that passes on fresh rollouts."),
    "shapley": Task("Share the blame", "Sharing the blame", "Shapley values of its steps or inputs."),
    "drift": Task("Chart the drift", "Charting the drift", "Its chance of passing, step by step."),
    "faithfulness": Task("Test the reasoning", "Testing the reasoning", "Whether the reasoning caused the answer."),
    "experiment": Task("Did the edit help?", "Testing an edit", "Rollouts with the edit, beside as many without it."),
}


class AnalysisRequest(BaseModel):
    """What to do, and to what. The form's URL holds this much."""

    model_config = ConfigDict(extra="forbid")

    id: str
    task: str
    step: NonNegativeInt | None = None
    """For a repair of this one decision."""
    triage: str | None = None
    group: NonNegativeInt = 0
    """For a repair of this group of that triage."""
    branch: str | None = None
    """The edit that an experiment tests."""


class AnalysisForm(AnalysisRequest):
    """A request, with what the user has typed into its form."""

    budget: NonNegativeInt
    dollars: Dollars = None
    sentence: str = ""
    guard: str = ""
    over: Literal["steps", "inputs"] = "steps"
    repetitions: Annotated[int, Field(ge=1, le=MAX_REPETITIONS)] = REPETITIONS


def form(workspace: Workspace, **fields: str) -> Response:
    """The page on which an analysis is set up."""
    subject = AnalysisRequest.model_validate(fields)
    task, run, group = _task(subject), workspace.run(subject.id), _group(workspace, subject)
    return render_run_page(
        workspace,
        "start.html",
        workspace.findings(run),
        subject=subject,
        task=task,
        step=None if subject.step is None else workspace.step(run, subject.step),
        group=group,
        sampled=runs_to_repair(group) if group else (),
        branch=_branch(workspace, subject) if subject.task == "experiment" else None,
        sentence=workspace.withholder(run).rewritten(workspace.sentences.get(subject.triage or run.thread_id, "")),
        budget=workspace.budget(run, subject.task),
        repetitions=REPETITIONS,
        live_tools=workspace.policy(_branch(workspace, subject) if subject.task == "experiment" else None).live_tools,
    )


def preflight(workspace: Workspace, **fields: Any) -> Response:
    """The price of the form's analysis, and what it lacks.

    It replays the run on the user's graph, so it is no part of a page, and is asked for by the form.
    """
    asked = AnalysisForm.model_validate(fields)
    _task(asked)
    options = _options(workspace, asked)
    runs: Run | list[str] = runs_to_repair(group) if (group := _group(workspace, asked)) else workspace.run(asked.id)
    if asked.task == "experiment":
        branch = _branch(workspace, asked)
        runs, options = workspace.reader.history.base_of(branch), {**options, "at": branch.step}
        options["repetitions"] = asked.repetitions
    verifier = asked.sentence.strip() or workspace.verifier
    return render_fragment(
        "starting.html", "preflight", workspace.multiverse.preflight(runs, verifier, task=asked.task, **options)
    )


def analyse(workspace: Workspace, **fields: Any) -> dict[str, Any]:
    """Start the form's analysis as a job, which leads to its result."""
    asked = AnalysisForm.model_validate(fields)
    mv, run = workspace.multiverse, workspace.run(asked.id)
    job = Job(
        _task(asked).doing, run.thread_id, budget=asked.budget, key=asked.model_dump_json(exclude={"budget", "dollars"})
    )
    sentence = workspace.restored(run, asked.sentence).strip()
    verifier, options = workspace.required_verifier(sentence), _options(workspace, asked)
    subject: Run | FailureGroup | dict[str, Any] = _group(workspace, asked) or run
    if asked.task == "experiment":
        subject = _spec(workspace, _branch(workspace, asked), asked.repetitions)

    def work() -> str:
        return url("result", id=getattr(mv, asked.task)(subject, verifier, **options, progress=job.report).id)

    workspace.sentences[run.thread_id] = sentence
    return {"url": url("job", id=workspace.jobs.start(job, work).id)}


def rebase(workspace: Workspace, id: str) -> dict[str, Any]:
    """Remake a run on today's code, and lead to the new run."""
    run = workspace.run(id)
    if (rebased := workspace.multiverse.rebase(run)).thread_id == run.thread_id:
        raise UsageError("Today's code replays this run as it is, so it needs no rebase.")
    return {"url": url("run", id=rebased.thread_id)}


def _task(subject: AnalysisRequest) -> Task:
    if subject.task not in TASKS:
        raise UsageError(f"There is no analysis {subject.task!r}. Choose from {', '.join(TASKS)}.")
    if subject.task != "repair" and (subject.step is not None or subject.triage):
        raise UsageError("Only a repair takes one step, or a group of failures.")
    return TASKS[subject.task]


def _group(workspace: Workspace, subject: AnalysisRequest) -> FailureGroup | None:
    if subject.triage is None:
        return None
    groups = workspace.triage(subject.triage).groups
    if subject.group >= len(groups):
        raise UsageError(f"This triage has no group {subject.group}.")
    return groups[subject.group]


def _branch(workspace: Workspace, subject: AnalysisRequest) -> Branch:
    branch = workspace.reader.branch(subject.branch) if subject.branch else None
    if branch is None or not branch.interventions or branch.resumes:
        raise UsageError("Choose a branch that edits this run, on its Branches tab.")
    return branch


def _options(workspace: Workspace, asked: AnalysisForm) -> dict[str, Any]:
    options = workspace.options_within(asked.budget, asked.dollars)
    if asked.task == "repair":
        guards = [workspace.run(name.strip()) for name in asked.guard.split(",") if name.strip()]
        options.update(proposer=workspace.proposer, guard=guards, step=asked.step)
    if asked.task == "shapley":
        options["over"] = asked.over
    return options


def _spec(workspace: Workspace, branch: Branch, repetitions: int) -> dict[str, Any]:
    """The experiment that tests a branch's edit.

    An experiment keeps a branch of its own for each side, so this one's gets another name than the edit's.
    """
    hypothesis = {
        "name": branch.name.removesuffix(_TESTED) + _TESTED,
        "interventions": branch.interventions,
        "at": branch.call or branch.step,
        "replay_policy": branch.policy,
    }
    base = workspace.reader.history.base_of(branch)
    return {"base_run_id": base, "hypotheses": [hypothesis], "repetitions": repetitions}
