"""The console's web server."""

import contextlib
import gc
import os
import socket
import webbrowser
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Unpack

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from langgraph_multiverse.analysis.options import Options
from langgraph_multiverse.analysis.verifier import VerifierLike
from langgraph_multiverse.console import actions, analyses, downloads, many_runs, run_list, stepping, views
from langgraph_multiverse.console.access import AccessCheck
from langgraph_multiverse.console.web import error_response, route, templates
from langgraph_multiverse.console.workspace import Proposer, Workspace
from langgraph_multiverse.errors import NotFoundError, UsageError
from langgraph_multiverse.reader import Reader

HOST = "127.0.0.1"
PORT = 8765
_PARTING_SECONDS = 5
# Longer than clients keep a connection. Closed by this end, it may be closed just as a request sets out on it.
_IDLE_SECONDS = 600
_STYLED = ("langgraph_multiverse.console", "langgraph_multiverse.render")

VIEWS: dict[str, Callable[..., Any]] = {
    "/": run_list.runs,
    "/run": stepping.run_page,
    "/step": stepping.step_panels,
    "/state": stepping.state_level,
    "/messages": stepping.earlier_messages,
    "/written": stepping.earlier_items,
    "/branches": views.branches,
    "/compare": views.compare,
    "/compare/rows": views.compared_rows,
    "/analysis": views.analysis,
    "/result": views.result,
    "/start": analyses.form,
    "/fix": downloads.fix_file,
    "/fix/test": downloads.regression_test,
    "/triage": many_runs.triage_form,
    "/groups": many_runs.groups,
    "/backtests": many_runs.backtests,
    "/audit": views.audit,
    "/job": views.job,
    "/report": views.download_report,
    "/api/runs": run_list.runs_as_data,
}
ACTIONS: dict[str, Callable[..., Any]] = {
    "/api/editor": actions.open_editor,
    "/api/fork": actions.fork,
    "/api/redo": actions.redo,
    "/api/replay": actions.replay,
    "/api/answer": actions.answer,
    "/api/analyse": analyses.analyse,
    "/api/preflight": analyses.preflight,
    "/api/rebase": analyses.rebase,
    "/api/triage": many_runs.triage,
    "/api/label": run_list.label,
    "/api/stop": actions.stop,
    "/api/publish": actions.publish,
    "/api/trace": actions.trace,
}


class Console:
    """A console that is listening. `run()` answers requests until `stop()` or Ctrl-C."""

    def __init__(
        self,
        reader: Reader,
        *,
        port: int = PORT,
        verifier: VerifierLike | None = None,
        proposer: Proposer = None,
        import_paths: Mapping[str, str] | None = None,
        **options: Unpack[Options],
    ) -> None:
        if not isinstance(reader, Reader):
            raise UsageError(f"The console takes a Multiverse or Reader.open(db), not {type(reader).__name__}.")
        self.workspace = Workspace(reader, verifier, proposer, options, import_paths or {})
        self.token = self.workspace.token
        self._socket = _listen(port)
        for name in templates().list_templates():
            templates().get_template(name)  # Compiled now, so that the first page need not wait.
        self.origin = f"http://{HOST}:{self._socket.getsockname()[1]}"
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        plain: dict[str, Any] = {"lifespan": "off", "ws": "none", "proxy_headers": False}
        config = uvicorn.Config(self._application(), timeout_keep_alive=_IDLE_SECONDS, **quiet, **plain)
        self._server = uvicorn.Server(config)

    def url(self, path: str = "/") -> str:
        """The address of a page, with the token that opens it."""
        return f"{self.origin}{path}{'&' if '?' in path else '?'}token={self.token}"

    def run(self) -> None:
        """Answer requests until `stop()` or Ctrl-C, and then stop the jobs."""
        try:
            self._server.run([self._socket])
        finally:
            self._socket.close()
            self.workspace.jobs.stop(_PARTING_SECONDS)

    def stop(self) -> None:
        """Make `run` return. Any thread may call it."""
        self._server.should_exit = True

    def _application(self) -> AccessCheck:
        workspace = self.workspace

        def unknown(request: Request, error: Exception) -> Response:
            return error_response(workspace, request, NotFoundError("The console has no such page."))

        routes = [
            *(route(workspace, path, view) for path, view in VIEWS.items()),
            *(route(workspace, path, action, "POST") for path, action in ACTIONS.items()),
            Mount("/static", StaticFiles(packages=[(package, "static") for package in _STYLED])),
        ]
        return AccessCheck(Starlette(routes=routes, exception_handlers={404: unknown}), self.token)


def _print_url(url: str) -> None:
    print(f"The Multiverse Console is at {url}\nPress Ctrl-C to stop it.", flush=True)


def serve(
    reader: Reader,
    *,
    port: int = PORT,
    verifier: VerifierLike | None = None,
    proposer: Proposer = None,
    import_paths: Mapping[str, str] | None = None,
    open_browser: bool = False,
    announce: Callable[[str], object] = _print_url,
    **options: Unpack[Options],
) -> None:
    """Give `announce` the console's URL, and serve until Ctrl-C. A `Multiverse` can also fork, analyse and repair."""
    console = Console(reader, port=port, verifier=verifier, proposer=proposer, import_paths=import_paths, **options)
    with contextlib.suppress(KeyboardInterrupt), _seldom_collecting():
        announce(console.url())
        if open_browser:
            webbrowser.open(console.url())
        console.run()


@contextlib.contextmanager
def _seldom_collecting() -> Iterator[None]:
    """A long state is many new objects and no cycles. By default, every few steps would wait for a full collection."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _listen(port: int) -> socket.socket:
    if not 0 <= port <= 65_535:
        raise UsageError(f"A port is a number from 0 to 65535, not {port}.")
    try:
        listener = socket.create_server((HOST, port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(f"Port {port} cannot be used: {reason}. Choose another, or 0 for any free one.") from None
    # Without this, an answer sent in two writes waits 40 ms for the browser's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
