"""The folders, addresses and connections that a sandbox's code may touch."""

from collections.abc import Iterable

from langgraph_multiverse.replay.guard.scope import Action


class Allowlist:
    """`Sandbox.allow`, in a form that actions can be checked against."""

    def __init__(self, allowed: Iterable[object]) -> None:
        self._addresses = [each for each in allowed if isinstance(each, str)]

    def permits(self, action: Action) -> bool:
        return any(action.description.endswith(f" {address}") for address in self._addresses)
