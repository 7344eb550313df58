"""Answering a tool call with the user's own function or constant."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.replay.calls import effect_matching
from langgraph_multiverse.replay.calls.pending import PendingCall, ToolCall
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.scopes import apart
from langgraph_multiverse.sync_async import Work, complete


class Stubs(Responder):
    """Answers the tools that `ReplayPolicy.stubs` names."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, ToolCall) or call.name not in call.policy.stubs:
            return None
        call.leave_record("stub")
        stub = call.policy.stubs[call.name]
        return Response((yield from apart(bound_to(stub, call))) if callable(stub) else stub)


def bound_to(stub: Callable[..., Any], call: ToolCall) -> Callable[[], Work[Any]]:
    """The function with the call's arguments, and with those of its withheld ones that it names."""
    arguments = {**effect_matching.wanted_by(stub, call.frame), **call.arguments}
    try:
        inspect.signature(stub).bind(**arguments)
    except TypeError as error:
        call.replay.halt(UsageError(f"A stub cannot take {sorted(arguments)}: {error}. Write it as lambda **args: ..."))
    except ValueError:
        pass  # A built-in, whose signature is unknown.
    return partial(complete, stub, **arguments)
