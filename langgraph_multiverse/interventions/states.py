"""Editing a graph's state, and the input that a turn feeds it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import BaseModel

from langgraph_multiverse.interventions.bound import Aim, Place, Subject, covering
from langgraph_multiverse.interventions.objects import blank, change_at, conform, patch_object
from langgraph_multiverse.interventions.responses import as_text
from langgraph_multiverse.records.interventions import InputPatch, StateMask, StatePatch
from langgraph_multiverse.records.patch import PatchError, check_pointer

STATE_KINDS = (StatePatch, StateMask)


def edit_state(aims: Sequence[Aim], place: Place, state: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that change before a step. `types` has every field that the state may hold."""
    edited = state
    for aim in covering(aims, STATE_KINDS, place):
        # With no node or step to hold it to, it changes the state once rather than before every step.
        if not aim.fired or aim.target.node is not None or aim.address is not None:
            subject = Subject(_part(edited, aim))
            edited = aim.apply(place, subject, partial(_patch_state, aim, edited, types), edited)
    return {name: value for name, value in edited.items() if name not in state or state[name] is not value}


def edit_input(aims: Sequence[Aim], place: Place, fed: Any, types: Mapping[str, Any]) -> Any:
    for aim in covering(aims, InputPatch, place):
        part = _part(fed, aim)
        subject = Subject(part, as_text(part) if aim.target.text else "")
        fed = aim.apply(place, subject, partial(_patch_input, aim, fed, types), fed)
    return fed


def _part(value: Any, aim: Aim) -> Any:
    found: list[Any] = []

    def note(part: Any) -> Any:
        found.append(part)
        return part

    try:
        change_at(value, check_pointer(aim.target.pointer or ""), note)
    except PatchError:
        return None
    return found[0]


def _patch(aim: Aim, value: Any, types: Mapping[str, Any]) -> Any:
    parts = check_pointer(aim.target.pointer or "")
    if isinstance(value, Mapping) and len(parts) == 1 and parts[0] in types and "value" in aim.payload:
        value = {parts[0]: None, **value}
    return change_at(
        value, parts, blank if isinstance(aim.intervention, StateMask) else partial(patch_object, aim.payload)
    )


def _patch_state(aim: Aim, state: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    patched = _patch(aim, dict(state), types)
    if not isinstance(patched, dict) or state.keys() - patched.keys():
        raise PatchError("a patch can change the state's fields but not remove one. Use state_mask to blank it.")
    for name, value in patched.items():
        if name not in state or state[name] is not value:
            if types and name not in types and name not in state:
                change_at(dict.fromkeys(types), [name], blank)  # Raises, and offers the nearest field.
            if isinstance(aim.intervention, StatePatch):
                patched[name] = conform(types.get(name, Any), value)
    return patched


def _patch_input(aim: Aim, fed: Any, types: Mapping[str, Any]) -> Any:
    patched = _patch(aim, fed, types)
    for name, value in dict(patched).items() if isinstance(patched, dict | BaseModel) else ():
        if types.get(name) and (not isinstance(fed, dict) or fed.get(name) is not value):
            conform(types[name], value)
    return patched
