"""`@effect`: a function that reaches the outside, recorded and replayed like a tool."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, TypeVar, overload

from langgraph_multiverse.capture.exchanges import exchange, start_exchange
from langgraph_multiverse.capture.frames import current_frame
from langgraph_multiverse.capture.requests import without_secrets
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.twins import Work, run_async, run_sync, twin

F = TypeVar("F", bound=Callable[..., Any])

unrecorded_effect_hooks: list[Callable[[str], None]] = []
"""Called before an effect runs outside any recorded node. A replay refuses it there."""


@overload
def effect(function: F, /) -> F: ...
@overload
def effect(*, name: str) -> Callable[[F], F]: ...
def effect(function: Any = None, /, *, name: str | None = None) -> Any:
    """Mark a function, sync or async, whose result is recorded and which a replay does not run again."""
    if function is None:
        return partial(effect, name=name)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"@effect cannot record the generator {function.__name__}. Return a list instead.")
    label, signature = name or function.__name__, inspect.signature(function)

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        owner = current_frame()
        if owner is None:
            for hook in unrecorded_effect_hooks:
                hook(label)
            return twin(function, function, *args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        given = without_secrets(_by_name(bound))
        arguments, prepared = owner.recorder.prepare(owner, label, given)
        if arguments is not given:
            _rebind(bound, {name: value for name, value in arguments.items() if value is not given.get(name)})
        if frame := start_exchange(owner, "effect", label, arguments):
            frame.scratch["prepared"] = prepared
        return exchange(owner, frame, arguments, partial(twin, function, function, *bound.args, **bound.kwargs))

    if inspect.iscoroutinefunction(function):

        @wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await run_async(call(args, kwargs))

        return awaited

    @wraps(function)
    def called(*args: Any, **kwargs: Any) -> Any:
        return run_sync(call(args, kwargs))

    return called


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            arguments.update(value)
        elif name not in ("self", "cls"):
            arguments[name] = value
    return arguments


def _rebind(bound: inspect.BoundArguments, changes: dict[str, Any]) -> None:
    parameters = bound.signature.parameters
    rest = next((name for name, p in parameters.items() if p.kind is inspect.Parameter.VAR_KEYWORD), "")
    for name, value in changes.items():
        (bound.arguments if name in parameters else bound.arguments.setdefault(rest, {}))[name] = value
