"""Carries the current scope into the threads and pools that code hands its work to."""

import sys
import threading
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from langgraph_multiverse.compat.stack import is_user_code
from langgraph_multiverse.replay.guard.gates import Function, Patches, call_in, gate, methods, passes
from langgraph_multiverse.replay.guard.processes import any_subprocess
from langgraph_multiverse.replay.guard.scope import SCOPE, Stopped


def _carrying(function: Function) -> Function:
    """The function, bound to the current scope for whichever thread calls it."""
    scope = SCOPE.get()
    return function if scope is None or passes() else partial(call_in, scope, function)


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
    """Wrap an executor's `submit`, so that the work runs in its submitter's scope."""

    @wraps(submit)
    def carried(executor: Executor, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        # The pool may start a worker here, which outlives this piece of work.
        return call_in(None, submit, executor, _carrying(function), *args, **kwargs)

    return carried


def _carry_started(start: Function) -> Function:
    """Wrap `Thread.start`, so that the thread runs in its starter's scope."""

    @wraps(start)
    def carried(thread: threading.Thread) -> None:
        # A library's daemon thread serves the whole process, whichever run happened to start it.
        if SCOPE.get() is not None and (not thread.daemon or is_user_code(sys._getframe(1))):
            thread.run = _carrying(partial(_run_quietly, thread.run))  # type: ignore[method-assign]
        call_in(None, start, thread)

    return carried


def _carry_or_ask(method: Function) -> Function:
    """Wrap a method of `multiprocessing`'s pool: one of threads carries the scope, and one of processes asks."""

    @wraps(method)
    def pooled(pool: object, func: Function, *args: Any, **kwargs: Any) -> Any:
        if SCOPE.get() is None:
            return method(pool, func, *args, **kwargs)
        if not isinstance(pool, sys.modules["multiprocessing.pool"].ThreadPool):
            return gate(any_subprocess)(method)(pool, func, *args, **kwargs)
        return method(pool, _carrying(partial(_run_pooled, func)), *args, **kwargs)

    return pooled


def _carry_queued(execute: Function) -> Function:
    """Each call on an aiosqlite connection runs in its caller's scope, whoever started the connection's thread."""

    @wraps(execute)
    def carried(connection: object, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        return execute(connection, partial(call_in, None, _carrying(function)), *args, **kwargs)

    return carried


PATCHES: Patches = {
    "aiosqlite": {"Connection._execute": _carry_queued},
    "multiprocessing.pool": methods(
        "Pool", "apply_async map map_async starmap starmap_async imap imap_unordered", _carry_or_ask
    ),
    "concurrent.futures.thread": {"ThreadPoolExecutor.submit": _carry_submitted},
    "threading": {"Thread.start": _carry_started},
}
