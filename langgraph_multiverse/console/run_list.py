"""The list of runs with its filters, and a person's label on a run."""

from datetime import timedelta
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, field_validator
from starlette.responses import Response

from langgraph_multiverse import listing
from langgraph_multiverse.console.web import render_page
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.history.finding import STATUSES, Query

AGES = {"hour": timedelta(hours=1), "day": timedelta(days=1), "week": timedelta(days=7), "month": timedelta(days=30)}
ANY_ERROR = "*"


class Filters(BaseModel):
    """A `Query` as the list's form and its URL spell it. An empty field takes every run."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    q: str = ""
    status: str = ""
    label: str = ""
    since: Literal["", "hour", "day", "week", "month"] = ""
    tool: str = ""
    error: str = ""
    metadata: str = ""

    @field_validator("metadata")
    @classmethod
    def _is_a_pair(cls, text: str) -> str:
        if text and "=" not in text:
            raise ValueError("write it as key=value, such as tenant=acme.")
        return text

    @property
    def given(self) -> dict[str, str]:
        """The fields that are not empty, for a URL."""
        return self.model_dump(exclude_defaults=True)

    @property
    def query(self) -> Query:
        """The search that these fields spell."""
        key, _, value = self.metadata.partition("=")
        return Query(
            text=self.q or None,
            status=self.status or None,
            error=self.error == ANY_ERROR or self.error or None,
            tool=self.tool or None,
            label=self.label or None,
            since=AGES.get(self.since),
            metadata={key.strip(): value.strip()} if self.metadata else None,
        )


def runs(workspace: Workspace, page: PositiveInt = 1, **fields: str) -> Response:
    """The front page: the runs that match the filters."""
    filters = Filters.model_validate(fields)
    found = workspace.page(filters.query, page)
    findings = {run.thread_id: workspace.findings(run) for run in found.runs}
    choices = {"statuses": STATUSES, "ages": AGES}
    return render_page(workspace, "runs.html", found=found, findings=findings, filters=filters, number=page, **choices)


def runs_as_data(
    workspace: Workspace, limit: NonNegativeInt = listing.PAGE, offset: NonNegativeInt = 0, **fields: str
) -> listing.RunPage:
    """The same list as JSON, for scripts."""
    return listing.list_runs(workspace.reader, Filters.model_validate(fields).query, limit=limit, offset=offset)


def label(workspace: Workspace, id: str, verdict: Literal["passed", "failed"], note: str = "") -> dict[str, Any]:
    """Keep the user's verdict on a run."""
    run = workspace.run(id)
    workspace.reader.label(run, verdict == "passed", workspace.restored(run, note))
    return {"reload": True}
