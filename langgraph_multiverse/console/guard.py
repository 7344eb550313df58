"""Who may use the console: this machine's browser, given the token, from the console's own pages."""

import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


class Guard:
    def __init__(self, app: ASGIApp, token: str) -> None:
        self.app = app
        self.token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        # Cookies are shared among a host's ports, and several consoles may be open at once.
        cookie = f"multiverse-{scope['server'][1]}"
        is_invited = request.method == "GET" and self._is_token(request.query_params.get("token"))
        refusal = self._refusal(request, cookie, is_invited)

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(HEADERS)
                if is_invited and refusal is None:
                    headers.append("Set-Cookie", f"{cookie}={self.token}; Path=/; HttpOnly; SameSite=Strict")
            await send(message)

        await (refusal or self.app)(scope, receive, send_guarded)

    def _refusal(self, request: Request, cookie: str, is_invited: bool) -> Response | None:
        headers = request.headers
        host = headers.get("host", "").lower()
        name, _, port = host.rpartition(":")
        # Any port will do, since an SSH tunnel may end on another.
        if (name if port.isdecimal() else host) not in _LOOPBACK:
            return _refuse(request, 403, "The console answers only as 127.0.0.1 or localhost.")
        given = request.query_params.get("token"), request.cookies.get(cookie), headers.get("authorization")
        if not any(map(self._is_token, given)):
            return _refuse(request, 401, "Open the URL that `multiverse serve` printed. Its token is new each time.")
        is_followed_link = is_invited and headers.get("sec-fetch-dest") == "document"
        is_foreign = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_followed_link
        if is_foreign or headers.get("origin") not in (None, f"http://{host}"):
            return _refuse(request, 403, "The console takes no requests from other sites.")
        return None

    def _is_token(self, given: str | None) -> bool:
        return secrets.compare_digest((given or "").removeprefix("Bearer ").encode(), self.token.encode())


def _refuse(request: Request, status: int, reason: str) -> Response:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    if request.scope["path"].startswith("/api/"):
        return JSONResponse({"error": reason}, status, headers)
    return PlainTextResponse(reason, status, headers)
