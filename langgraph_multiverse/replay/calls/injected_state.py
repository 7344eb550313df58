"""Which of the graph's state a tool can see. Callbacks show only the arguments that a model gave."""

import dis
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from langchain_core.tools import BaseTool

from langgraph_multiverse.compat.runnables import TOOL_BODIES, bodies_of, injected_arguments

_STATELESS = frozenset({"tool_call_id", "store", "context", "stream_writer", "config", "execution_info", "server_info"})
"""The attributes of a `ToolRuntime` through which the state cannot be read."""


class VisibleState(NamedTuple):
    """What a tool can see of the graph's state."""

    fields: frozenset[str] | None = frozenset()
    """The state fields that it is given. None is all of them."""
    indirect: bool = False
    """It has the runtime, through which a helper of its own could read any."""


def visible_state_of(tool: BaseTool, given: Mapping[str, Any], visible: Mapping[str, Any]) -> VisibleState:
    """What a tool can read of the state, judged by the arguments that it is `given` beyond the `visible` ones."""
    hidden = given.keys() - visible.keys()
    if not hidden:
        return VisibleState()
    state, store, runtime = injected_arguments(tool)
    supplied = hidden - {*state, store, runtime, "tool_call_id"}
    function = getattr(tool, "func", None) or getattr(tool, "coroutine", None) or bodies_of(type(tool), TOOL_BODIES)[0]
    if supplied or None in state.values() or (runtime and _may_read_state(function, runtime)):
        return VisibleState(None)
    return VisibleState(frozenset(filter(None, state.values())), indirect=bool(runtime))


@lru_cache(maxsize=1024)
def _may_read_state(function: Callable[..., Any], parameter: str) -> bool:
    """False only if every use of the runtime in the function's code is of an attribute that holds no state."""
    code = getattr(function, "__code__", None)
    if code is None or parameter not in code.co_varnames or parameter in code.co_cellvars:
        return True
    for use, following in pairwise(dis.get_instructions(code)):
        names = use.argval if isinstance(use.argval, tuple) else (use.argval,)
        if "LOAD_FAST" in use.opname and parameter in names:
            attribute = following.opname in ("LOAD_ATTR", "LOAD_METHOD") and parameter not in names[:-1]
            if not attribute or following.argval not in _STATELESS:
                return True
    return False
