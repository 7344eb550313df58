"""Making branches and snapshots, and turning a branch into the bound interventions and the fork point of a replay."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from langgraph.types import StateSnapshot

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.errors import InterventionError, UsageError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.runs import History, RunLike, last_turn
from langgraph_multiverse.interventions.binding import bind, find_call, fork_point_before, step_index
from langgraph_multiverse.interventions.bound import BoundIntervention
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.journal.state import address
from langgraph_multiverse.records.branch import Branch, Snapshot
from langgraph_multiverse.records.in_process import InProcess
from langgraph_multiverse.records.interventions import (
    CheckpointResume,
    Intervention,
    PolicyOverride,
    parse_intervention,
)
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Run, Step

Given = Intervention | Mapping[str, Any]
At = Step | Call | Snapshot | StateSnapshot | int | str | None
"""The ways in which a caller may name a fork point."""
PolicyLike = ReplayPolicy | Mapping[str, Any] | None


def as_policy(given: PolicyLike) -> ReplayPolicy:
    """A caller's `policy=` as a `ReplayPolicy`."""
    if given is None or isinstance(given, Mapping):
        return ReplayPolicy(**(given or {}))
    if not isinstance(given, ReplayPolicy):
        raise UsageError(f"policy= takes a ReplayPolicy or a mapping of its fields, not {type(given).__name__}.")
    return given


def parse_all(given: Iterable[Given | Sequence[Given]]) -> tuple[Intervention, ...]:
    """A caller's interventions, mappings and lists of them, as one tuple of `Intervention`s."""
    groups: list[Any] = [item if isinstance(item, list | tuple) else [item] for item in given]
    return tuple(parse_intervention(one) for group in groups for one in group)


def fork_point_at(base_run: BaseRun, at: At) -> ForkPoint | None:
    """The fork point that a caller's `at=` names, or None if it names none."""
    run, tree = base_run.run, base_run.tree
    if at is None:
        return None
    if isinstance(at, Step | Call):
        index = at.index if isinstance(at, Step) else at.step
        if index >= len(run.steps) or (
            at.hash != run.steps[index].hash
            if isinstance(at, Step)
            else at.id not in [c.id for c in run.steps[index].calls]
        ):
            raise InterventionError(way_out("at") + f" is a step or call of another run than {run.thread_id!r}.")
        at = at.index if isinstance(at, Step) else at.id
    if isinstance(at, Snapshot):
        at = base_run.snapshot_step(at.name)
    if isinstance(at, StateSnapshot):
        at = str(at.config["configurable"].get("checkpoint_id"))
    if isinstance(at, int):
        return ForkPoint(tree, at if at == len(run.steps) else step_index(run, at))
    if not isinstance(at, str):
        raise UsageError(
            way_out("at") + f" takes a Step, a Call, a step's index, a checkpoint id or a StateSnapshot, not {at!r}."
        )
    if at.replace(".", "", 1).isdecimal() and "." in at:
        call = find_call(run, at)
        return ForkPoint(tree, int(at.partition(".")[0]), call if call and call is not call.step.calls[0] else None)
    return ForkPoint(tree, _step_after(base_run.history, run, at) if at.count("-") == 4 else step_index(run, at))


def _step_after(history: History, run: Run, checkpoint_id: str) -> int:
    """The index of the first step that ran from a checkpoint."""
    found = history.checkpoints(run).get(checkpoint_id)
    if found is None:
        raise InterventionError(f"Checkpoint {checkpoint_id!r} is not part of run {run.thread_id!r}.")
    saved = history.saver.get_tuple(address(*found))
    superstep = saved.metadata["step"] if saved else -1
    ns = found[2]
    steps = [step for step in run.tree.steps if step.start.ns == ns]
    first = next((step for step in steps if step.is_shown and step.start.superstep > superstep), None)
    if ns:
        return int(first.index if first else steps[-1].index + 1)
    if first and saved and saved.metadata.get("source") == "input":
        return int(first.turn.index)
    turns = [turn.index for turn in run.tree.turns if turn.start.checkpoint_id == checkpoint_id]
    return int(min([*turns, first.index if first else len(run.steps)]))


def bind_all(
    base_run: BaseRun,
    interventions: Sequence[Intervention],
    at: ForkPoint | None,
    *,
    whole: bool,
    offset: int = 0,
) -> tuple[list[BoundIntervention], ForkPoint]:
    """Resolve interventions against a run. The fork point is `at`, or just before the first match."""
    bindings = [
        bind(base_run, intervention, offset + position, at, whole=whole)
        for position, intervention in enumerate(interventions)
        if kind_of(intervention).edits
    ]
    fork_points = [fork_point_before(base_run.tree, binding.first.location) for binding in bindings if binding.first]
    return bindings, at or min(
        fork_points, key=lambda fork_point: fork_point.order, default=ForkPoint(base_run.tree, 0)
    )


def fork(
    history: History,
    base: RunLike | Branch,
    interventions: Iterable[Given | Sequence[Given]] = (),
    *,
    at: At = None,
    name: str | None = None,
    policy: PolicyLike = None,
) -> Branch:
    """Store a new branch of a run, or of another branch. Nothing runs, but each intervention must match."""
    parent = base if isinstance(base, Branch) else None
    own, stated = parse_all(interventions), as_policy(policy)
    run = history.base_of(base) if isinstance(base, Branch) else history.run(base)
    resumes = _resumed(history, own, run, parent, at)
    base_run = BaseRun(
        history,
        history.run(address(resumes.thread_id, resumes.base_checkpoint_id), resumes.base_turn) if resumes else run,
    )
    base_run.require_whole()
    fork_point = ForkPoint(base_run.tree, resumes.step) if resumes else fork_point_at(base_run, at)
    if fork_point is None and parent and not own:
        fork_point = fork_point_at(base_run, parent.call or parent.step)
    _, fork_point = bind_all(base_run, own, fork_point, whole=False)
    everything = (*(parent.interventions if parent else ()), *own)
    branch = Branch(
        id=secrets.token_hex(8),
        name=name or " + ".join(intervention.kind for intervention in own) or "unpatched",
        base_run_id=parent.base_run_id if parent else run.thread_id,
        base_checkpoint_id=parent.base_checkpoint_id if parent else run.checkpoint_id,
        base_turn=parent.base_turn if parent else last_turn(run),
        checkpoint_id=_checkpoint_before(base_run, fork_point.index),
        step=fork_point.index,
        call=fork_point.call_id,
        parent_branch_id=parent.id if parent else run.branch_id,
        policy=parent.policy.overridden_by(stated) if parent else stated,
        interventions=everything,
        resumes=resumes or (parent.resumes if parent else None),
        created=datetime.now(UTC),
    )
    history.store.put_document("branch", branch.id, branch.base_run_id, branch.model_dump(mode="json"))
    if Branch.model_validate(branch.model_dump(mode="json")) != branch:
        history.in_process[branch.id] = branch
    history.store.audit("fork", branch.base_run_id, {"branch_id": branch.id, "kinds": [i.kind for i in own]})
    return branch


def _resumed(history: History, own: Sequence[Intervention], run: Run, parent: Branch | None, at: At) -> Snapshot | None:
    """The snapshot that a `checkpoint_resume` among the interventions goes on from."""
    names = [intervention.target.snapshot for intervention in own if isinstance(intervention, CheckpointResume)]
    if names and (len(names) > 1 or at is not None or parent):
        raise InterventionError(
            Advice("checkpoint_resume sets the fork point: give one, of a run, and no ", way_out("at"), ".")
        )
    return history.find_snapshot(names[0], run.thread_id) if names and names[0] else None


def _checkpoint_before(base_run: BaseRun, index: int) -> str | None:
    """The id of the last top-level checkpoint before a step."""
    history = base_run.history
    if index >= len(base_run.run.steps):
        return base_run.run.checkpoint_id
    part = history.part(base_run.run, index)
    turn = base_run.tree.turn_at(index)
    while part is not turn and part.outer:  # type: ignore[union-attr]
        part = part.outer  # type: ignore[union-attr]
    found = history.locate(base_run.run, part) if part is not turn else None
    return found[1] if found else turn.start.checkpoint_id


def snapshot(history: History, run: RunLike, at: At, name: str) -> Snapshot:
    """Store a name for a point in a run, by default its end."""
    base_run = BaseRun(history, history.run(run))
    fork_point, base = fork_point_at(base_run, at), base_run.run
    index = fork_point.index if fork_point else len(base.steps)
    snapshot = Snapshot(
        name=name,
        thread_id=base.thread_id,
        base_checkpoint_id=base.checkpoint_id,
        base_turn=last_turn(base),
        step=index,
        checkpoint_id=_checkpoint_before(base_run, index),
    )
    history.store.put_document(
        "snapshot", f"{base.thread_id}\n{name}", base.thread_id, snapshot.model_dump(mode="json")
    )
    return snapshot


def bindings_of(branch: Branch, base_run: BaseRun) -> tuple[list[BoundIntervention], ForkPoint]:
    """A branch's bound interventions with its ancestors', and the earliest of their fork points."""
    history = base_run.history
    parent = history.branch(branch.parent_branch_id) if branch.parent_branch_id else None
    if parent and parent.base_run_id == branch.base_run_id:
        earlier, parent_point = bindings_of(parent, base_run)
        offset = len(parent.interventions)
    else:
        earlier, parent_point, offset = inherited_bindings(history, base_run.run), None, 0
    at = fork_point_at(base_run, branch.call or branch.step)
    bindings, fork_point = bind_all(base_run, branch.interventions[offset:], at, whole=True, offset=offset)
    return [*earlier, *bindings], min(fork_point, parent_point or fork_point, key=lambda fork_point: fork_point.order)


def inherited_bindings(history: History, run: Run) -> list[BoundIntervention]:
    """The interventions that shaped a replay, and so must shape any replay of that replay."""
    if run.branch_id is None:
        return []
    branch = history.branch(run.branch_id)
    bindings, _ = bindings_of(branch, BaseRun(history, history.base_of(branch)))
    return [binding.for_replay(inherited=True) for binding in bindings]


def require_in_process(policy: ReplayPolicy, bindings: Sequence[BoundIntervention]) -> None:
    """Refuse to replay without the functions and models that a stored branch only names."""
    policies = [
        policy,
        *(a.intervention.policy for a in bindings if isinstance(a.intervention, PolicyOverride) and not a.inherited),
    ]
    missing = [
        f"{role} ({value.name})"
        for each in policies
        for role, value in each.objects().items()
        if isinstance(value, InProcess)
    ]
    if missing:
        raise UsageError(
            f"This branch was made with {', '.join(missing)}. Functions and models stay in the process that gave them, "
            "so give them again: " + way_out("policy_objects") + "."
        )
    for binding in bindings:
        if isinstance(value := binding.intervention.value, InProcess):
            raise UsageError(
                f"{binding.intervention.kind} was given {value.name}, which stays in the process that gave it. "
                "Fork again with that object, or name a model as 'provider:name'."
            )
