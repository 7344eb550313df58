"""The patches by which the guard sees a connection, a message, an HTTP request or a subprocess before it happens."""

import inspect
import os
import socket
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from types import FrameType, ModuleType
from typing import Any
from urllib.parse import urlsplit

from wrapt import register_post_import_hook

from langgraph_multiverse.compat.stack import callers, in_handler, is_user_code, module_of
from langgraph_multiverse.replay.guard.scope import SCOPE, Action, Stopped

Function = Callable[..., Any]
Describe = Callable[..., str | None]

# None of these ever encloses a node's code, except for a module's body on its first import.
_PASSING = (
    "importlib._bootstrap",
    "langchain_core.tracers.langchain",
    "langgraph_multiverse.saver",
    "langgraph_multiverse.store",
    "langsmith._internal._background_thread",
    "langsmith.env",
    "langsmith.run_trees",
)
_lock = threading.Lock()
_installed = False


def install() -> None:
    global _installed
    with _lock:
        if _installed:
            return
        sys.addaudithook(_audit)
        for module, wrappers in _WRAPPERS.items():
            register_post_import_hook(partial(_wrap, wrappers), module)
        _installed = True


def _wrap(wrappers: dict[str, Callable[[Function], Function]], module: ModuleType) -> None:
    for path, wrapper in wrappers.items():
        class_name, method = path.split(".")
        owner = getattr(module, class_name)
        setattr(owner, method, wrapper(getattr(owner, method)))


def _passes(frame: FrameType) -> bool:
    return any(
        module_of(caller).startswith(_PASSING)
        # `platform` runs `uname`, and on Windows an event loop connects to itself.
        or module_of(caller) == "platform"
        or caller.f_code.co_name == "_make_self_pipe"
        for caller in callers(frame)
    )


def _ask(describe: Describe, *args: Any, **kwargs: Any) -> None:
    scope = SCOPE.get()
    if scope is not None and not _passes(sys._getframe(1)) and (description := describe(*args, **kwargs)):
        scope.outbound(Action(description, in_handler(sys._getframe(1))))


def _within(scope: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = SCOPE.set(scope)
    try:
        return function(*args, **kwargs)
    finally:
        SCOPE.reset(token)


def _gate(describe: Describe) -> Callable[[Function], Function]:
    """Ask once, before the library takes anything from its pools. The steps inside are not asked about."""

    def wrap(original: Function) -> Function:
        @wraps(original)
        def gated(*args: Any, **kwargs: Any) -> Any:
            if SCOPE.get() is None:
                return original(*args, **kwargs)
            _ask(describe, *args, **kwargs)
            return _within(None, original, *args, **kwargs)

        @wraps(original)
        async def agated(*args: Any, **kwargs: Any) -> Any:
            if SCOPE.get() is None:
                return await original(*args, **kwargs)
            _ask(describe, *args, **kwargs)
            token = SCOPE.set(None)
            try:
                return await original(*args, **kwargs)
            finally:
                SCOPE.reset(token)

        return agated if inspect.iscoroutinefunction(original) else gated

    return wrap


def _place(address: Any) -> str:
    if isinstance(address, tuple):
        return ":".join(_place(part) for part in address[:2] if part)
    return os.fsdecode(address) if isinstance(address, bytes) else str(address)


def _request(method: str, host: Any, port: Any) -> str:
    return f"an HTTP {method} request to {_place((host, port))}"


def _httpx_request(transport: Any, request: Any) -> str:
    return _request(request.method, request.url.host, request.url.port)


def _client_request(client: Any, method: str, *_: Any, **__: Any) -> str:
    return _request(method, client.host, client.port)


def _aiohttp_request(session: Any, method: str, str_or_url: Any, **_: Any) -> str:
    return _request(method, urlsplit(str(str_or_url)).netloc.rpartition("@")[2] or "its base URL", None)


def _connection(loop: Any, protocol_factory: Any, host: Any = None, port: Any = None, **rest: Any) -> str:
    return f"a connection to {_place((host or rest.get('path'), port)) or 'a socket'}"


def _message(peer: Any) -> str | None:
    # The two ends of a socket pair, with which event loops wake themselves, have no address.
    return f"a message to {_place(peer)}" if peer else None


def _socket_message(sock: socket.socket, *_: Any, **__: Any) -> str | None:
    try:
        return _message(sock.getpeername())
    except OSError:
        return None


def _transport_message(transport: Any, *_: Any, **__: Any) -> str | None:
    return _message(transport.get_extra_info("peername"))


def _datagram(transport: Any, data: Any, addr: Any = None) -> str | None:
    return _message(addr) or _transport_message(transport)


def _program(path: Any, *_: Any) -> str:
    return f"a subprocess ({os.path.basename(os.fsdecode(path))})"


def _subprocess(*_: Any, **__: Any) -> str:
    return "a subprocess"


_AUDITED: dict[str, Describe] = {
    "socket.connect": lambda sock, address: f"a connection to {_place(address)}",
    # Offline, the look-up would fail before the connection could be stopped.
    "socket.getaddrinfo": lambda host, port, *_: host and f"a connection to {_place((host, port))}",
    "socket.sendto": lambda sock, address: _message(address),
    "socket.sendmsg": lambda sock, address: _message(address) or _socket_message(sock),
    "subprocess.Popen": lambda path, args, *_: _program(path) if path else _subprocess(),
    "os.posix_spawn": _program,
    **dict.fromkeys(("os.system", "os.exec", "os.fork", "os.forkpty", "os.spawn", "os.startfile"), _subprocess),
}


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _AUDITED:
        _ask(_AUDITED[event], *args)


def _carrying(function: Function) -> Function:
    scope = SCOPE.get()
    if scope is None or _passes(sys._getframe(1)):
        return function
    return partial(_within, scope, function)


def _run_quietly(run: Function) -> None:
    # The replay has taken note, so a traceback would only alarm.
    with suppress(Stopped):
        run()


def _run_pooled(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except Stopped as stopped:
        # Anything else kills the worker, and leaves the caller waiting for ever.
        raise RuntimeError("A replay stopped this piece of work.") from stopped


def _carry_submitted(submit: Function) -> Function:
    @wraps(submit)
    def carried(executor: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        # The pool may start a worker here, which outlives this piece of work.
        return _within(None, submit, executor, _carrying(function), *args, **kwargs)

    return carried


def _carry_started(start: Function) -> Function:
    @wraps(start)
    def carried(thread: threading.Thread) -> None:
        # A library's daemon thread serves the whole process, whichever run happened to start it.
        if SCOPE.get() is not None and (not thread.daemon or is_user_code(sys._getframe(1))):
            thread.run = _carrying(partial(_run_quietly, thread.run))  # type: ignore[method-assign]
        _within(None, start, thread)

    return carried


def _carry_or_ask(method: Function) -> Function:
    """The methods of `multiprocessing`'s pool serve both threads and processes."""

    @wraps(method)
    def pooled(pool: Any, func: Function, *args: Any, **kwargs: Any) -> Any:
        if SCOPE.get() is None:
            return method(pool, func, *args, **kwargs)
        if not isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
            return _gate(_subprocess)(method)(pool, func, *args, **kwargs)
        return method(pool, _carrying(partial(_run_pooled, func)), *args, **kwargs)

    return pooled


def _loop_wrappers(loop: str) -> dict[str, Callable[[Function], Function]]:
    return {
        f"{loop}.create_connection": _gate(_connection),
        f"{loop}.subprocess_exec": _gate(lambda loop, protocol, program, *_, **__: _program(program)),
        f"{loop}.subprocess_shell": _gate(_subprocess),
    }


_HTTPX = {
    "HTTPTransport.handle_request": _gate(_httpx_request),
    "AsyncHTTPTransport.handle_async_request": _gate(_httpx_request),
}
_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
_WRAPPERS: dict[str, dict[str, Callable[[Function], Function]]] = {
    "httpx": _HTTPX,
    "httpx2": _HTTPX,
    "urllib3": {"HTTPConnectionPool.urlopen": _gate(_client_request)},
    "http.client": {"HTTPConnection.putrequest": _gate(_client_request)},
    "aiohttp": {"ClientSession._request": _gate(_aiohttp_request)},
    "socket": dict.fromkeys(("socket.send", "socket.sendall", "socket.sendfile"), _gate(_socket_message)),
    "ssl": dict.fromkeys(("SSLSocket.send", "SSLSocket.write"), _gate(_socket_message)),
    # A transport would take an exception from its socket for a broken connection.
    "asyncio.selector_events": {
        "_SelectorSocketTransport.write": _gate(_transport_message),
        "_SelectorSocketTransport.writelines": _gate(_transport_message),
        "_SelectorDatagramTransport.sendto": _gate(_datagram),
    },
    "asyncio.sslproto": dict.fromkeys(
        ("_SSLProtocolTransport.write", "_SSLProtocolTransport.writelines"), _gate(_transport_message)
    ),
    "asyncio.streams": dict.fromkeys(("StreamWriter.write", "StreamWriter.writelines"), _gate(_transport_message)),
    "asyncio.base_events": _loop_wrappers("BaseEventLoop"),
    "uvloop": {**_loop_wrappers("Loop"), "Loop.create_unix_connection": _gate(_connection)},
    "multiprocessing.process": {"BaseProcess.start": _gate(_subprocess)},
    "multiprocessing.pool": {f"Pool.{name}": _carry_or_ask for name in _POOL_METHODS},
    "concurrent.futures.process": {"ProcessPoolExecutor.submit": _gate(_subprocess)},
    "concurrent.futures.thread": {"ThreadPoolExecutor.submit": _carry_submitted},
    "threading": {"Thread.start": _carry_started},
}
