"""A replay's runtime context, which LangGraph does not checkpoint."""

import inspect
from functools import partial
from typing import Any

from langgraph_multiverse.journal.failures import describe, failure_hash
from langgraph_multiverse.journal.tree import RunTree
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.sync_async import Work, complete


def is_context_function(context: object) -> bool:
    """Whether this makes the context. An object that merely has a `__call__` is a context itself."""
    return inspect.isroutine(context) or isinstance(context, partial)


def context_for(context: Any, run: Run, turn: int) -> Work[Any]:
    """The context itself, or what it gives as a function of the run and the turn's number, or of either."""
    if not is_context_function(context):
        return context
    known, names = {"run": run, "turn": turn}, list(inspect.signature(context).parameters)
    if known.keys() & names:
        return (yield from complete(context, **{name: known[name] for name in known.keys() & names}))
    return (yield from complete(context, *[run, turn][: len(names)]))


def failed_for_lack_of_context(error: BaseException, base: RunTree) -> bool:
    """Whether a graph that was given no context is likely to have raised this because its base run had one.

    The graph then finds None in the context's place. So the error, or one behind it, is Python's own for using None
    as an object, and the base run did not end with it too.
    """
    if not any(turn.start.had_context for turn in base.turns):
        return False
    recorded = {failure_hash(end.error) for turn in base.turns for end in turn.ends.values() if end.error}
    return failure_hash(describe(error)) not in recorded and _used_none(error, set())


def _used_none(error: BaseException | None, seen: set[int]) -> bool:
    if error is None or id(error) in seen:
        return False
    seen.add(id(error))
    if isinstance(error, AttributeError) and error.name is not None and error.obj is None:
        return True
    if isinstance(error, TypeError) and "'NoneType'" in str(error):  # Only its text says what it was raised for.
        return True
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    return any(_used_none(inner, seen) for inner in (error.__cause__ or error.__context__, *members))
