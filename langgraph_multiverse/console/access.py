"""Who may use the console: whoever has the token, from this machine and from the console's own pages.

A browser sends a host's cookies to all of its ports, and so to every other local server. It therefore gets no cookie.
It keeps the token in `localStorage`, which is the port's own, and the console's script adds it to each request.
"""

import secrets

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from langgraph_multiverse.render.pages import policy_hash

# A reload or a new tab asks without the token. Its 401 page asks again, if this browser has one that it has not tried.
_ASK_AGAIN = """
const url = new URL(location);
if (localStorage.token && url.searchParams.get("token") !== localStorage.token) {
  url.searchParams.set("token", localStorage.token);
  document.documentElement.hidden = true;
  location.replace(url);
}
"""
_STYLE = ":root { color-scheme: light dark; font: 15px/1.5 system-ui; text-align: center; padding: 20vh 2em }"
_NO_TOKEN = "Open the URL that `multiverse serve` printed. Its token is new each time."
_NO_TOKEN_PAGE = (
    f'<!doctype html><html lang="en"><title>Multiverse</title><script>{_ASK_AGAIN}</script><style>{_STYLE}</style>'
    "<h2>This console needs its token</h2>"
    "<p>Open the URL that <code>multiverse serve</code> printed. Its token is new each time.</p></html>"
)

HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self' {policy_hash(_ASK_AGAIN)}; style-src 'self' {policy_hash(_STYLE)}; "
        "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


class AccessCheck:
    """Lets through only the requests that come from the console's own user."""

    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app = app
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        is_invited = request.method == "GET" and self._is_token(request.query_params.get("token"))
        refusal = self._refusal(request, is_invited)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                if is_invited and refusal is None and not _is_browser(request.headers):
                    # Python's cookie jars keep to `Port`.
                    attributes = f"Path=/; HttpOnly; SameSite=Strict; Port={_address(request)[1]}"
                    headers.append("Set-Cookie", f"{_cookie_name(request)}={self.token}; {attributes}")
            await send(message)

        await (refusal or self.app)(scope, receive, send_guarded)

    def _refusal(self, request: Request, is_invited: bool) -> Response | None:
        headers = request.headers
        # Any port will do, since an SSH tunnel may end on another.
        if _address(request)[0] not in _LOOPBACK:
            return _refuse(request, 403, "The console answers only as 127.0.0.1 or localhost.")
        is_page = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        cookie = request.cookies.get(_cookie_name(request))
        if not any(map(self._is_token, (request.query_params.get("token"), cookie, headers.get("authorization")))):
            return _refuse(request, 401, _NO_TOKEN, _NO_TOKEN_PAGE if is_page and not is_foreign else None)
        is_other_origin = headers.get("origin") not in (None, f"http://{headers['host'].lower()}")
        if is_other_origin or (is_foreign and not (is_invited and is_page)):
            return _refuse(request, 403, "The console takes no requests from other sites.")
        return None

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").removeprefix("Bearer ").encode(), self.token.encode())


def _address(request: Request) -> tuple[str, str]:
    """The host and the port that the client asked for."""
    host = request.headers.get("host", "").lower()
    name, _, port = host.rpartition(":")
    return (name, port) if port.isdecimal() else (host, "80")


def _cookie_name(request: Request) -> str:
    """One jar may serve several consoles."""
    return f"multiverse-{request.scope['server'][1]}"


def _is_browser(headers: Headers) -> bool:
    return "sec-fetch-site" in headers or headers.get("user-agent", "").startswith("Mozilla/")


def _refuse(request: Request, status: int, reason: str, page: str | None = None) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    if page:
        return HTMLResponse(page, status, headers)
    if request.scope["path"].startswith("/api/"):
        return JSONResponse({"error": reason}, status, headers)
    return PlainTextResponse(reason, status, headers)
