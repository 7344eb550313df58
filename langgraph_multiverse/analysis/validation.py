"""Trying a fix on other runs and on new inputs."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.analysis.options import Options, whole_number
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, only_one_decision
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget, Rollouts
from langgraph_multiverse.analysis.stats.comparison import compare
from langgraph_multiverse.analysis.stats.statistics import contrast, rate, tally
from langgraph_multiverse.analysis.verifier import VerifierLike
from langgraph_multiverse.errors import InterventionError, UsageError
from langgraph_multiverse.journal.state import address
from langgraph_multiverse.records.analysis import Tally
from langgraph_multiverse.records.interventions import InputPatch, Intervention, Target
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.records.validation import Case, CaseResult, Validation
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.sync_async import Work, blocking
from langgraph_multiverse.values.hashing import digest, link

REPEATS = 5
"""Rollouts of each case on each side. With so many, even one case can give a verdict: five of five against one."""
MAX_CASES = 10_000


def validate(
    engine: Engine,
    fix: Repair,
    verifier: VerifierLike,
    cases: Sequence[Case],
    repeats: int = REPEATS,
    step: Step | int | None = None,
    **options: Unpack[Options],
) -> Work[Validation]:
    """Roll out each case with the fix and without it, compare the two sides, and store the result."""
    _refuse_misuse(fix, cases)
    whole_number("repeats", repeats)
    shared = options.pop("reference_outputs", None)
    references = [shared if case.reference_outputs is None else case.reference_outputs for case in cases]
    # A verifier that needs a reference is refused here if any case lacks one.
    common = None if any(reference is None for reference in references) else references[0]
    rollouts = Rollouts(engine, verifier, task="validate", step=step, **{**options, "reference_outputs": common})  # type: ignore[arg-type]
    template = yield from blocking(_first_turn, engine, fix.thread_id)
    pairs = []
    for case, reference in zip(cases, references, strict=True):
        run = template if case.run is None else (yield from blocking(engine.history.run, case.run))
        run = yield from rollouts.on_todays_code(run, reference if case.run else None)
        yield from rollouts.check_usable(run, reference if case.run else None)
        pairs.append(_arms(rollouts, run, fix, case, reference))
    if not any(pairs):
        raise UsageError("The fix matches nothing in the run of any case. Was it made for another agent or prompt?")
    is_whole = True
    try:
        yield from rollouts.conduct(lambda: rollouts.draw([arm for pair in pairs for arm in pair] * repeats))
    except OutOfBudget:
        is_whole = False
    results = [
        _result(case, [tally(outcome.passed for outcome in rollouts.outcomes(arm)) for arm in pair])
        for case, pair in zip(cases, pairs, strict=True)
    ]
    return (yield from rollouts.publish("validation", _conclude(rollouts, fix, results, is_whole=is_whole)))


def _refuse_misuse(fix: Repair, cases: Sequence[Case]) -> None:
    if not isinstance(fix, Repair) or not fix.interventions:
        raise UsageError(
            "There is no fix to validate. Pass the result of "
            + way_out("repair")
            + ", with the verdict 'fixed' or 'improved'."
        )
    if fix.scope != "agent":
        raise UsageError("This fix mends one run only. For one that carries over, " + way_out("pass_agent_scope") + ".")
    if not 1 <= len(cases) <= MAX_CASES:
        raise UsageError(f"A fix is validated on 1 to {MAX_CASES:,} cases, not {len(cases):,}.")
    if not all(isinstance(case, Case) and (case.run or case.inputs is not None) for case in cases):
        raise UsageError("Each case is a Case(name=..., inputs=...) or a Case(name=..., run=...).")


def _first_turn(engine: Engine, thread_id: str) -> Run:
    """The run as it stood after its first turn, to serve as the base of the cases that are new inputs.

    A new input takes the place of a run's first. Its later turns answered something else, so they are left out.
    """
    run = engine.history.run(thread_id)
    later = next((turn for turn in run.tree.turns[1:] if turn.start.kind == "input"), None)
    if later is None:
        return run
    return engine.history.run(address(thread_id, later.start.checkpoint_id), later.previous.starts[-1].turn.hex())


def _arms(rollouts: Rollouts, run: Run, fix: Repair, case: Case, reference: object) -> list[Arm]:
    """A case's arm with the fix, and its arm without. Neither if the fix matches nothing in the run."""
    fed = [] if case.run else [InputPatch(target=Target(turn=0), value=case.inputs)]
    # The recorded user wanted something else than a new input asks for.
    policy = None if case.run else ReplayPolicy(user="recorded")

    def arm(interventions: Sequence[Intervention]) -> Arm:
        whole = rollouts.arm(run, interventions, at=0, policy=policy)
        if rollouts.step is None:
            return whole
        # A new input has no record to keep, so its rollouts run from the start up to the step.
        return (
            rollouts.ending_at(whole, rollouts.step)
            if fed
            else rollouts.decision_arm(run, interventions, rollouts.step)
        )

    try:
        control = arm(fed)
    except InterventionError as error:
        raise UsageError(f"The graph cannot take the input of case {case.name!r}: " + error.advice) from None
    try:
        patched = arm([*fed, *fix.interventions])
    except InterventionError:
        return []
    return [
        dataclasses.replace(
            side, key=link(side.key, case.name, digest([case.inputs, reference])), reference_outputs=reference
        )
        for side in (patched, control)
    ]


def _majority(counts: Tally) -> bool | None:
    """True if most rollouts passed, False if at least half failed, and else None."""
    return True if 2 * counts.passes > counts.total else False if 2 * counts.fails >= counts.total > 0 else None


def _result(case: Case, tallies: list[Tally]) -> CaseResult:
    if not tallies:
        return CaseResult(name=case.name, patched=Tally(), control=Tally(), change="unmatched")
    patched, control = tallies
    changes: dict[Any, Any] = {(True, False): "mended", (False, True): "broken"}
    outcomes = _majority(patched), _majority(control)
    change: Any = "undecided" if None in outcomes else changes.get(outcomes, "same")
    return CaseResult(name=case.name, patched=patched, control=control, change=change)


def _conclude(rollouts: Rollouts, fix: Repair, results: list[CaseResult], *, is_whole: bool) -> Validation:
    patched = sum((result.patched for result in results), Tally())
    control = sum((result.control for result in results), Tally())
    changes = [result.change for result in results]
    unmatched = changes.count("unmatched")
    return Validation(
        thread_id=fix.thread_id,
        verdict=compare(patched, control) if is_whole else "inconclusive",
        summary=(
            f"On {len(results)} cases, {patched.passes} of {patched.total} rollouts passed with the fix and "
            f"{control.passes} of {control.total} without. It mended {changes.count('mended')} cases "
            f"and broke {changes.count('broken')}."
            + (f" It matches nothing in {unmatched}, which were left out." if unmatched else "")
            + only_one_decision(rollouts.step)
        ),
        rate=rate(patched),
        control_rate=rate(control),
        effect=contrast(patched, control),
        cases=tuple(results),
        **rollouts.findings(),
    )
