"""An experiment's spec, checked against the store. Nothing is run or stored here."""

import os
import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from langgraph_multiverse.errors import InterventionError, MultiverseError, UsageError
from langgraph_multiverse.history.base_run import Source
from langgraph_multiverse.history.branches import Forks
from langgraph_multiverse.interventions.binding import cut_before
from langgraph_multiverse.interventions.fork_point import Cut
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.experiment import BaseRun, ExperimentSpec, Hypothesis
from langgraph_multiverse.records.interventions import CheckpointResume, Intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Run
from langgraph_multiverse.records.spec_file import SpecFile, read_spec

SpecLike = ExperimentSpec | Mapping[str, Any] | str | os.PathLike[str]


class Case(NamedTuple):
    """One hypothesis on one base run."""

    name: str
    run: Run
    reference_outputs: Any
    parent: Branch | None
    own: tuple[Intervention, ...]
    at: int | Call
    policy: ReplayPolicy


def read_experiment(given: SpecLike) -> tuple[ExperimentSpec, SpecFile]:
    if isinstance(given, ExperimentSpec):
        return given, SpecFile(None)
    if not isinstance(given, Mapping | str | os.PathLike):
        raise UsageError(f"An experiment is a file's path, a mapping or an ExperimentSpec, not {type(given).__name__}.")
    file = SpecFile(dict(given)) if isinstance(given, Mapping) else read_spec(given)
    if not (isinstance(file.data, dict) and all(isinstance(key, str) for key in file.data)):
        raise file.error("expected a mapping with keys such as base_run_id, hypotheses and verifier.")
    return file.parse(ExperimentSpec), file


def find_verifier(spec: ExperimentSpec, file: SpecFile) -> Callable[..., Any]:
    found = spec.verifier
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
        raise file.error("name a function of the final state as module:function, or pass verifier=.", "verifier")
    return found  # type: ignore[no-any-return]


def cases(forks: Forks, spec: ExperimentSpec, file: SpecFile, policy: ReplayPolicy | None) -> list[Case]:
    """`policy` is the call's, which overrides the spec's."""
    found: list[Case] = []
    for number, base in enumerate(spec.base_runs or [spec]):
        place = ("base_runs", number) if spec.base_runs else ()
        source, parent, default = _base(forks, base, file, place)
        for position, (name, hypothesis) in enumerate(zip(names(spec), spec.hypotheses, strict=True)):
            own, at = _aimed(forks, source, parent, default, hypothesis, file, position)
            stated = parent.policy if parent else ReplayPolicy()
            for override in (spec.replay_policy, hypothesis.replay_policy, policy, ReplayPolicy(models="resample")):
                stated = stated.overridden_by(override)
            found.append(Case(name, source.run, base.reference_outputs, parent, own, at, stated))
    return found


def names(spec: ExperimentSpec) -> list[str]:
    plain = [each.name or " + ".join(one.kind for one in each.interventions) for each in spec.hypotheses]
    return [
        name if each.name or plain.count(name) == 1 else f"{name} #{position + 1}"
        for position, (name, each) in enumerate(zip(plain, spec.hypotheses, strict=True))
    ]


@contextmanager
def _at(file: SpecFile, *place: str | int) -> Iterator[None]:
    """The error keeps its class, and gains its place in the spec."""
    try:
        yield
    except MultiverseError as error:
        raise type(error)(str(file.error(str(error), *place))) from None


def _base(
    forks: Forks, base: BaseRun, file: SpecFile, place: Sequence[str | int]
) -> tuple[Source, Branch | None, Cut | None]:
    with _at(file, *place, "base_run_id"):
        run = forks.run(base.given_run or base.base_run_id) if base.base_run_id else None
    with _at(file, *place, "parent_branch_id"):
        parent = forks.branch(base.parent_branch_id, base.base_run_id) if base.parent_branch_id else None
        if parent and run and parent.base_run_id != run.thread_id:
            raise UsageError(f"this is a branch of run {parent.base_run_id!r}, not of {run.thread_id!r}.")
        run = forks.base_of(parent) if parent else run
    assert run is not None
    with _at(file, *place, "expected_base_hash"):
        if not run.root_hash.startswith((base.expected_base_hash or "").strip().lower()):
            raise InterventionError(
                f"run {run.thread_id!r} has changed: its root hash is now {run.root_hash}. "
                "See that the hypotheses still fit it, then put that hash here."
            )
    source = forks.source(run)
    source.require_whole()
    with _at(file, *place, "checkpoint_id"):
        return source, parent, forks.cut_at(source, base.checkpoint_id)


def _aimed(
    forks: Forks,
    source: Source,
    parent: Branch | None,
    cut: Cut | None,
    hypothesis: Hypothesis,
    file: SpecFile,
    position: int,
) -> tuple[tuple[Intervention, ...], int | Call]:
    """The hypothesis's interventions, and the point from which it and its control are both resampled."""
    is_listed = not isinstance(file.data, dict) or "hypotheses" in map(str.lower, file.data)
    place = ("hypotheses", position) if is_listed else ()
    with _at(file, *place, "at"):
        cut = forks.cut_at(source, hypothesis.at) or cut
    own = tuple(each for each in hypothesis.interventions if not isinstance(each, CheckpointResume))
    firsts = []
    for number, each in sorted(enumerate(hypothesis.interventions), key=lambda pair: pair[1] in own):
        with _at(file, *place, "interventions", number):
            if isinstance(each, CheckpointResume):
                cut = _resumed(forks, source, each, has_company=bool(own))
            else:
                firsts.append(forks.aim(source, [each], cut, whole=False)[1])
    cut = min(firsts, key=lambda first: first.order)
    if parent:
        with _at(file, *place):
            cut = _shared(source, forks, [(parent.interventions, forks.aims_of(parent, source)[1]), (own, cut)])
    return own, source.run.steps[cut.index].calls[cut.call.step.calls.index(cut.call)] if cut.call else cut.index


def _resumed(forks: Forks, source: Source, resume: CheckpointResume, *, has_company: bool) -> Cut:
    snapshot = forks.find_snapshot(str(resume.target.snapshot), source.run.thread_id)
    if snapshot.thread_id != source.run.thread_id:
        raise InterventionError(
            f"the control starts at this snapshot too, so make {snapshot.thread_id!r} the base run."
        )
    if not has_company:
        raise InterventionError("the control starts at this snapshot too, so add an intervention to tell them apart.")
    return Cut(source.tape, snapshot.step)


def _shared(source: Source, forks: Forks, parts: Sequence[tuple[Sequence[Intervention], Cut]]) -> Cut:
    """The earliest of the fork points, provided that no intervention would then fire before its own."""
    earliest = min((cut for _, cut in parts), key=lambda cut: cut.order)
    for interventions, cut in parts:
        for aim in forks.aim(source, interventions, earliest, whole=False)[0] if cut is not earliest else ():
            if aim.first and cut_before(source.tape, aim.first.place).order < cut.order:
                raise InterventionError(
                    f"with the parent branch, rollouts start at step {earliest.index}, where {aim.intervention} would "
                    f"fire before step {cut.index}. Narrow its target with `step` or `occurrence`."
                )
    return earliest
