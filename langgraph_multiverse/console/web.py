"""What the views and the actions share: URLs, parameters and answers."""

import json
import logging
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from jinja2 import Environment
from pydantic import BaseModel, BeforeValidator, NonNegativeFloat, ValidationError, validate_call
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from langgraph_multiverse.advice import worded
from langgraph_multiverse.console.findings import Findings
from langgraph_multiverse.console.workspace import Workspace
from langgraph_multiverse.errors import LimitError, MultiverseError, NotFoundError, NotRecordedError, UsageError
from langgraph_multiverse.records.base import explain
from langgraph_multiverse.records.views import head
from langgraph_multiverse.render.pages import environment

logger = logging.getLogger("langgraph_multiverse")

Dollars = Annotated[NonNegativeFloat | None, BeforeValidator(lambda typed: None if typed == "" else typed)]
"""A form's limit on dollars, which may be left empty."""

LARGEST_BODY = 8 << 20
_STATUSES: tuple[tuple[type[Exception], int, str], ...] = (
    (NotFoundError, 404, "Not found"),
    (NotRecordedError, 404, "Nothing was recorded"),
    (LimitError, 413, "Past a limit"),
    (MultiverseError, 400, "That did not work"),
    (Exception, 500, "Something broke"),
)


def url(view: str = "", **parameters: object) -> str:
    """The console's URL for a view. Ids go in the query, where slashes and dots mean nothing."""
    given = {name: value for name, value in parameters.items() if value is not None and value is not False}
    return f"/{view}?{urlencode(given, errors='replace')}".removesuffix("?")


@cache
def templates() -> Environment:
    """The console's templates, beside those that it shares with reports."""
    return environment(str(__package__), url=url)


def render_page(workspace: Workspace, template: str, status: int = 200, /, **context: object) -> Response:
    """A whole page."""
    return HTMLResponse(templates().get_template(template).render(workspace=workspace, **context), status)


def render_run_page(workspace: Workspace, template: str, findings: Findings, /, **context: object) -> Response:
    """A page under the heading and the tabs of the run that these findings are about."""
    return render_page(workspace, template, run=head(workspace.shown(findings.thread_id)), findings=findings, **context)


def attachment(content: bytes | str, name: str, media_type: str) -> Response:
    """A file for the browser to save under this name."""
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
    return Response(content, headers=headers, media_type=media_type)


def render_fragment(template: str, macro: str, *arguments: object) -> Response:
    """One macro of a template, for the script to put into a page."""
    return HTMLResponse(getattr(templates().get_template(template).module, macro)(*arguments))


def route(workspace: Workspace, path: str, handler: Callable[..., Any], method: str = "GET") -> Route:
    """A route that calls a view or an action in a worker thread, and turns its errors into answers.

    The handler's parameters are checked against its annotations: a GET's query, or a POST's JSON object.
    """
    checked = validate_call(config={"arbitrary_types_allowed": True})(handler)

    def answer(parameters: dict[str, Any]) -> Response:
        try:
            result = checked(workspace, **parameters)
        except ValidationError as error:
            raise UsageError(f"This request is not valid. {explain(error)}") from None
        if isinstance(result, Response):
            return result
        return _json(result.model_dump(mode="json") if isinstance(result, BaseModel) else result)

    async def endpoint(request: Request) -> Response:
        try:
            query = {name: value for name, value in request.query_params.items() if name != "token"}
            return await run_in_threadpool(answer, await _body(request) if method == "POST" else query)
        except Exception as error:
            return error_response(workspace, request, error)

    return Route(path, endpoint, methods=[method])


def error_response(workspace: Workspace, request: Request, error: Exception) -> Response:
    """An error as a page or, for the script, as JSON."""
    status, title = next((status, title) for kind, status, title in _STATUSES if isinstance(error, kind))
    if status == 500:
        logger.error("The console could not answer %r", request.url.path, exc_info=error)
    message = f"{type(error).__name__}: {error}" if status == 500 else worded(error, "console")
    if request.url.path.startswith("/api/") or request.headers.get("sec-fetch-dest") == "empty":
        return _json({"error": message}, status)
    return render_page(workspace, "error.html", status, title=title, message=message)


def _json(data: object, status: int = 200) -> Response:
    return Response(json.dumps(data), status, media_type="application/json")


async def _body(request: Request) -> dict[str, Any]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise LimitError(f"A request may hold {LARGEST_BODY >> 20} MiB at most.")
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict) or request.headers.get("content-type", "").partition(";")[0] != "application/json":
        raise UsageError("Send a JSON object, as application/json.")
    return given
