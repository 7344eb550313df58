"""Aligning the steps of two runs, and finding steps of any runs that decided alike and observed otherwise."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from langgraph_multiverse.records.base import Lazy
from langgraph_multiverse.records.changes import align, changes
from langgraph_multiverse.records.diff import AlignedStep, Diff, Sighting, StepChange, UnstableAction
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.values.hashing import canonical, counting_every_object

Pair = tuple[Step | None, Step | None]
Tree = dict[int | None, list[Step]]
"""A run's steps, by the index of the step that encloses them."""


def diff(a: Run, b: Run) -> Diff:
    """Pair the steps of two runs, and find the first pair that differs."""
    pairs = list(_pairs(_tree(a), _tree(b), None, None))
    at = None if a.root_hash == b.root_hash else _divergence(pairs)
    steps = tuple(
        AlignedStep(kind=_kind(*pair, is_first=position == at), a=pair[0], b=pair[1])
        for position, pair in enumerate(pairs)
    )
    return Diff(
        a=a,
        b=b,
        steps=steps,
        divergence=None if at is None else steps[at],
        first_divergence=None if at is None else _first_runs_step(pairs, at),
        tokens=_tokens(b) - _tokens(a),
        seconds=_seconds(b) - _seconds(a),
        lazy_state=Lazy(lambda: list(changes(final_state(a.values), final_state(b.values)))),
    )


def final_state(values: Any) -> Any:
    """A run's values in canonical form. Steps' hashes miss what depends on ids, reducers or edits in place."""
    return counting_every_object(canonical, values)


def live_calls(run: Run) -> list[Call]:
    """The calls of a run that reached outside. A replay's store is its own, and its human's answers are given to it."""
    return [call for call in run.calls if call.source == "live" and call.kind not in ("store", "human")]


def _tree(run: Run) -> Tree:
    tree: Tree = {}
    for step in run.steps:
        tree.setdefault(step.enclosing, []).append(step)
    return tree


def _pairs(first: Tree, second: Tree, outer_a: int | None, outer_b: int | None) -> Iterator[Pair]:
    """The aligned steps, in pre-order. Steps pair up only within enclosing steps that did."""
    keys = (_conduct, _decision, _callees, lambda step: step.node)
    for a, b in align(first.get(outer_a, ()), second.get(outer_b, ()), *keys):
        yield a, b
        inner_a, inner_b = (step.index if step else -1 for step in (a, b))
        if inner_a in first or inner_b in second:
            yield from _pairs(first, second, inner_a, inner_b)


def _decision(step: Step) -> Hashable:
    """`action_hash` less the model's requests: those repeat the conversation, so one change alters all later ones."""
    decided = (c.response_hash if c.kind == "model" else c.name + c.request_hash for c in step.calls)
    # Another answer to the same question belongs beside the first, even if an equal answer follows it.
    return step.address if step.kind == "resume" else step.node, *sorted(decided)


def _conduct(step: Step) -> Hashable:
    """What a step decided and what came of it: the closest likeness by which steps are paired."""
    return _decision(step), step.output_hash


def _callees(step: Step) -> Hashable:
    """A step's node and whom it called: a looser likeness."""
    return step.node, *sorted(call.name for call in step.calls)


def _kind(a: Step | None, b: Step | None, *, is_first: bool) -> StepChange:
    """How a pair differs. A changed request is a new decision only at the divergence, since later ones inherit it."""
    if a is None or b is None:
        return "added" if a is None else "removed"
    if a.action_hash != b.action_hash and (is_first or _decision(a) != _decision(b)):
        return "decision"
    return "same" if a.output_hash == b.output_hash else "observation"


def _divergence(pairs: Sequence[Pair]) -> int:
    """The position of the first pair that differs, or of the one inside it that made it differ."""
    differing = (position for position, pair in enumerate(pairs) if _differs(*pair))
    at = next(differing, 0)
    for inner in differing:
        (a, b), (inner_a, inner_b) = pairs[at], pairs[inner]
        if a is None or b is None:
            break
        own, other, step = (a, b, inner_a) if inner_a else (b, a, inner_b)
        if step is None or step.enclosing != own.index or _differs_before(own, other, step):
            break
        at = inner
    return at


def _differs(a: Step | None, b: Step | None) -> bool:
    if a and b and a.hash == b.hash:
        return False
    # How far a step got before it was cut off is chance.
    return any(step.status != "stopped" for step in (a, b) if step)


def _differs_before(own: Step, other: Step, inner: Step) -> bool:
    """Whether a step had already asked or heard something else when a step inside it began."""
    asked = {call.request_hash for call in other.calls}
    heard = {(call.request_hash, call.response_hash) for call in other.calls}
    for call in own.calls:
        if call.time <= inner.time and call.request_hash not in asked:
            return True
        is_over = call.time + timedelta(seconds=call.duration) < inner.time
        if is_over and (call.request_hash, call.response_hash) not in heard:
            return True
    return bool(own.patch != other.patch)


def _first_runs_step(pairs: Sequence[Pair], at: int) -> Step | None:
    """The first run's step at a position of the pairs or, where it has none there, its nearest."""
    return next((a for a, _ in (*pairs[at:], *reversed(pairs[:at])) if a), None)


def _tokens(run: Run) -> int:
    return sum(call.tokens for call in run.calls)


def _seconds(run: Run) -> float:
    """Time in nodes, less the waits between turns. Of parallel steps, the longest counts."""
    longest: dict[int, float] = {}
    for step in run.steps:
        if step.enclosing is None:
            longest[step.layer] = max(longest.get(step.layer, 0.0), step.duration)
    return sum(longest.values())


def unstable_actions(runs: Iterable[Run], action_hash: str | None = None) -> list[UnstableAction]:
    """The decisions that had different outcomes, among the steps of these runs. It holds one run at a time.

    A step without calls decided nothing, so it counts only when asked for by hash.
    """
    seen: dict[str, tuple[tuple[str, ...], tuple[str, ...], list[tuple[str, int, str]]]] = {}
    for run in runs:
        for step in run.steps:
            is_wanted = step.action_hash == action_hash if action_hash else bool(step.calls)
            if is_wanted and step.status in ("completed", "failed"):
                names = tuple(call.name for call in step.calls)
                places = seen.setdefault(step.action_hash, (step.path, names, []))[2]
                places.append((run.thread_id, step.index, step.output_hash))
    return [
        UnstableAction(
            action_hash=action,
            path=path,
            calls=names,
            sightings=tuple(Sighting(thread_id=t, step=i, output_hash=output) for t, i, output in places),
        )
        for action, (path, names, places) in seen.items()
        if len({output for *_, output in places}) > 1
    ]
