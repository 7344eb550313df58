"""Editing a graph's state, and the input of a turn."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import BaseModel

from langgraph_multiverse.interventions.bound import BoundIntervention, Location, Subject, covering
from langgraph_multiverse.interventions.objects import blank, change_at, conform, patch_object
from langgraph_multiverse.interventions.responses import as_text
from langgraph_multiverse.records.patch import PatchError, check_pointer


def edit_state(
    bindings: Sequence[BoundIntervention], location: Location, state: Mapping[str, Any], types: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields that change before a step. `types` has every field that the state may hold."""
    edited = state
    for binding in covering(bindings, "state", location):
        # With no node or step to hold it to, it changes the state once rather than before every step.
        if not binding.fired or binding.target.node is not None or binding.address is not None:
            subject = Subject(_part(edited, binding))
            edited = binding.apply(location, subject, partial(_patch_state, binding, edited, types), edited)
    return {name: value for name, value in edited.items() if name not in state or state[name] is not value}


def edit_input(
    bindings: Sequence[BoundIntervention], location: Location, given: object, types: Mapping[str, Any]
) -> Any:
    """A turn's input, edited."""
    for binding in covering(bindings, "input", location):
        part = _part(given, binding)
        subject = Subject(part, as_text(part) if binding.target.text else "")
        given = binding.apply(location, subject, partial(_patch_input, binding, given, types), given)
    return given


def _part(value: object, binding: BoundIntervention) -> Any:
    """The part of a value at the target's pointer, or None if it has none."""
    found: list[Any] = []

    def note(part: object) -> Any:
        found.append(part)
        return part

    try:
        change_at(value, check_pointer(binding.target.pointer or ""), note)
    except PatchError:
        return None
    return found[0]


def _patch(binding: BoundIntervention, value: object, types: Mapping[str, Any]) -> Any:
    """A value with the part at the target's pointer patched, or blanked if there is no payload."""
    parts = check_pointer(binding.target.pointer or "")
    if isinstance(value, Mapping) and len(parts) == 1 and parts[0] in types and "value" in binding.payload:
        value = {parts[0]: None, **value}
    return change_at(value, parts, partial(patch_object, binding.payload) if binding.payload else blank)


def _patch_state(binding: BoundIntervention, state: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """The patched state, checked: no field is removed or unknown, and each that changed has its type."""
    patched = _patch(binding, dict(state), types)
    if not isinstance(patched, dict) or state.keys() - patched.keys():
        raise PatchError("a patch can change the state's fields but not remove one. Use state_mask to blank it.")
    for name, value in patched.items():
        if name not in state or state[name] is not value:
            if types and name not in types and name not in state:
                change_at(dict.fromkeys(types), [name], blank)  # Raises, and offers the nearest field.
            if binding.payload:
                patched[name] = conform(types.get(name, Any), value)
    return patched


def _patch_input(binding: BoundIntervention, given: object, types: Mapping[str, Any]) -> Any:
    patched = _patch(binding, given, types)
    for name, value in dict(patched).items() if isinstance(patched, dict | BaseModel) else ():
        if types.get(name) and (not isinstance(given, dict) or given.get(name) is not value):
            conform(types[name], value)
    return patched
