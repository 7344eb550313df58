"""How a patch asks the current scope, and the code that is never asked about."""

import inspect
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from langgraph_multiverse.compat.stack import in_handler, runs_within
from langgraph_multiverse.replay.guard.scope import SCOPE, Action, GuardScope

Function = Callable[..., Any]
Describe = Callable[..., Action | None]
"""Given a call's arguments, what it is about to do outside the process, if anything."""
Wrapper = Callable[[Function], Function]
Patches = dict[str, dict[str, Wrapper]]
"""By module, and then by "function" or "Class.method", what to wrap it in."""

# None of these ever encloses a node's code, except for a module's body on its first import.
_PASSING_MODULES = (
    "importlib._bootstrap",
    "langchain_core.tracers.langchain",
    "langgraph_multiverse.saver",
    "langgraph_multiverse.store",
    "langsmith._internal._background_thread",
    "langsmith.env",
    "langsmith.run_trees",
    "platform.",  # It runs `uname`.
)
# On Windows a socket pair is a loopback connection, through which an event loop wakes itself.
_PASSING_FUNCTIONS = frozenset({"socketpair", "_fallback_socketpair", "_make_self_pipe", "_write_to_self"})


def passes() -> bool:
    """Whether the running code is machinery that a replay needs, such as an import or our own saver."""
    return runs_within(_PASSING_MODULES, _PASSING_FUNCTIONS)


def ask(describe: Describe, /, *args: Any, **kwargs: Any) -> bool:
    """Put a call to the current scope, which may raise to stop it. False if it was no action, so nobody was asked."""
    scope = SCOPE.get()
    if scope is None or passes():
        return True
    action = call_in(None, describe, *args, **kwargs)
    if action is not None:
        call_in(None, scope.outbound, action._replace(by_handler=in_handler(sys._getframe(1))))
    return action is not None


def call_in(scope: GuardScope | None, function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function under this scope. With None, nothing that it does is guarded."""
    token = SCOPE.set(scope)
    try:
        return function(*args, **kwargs)
    finally:
        SCOPE.reset(token)


def gate(describe: Describe | None) -> Wrapper:
    """A wrapper that asks the current scope before each call, about the action that `describe` finds in it.

    It asks once, before the library takes anything from its pools. The steps of an allowed call are not asked about.
    """
    # Files are flushed while the interpreter shuts down, when this module's globals may be gone.
    current = SCOPE.get

    def wrap(original: Function) -> Function:
        @wraps(original)
        def gated(*args: Any, **kwargs: Any) -> Any:
            if current() is None or (describe and not ask(describe, *args, **kwargs)):
                return original(*args, **kwargs)
            return call_in(None, original, *args, **kwargs)

        @wraps(original)
        async def agated(*args: Any, **kwargs: Any) -> Any:
            if current() is None or (describe and not ask(describe, *args, **kwargs)):
                return await original(*args, **kwargs)
            token = SCOPE.set(None)
            try:
                return await original(*args, **kwargs)
            finally:
                SCOPE.reset(token)

        return agated if inspect.iscoroutinefunction(original) else gated

    return wrap


unguarded = gate(None)
"""For a library's tidying up, such as giving a connection back to its pool, which has to work after a stop."""


def methods(owner: str, names: str, wrapper: Wrapper) -> dict[str, Wrapper]:
    """The same wrapper for several methods of one class, whose names are separated by spaces."""
    return {f"{owner}.{name}": wrapper for name in names.split()}
