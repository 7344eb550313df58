"""Reading traces from LangSmith, with the client that the environment describes. Nothing is sent but queries."""

import json
import re
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar
from urllib.parse import parse_qs, unquote, urlsplit

import langsmith
from langsmith import Client, utils

from langgraph_multiverse.compat.langsmith import close_resources, has_credentials
from langgraph_multiverse.errors import NotFoundError, StorageError, UsageError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.importing.source import Source, SourceRecord
from langgraph_multiverse.importing.spans import Span, threads
from langgraph_multiverse.importing.traces import Traces
from langgraph_multiverse.journal.tracing import ids_in
from langgraph_multiverse.sync_async import complete, run_sync

T = TypeVar("T")

WINDOW = timedelta(days=400)
"""How far back traces are looked for. A query may span 401 days, and would otherwise cover only the last."""
_PAGE = 100
"""Runs in one page of a query."""
_OUTLINE = ["ID", "NAME", "RUN_TYPE", "START_TIME", "TRACE_ID", "THREAD_ID", "METADATA"]
"""The fields by which a run is placed in its trace and its thread. `_WHOLE` adds those that an import reads."""
_WHOLE = [*_OUTLINE, "END_TIME", "ERROR", "EXTRA", "INPUTS", "OUTPUTS", "PARENT_RUN_IDS"]
_PROJECT_IN_URL = re.compile(r"/projects/p/([0-9a-fA-F-]{36})")
_THREAD_IN_URL = re.compile(r"/t/([^/]+)")


class RemoteTraces(Source):
    """A thread, or a trace with the earlier traces of its thread. A URL's own host is never contacted."""

    def __init__(self, reference: str, project: str | None) -> None:
        self._reference, self._project = reference.strip(), project

    def read(self, history: History) -> SourceRecord:
        in_url = _PROJECT_IN_URL.search(self._reference)
        found = threads(_with_project(in_url[1] if in_url else self._project, self._rows))
        if len(found) != 1:
            graphs = f"the runs of {len(found)} threads" if found else "no run of a LangGraph graph"
            raise UsageError(f"{self._reference} holds {graphs}. Export it, and give the file to `multiverse import`.")
        return Traces(*next(iter(found.items()))).read(history)

    async def _rows(self, project: "_Project") -> list[dict[str, Any]]:
        """The runs of the named trace and of its thread's earlier ones, or of the whole named thread."""
        ids = [id for id in ids_in(self._reference) if id != project.id]
        named = await project.query(_OUTLINE, ids=ids) if ids else []
        trace_id = named[0]["trace_id"] if named else None
        rows = await project.query(_WHOLE, trace_id=trace_id) if named else []
        thread_id = next(
            (Span(row).thread_id for row in rows if Span(row).thread_id), None if named else self._thread()
        )
        until = min((Span(row).time for row in rows), default=float("inf"))
        if thread_id:
            roots = await project.query(_OUTLINE, is_root=True, filter=f"metadata.thread_id:{json.dumps(thread_id)}")
            for root in map(Span, roots):
                if root.thread_id == thread_id and root.time < until:
                    rows += await project.query(_WHOLE, trace_id=root.row["trace_id"])
        if not rows:
            raise NotFoundError(
                f"LangSmith project {project.name!r} has no trace or thread {self._reference!r} of the last "
                f"{WINDOW.days} days. Give its URL, or name its project."
            )
        return rows

    def _thread(self) -> str | None:
        """The thread id that the reference is, or that its URL holds."""
        if not is_url(self._reference):
            return self._reference
        url = urlsplit(self._reference)
        query, in_path = parse_qs(url.query), _THREAD_IN_URL.search(url.path)
        named = [value for key in ("threadId", "thread_id", "peekedConversationId") for value in query.get(key, ())]
        return unquote(in_path[1]) if in_path else next(iter(named), None)


def is_url(text: str) -> bool:
    return text.strip().lower().startswith(("http://", "https://"))


def project_threads(project: str) -> list[str]:
    """The id of each thread, and of each trace that is in none, oldest first."""
    rows = _with_project(project, lambda found: found.query(_OUTLINE, is_root=True))
    roots = sorted(map(Span, rows), key=lambda span: span.time)
    return list(dict.fromkeys(root.thread_id or root.id for root in roots))


class _Project:
    """One LangSmith project, by its name or id."""

    def __init__(self, client: Client, name: str) -> None:
        self.name = name
        self.id = name.lower() if ids_in(name) else str(client.read_project(project_name=name).id)
        self._runs = client.runs

    async def query(self, selects: Any, **conditions: Any) -> list[dict[str, Any]]:
        """All of the project's runs within `WINDOW` that meet the conditions, with the fields in `selects`."""
        since = datetime.now(UTC) - WINDOW
        pages = self._runs.query(
            project_ids=[self.id], selects=selects, min_start_time=since, page_size=_PAGE, **conditions
        )
        return [run.to_dict(mode="json", warnings=False) async for run in pages]


def _with_project(name: str | None, use: Callable[[_Project], Awaitable[T]]) -> T:
    """Do some queries on a project with a client of their own, and raise LangSmith's errors as ours."""
    client = Client(auto_batch_tracing=False)
    name = name or utils.get_tracer_project() or "default"

    async def work(project: _Project) -> T:
        try:
            return await use(project)
        finally:
            await close_resources(client)

    try:
        if not has_credentials(client):
            raise UsageError("There is no LangSmith API key, so no trace can be read. Set LANGSMITH_API_KEY.")
        found: T = run_sync(complete(work, _Project(client, name)))
        return found
    except utils.LangSmithNotFoundError:
        raise NotFoundError(f"There is no LangSmith project {name!r}. Name one, or set LANGSMITH_PROJECT.") from None
    except (utils.LangSmithError, langsmith.APIError) as error:
        raise StorageError(
            f"Could not read from LangSmith at {client.api_url}: {error!s:.300}. "
            "Check LANGSMITH_API_KEY, LANGSMITH_ENDPOINT and the network, and try again."
        ) from error
    finally:
        client.cleanup()
