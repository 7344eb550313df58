"""Making branches, and turning one into the aims and the fork point of a replay."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from langgraph.types import StateSnapshot

from langgraph_multiverse.errors import InterventionError, UsageError
from langgraph_multiverse.history.base_run import Source
from langgraph_multiverse.history.runs import History, RunLike, last_turn
from langgraph_multiverse.interventions.binding import cut_before, find_call, step_index, take_aim
from langgraph_multiverse.interventions.bound import Aim
from langgraph_multiverse.interventions.fork_point import Cut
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
PolicyLike = ReplayPolicy | Mapping[str, Any] | None


def as_policy(given: PolicyLike) -> ReplayPolicy:
    if given is None or isinstance(given, Mapping):
        return ReplayPolicy(**(given or {}))
    if not isinstance(given, ReplayPolicy):
        raise UsageError(f"policy= takes a ReplayPolicy or a mapping of its fields, not {type(given).__name__}.")
    return given


def parse_all(given: Iterable[Given | Sequence[Given]]) -> tuple[Intervention, ...]:
    groups: list[Any] = [item if isinstance(item, list | tuple) else [item] for item in given]
    return tuple(parse_intervention(one) for group in groups for one in group)


class Forks(History):
    schema: Any = None

    def source(self, run: Run) -> Source:
        return Source(self, run, self.schema)

    def cut_at(self, source: Source, at: At) -> Cut | None:
        run, tape = source.run, source.tape
        if at is None:
            return None
        if isinstance(at, Step | Call):
            index = at.index if isinstance(at, Step) else at.step
            if index >= len(run.steps) or (
                at.hash != run.steps[index].hash
                if isinstance(at, Step)
                else at.id not in [c.id for c in run.steps[index].calls]
            ):
                raise InterventionError(f"at= is a step or call of another run than {run.thread_id!r}.")
            at = at.index if isinstance(at, Step) else at.id
        if isinstance(at, Snapshot):
            at = source.snapshot_step(at.name)
        if isinstance(at, StateSnapshot):
            at = str(at.config["configurable"].get("checkpoint_id"))
        if isinstance(at, int):
            return Cut(tape, at if at == len(run.steps) else step_index(run, at))
        if not isinstance(at, str):
            raise UsageError(
                f"at= takes a Step, a Call, a step's index, a checkpoint id or a StateSnapshot, not {at!r}."
            )
        if at.replace(".", "", 1).isdecimal() and "." in at:
            call = find_call(run, at)
            return Cut(tape, int(at.partition(".")[0]), call if call and call is not call.step.calls[0] else None)
        return Cut(tape, self._step_after(run, at) if at.count("-") == 4 else step_index(run, at))

    def _step_after(self, run: Run, checkpoint_id: str) -> int:
        found = self.checkpoints(run).get(checkpoint_id)
        if found is None:
            raise InterventionError(f"Checkpoint {checkpoint_id!r} is not part of run {run.thread_id!r}.")
        saved = self.saver.get_tuple(address(*found))
        superstep = saved.metadata["step"] if saved else -1
        ns = found[2]
        steps = [step for step in run.tape.steps if step.start.ns == ns]
        first = next((step for step in steps if step.is_shown and step.start.superstep > superstep), None)
        if ns:
            return int(first.index if first else steps[-1].index + 1)
        if first and saved and saved.metadata.get("source") == "input":
            return int(first.feed.index)
        feeds = [feed.index for feed in run.tape.feeds if feed.start.checkpoint_id == checkpoint_id]
        return int(min([*feeds, first.index if first else len(run.steps)]))

    def aim(
        self,
        source: Source,
        interventions: Sequence[Intervention],
        at: Cut | None,
        *,
        whole: bool,
        offset: int = 0,
    ) -> tuple[list[Aim], Cut]:
        """Resolve interventions against a run. The fork point is `at`, or just before the first match."""
        aims = [
            take_aim(source, intervention, offset + position, at, whole=whole)
            for position, intervention in enumerate(interventions)
            if not isinstance(intervention, CheckpointResume)
        ]
        cuts = [cut_before(source.tape, aim.first.place) for aim in aims if aim.first]
        return aims, at or min(cuts, key=lambda cut: cut.order, default=Cut(source.tape, 0))

    def fork(
        self,
        base: RunLike | Branch,
        interventions: Iterable[Given | Sequence[Given]] = (),
        *,
        at: At = None,
        name: str | None = None,
        policy: PolicyLike = None,
    ) -> Branch:
        parent = base if isinstance(base, Branch) else None
        own, stated = parse_all(interventions), as_policy(policy)
        run = self.base_of(base) if isinstance(base, Branch) else self.run(base)
        resumes = self._resumed(own, run, parent, at)
        source = self.source(
            self.run(address(resumes.thread_id, resumes.base_checkpoint_id), resumes.base_turn) if resumes else run
        )
        source.require_whole()
        cut = Cut(source.tape, resumes.step) if resumes else self.cut_at(source, at)
        if cut is None and parent and not own:
            cut = self.cut_at(source, parent.call or parent.step)
        _, cut = self.aim(source, own, cut, whole=False)
        everything = (*(parent.interventions if parent else ()), *own)
        branch = Branch(
            id=secrets.token_hex(8),
            name=name or " + ".join(intervention.kind for intervention in own) or "unpatched",
            base_run_id=parent.base_run_id if parent else run.thread_id,
            base_checkpoint_id=parent.base_checkpoint_id if parent else run.checkpoint_id,
            base_turn=parent.base_turn if parent else last_turn(run),
            checkpoint_id=self._checkpoint_before(source, cut.index),
            step=cut.index,
            call=cut.call_id,
            parent_branch_id=parent.id if parent else run.branch_id,
            policy=parent.policy.overridden_by(stated) if parent else stated,
            interventions=everything,
            resumes=resumes or (parent.resumes if parent else None),
            created=datetime.now(UTC),
        )
        self.store.put_document("branch", branch.id, branch.base_run_id, branch.model_dump(mode="json"))
        if Branch.model_validate(branch.model_dump(mode="json")) != branch:
            self.in_process[branch.id] = branch
        self.store.audit("fork", branch.base_run_id, {"branch_id": branch.id, "kinds": [i.kind for i in own]})
        return branch

    def _resumed(self, own: Sequence[Intervention], run: Run, parent: Branch | None, at: At) -> Snapshot | None:
        names = [intervention.target.snapshot for intervention in own if isinstance(intervention, CheckpointResume)]
        if names and (len(names) > 1 or at is not None or parent):
            raise InterventionError("checkpoint_resume sets the fork point: give one, of a run, and no at=.")
        return self.find_snapshot(names[0], run.thread_id) if names and names[0] else None

    def _checkpoint_before(self, source: Source, index: int) -> str | None:
        if index >= len(source.run.steps):
            return source.run.checkpoint_id
        part = self.part(source.run, index)
        feed = source.tape.feed_at(index)
        while part is not feed and part.outer:  # type: ignore[union-attr]
            part = part.outer  # type: ignore[union-attr]
        found = self.locate(source.run, part) if part is not feed else None
        return found[1] if found else feed.start.checkpoint_id

    def snapshot(self, run: RunLike, at: At, name: str) -> Snapshot:
        source = self.source(self.run(run))
        cut, base = self.cut_at(source, at), source.run
        index = cut.index if cut else len(base.steps)
        snapshot = Snapshot(
            name=name,
            thread_id=base.thread_id,
            base_checkpoint_id=base.checkpoint_id,
            base_turn=last_turn(base),
            step=index,
            checkpoint_id=self._checkpoint_before(source, index),
        )
        self.store.put_document(
            "snapshot", f"{base.thread_id}\n{name}", base.thread_id, snapshot.model_dump(mode="json")
        )
        return snapshot

    def aims_of(self, branch: Branch, source: Source) -> tuple[list[Aim], Cut]:
        """A branch's aims with its ancestors', and the earliest of their fork points."""
        parent = self.branch(branch.parent_branch_id) if branch.parent_branch_id else None
        if parent and parent.base_run_id == branch.base_run_id:
            earlier, parent_cut = self.aims_of(parent, source)
            offset = len(parent.interventions)
        else:
            earlier, parent_cut, offset = self.inherited_aims(source.run), None, 0
        at = self.cut_at(source, branch.call or branch.step)
        aims, cut = self.aim(source, branch.interventions[offset:], at, whole=True, offset=offset)
        return [*earlier, *aims], min(cut, parent_cut or cut, key=lambda cut: cut.order)

    def inherited_aims(self, run: Run) -> list[Aim]:
        """The interventions that shaped a replay, and so must shape any replay of that replay."""
        if run.branch_id is None:
            return []
        branch = self.branch(run.branch_id)
        aims, _ = self.aims_of(branch, self.source(self.base_of(branch)))
        return [aim.for_replay(inherited=True) for aim in aims]


def require_in_process(policy: ReplayPolicy, aims: Sequence[Aim]) -> None:
    """Refuse to replay without the functions and models that a stored branch only names."""
    policies = [
        policy,
        *(a.intervention.policy for a in aims if isinstance(a.intervention, PolicyOverride) and not a.inherited),
    ]
    missing = [
        f"{role} ({value.name})"
        for each in policies
        for role, value in (
            *((f"the stub for {k}", v) for k, v in each.stubs.items()),
            ("simulator", each.simulator),
            ("human", each.human),
        )
        if isinstance(value, InProcess)
    ]
    if missing:
        raise UsageError(
            f"This branch was made with {', '.join(missing)}. Functions and models stay in the process that gave them, "
            "so give them again: mv.replay(branch, policy=ReplayPolicy(...))."
        )
    for aim in aims:
        if isinstance(value := aim.intervention.value, InProcess):
            raise UsageError(
                f"{aim.intervention.kind} was given {value.name}, which stays in the process that gave it. "
                "Fork again with that object, or name a model as 'provider:name'."
            )
