"""Running an experiment: each hypothesis beside a control that is resampled from the same point."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from langgraph_multiverse.analysis.experiment_plan import (
    PlannedHypothesis,
    SpecLike,
    find_verifier,
    names,
    plan_hypotheses,
    read_experiment,
)
from langgraph_multiverse.analysis.options import Options, checked
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, Outcome, only_one_decision
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget, Rollouts
from langgraph_multiverse.analysis.stats import statistics
from langgraph_multiverse.analysis.stats.comparison import compare
from langgraph_multiverse.analysis.verifier import VerifierLike
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.branches import fork
from langgraph_multiverse.records.advised import with_advice
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.experiment import (
    Experiment,
    ExperimentSpec,
    HypothesisResult,
    RunResult,
    Side,
    StoredSide,
)
from langgraph_multiverse.records.interventions import Intervention
from langgraph_multiverse.records.run import Call, Cost, Run, Step
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.sync_async import Work, blocking

_SPEC_OPTIONS = ("reference_outputs", "threshold", "budget", "concurrency", "seed")
"""The options that a spec may state. A keyword of the call overrides each."""
_BUDGET_MARGIN = 3
"""A rollout may make more calls than the run did. Without a budget, it may on average make this many times more."""


@dataclass
class _BranchArm:
    """An arm, the branch that stands for it, and a rollout in memory for each way that they have ended."""

    arm: Arm
    branch: Branch
    samples: dict[bool | None, Run] = field(default_factory=dict)
    kept: str | None = None


def experiment(
    engine: Engine,
    given: SpecLike,
    verifier: VerifierLike | None,
    step: Step | int | None = None,
    **options: Unpack[Options],
) -> Work[Experiment]:
    """Roll out each hypothesis of a spec and its control, compare them, and store the result with each base run."""
    spec, file = yield from blocking(read_experiment, given)
    planned = yield from blocking(plan_hypotheses, engine.history, spec, file, checked(options).policy)
    stated: Any = {name: getattr(spec, name) for name in _SPEC_OPTIONS}
    stated |= {name: value for name, value in options.items() if value is not None}
    references = [hypothesis.reference_outputs if spec.base_runs else None for hypothesis in planned]
    if stated["reference_outputs"] is None and all(reference is not None for reference in references):
        stated["reference_outputs"] = references[0]  # The verifier's signature is checked against one.
    rollouts = Rollouts(engine, verifier or find_verifier(spec, file), task="experiment", step=step, **stated)
    current = {}
    for hypothesis, reference in zip(planned, references, strict=True):
        current[hypothesis.run] = yield from rollouts.on_todays_code(hypothesis.run, reference)
    if any(then != now for then, now in current.items()):
        planned = yield from blocking(plan_hypotheses, engine.history, spec, file, checked(options).policy, current)
    arms = []
    for hypothesis, reference in zip(planned, references, strict=True):
        yield from rollouts.check_usable(hypothesis.run, reference)
        inherited = hypothesis.parent.interventions if hypothesis.parent else ()
        arms.append([_arm(rollouts, hypothesis, (*inherited, *own)) for own in (hypothesis.own, ())])
    pairs = []
    for hypothesis, (patched, control) in zip(planned, arms, strict=True):
        branches = yield from blocking(_branches, engine, hypothesis)
        pairs.append((_BranchArm(patched, branches[0]), _BranchArm(control, branches[1])))
    sides = [side for pair in pairs for side in pair]
    complete = yield from rollouts.conduct(lambda: _draw(rollouts, sides, spec.repetitions))
    yield from _keep(rollouts, sides)
    result = rollouts.conclude(_result(rollouts, spec, planned, pairs, complete))
    data = with_advice(result)
    for position, thread_id in enumerate(result.thread_ids):
        key = f"{result.id}-{position}" if position else result.id
        yield from blocking(engine.store.put_document, "experiment", key, thread_id, {**data, "id": key})
    return result


def _arm(rollouts: Rollouts, hypothesis: PlannedHypothesis, interventions: Sequence[Intervention]) -> Arm:
    """The arm of one side of a hypothesis: whole rollouts or, with `step`, that one decision."""
    whole, step = rollouts.arm(hypothesis.run, interventions, hypothesis.at, hypothesis.policy), rollouts.step
    if step is None:
        return whole
    if whole.step > step:
        raise UsageError(
            f"The hypothesis {hypothesis.name!r} begins at step {whole.step}, so it cannot change step {step}. "
            "Test a later step, or whole rollouts."
        )
    return rollouts.decision_arm(hypothesis.run, interventions, step, hypothesis.policy)


def _branches(engine: Engine, hypothesis: PlannedHypothesis) -> tuple[Branch, Branch]:
    """The branch of a hypothesis, and that of its control."""
    place = hypothesis.at.id if isinstance(hypothesis.at, Call) else hypothesis.at
    return _branch(engine, hypothesis, hypothesis.name, hypothesis.own), _branch(
        engine, hypothesis, f"control at step {place}", ()
    )


def _branch(engine: Engine, hypothesis: PlannedHypothesis, name: str, own: Sequence[Intervention]) -> Branch:
    """The branch that an earlier call of this experiment made, or else a new one."""
    parent, run = hypothesis.parent, hypothesis.run
    wanted = {
        "name": name,
        "parent_branch_id": parent.id if parent else run.branch_id,
        "base_checkpoint_id": parent.base_checkpoint_id if parent else run.checkpoint_id,
        "step": hypothesis.at.step if isinstance(hypothesis.at, Call) else hypothesis.at,
        "call": hypothesis.at.id if isinstance(hypothesis.at, Call) else None,
        "policy": hypothesis.policy.to_mapping(),
        "interventions": [each.to_mapping() for each in (*(parent.interventions if parent else ()), *own)],
    }
    for stored in engine.store.documents("branch", parent.base_run_id if parent else run.thread_id):
        if wanted.items() <= stored.items():
            return engine.history.branch(stored["id"])
    return fork(engine.history, parent or run, own, at=hypothesis.at, name=name, policy=hypothesis.policy)


def _draw(rollouts: Rollouts, sides: list[_BranchArm], repetitions: int) -> Work[bool]:
    """Draw the rollouts of every side. False if some are missing, for the budget or through an accident.

    It goes round by round, so that an experiment which stops early has about as many rollouts of each arm.
    """
    samples = {side.arm: side.samples for side in sides}
    for side in sides:
        side.samples = samples[side.arm]
    rollouts.allow(_BUDGET_MARGIN * (repetitions + 1) * sum(arm.price for arm in samples))
    rounds = 16 * rollouts.concurrency // len(samples) + 1
    for done in range(0, repetitions, rounds):
        arms = [*samples] * min(rounds, repetitions - done)
        try:
            outcomes = yield from rollouts.draw(arms)
        except OutOfBudget:
            return False
        for arm, outcome in zip(arms, outcomes, strict=True):
            if outcome.run is not None and outcome.run.tree is not None and not outcome.accident:
                samples[arm].setdefault(outcome.passed, outcome.run)
    return not any(outcome.accident for arm in samples for outcome in rollouts.outcomes(arm))


def _keep(rollouts: Rollouts, sides: list[_BranchArm]) -> Work[None]:
    """Store one rollout of each branch as its replay."""
    kept: dict[str, str | None] = {}
    for side in sides:
        if side.branch.id not in kept:
            kept[side.branch.id] = yield from _replay_of(rollouts, side)
        side.kept = kept[side.branch.id]


def _replay_of(rollouts: Rollouts, side: _BranchArm) -> Work[str | None]:
    """The thread id of a stored rollout with the side's commonest outcome, if one can be had."""
    arm = side.arm
    ended = Counter(outcome.passed for outcome in rollouts.outcomes(arm) if not outcome.accident)
    if not ended:
        return None
    commonest = [passed for passed, _ in ended.most_common()]
    role = f"{side.branch.id} {commonest[0]}"
    if (kept := (yield from rollouts.examples.kept(arm, role))) is None:
        rolled = next((side.samples[passed] for passed in commonest if passed in side.samples), None)
        if rolled is None:
            if rollouts.meter.lacking(arm.price):
                return None
            # Its rollouts ran in another process, or in a call that was interrupted.
            runner = rollouts.runner(arm.run)
            rolled = yield from runner.rollout(meter=rollouts.meter, **arm.options)
        kept = yield from rollouts.examples.keep(arm, role, rolled, branch=side.branch)
    return kept.thread_id if kept else None


def _side(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    """The fields of a `Side`. Here a rollout with a stale result counts as it seemed, which no verdict does."""
    tally = statistics.tally(outcome.passed if outcome.seemed is None else outcome.seemed for outcome in outcomes)
    cost = sum((outcome.cost for outcome in outcomes), Cost(rollouts=len(outcomes)))
    return {"tally": tally, "rate": statistics.rate(tally), "cost": cost}


def _result(
    rollouts: Rollouts,
    spec: ExperimentSpec,
    planned: Sequence[PlannedHypothesis],
    pairs: Sequence[tuple[_BranchArm, _BranchArm]],
    complete: bool,
) -> Experiment:
    count = len(spec.hypotheses)
    results = tuple(
        _hypothesis(rollouts, name, planned[position::count], pairs[position::count], statistics.ALPHA / count)
        for position, name in enumerate(names(spec))
    )
    verdicts = {result.verdict for result in results}
    thread_ids = tuple(dict.fromkeys(pair[0].branch.base_run_id for pair in pairs))
    findings = rollouts.findings()
    findings["needs"] = (*findings["needs"], *_needs(results))
    return Experiment(
        **findings,
        name=spec.name,
        verdict="better" if "better" in verdicts else "worse" if "worse" in verdicts else "inconclusive",
        summary=_summary(results, complete) + only_one_decision(rollouts.step),
        thread_id=thread_ids[0],
        thread_ids=thread_ids,
        hypotheses=results,
        repetitions=spec.repetitions,
        complete=complete,
    )


def _hypothesis(
    rollouts: Rollouts,
    name: str,
    planned: Sequence[PlannedHypothesis],
    pairs: Sequence[tuple[_BranchArm, _BranchArm]],
    alpha: float,
) -> HypothesisResult:
    """One hypothesis's result on each base run, and its verdict on them all together."""
    runs = []
    for hypothesis, pair in zip(planned, pairs, strict=True):
        patched, control = (
            StoredSide(**_side(rollouts.outcomes(side.arm)), branch_id=side.branch.id, replay_thread_id=side.kept)
            for side in pair
        )
        difference, step = statistics.contrast(patched.tally, control.tally), pair[0].arm.step
        runs.append(
            RunResult(
                thread_id=hypothesis.run.thread_id, step=step, patched=patched, control=control, difference=difference
            )
        )
    # A run that is listed twice has the same rollouts twice, which are no more evidence.
    arms = [dict.fromkeys(side.arm for side in sides) for sides in zip(*pairs, strict=True)]
    pooled = [[outcome for arm in own for outcome in rollouts.outcomes(arm)] for own in arms]
    treated, untreated = (Side(**_side(outcomes)) for outcomes in pooled)
    trusted, trusted_control = (statistics.tally(outcome.passed for outcome in outcomes) for outcomes in pooled)
    return HypothesisResult(
        name=name,
        verdict=compare(trusted, trusted_control, alpha),
        interventions=planned[0].own,
        isolates_cause=len(planned[0].own) == 1,
        patched=treated,
        control=untreated,
        difference=statistics.contrast(treated.tally, untreated.tally),
        unfired=sum(bool(outcome.unfired) for outcome in pooled[0]),
        runs=tuple(runs),
    )


def _needs(results: Sequence[HypothesisResult]) -> Iterator[str]:
    for result in results:
        if result.unfired:
            yield f"In {result.unfired} rollouts of {result.name!r}, an intervention met nothing to change."


def _summary(results: Sequence[HypothesisResult], complete: bool) -> str:
    decided = sorted((r for r in results if r.verdict != "inconclusive"), key=lambda r: -r.difference.value)
    sentences = [
        f"{r.name!r} does {r.verdict} than its control: {r.patched} passed, against {r.control}." for r in decided[:3]
    ]
    if not decided:
        sentences.append("No hypothesis can be told from its control on these rollouts.")
    return " ".join([*sentences, *([] if complete else ["Some rollouts are missing: run it again to continue."])])
