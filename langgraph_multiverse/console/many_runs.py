"""What is said of many runs at once: triage, and the stored backtests."""

from typing import Any

from pydantic import NonNegativeInt, PositiveInt
from starlette.responses import Response

from langgraph_multiverse import listing
from langgraph_multiverse.console.jobs import Job
from langgraph_multiverse.console.run_list import Filters
from langgraph_multiverse.console.web import Dollars, render_page, url
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.finding import find
from langgraph_multiverse.triage.default_budget import default_calls

BACKTESTS = 25


def triage_form(workspace: Workspace, **fields: str) -> Response:
    """The page on which a triage of the filtered runs is set up."""
    filters = Filters.model_validate(fields)
    total = listing.list_runs(workspace.reader, filters.query, limit=0).total
    budget = default_calls(total) if workspace.settings.budget.calls is None else workspace.settings.budget.calls
    return render_page(workspace, "triage.html", filters=filters, total=total, budget=budget)


def triage(
    workspace: Workspace, filters: Filters, budget: NonNegativeInt, dollars: Dollars = None, sentence: str = ""
) -> dict[str, Any]:
    """Start a triage as a job, which leads to its groups."""
    mv, sentence = workspace.multiverse, sentence.strip()
    job = Job("Triage", "", budget=budget, key=("triage", filters.model_dump_json(), sentence))
    verifier, query = workspace.required_verifier(sentence) if sentence else workspace.verifier, filters.query
    options = workspace.options_within(budget, dollars)

    def work() -> str:
        if not (runs := [run.thread_id for run in find(mv.history, query)]):
            raise UsageError("No run matches these filters.")
        found = mv.triage(runs, verifier, **options, progress=job.report)
        workspace.triages[found.id], workspace.sentences[found.id] = found, sentence
        return url("groups", id=found.id)

    return {"url": url("job", id=workspace.jobs.start(job, work).id)}


def groups(workspace: Workspace, id: str) -> Response:
    """The page of a triage's groups of failures."""
    return render_page(workspace, "groups.html", found=workspace.triage(id), sentence=workspace.sentences[id])


def backtests(workspace: Workspace, page: PositiveInt = 1) -> Response:
    """The list of stored backtests, newest first."""
    found = listing.backtests(workspace.reader)[::-1]
    shown = found[(page - 1) * BACKTESTS : page * BACKTESTS]
    return render_page(workspace, "backtests.html", shown=shown, total=len(found), number=page, size=BACKTESTS)
