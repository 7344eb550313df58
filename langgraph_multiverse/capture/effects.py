"""`@effect`: a function that reaches the outside, recorded and replayed like a tool."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, TypeVar, overload

from langgraph_multiverse.capture.exchanges import exchange, start_exchange
from langgraph_multiverse.capture.frames import CallFrame, current_frame
from langgraph_multiverse.capture.redaction import Withheld, shown
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin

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
    is_local = current_frame() is not None

    def call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        owner = current_frame()
        if owner is None:
            for hook in unrecorded_effect_hooks:
                hook(label)
            return twin(function, function, *args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        named = _by_name(bound)
        unseen = {name: named.pop(name) for name in ("self", "cls") if name in named} | _carried(function, is_local)
        try:
            given = shown(named, unseen)
            withheld = Withheld(unseen, owner.recorder.store) if unseen else None
        except Exception as error:
            owner.recorder.note_gap(f"the arguments of {label}", error)
            given, withheld = {"unrecorded": True}, None
        arguments, prepared = owner.recorder.prepare(owner, label, given)
        if arguments is not given:
            _rebind(bound, {name: value for name, value in arguments.items() if value is not given.get(name)})
        live: Callable[..., Work[Any]] = partial(_run, function, bound)
        if frame := start_exchange(owner, "effect", label, arguments):
            frame.scratch["prepared"], frame.withheld = prepared, withheld
            if withheld:
                frame.extra["withheld"] = withheld.marks.stored()
                live = partial(_noting_changes, frame, withheld, live)
        return exchange(owner, frame, arguments, live)

    if inspect.iscoroutinefunction(function):

        @wraps(function)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await run_async(call(args, kwargs))

        return awaited

    @wraps(function)
    def called(*args: Any, **kwargs: Any) -> Any:
        return run_sync(call(args, kwargs))

    return called


def _run(
    function: Callable[..., Any], bound: inspect.BoundArguments, change: Callable[[Any, str], Any] | None = None
) -> Work[Any]:
    """Call an effect's function. `change(value, name)` is how a sandbox puts its own ids in the arguments."""
    if change:
        bound.arguments = {name: change(value, name) for name, value in bound.arguments.items()}
    return twin(function, function, *bound.args, **bound.kwargs)


def _by_name(bound: inspect.BoundArguments) -> dict[str, Any]:
    """A call's arguments by name, with those of `**kwargs` among them."""
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        if bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            arguments.update(value)
        else:
            arguments[name] = value
    return arguments


def _carried(function: object, is_local: bool) -> dict[str, Any]:
    """What a function brings with it. One that was defined inside a node closes over the run's data."""
    if isinstance(function, partial):
        return {f"argument {position}": value for position, value in enumerate(function.args)} | function.keywords
    if inspect.ismethod(function):
        return {"self": function.__self__}
    carried = {}
    if is_local and inspect.isfunction(function):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # A variable that has no value yet.
                carried[name] = cell.cell_contents
        parameters = inspect.signature(function).parameters.values()
        carried |= {f"default {each.name}": each.default for each in parameters if each.default is not each.empty}
    return carried


def _noting_changes(frame: CallFrame, withheld: Withheld, live: Callable[..., Work[Any]], *args: Any) -> Work[Any]:
    """Make the call, and then note which of its withheld parts it changed."""
    try:
        return (yield from live(*args))
    finally:
        with suppress(Exception):  # The marks from before the call then stand alone.
            frame.extra["withheld"] = withheld.after_the_call().stored()


def _rebind(bound: inspect.BoundArguments, changes: dict[str, Any]) -> None:
    """Set some of a call's arguments, named as `_by_name` names them."""
    parameters = bound.signature.parameters
    rest = next((name for name, p in parameters.items() if p.kind is inspect.Parameter.VAR_KEYWORD), "")
    for name, value in changes.items():
        (bound.arguments if name in parameters else bound.arguments.setdefault(rest, {}))[name] = value
