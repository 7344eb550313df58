"""A world in which a replay's tools run for real."""

from collections.abc import Callable, Iterable, Mapping
from os import PathLike
from typing import Any

from langchain_core.tools import BaseTool

from langgraph_multiverse.errors import UsageError


class Sandbox:
    """What the function in `ReplayPolicy(sandbox=...)` yields: one replay's own copy of what its tools act on.

    The recorded calls before the fork point are made again here, so that it stands where the run stood. From there
    on it answers every call of its tools.

    Args:
        tools: Stand-ins by name, called as `f(**args)`. Or the names of the graph's own tools and effects.
        nodes: The nodes whose own code runs here.
        context: The runtime context that the graph is given, in place of the run's.
        configurable: Values that take the place of the run's in `config["configurable"]`.
        allow: The folders, addresses and connections that this code may touch. Anything else is blocked.
        world: What a verifier's `world` parameter is given.
        check: Whether the results before the fork point must equal the record, ids and times aside.
    """

    def __init__(
        self,
        tools: Mapping[str, Callable[..., Any] | BaseTool] | Iterable[str] = (),
        *,
        nodes: Iterable[str] = (),
        context: Any = None,
        configurable: Mapping[str, Any] | None = None,
        allow: Iterable[object] = (),
        world: Any = None,
        check: bool = True,
    ) -> None:
        given = tools if isinstance(tools, Mapping) else {}
        self.stand_ins = {name: _function(name, each) for name, each in given.items()}
        self.tools = _names("tools", tools)
        self.nodes = _names("nodes", nodes)
        self.context = context
        self.configurable = dict(configurable or {})
        self.allow = tuple(allow) if isinstance(allow, Iterable) and not isinstance(allow, str | PathLike) else (allow,)
        self.world = world
        self.check = check

    def __repr__(self) -> str:
        return f"Sandbox(tools={sorted(self.tools)}, nodes={sorted(self.nodes)})"


def _names(field: str, given: Iterable[str]) -> frozenset[str]:
    names = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if strays := [name for name in names if not isinstance(name, str)]:
        example = ', or a mapping such as {"cancel": my_cancel}' if field == "tools" else ""
        raise UsageError(f"Sandbox({field}=...) takes a list of names{example}, and got {type(strays[0]).__name__}.")
    return frozenset(names)


def _function(name: str, given: object) -> Callable[..., Any]:
    if isinstance(given, BaseTool):
        is_async = getattr(given, "func", ...) is None
        return lambda **args: given.ainvoke(args) if is_async else given.invoke(args)
    if not callable(given):
        raise UsageError(f"The stand-in for {name!r} must be a function or a tool, not {type(given).__name__}.")
    function: Callable[..., Any] = given
    return function
