"""The repair of one or more runs, from the caller's options to the stored result."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

from langgraph_multiverse.advice import advice_of, way_out
from langgraph_multiverse.analysis.options import Options, default_calls, refuse_unknown, whole_number
from langgraph_multiverse.analysis.rollouts.outcomes import Outcome
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget, Rollouts
from langgraph_multiverse.analysis.verifier import VerifierLike
from langgraph_multiverse.errors import InterventionError, UsageError
from langgraph_multiverse.history.branches import (
    fork,
    parse_all,
)
from langgraph_multiverse.history.finding import as_run_list
from langgraph_multiverse.records.repair import SHIPPABLE, Repair, Trial
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.repair import summaries
from langgraph_multiverse.repair.candidates.proposer import Proposer
from langgraph_multiverse.repair.changes import Fix, diff
from langgraph_multiverse.repair.evaluator import FixEvaluator
from langgraph_multiverse.repair.options import MIN_RATE, ROUNDS, RepairOptions
from langgraph_multiverse.repair.pipeline import ConfirmedFix, RepairSettings
from langgraph_multiverse.repair.rules import scope_of
from langgraph_multiverse.repair.run_search import RunSearch
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.sync_async import Work, blocking


class Winner(NamedTuple):
    """A confirmed fix, the search that found it, and how it did on each failed run."""

    run_search: RunSearch
    found: ConfirmedFix
    trials: dict[str, Trial]
    """By thread id, its own run first."""

    @property
    def mended(self) -> list[str]:
        return [thread_id for thread_id, trial in self.trials.items() if trial.result in SHIPPABLE]


def repair(engine: Engine, given: Any, verifier: VerifierLike, options: RepairOptions) -> Work[Repair]:
    """Check the runs and the guards, search for one fix that mends the most, and store the result."""
    refuse_unknown(options, RepairOptions.__optional_keys__)
    min_rate = MIN_RATE if (asked := options.get("min_rate")) is None else asked
    if not isinstance(min_rate, float) or not 0.1 <= min_rate <= 0.95:
        raise UsageError(f"min_rate must be from 0.1 to 0.95, not {min_rate!r}.")
    runs = yield from blocking(_runs, engine, given)
    guards = yield from blocking(_runs, engine, options.get("guard") or ())
    if not runs:
        raise UsageError("There is no run to repair. Give a run, a thread id, or a list of them.")
    rollouts = _rollouts(engine, verifier, options, [*runs, *guards])
    settings, references = _settings(options, rollouts), options.get("references") or {}
    outcomes, current = {}, {}
    for run in (*runs, *guards):
        current[run] = yield from rollouts.on_todays_code(run, references.get(run.thread_id))
        outcomes[current[run]] = yield from (rollouts.check_success if run in guards else rollouts.check_failure)(
            current[run]
        )
    given_ids = {now.thread_id: then.thread_id for then, now in current.items()}
    runs, guards = [current[run] for run in runs], [current[run] for run in guards]
    if not rollouts.doubt and (failing := [run.thread_id for run in guards if not outcomes[run].passed]):
        raise UsageError(
            way_out("guard")
            + f" takes runs that pass, and {failing[0]!r} does not pass the verifier. If it has an answer of "
            "its own, give that in references={thread_id: ...}."
        )
    rollouts.allow(2 * default_calls(sum(call.kind == "model" for run in outcomes for call in run.calls)))
    search = yield from rollouts.conduct(lambda: _Search(rollouts, outcomes, min_rate, settings).run())
    failed = search.failed
    fields = rollouts.findings() | {"thread_id": runs[0].thread_id, "min_rate": min_rate}
    fields["attempts"] = tuple(
        attempt for run_search in search.run_searches for attempt in run_search.pipeline.attempts
    )
    if winner := search.winner:
        fields |= yield from _fixed(winner, failed, search.needs)
    else:
        # Attribution may have used up its part of the budget. If the whole ran out, `search.needs` says so.
        needs = [*search.needs, *(need for need in rollouts.needs if advice_of(need).code != "out_of_budget")]
        fields |= summaries.without_fix(search.run_searches, needs, settings, rollouts.step)
    mended = winner.mended if winner else ()
    unmended = [run.thread_id for run in runs if not outcomes[run].passed and run.thread_id not in mended]
    fields |= {"mended": [given_ids[id] for id in mended], "unmended": [given_ids[id] for id in unmended]}
    result = Repair.model_validate(fields | {"cost": rollouts.cost})
    result = yield from rollouts.publish("repair", result)
    details = {"repair_id": result.id, "verdict": result.verdict, "branch_id": result.branch and result.branch.id}
    yield from blocking(engine.store.audit, "repair", result.thread_id, details)
    return result


class _Search:
    """Looks for a fix on each run that none found so far mends, and tries it on all the others."""

    def __init__(
        self, rollouts: Rollouts, outcomes: Mapping[Run, Outcome], min_rate: float, settings: RepairSettings
    ) -> None:
        evaluators = {run: FixEvaluator(rollouts, run, min_rate, settings.allow) for run in outcomes}
        self.run_searches: list[RunSearch] = []
        self.needs = [outcome.need for outcome in outcomes.values() if outcome.need]
        self.failed = [evaluator for run, evaluator in evaluators.items() if outcomes[run].passed is False]
        self._guards = [evaluator for run, evaluator in evaluators.items() if outcomes[run].passed]
        self._rollouts = rollouts
        self._settings = settings
        self._winners: list[Winner] = []

    @property
    def winner(self) -> Winner | None:
        return min(
            self._winners,
            key=lambda w: (-len(w.mended), w.found.rank, w.run_search.evaluator.order(w.found.fix)),
            default=None,
        )

    def run(self) -> Work[Self]:
        try:
            yield from self._solve_each()
        except OutOfBudget as error:
            self.needs.insert(0, error.advice)
        if not (self._winners or self.needs or self._rollouts.undecided):
            self._rollouts.require_new()
        return self

    def _solve_each(self) -> Work[None]:
        for evaluator in self.failed:
            if any(evaluator.run.thread_id in winner.mended for winner in self._winners):
                continue
            # A fix for one run only could not beat the one in hand.
            run_search = RunSearch(
                evaluator, self._guards, self._settings._replace(scope="agent") if self._winners else self._settings
            )
            self.run_searches.append(run_search)
            try:
                yield from run_search.solve()
            finally:
                self.needs += run_search.needs
                if found := run_search.pipeline.found:
                    self._winners.append(Winner(run_search, found, {evaluator.run.thread_id: found.trial}))
            for other in self.failed if found and scope_of(found.fix) == "agent" else ():
                if other is not evaluator:
                    evaluator.rollouts.phase = f"trying the fix on {other.run.thread_id}"
                    winner = self._winners[-1]
                    winner.trials[other.run.thread_id] = yield from other.mends(winner.found.fix, winner.found.trial)


def _fixed(winner: Winner, failed: Sequence[FixEvaluator], needs: Sequence[str]) -> Work[dict[str, Any]]:
    evaluator, found = winner.run_search.evaluator, winner.found
    rollouts, arm, engine = (
        evaluator.rollouts,
        evaluator.rollouts.arm(evaluator.run, found.fix),
        evaluator.rollouts.engine,
    )
    if evaluator.step is not None and not (found.whole and found.whole.passes):
        # Every request has the fix, as it will once that is shipped, so that a regression test can replay it.
        arm = rollouts.decision_arm(evaluator.run, found.fix, evaluator.step, from_first_match=True)
    passing = yield from rollouts.keep_passing(arm, "fix")
    if passing and passing.branch_id and arm.until is None:
        branch = yield from blocking(engine.history.branch, passing.branch_id)
    else:
        branch = yield from blocking(fork, engine.history, evaluator.run, found.fix, name="fix", policy=arm.policy)
    edits = [evaluator.changes(each)[0].edit for each in found.fix]
    size = evaluator.order(found.fix)[2]
    text = sum(len(target.text) for target in evaluator.run.targets() if target.kind not in ("clause", "state"))
    trials = list(winner.trials.values())
    return {
        "verdict": found.trial.result,
        "whole": found.whole,
        "thread_id": evaluator.run.thread_id,
        "summary": summaries.of_fix(
            found, edits, evaluator.min_rate, trials, [each.run.thread_id for each in failed], evaluator.step
        ),
        "needs": tuple(dict.fromkeys([*needs, *(trial.note for trial in trials if trial.result == "undecided")])),
        "interventions": found.fix,
        "scope": scope_of(found.fix),
        "origin": found.origin,
        "branch": branch,
        "minimality": 1 - size / max(text + size, 1),
        "minimal": found.minimal,
        "edits": edits,
        "diff": diff(edits),
        "trials": trials,
        "guards": found.guards,
        "attribution_id": winner.run_search.attribution and winner.run_search.attribution.id,
        "passing": passing,
        "passing_thread_id": passing and passing.thread_id,
    }


def _runs(engine: Engine, given: Any) -> list[Run]:
    return list(dict.fromkeys(map(engine.history.run, as_run_list(given))))


def _rollouts(engine: Engine, verifier: VerifierLike, options: RepairOptions, runs: list[Run]) -> Rollouts:
    shared: dict[str, Any] = {name: value for name, value in options.items() if name in Options.__optional_keys__}
    if references := options.get("references"):
        known = [run.thread_id for run in runs]
        if not isinstance(references, Mapping) or not references.keys() <= set(known):
            raise UsageError(f"references= maps thread ids to their reference outputs. The runs are {known[:20]}.")
        if shared.get("reference_outputs") is None:
            if missing := [thread_id for thread_id in known if references.get(thread_id) is None]:
                raise UsageError(
                    f"references= has nothing for {missing[0]!r}. Add it, or give " + way_out("reference_outputs") + "."
                )
            shared["reference_outputs"] = references[known[0]]
    return Rollouts(engine, verifier, task="repair", step=options.get("step"), **shared)


def _settings(options: RepairOptions, rollouts: Rollouts) -> RepairSettings:
    scope, allowed, proposer = options.get("scope"), options.get("allow") or (), options.get("proposer")
    allow = frozenset([allowed] if isinstance(allowed, str) else allowed)
    if scope not in (None, "agent", "run"):
        raise UsageError(f'scope must be "agent" or "run", not {scope!r}.')
    if not allow <= {"task", "answer"}:
        raise UsageError(way_out("allow") + f' takes "task", "answer" or both, not {allowed!r}.')
    rounds = whole_number("rounds", ROUNDS if (asked := options.get("rounds")) is None else asked)
    asker = None if proposer is None else Proposer(proposer, rollouts.meter)
    if asker is None and (assistant := rollouts.engine.assistant):
        with suppress(UsageError):  # One with no structured output can still judge, and play the user.
            asker = Proposer(assistant.model("proposer"), rollouts.meter)
    return RepairSettings(_candidates(options.get("candidates")), asker, rounds, scope, allow)


def _candidates(given: Any) -> list[Fix]:
    if isinstance(given, str):
        raise InterventionError(
            way_out("candidates") + " takes a list of interventions, or of lists that are tried as one."
        )
    listed = given if isinstance(given, list | tuple) else [] if given is None else [given]
    return [parse_all([candidate]) for candidate in listed]
