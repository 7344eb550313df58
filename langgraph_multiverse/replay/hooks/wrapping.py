"""Putting one body in the place of a sync method and its async twin, within a replay only."""

import copy
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any, TypeVar

from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.scopes import current_scope
from langgraph_multiverse.store.shared import REPLAY_KEY
from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin

T = TypeVar("T")
Proceed = Callable[..., Work[Any]]
"""Calls the original method, in whichever form the caller used."""


def is_active(*args: Any, **kwargs: Any) -> bool:
    """Whether the calling code runs in a replay, whatever the hooked method was given."""
    return current_scope() is not None


def replay_of(configurable: Mapping[str, Any]) -> ReplayState | None:
    """The replay that a graph with this `configurable` runs in, if any.

    A graph that a node runs on a thread of its own has lost the config, but not the scope.
    """
    replay: ReplayState | None = configurable.get(REPLAY_KEY)
    return replay or (scope.replay if (scope := current_scope()) else None)


def wrap_pair(
    owner: type, name: str, async_name: str, body: Callable[..., Work[Any]], applies: Callable[..., bool] = is_active
) -> None:
    """Replace a class's method and its async twin with `body(proceed, ...)`, for the calls that `applies` accepts."""
    original, async_original = getattr(owner, name), getattr(owner, async_name)
    proceed = partial(twin, original, async_original)

    @wraps(original)
    def called(*args: Any, **kwargs: Any) -> Any:
        return run_sync(body(proceed, *args, **kwargs)) if applies(*args, **kwargs) else original(*args, **kwargs)

    @wraps(async_original)
    async def awaited(*args: Any, **kwargs: Any) -> Any:
        if applies(*args, **kwargs):
            return await run_async(body(proceed, *args, **kwargs))
        return await async_original(*args, **kwargs)

    setattr(owner, name, called)
    setattr(owner, async_name, awaited)


def stand_in(target: T, name: str, async_name: str, work: Callable[..., Work[Any]]) -> T:
    """A shallow copy with one pair of methods replaced, so that its callbacks and validation stay real."""
    duplicate = copy.copy(target)

    def called(*args: Any, run_manager: object = None, **kwargs: Any) -> Any:
        return run_sync(work(run_manager, args, kwargs))

    async def awaited(*args: Any, run_manager: object = None, **kwargs: Any) -> Any:
        return await run_async(work(run_manager, args, kwargs))

    # Resolving annotations is the dearest part of a tool call, and LangChain does it for each new function.
    called.__annotations__ = awaited.__annotations__ = {}
    duplicate.__dict__.update({name: called, async_name: awaited})
    return duplicate
