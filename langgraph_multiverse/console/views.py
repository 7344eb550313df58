"""A run's other tabs, a job's page and the report. None of them runs anything."""

import copy
from itertools import islice

from pydantic import NonNegativeInt, PositiveInt
from starlette.responses import Response

from langgraph_multiverse import listing
from langgraph_multiverse.console.analyses import TASKS
from langgraph_multiverse.console.answering import ending_of
from langgraph_multiverse.console.reports import report
from langgraph_multiverse.console.web import attachment, render_fragment, render_page, render_run_page
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import NotFoundError, NotRecordedError
from langgraph_multiverse.records.repair import SHIPPABLE, Repair
from langgraph_multiverse.records.views import diff_view, outline
from langgraph_multiverse.records.withheld import withheld_run
from langgraph_multiverse.render.formats import file_stem
from langgraph_multiverse.repair.export import snippet

COMPARED_STEPS = 60
BRANCHES = 50
READ_ENDINGS = 10
"""Of so many branches that did not complete, the latest replay is read to say why. The others link to theirs."""
AUDIT_ENTRIES = 100
WATCHED_STEPS = 12


def branches(workspace: Workspace, id: str, page: PositiveInt = 1) -> Response:
    """The Branches tab, newest first."""
    run = workspace.run(id)
    findings = workspace.findings(run)
    shown = findings.branches[::-1][(page - 1) * BRANCHES : page * BRANCHES]
    live_tools = {
        branch["id"]: workspace.policy(workspace.reader.branch(branch["id"])).live_tools
        for branch in shown
        if workspace.can_run
    }
    for branch in shown:
        branch["answers"] = workspace.withholder(run).rewritten(branch["answers"])
    latest = (branch["replays"][-1] for branch in shown if branch["replays"])
    endings = {
        replay["branch_id"]: ending_of(workspace, replay["thread_id"])
        for replay in islice((each for each in latest if each["status"] != "completed"), READ_ENDINGS)
    }
    context = {"shown": shown, "endings": endings, "live_tools": live_tools, "number": page, "size": BRANCHES}
    return render_run_page(workspace, "branches.html", findings, **context)


def compare(workspace: Workspace, a: str, b: str = "") -> Response:
    """Two runs side by side. Without `b`, the run is compared with its most telling branch."""
    run = workspace.run(a)
    findings = workspace.findings(run)
    b = b.strip() or next(iter(findings.comparable), "")
    diff = branch = ending = None
    if b:
        other = workspace.run(b)
        diff = diff_view(workspace.diff(run, other), limit=COMPARED_STEPS)
        branch = next((branch for branch in findings.branches if branch["id"] == other.branch_id), None)
        ending = ending_of(workspace, other.thread_id) if branch else None
    return render_run_page(
        workspace,
        "compare.html",
        findings,
        diff=diff,
        branch=branch,
        ending=ending,
    )


def compared_rows(workspace: Workspace, a: str, b: str, start: NonNegativeInt) -> Response:
    """More rows of a long comparison."""
    diff = workspace.diff(workspace.run(a), workspace.run(b))
    return render_fragment("diff.html", "rows", diff_view(diff, start, COMPARED_STEPS))


def analysis(workspace: Workspace, id: str) -> Response:
    """The Analysis tab: the latest result of each kind, and what can be started."""
    return _results(workspace, id, None)


def result(workspace: Workspace, id: str) -> Response:
    """One stored result."""
    if (found := listing.result(workspace.reader, id)).kind == "backtest":
        return render_page(workspace, "backtests.html", alone=found)
    return _results(workspace, found.data["thread_id"], found)


def _results(workspace: Workspace, thread_id: str, alone: listing.Result | None) -> Response:
    run = workspace.run(thread_id)
    findings = workspace.findings(run)
    shown = [alone] if alone else list(findings.latest.values())
    fixes = (found for found in shown if found.kind == "repair" and found.data["verdict"] in SHIPPABLE)
    snippets = {found.id: snippet(Repair.model_validate(found.data)) for found in fixes}
    return render_run_page(workspace, "analysis.html", findings, shown=shown, snippets=snippets, tasks=TASKS)


def audit(workspace: Workspace, id: str | None = None, page: PositiveInt = 1) -> Response:
    """The audit trail of one run or of the whole store, newest first."""
    run = None if id is None else workspace.run(id)
    entries = workspace.reader.audit(run)[::-1]
    shown = entries[(page - 1) * AUDIT_ENTRIES : page * AUDIT_ENTRIES]
    context = {"entries": shown, "total": len(entries), "number": page, "size": AUDIT_ENTRIES}
    if run is None:
        return render_page(workspace, "audit.html", **context)
    return render_run_page(workspace, "audit.html", workspace.findings(run), **context)


def job(workspace: Workspace, id: str) -> Response:
    """A job's page: what it has spent, or the steps that its replay has made so far."""
    found = copy.copy(workspace.jobs.get(id))  # It goes on while its page is drawn.
    if not found.thread_id:  # It is about many runs.
        return render_page(workspace, "job.html", job=found, steps=[])
    run = workspace.run(found.thread_id)
    steps, ending = [], None
    # The replay's thread is written as it runs, so reading it shows how far it has got.
    for origin in workspace.reader.history.replays(found.branch)[found.earlier_replays :][:1] if found.branch else ():
        try:
            replay = withheld_run(workspace.reader.run(origin.thread_id))
        except (NotFoundError, NotRecordedError):
            continue
        ending = ending_of(workspace, origin.thread_id) if found.blocked and not found.is_running else None
        for step in replay.steps[-WATCHED_STEPS:]:
            steps.append(outline(replay, step) | {"thread_id": replay.thread_id})
    context = {"job": found, "steps": steps, "ending": ending}
    return render_run_page(workspace, "job.html", workspace.findings(run), **context)


def download_report(workspace: Workspace, id: str) -> Response:
    """The run's report, as a file to save."""
    run = workspace.run(id)
    return attachment(report(workspace.reader, run), f"{file_stem(run.thread_id)}.html", "text/html")
