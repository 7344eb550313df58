"""gRPC calls, whose connections are made in native code."""

import re
from functools import wraps
from typing import Any

from langgraph_multiverse.compat.drivers import grpc_core_channel, grpc_target
from langgraph_multiverse.replay.guard.gates import Function, Patches, gate, methods
from langgraph_multiverse.replay.guard.resources import Handle, Resource, endpoint, file_at, parse_address
from langgraph_multiverse.replay.guard.scope import Action

_targets: dict[int, str] = {}
"""The targets of asyncio channels, which do not keep theirs, by the id of the native channel. A new one overwrites."""


def server_of(owner: object) -> Resource:
    """Where a channel, or one of its methods, leads."""
    core = id(grpc_core_channel(owner))
    target = grpc_target(owner) or _targets.get(core)
    if target is None:
        return Handle(core)
    if target.startswith("unix:"):
        return file_at(target.removeprefix("unix:"))
    address = re.sub(r"^(dns|ipv4|ipv6):(//[^/]*/)?", "", target)
    return next(iter(parse_address(address)), endpoint(address, 443))


def _call(method: object, /, *_: object, **__: object) -> Action:
    server = server_of(method)
    return Action("a gRPC call" + ("" if isinstance(server, Handle) else f" to {server}"), resources=(server,))


def _note_target(init: Function) -> Function:
    @wraps(init)
    def noted(channel: object, target: str, *args: Any, **kwargs: Any) -> None:
        init(channel, target, *args, **kwargs)
        _targets[id(grpc_core_channel(channel))] = target

    return noted


_KINDS = ("UnaryUnary", "UnaryStream", "StreamUnary", "StreamStream")
PATCHES: Patches = {
    "grpc._channel": {
        path: wrapper
        for kind in (*_KINDS, "SingleThreadedUnaryStream")
        for path, wrapper in methods(f"_{kind}MultiCallable", "__call__ with_call future", gate(_call)).items()
    },
    "grpc.aio._channel": {
        **{f"{kind}MultiCallable.__call__": gate(_call) for kind in _KINDS},
        "Channel.__init__": _note_target,
    },
}
