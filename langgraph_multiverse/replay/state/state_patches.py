"""The changes that a replay's interventions make to the graph's state."""

from collections.abc import Mapping, Sequence
from typing import Any

from langgraph_multiverse.interventions.bound import BoundIntervention


class StatePatches:
    """Remembers each superstep's changes, because one that runs again after an interrupt needs them again."""

    def __init__(self, bindings: Sequence[BoundIntervention]) -> None:
        self.are_possible = any("state" in binding.kind.edits for binding in bindings)
        self.made: dict[tuple[str, int], dict[str, Any]] = {}
        """By namespace and superstep, the new value of each field."""
        self.fields: dict[str, Mapping[str, Any]] = {}
        """By namespace, the types of that graph's state."""

    def note_fields(self, namespace: str, types: Mapping[str, Any]) -> None:
        self.fields[namespace] = types

    def note_changes(self, namespace: str, superstep: int, changes: dict[str, Any]) -> None:
        self.made[namespace, superstep] = changes
