"""A replay's runtime context, which LangGraph does not checkpoint."""

import inspect
from functools import partial
from typing import Any

from langgraph_multiverse.records.run import Run
from langgraph_multiverse.sync_async import Work, complete


def is_context_function(context: Any) -> bool:
    """An object that merely has a `__call__` is a context itself."""
    return inspect.isroutine(context) or isinstance(context, partial)


def context_for(context: Any, run: Run, turn: int) -> Work[Any]:
    """The context itself, or what it gives as a function of the run and the turn's number, or of either."""
    if not is_context_function(context):
        return context
    known, names = {"run": run, "turn": turn}, list(inspect.signature(context).parameters)
    if known.keys() & names:
        return (yield from complete(context, **{name: known[name] for name in known.keys() & names}))
    return (yield from complete(context, *[run, turn][: len(names)]))
