"""Which stored runs a comparison holds, and in which of its columns."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple
from uuid import UUID

from langgraph.types import StateSnapshot
from pydantic import BaseModel

from langgraph_multiverse import Branch, Experiment, NotFoundError, Reader, Repair, Run, RunSummary, UsageError

RunRef = Run | RunSummary | str | UUID | Mapping[str, Any] | StateSnapshot
"""What `Reader.run` takes."""
Compared = RunRef | Branch | Repair | Experiment | Iterable[object]
"""What stands for stored runs in a comparison: one of these, or a list or mapping of them."""

BASE = "base"


class Entrant(NamedTuple):
    """A run in a comparison, and the base run in whose row it stands."""

    run: Run
    base: Run


class Column(NamedTuple):
    """The runs that become one experiment in LangSmith."""

    label: str
    entrants: list[Entrant]
    facts: dict[str, Any]


def line_up(mv: Reader, base: Compared, others: Compared | None) -> list[Column]:
    """The columns of a comparison: the base runs, then one for each branch name."""
    if isinstance(base, Repair):
        base, others = _forked_by(base), [base, others or ()]
    elif isinstance(base, Experiment):
        base, others = base.thread_ids, [base, others or ()]
    bases = {run.thread_id: run for run in map(mv.run, _each(base))}
    if not bases:
        raise UsageError("There is no base run to publish. Give a run, a thread id or a list of them.")
    if others is None:
        others = [found[-1] for run in bases.values() for fork in mv.branches(run) if (found := mv.replays(fork))]
    columns = {BASE: Column(BASE, [Entrant(run, run) for run in bases.values()], {})}
    seen = set(bases.values())
    branches_of: dict[tuple[str, str], list[str | None]] = defaultdict(list)
    for label, run, facts in _runs(mv, others):
        if run in seen:
            continue
        seen.add(run)
        entrant = Entrant(run, _base_of(mv, run, bases))
        branch = mv.branch(run.branch_id) if run.branch_id else None
        name = label or (branch.name if branch else "replay" if run.base_thread_id else run.thread_id)
        namesakes = branches_of[name, entrant.base.thread_id]
        namesakes.append(None if label else run.branch_id)
        if name == BASE or namesakes[0] != namesakes[-1]:
            name = f"{name} {run.branch_id or run.thread_id}"
        kinds = {"interventions": [each.kind for each in branch.interventions]} if branch else {}
        columns.setdefault(name, Column(name, [], kinds | facts)).entrants.append(entrant)
    if len(columns) == 1:
        raise UsageError(
            f"There is nothing to compare with {next(iter(bases))!r}. Fork it and replay the branch first: "
            "publishing runs nothing."
        )
    return list(columns.values())


def lineage(mv: Reader, run: Run) -> Iterator[Run]:
    """The run, the one that it replays, and so on back to a real one."""
    yield run
    while run.base_thread_id:
        yield (run := mv.run(run.base_thread_id))


def passing_run(mv: Reader, fix: Repair) -> Run:
    """The rollout that a repair kept, which passed with its fix."""
    if fix.passing_thread_id is None:
        raise UsageError(f"This repair has no run that passed: its verdict is {fix.verdict!r}. " + fix.summary)
    return mv.run(fix.passing_thread_id)


def _forked_by(fix: Repair) -> dict[str, Any]:
    return {"thread_id": fix.thread_id, "checkpoint_id": fix.branch and fix.branch.base_checkpoint_id}


def _each(given: object) -> Iterator[Any]:
    """The items of nested lists. Records and configs are iterable too, but stand for one thing."""
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping | BaseModel | StateSnapshot):
        yield from chain.from_iterable(map(_each, given))
    else:
        yield given


def _runs(mv: Reader, others: object, label: str | None = None) -> Iterator[tuple[str | None, Run, dict[str, Any]]]:
    for other in _each(others):
        if isinstance(other, Mapping) and not other.keys() & {"configurable", "thread_id"}:
            for name, named in other.items():
                yield from _runs(mv, named, str(name))
        elif isinstance(other, Repair):
            # One passing run says little, so the rates that were measured go with it.
            rates = {"pass_rate": other.rate, "control_pass_rate": other.control_rate}
            yield label, passing_run(mv, other), {name: rate.value for name, rate in rates.items() if rate}
        elif isinstance(other, Experiment):
            yield from _kept_rollouts(mv, other)
        else:
            yield label, _stored(mv, other), {}


def _kept_rollouts(mv: Reader, result: Experiment) -> Iterator[tuple[str, Run, dict[str, Any]]]:
    """An experiment keeps one rollout for each side and base run. Hypotheses that fork alike share a control."""
    controls = {tuple(run.control.replay_thread_id for run in each.runs) for each in result.hypotheses}
    for each in result.hypotheses:
        control = "control" if len(controls) == 1 else f"control of {each.name}"
        for label, name in ((control, "control"), (each.name, "patched")):
            side = getattr(each, name)
            facts = {"pass_rate": side.rate.value, "rollouts": side.tally.model_dump()}
            kept = (getattr(run, name).replay_thread_id for run in each.runs)
            yield from ((label, mv.run(thread_id), facts) for thread_id in kept if thread_id)


def _stored(mv: Reader, given: RunRef | Branch) -> Run:
    if not isinstance(given, Branch):
        try:
            return mv.run(given)
        except NotFoundError as no_thread:
            try:
                given = mv.branch(str(given))
            except NotFoundError:
                raise no_thread from None
    if not (replays := mv.replays(given)):
        raise UsageError(f"Branch {given.name!r} has no replay, and publishing runs nothing. Replay it first.")
    return replays[-1]


def _base_of(mv: Reader, run: Run, bases: dict[str, Run]) -> Run:
    if len(bases) == 1:
        return next(iter(bases.values()))
    for ancestor in lineage(mv, run):
        if ancestor.base_thread_id in bases:
            return bases[ancestor.base_thread_id]
    raise UsageError(f"Run {run.thread_id!r} is not a replay of any of the base runs, so it has no row among them.")
