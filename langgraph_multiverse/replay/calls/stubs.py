"""Answering a tool call with the user's own function or constant."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.tools import ToolException
from langgraph.errors import GraphBubbleUp

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.replay.calls import effect_matching
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.state.scopes import HelperScope, apart
from langgraph_multiverse.sync_async import Work, complete


class Stubs(Responder):
    """Answers the tools that `ReplayPolicy.stubs` names."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ToolCall) or call.name not in call.policy.stubs:
            return None
        call.leave_record("stub")
        stub = call.policy.stubs[call.name]
        if not callable(stub):
            return Response(stub)
        work = apart(HelperScope(call.replay), bound_to(stub, call, call.arguments))
        return Response((yield from blamed(call, "stub", work)))


def blamed(call: ToolCall, role: str, work: Work[Any]) -> Work[Any]:
    """Do the work of a stub or a stand-in, and `blame` it for what it raises."""
    try:
        return (yield from work)
    except Exception as error:
        blame(call, role, error)
        raise


def blame(call: ToolCall, role: str, error: Exception) -> None:
    """Leave the replay undecided for an exception of the user's stub or stand-in, which is no doing of the agent's.

    Only a `ToolException` is its way to fail as the tool would.
    """
    if not isinstance(error, ToolException | GraphBubbleUp):
        call.replay.undecide(
            f"The {role} for {call.name!r} raised {type(error).__name__}: {error!s:.200}. Mend it, or have it raise "
            "ToolException where the tool would fail."
        )
        call.replay.check()


def bound_to(stub: Callable[..., Any], call: ToolCall, given: dict[str, Any]) -> Callable[[], Work[Any]]:
    """The function with the `given` arguments, and with those of the call's withheld ones that it names."""
    arguments = {**effect_matching.wanted_by(stub, call.frame), **given}
    try:
        inspect.signature(stub).bind(**arguments)
    except TypeError as error:
        call.replay.halt(UsageError(f"A stub cannot take {sorted(arguments)}: {error}. Write it as lambda **args: ..."))
    except ValueError:
        pass  # A built-in, whose signature is unknown.
    return partial(complete, stub, **arguments)
