"""Connections, messages on sockets and HTTP requests."""

import os
import socket
from functools import wraps
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from langgraph_multiverse.compat.drivers import aiohttp_url
from langgraph_multiverse.replay.guard.gates import Describe, Function, Patches, gate, methods
from langgraph_multiverse.replay.guard.resources import Lookup, endpoint, host_name, socket_address
from langgraph_multiverse.replay.guard.scope import Action

if TYPE_CHECKING:
    from asyncio import BaseTransport
    from http.client import HTTPConnection

    import httpx

_paired: WeakSet[socket.socket] = WeakSet()
"""The ends of socket pairs, which lead nowhere but to each other, though on Windows they have addresses."""


def _shown(address: object) -> str:
    if isinstance(address, tuple):
        return ":".join(_shown(part) for part in address[:2] if part)
    return os.fsdecode(address) if isinstance(address, bytes) else str(address)


def _request(method: str, host: str | bytes | None, port: int | None, scheme: str = "http") -> Action:
    """The action of an HTTP request. It names the server only, since a path or a query may hold a credential."""
    reached = endpoint(host or "", port or (443 if scheme in ("https", "wss") else 80))
    return Action(f"an HTTP {method} request to {_shown((host, port))}", resources=(reached,))


def _httpx_request(transport: object, request: "httpx.Request") -> Action:
    return _request(request.method, request.url.host, request.url.port, request.url.scheme)


def _client_request(client: "HTTPConnection", method: str, *_: object, **__: object) -> Action:
    return _request(method, client.host, client.port, getattr(client, "scheme", "http"))


def _aiohttp_request(session: object, method: str, str_or_url: object, **_: object) -> Action:
    url = aiohttp_url(session, str_or_url)
    return _request(method, url.host, url.port)


def _connection(address: object) -> Action:
    return Action(f"a connection to {_shown(address or 'a socket')}", resources=socket_address(address))


def _loop_connection(
    loop: object, protocol_factory: object, host: str | None = None, port: int | None = None, **rest: Any
) -> Action:
    if rest.get("sock") is not None:
        return _connection(peer_of(rest["sock"]))
    return _connection((host, port) if port else host or rest.get("path"))


def _lookup(host: str | bytes | None, port: int | str | None, *_: object) -> Action | None:
    return Action(f"a connection to {_shown((host, port))}", resources=(Lookup(host_name(host)),)) if host else None


def peer_of(sock: socket.socket) -> Any:
    """The address at a socket's other end, if it has one."""
    try:
        return None if sock in _paired else sock.getpeername()
    except OSError:
        return None


def _message(peer: object) -> Action | None:
    return Action(f"a message to {_shown(peer)}", resources=socket_address(peer)) if peer else None


def _socket_message(sock: socket.socket, *_: object, **__: object) -> Action | None:
    return _message(peer_of(sock))


def _transport_message(transport: "BaseTransport", *_: object, **__: object) -> Action | None:
    return _message(transport.get_extra_info("peername"))


def _datagram(transport: "BaseTransport", data: object, addr: object = None) -> Action | None:
    return _message(addr) or _transport_message(transport)


def _note_pair(socketpair: Function) -> Function:
    """Wrap `socketpair`, to know its two ends."""

    @wraps(socketpair)
    def noted(*args: Any, **kwargs: Any) -> Any:
        pair = socketpair(*args, **kwargs)
        _paired.update(pair)
        return pair

    return noted


EVENTS: dict[str, Describe] = {
    "socket.connect": lambda sock, address: _connection(address),
    # Offline, the look-up would fail before the connection could be stopped.
    "socket.getaddrinfo": _lookup,
    "socket.sendto": lambda sock, address: _message(address),
    "socket.sendmsg": lambda sock, address: _message(address) or _socket_message(sock),
}
"""By audit event, what it is about to do."""
_HTTPX = {
    "HTTPTransport.handle_request": gate(_httpx_request),
    "AsyncHTTPTransport.handle_async_request": gate(_httpx_request),
}
_WRITE = gate(_transport_message)
PATCHES: Patches = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "urllib3": {"HTTPConnectionPool.urlopen": gate(_client_request)},
    "http.client": {"HTTPConnection.putrequest": gate(_client_request)},
    "aiohttp": {"ClientSession._request": gate(_aiohttp_request)},
    "socket": {**methods("socket", "send sendall sendfile", gate(_socket_message)), "socketpair": _note_pair},
    "ssl": methods("SSLSocket", "send write", gate(_socket_message)),
    # A transport would take an exception from its socket for a broken connection.
    "asyncio.selector_events": {
        **methods("_SelectorSocketTransport", "write writelines", _WRITE),
        "_SelectorDatagramTransport.sendto": gate(_datagram),
    },
    "asyncio.sslproto": methods("_SSLProtocolTransport", "write writelines", _WRITE),
    "asyncio.streams": methods("StreamWriter", "write writelines", _WRITE),
    "asyncio.base_events": {"BaseEventLoop.create_connection": gate(_loop_connection)},
    "uvloop": methods("Loop", "create_connection create_unix_connection", gate(_loop_connection)),
    "uvloop.loop": {
        **methods("UVStream", "write writelines", _WRITE),
        **methods("_SSLProtocolTransport", "write writelines", _WRITE),
        "UDPTransport.sendto": gate(_datagram),
    },
}
