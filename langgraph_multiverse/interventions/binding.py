"""Resolving a target against a run, or refusing it with the nearest things that exist."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.compat.graphs import START
from langgraph_multiverse.errors import InterventionError
from langgraph_multiverse.interventions.bound import BoundIntervention, Location, Match
from langgraph_multiverse.interventions.dry_run import Base, DryRun
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.interventions.requests import ModelRequest, edited_by
from langgraph_multiverse.journal.tree import RunTree, TreeCall
from langgraph_multiverse.records.base import index_in, nearest
from langgraph_multiverse.records.interventions import Intervention, parse_intervention
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.values.hashing import digest


def bind(
    base: Base, intervention: Intervention, position: int, fork_point: ForkPoint | None, *, whole: bool
) -> BoundIntervention:
    """Resolve a target against the base run, or refuse it. Without `whole`, stop at the first match."""
    binding = BoundIntervention(intervention, kind_of(intervention), position, fork_point)
    _resolve_location(base, binding)
    occurrence = intervention.target.occurrence
    edits = binding.kind.edits
    whole = occurrence is not None or (whole and bool(edits & {"written", "arguments"}))
    matches: list[Match] = []
    for match in DryRun(base, binding).of_run():
        matches.append(match)
        if not whole and not match.misfit and not binding.is_before_fork(match.location):
            break
    if occurrence is not None and matches:
        matches = _pick(binding, matches)
    if not matches:
        raise InterventionError(
            f"{intervention.brief} matches nothing in run {base.run.thread_id!r}. {_offer(base, binding)}"
        )
    later = [match for match in matches if not binding.is_before_fork(match.location)]
    if not later:
        raise InterventionError(
            f"{intervention.brief} matches only before the fork point. Fork earlier, or leave out "
            + way_out("at")
            + "."
        )
    fitting = [match for match in later if not match.misfit]
    if not fitting:
        raise InterventionError(f"{intervention.brief} does not fit what it matches: {later[0].misfit}")
    binding.settle(matches, fitting)
    _check_hash(base, binding, fitting[0])
    return binding


def unbound(intervention: Intervention) -> BoundIntervention:
    """An intervention that is resolved against no run, so that only its keys of content select."""
    return BoundIntervention(intervention, kind_of(intervention))


def apply_to_request(
    interventions: Iterable[Intervention | Mapping[str, Any]], request: ModelRequest
) -> tuple[ModelRequest, list[Intervention]]:
    """The request as a branch with these interventions would send it, and those of them that fired.

    There is no run here, so a target's keys of location (`step`, `node`, `call`, `turn`) are not looked at.
    """
    bindings = [unbound(parse_intervention(given)) for given in interventions]
    edited = edited_by(bindings, Location(call_kind="model"), request)
    return edited, [binding.intervention for binding in bindings if binding.fired]


def fork_point_before(tree: RunTree, location: Location) -> ForkPoint:
    """The fork point just before a location: before its call, or before its step if that is the step's first."""
    if turn := tree.turn_by_address.get(location.address):
        return ForkPoint(tree, turn.index)
    if (step := tree.by_address.get(location.address)) is None:
        return ForkPoint(tree, tree.length)  # A question that is still open.
    call = next((call for call in step.calls[1:] if call.label == location.call), None)
    return ForkPoint(tree, step.index, call)


def step_index(run: Run, step: int | str) -> int:
    """The index of a step that is given by its index, which may count from the end, or by the start of its hash."""
    if isinstance(step, int):
        if not -len(run.steps) <= step < len(run.steps):
            raise InterventionError(f"Run {run.thread_id!r} has steps 0 to {len(run.steps) - 1}, and no step {step}.")
        return step % len(run.steps)
    found = [candidate.index for candidate in run.steps if len(step) >= 6 and candidate.hash.startswith(step.lower())]
    if not found and index_in(step.removeprefix("-"), 10**9) is not None:
        return step_index(run, int(step))
    if not found:
        raise InterventionError(f"No step of run {run.thread_id!r} has the hash {step!r}. Give an index or a hash.")
    return found[0]


def find_call(run: Run, id: str) -> TreeCall | None:
    """The recorded call with this id; None for a human's answer, which is part of a turn."""
    index = index_in(id.partition(".")[0], len(run.steps))
    calls = () if index is None else run.steps[index].calls
    call = next((call for call in calls if call.id == id), None)
    if call is None:
        raise InterventionError(
            f"Run {run.thread_id!r} has no call {id!r}. {nearest(id, [c.id for c in calls or run.calls[:20]])}"
        )
    if call.kind == "human":
        return None
    tree: RunTree = run.tree
    step = tree.by_index.get(call.step) or tree.by_address[f"{run.steps[call.step].address}/0:{START}"]
    return step.calls[int(id.partition(".")[2])]


def _resolve_location(base: Base, binding: BoundIntervention) -> None:
    """Turn a target's `step`, `snapshot` and `call` into an address and a label, which hold in a replay too."""
    target, run = binding.target, base.run
    indices = [step_index(run, target.step)] if target.step is not None else []
    if target.snapshot is not None:
        indices.append(base.snapshot_step(target.snapshot))
    if target.call is not None:
        call = find_call(run, target.call)
        index, _, position = target.call.partition(".")
        indices.append(int(index))
        binding.locate(call.step.address if call else None, call.label if call else f"human-{position}")
    if len(set(indices)) > 1:
        raise InterventionError(f"{binding.intervention.brief} matches nothing: its keys name different steps.")
    if indices and binding.address is None:
        binding.locate(run.steps[indices[0]].address, binding.label)


def _pick(binding: BoundIntervention, matches: list[Match]) -> list[Match]:
    """Pin a binding to the occurrence that its target names, and give the matches of that one."""
    distinct: dict[Any, Match] = {}
    for match in matches:
        distinct.setdefault(match.key, match)
    occurrence, ordered = binding.target.occurrence or 0, list(distinct.values())
    if not -len(ordered) <= occurrence < len(ordered):
        raise InterventionError(
            f"{binding.intervention.brief} has only {len(ordered)} matches; occurrence counts from 0."
        )
    binding.pin(ordered, occurrence % len(ordered))
    return [match for match in matches if match.key == ordered[occurrence].key]


def _check_hash(base: Base, binding: BoundIntervention, match: Match) -> None:
    """Refuse an intervention whose `expected_base_hash` is none of the hashes at its first match."""
    if (expected := binding.intervention.expected_base_hash) is None:
        return
    step = base.run.steps[min(fork_point_before(base.tree, match.location).index, len(base.run.steps) - 1)]
    current = [digest(match.value), step.hash, step.action_hash, step.output_hash, base.run.root_hash]
    current += [found for call in step.calls for found in (call.request_hash, call.response_hash)]
    if len(expected) < 8 or not any(found.startswith(expected.lower()) for found in current):
        raise InterventionError(
            f"{binding.intervention.brief} is stale: it expects hash {expected}, but what it matches in step "
            f"{step.index} now has {current[0]}. Check that the change still makes sense, then update "
            "expected_base_hash."
        )


def _offer(base: Base, binding: BoundIntervention) -> str:
    """Name the nearest things that do exist."""
    target, run = binding.target, base.run
    if "memories" in binding.kind.edits and not any(turn.start.store_recorded for turn in base.tree.turns):
        return "Its store was not recorded: run the graph through mv.graph."
    listed = run.targets()
    known: dict[str, list[str]] = {
        "node": [node for step in run.steps for node in (step.node, "/".join(step.path))],
        "tool": [
            *(c.name for c in run.calls if c.kind in ("tool", "effect")),
            *(t.id for t in listed if t.kind == "tool"),
        ],
        "tool_call_id": [call.tool_call_id for call in run.calls if call.tool_call_id],
        "message": [item.id for item in listed if item.kind == "message"],
        "role": [item.role or "system" for item in listed if item.kind in ("message", "prompt")],
        "key": [item.target["key"] for item in listed if item.kind == "memory"],
        "artifact": [item.hash for item in listed],
    }
    for key, values in known.items():
        if (given := getattr(target, key)) is not None and given not in values:
            return f"There is no {key} {given!r}. {nearest(given, list(dict.fromkeys(values))[-500:])}"
    if target.pointer is not None:
        return nearest(target.pointer, [item.id for item in listed if item.kind == "state"])
    if target.text is not None and not any(target.text in item.text for item in listed):
        texts = [item.text[:200] for item in listed if item.kind != "prompt"][-500:]
        close = difflib.get_close_matches(target.text[:200], texts, n=3, cutoff=0.0)
        return f"The nearest text: {'; '.join(map(repr, close))}."
    return "Nothing of this kind meets all its keys together. run.targets() lists what can be targeted."
