"""An experiment's spec, checked against the store. Nothing is run or stored here."""

import os
import pkgutil
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from langgraph_multiverse.advice import advice_of, way_out
from langgraph_multiverse.analysis.rollouts.rebasing import require_same_numbers
from langgraph_multiverse.analysis.verifier import VerifierLike
from langgraph_multiverse.errors import InterventionError, MultiverseError, UsageError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.branches import bind_all, bindings_of, fork_point_at
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.interventions.binding import fork_point_before
from langgraph_multiverse.interventions.fork_point import ForkPoint
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.experiment import BaseRunSpec, ExperimentSpec, Hypothesis
from langgraph_multiverse.records.interventions import CheckpointResume, Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Run
from langgraph_multiverse.records.spec_file import SpecFile, read_spec

_REFERENCE = re.compile(r".+\.py:\w+")
"""A function in a file, whose path may hold a space. Any other text with one is a sentence for a judge."""

SpecLike = ExperimentSpec | Mapping[str, Any] | str | os.PathLike[str]


class PlannedHypothesis(NamedTuple):
    """One hypothesis on one base run."""

    name: str
    run: Run
    reference_outputs: Any
    parent: Branch | None
    own: tuple[Intervention, ...]
    """Its interventions, without those that it inherits from `parent`."""
    at: int | Call
    """The step or call from which it and its control are resampled."""
    policy: ReplayPolicy


def read_experiment(given: SpecLike) -> tuple[ExperimentSpec, SpecFile]:
    """The parsed spec, and its source, through which an error can point to a place in it."""
    if isinstance(given, ExperimentSpec):
        return given, SpecFile(None)
    if not isinstance(given, Mapping | str | os.PathLike):
        raise UsageError(f"An experiment is a file's path, a mapping or an ExperimentSpec, not {type(given).__name__}.")
    file = SpecFile(dict(given)) if isinstance(given, Mapping) else read_spec(given)
    if not (isinstance(file.data, dict) and all(isinstance(key, str) for key in file.data)):
        raise file.error("expected a mapping with keys such as base_run_id, hypotheses and verifier.")
    return file.parse(ExperimentSpec), file


def find_verifier(spec: ExperimentSpec, file: SpecFile) -> VerifierLike:
    """The verifier that a spec names: a sentence, or a function from beside the spec or the working folder."""
    found = spec.verifier
    if isinstance(found, str) and len(found.split()) > 1 and not _REFERENCE.fullmatch(found.strip()):
        return found
    if isinstance(found, str):
        folders = [str(Path(file.name).resolve().parent)] * bool(file.root) + [os.getcwd()]
        sys.path[:0] = folders
        try:
            found = pkgutil.resolve_name(found.strip().replace(".py:", ":").removeprefix("./").replace("/", "."))
        except Exception as error:
            raise file.error(f"cannot import {found!r} ({type(error).__name__}: {error}).", "verifier") from error
        finally:
            for folder in folders:
                sys.path.remove(folder)
    if not callable(found):
        raise file.error(
            "name a function of the final state as module:function, or pass " + way_out("verifier") + ".", "verifier"
        )
    return found  # type: ignore[no-any-return]


def plan_hypotheses(
    history: History,
    spec: ExperimentSpec,
    file: SpecFile,
    policy: ReplayPolicy | None,
    rebased: Mapping[Run, Run] | None = None,
) -> list[PlannedHypothesis]:
    """Each hypothesis on each base run, with its fork point and its policy.

    `policy` is the call's, which overrides the spec's. `rebased` has the runs that take the place of its own.
    """
    found: list[PlannedHypothesis] = []
    for number, base in enumerate(spec.base_runs or [spec]):
        place = ("base_runs", number) if spec.base_runs else ()
        base_run, parent, default = _base(history, base, file, place)
        if (current := (rebased or {}).get(base_run.run, base_run.run)) != base_run.run:
            if default or any(map(_names_a_step, spec.hypotheses)):
                require_same_numbers(base_run.run, current, "the spec's step and call numbers")
            base_run = BaseRun(history, current)
            default = default and ForkPoint(base_run.tree, default.index)
            with _at(file, *place, "parent_branch_id"):
                if parent:
                    raise UsageError(f"today's code does not replay its run. Fork the rebase, {current.thread_id!r}.")
        for position, (name, hypothesis) in enumerate(zip(names(spec), spec.hypotheses, strict=True)):
            own, at = _aimed(history, base_run, parent, default, hypothesis, file, position)
            stated = parent.policy if parent else ReplayPolicy()
            for override in (spec.replay_policy, hypothesis.replay_policy, policy, ReplayPolicy(models="resample")):
                stated = stated.overridden_by(override)
            found.append(PlannedHypothesis(name, base_run.run, base.reference_outputs, parent, own, at, stated))
    return found


def names(spec: ExperimentSpec) -> list[str]:
    """What each hypothesis is called: its own name, or else the kinds of its interventions, numbered if need be."""
    plain = [each.name or " + ".join(one.kind for one in each.interventions) for each in spec.hypotheses]
    return [
        name if each.name or plain.count(name) == 1 else f"{name} #{position + 1}"
        for position, (name, each) in enumerate(zip(plain, spec.hypotheses, strict=True))
    ]


@contextmanager
def _at(file: SpecFile, *place: str | int) -> Iterator[None]:
    """Give any of our errors its place in the spec. It keeps its class."""
    try:
        yield
    except MultiverseError as error:
        raise type(error)(file.error(advice_of(error), *place).advice) from None


def _names_a_step(hypothesis: Hypothesis) -> bool:
    places = [place for each in hypothesis.interventions for place in (each.target.step, each.target.call)]
    return any(place is not None for place in (hypothesis.at, *places))


def _base(
    history: History, base: BaseRunSpec, file: SpecFile, place: Sequence[str | int]
) -> tuple[BaseRun, Branch | None, ForkPoint | None]:
    """One base run of the spec, with its parent branch and its default fork point if it names them."""
    with _at(file, *place, "base_run_id"):
        run = history.run(base.given_run or base.base_run_id) if base.base_run_id else None
    with _at(file, *place, "parent_branch_id"):
        parent = history.branch(base.parent_branch_id, base.base_run_id) if base.parent_branch_id else None
        if parent and run and parent.base_run_id != run.thread_id:
            raise UsageError(f"this is a branch of run {parent.base_run_id!r}, not of {run.thread_id!r}.")
        run = history.base_of(parent) if parent else run
    assert run is not None
    with _at(file, *place, "expected_base_hash"):
        if not run.root_hash.startswith((base.expected_base_hash or "").strip().lower()):
            raise InterventionError(
                f"run {run.thread_id!r} has changed: its root hash is now {run.root_hash}. "
                "See that the hypotheses still fit it, then put that hash here."
            )
    base_run = BaseRun(history, run)
    base_run.require_whole()
    with _at(file, *place, "checkpoint_id"):
        return base_run, parent, fork_point_at(base_run, base.checkpoint_id)


def _aimed(
    history: History,
    base_run: BaseRun,
    parent: Branch | None,
    fork_point: ForkPoint | None,
    hypothesis: Hypothesis,
    file: SpecFile,
    position: int,
) -> tuple[tuple[Intervention, ...], int | Call]:
    """The hypothesis's interventions, and the point from which it and its control are both resampled."""
    is_listed = not isinstance(file.data, dict) or "hypotheses" in map(str.lower, file.data)
    place = ("hypotheses", position) if is_listed else ()
    with _at(file, *place, "at"):
        fork_point = fork_point_at(base_run, hypothesis.at) or fork_point
    own = tuple(each for each in hypothesis.interventions if not isinstance(each, CheckpointResume))
    firsts = []
    for number, each in sorted(enumerate(hypothesis.interventions), key=lambda pair: pair[1] in own):
        with _at(file, *place, "interventions", number):
            if isinstance(each, CheckpointResume):
                fork_point = _resumed(history, base_run, each, has_company=bool(own))
            else:
                firsts.append(bind_all(base_run, [each], fork_point, whole=False)[1])
    fork_point = min(firsts, key=lambda first: first.order)
    if parent:
        with _at(file, *place):
            fork_point = _shared(
                base_run,
                history,
                [(parent.interventions, bindings_of(parent, base_run)[1]), (own, fork_point)],
            )
    return own, base_run.run.steps[fork_point.index].calls[
        fork_point.call.step.calls.index(fork_point.call)
    ] if fork_point.call else fork_point.index


def _resumed(history: History, base_run: BaseRun, resume: CheckpointResume, *, has_company: bool) -> ForkPoint:
    """The fork point that a `CheckpointResume` names. `has_company` says whether the hypothesis has more than that."""
    snapshot = history.find_snapshot(str(resume.target.snapshot), base_run.run.thread_id)
    if snapshot.thread_id != base_run.run.thread_id:
        raise InterventionError(
            f"the control starts at this snapshot too, so make {snapshot.thread_id!r} the base run."
        )
    if not has_company:
        raise InterventionError("the control starts at this snapshot too, so add an intervention to tell them apart.")
    return ForkPoint(base_run.tree, snapshot.step)


def _shared(
    base_run: BaseRun, history: History, parts: Sequence[tuple[Sequence[Intervention], ForkPoint]]
) -> ForkPoint:
    """The earliest of the fork points, provided that no intervention would then fire before its own."""
    earliest = min((fork_point for _, fork_point in parts), key=lambda fork_point: fork_point.order)
    for interventions, fork_point in parts:
        for binding in (
            bind_all(base_run, interventions, earliest, whole=False)[0] if fork_point is not earliest else ()
        ):
            if binding.first and fork_point_before(base_run.tree, binding.first.location).order < fork_point.order:
                raise InterventionError(
                    f"with the parent branch, rollouts start at step {earliest.index}, "
                    f"where {binding.intervention} would "
                    f"fire before step {fork_point.index}. Narrow its target with `step` or `occurrence`."
                )
    return earliest
