"""A backtest from start to end: first what is free, then rollouts of both versions."""

import uuid
from collections.abc import Iterable
from typing import Any

from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.analysis.options import BacktestOptions, checked, refuse_unknown
from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.scoring import Scorer
from langgraph_multiverse.analysis.verifier import Verifier, VerifierLike
from langgraph_multiverse.backtest.changes import ChangedRun, find_change, grouped
from langgraph_multiverse.backtest.decisions import compare_decisions
from langgraph_multiverse.backtest.outcomes import compare_outcomes
from langgraph_multiverse.backtest.sampling import Sampler
from langgraph_multiverse.backtest.versions import Version
from langgraph_multiverse.errors import NotRecordedError, ReplayError, UsageError
from langgraph_multiverse.history.finding import chosen_runs
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.records.advised import with_advice
from langgraph_multiverse.records.backtest import Backtest
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.render.formats import count
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.sandbox import SetUpError
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.sync_async import Work, blocking

MARGIN = 0.15
"""To show that a change loses less than this takes about 130 pairs of rollouts, and 10 points would take 300."""
DEFAULT_CALLS = 6_000
"""The largest default budget of an analysis."""
MOST_RUNS = 2_000
"""A changed run is held in memory under both versions, and a verdict never needs more."""
_NO_BASELINE = Advice("To learn what that does, give the graph as it was with ", way_out("baseline"), ".")


def backtest(
    engine: Engine,
    runs: RunLike | Iterable[RunLike] | None,
    verifier: VerifierLike | None,
    baseline: "Engine | Pregel[Any, Any, Any, Any] | StateGraph[Any, Any, Any, Any] | None",
    options: BacktestOptions,
) -> Work[Backtest]:
    """Compare the engine's graph with a baseline on these runs, and store the result.

    `baseline` is a graph, or the `Engine` of one whose factory should be used too.
    """
    refuse_unknown(options, BacktestOptions.__optional_keys__ - {"executor", "trace"})
    shared: Any = {name: value for name, value in options.items() if name != "margin"}
    settings, margin = checked(shared), options.get("margin", MARGIN)
    if not isinstance(margin, float) or not 0.01 <= margin <= 0.5:
        raise UsageError(f"margin is a share of the pass rate, from 0.01 to 0.5, not {margin!r}.")
    given = yield from blocking(chosen_runs, engine.history, runs)
    if not 0 < len(given) <= MOST_RUNS:
        raise UsageError(
            f"A backtest takes from 1 to {MOST_RUNS:,} runs, and got {len(given):,}. Choose them by a search."
        )
    own = engine.settings() | {"policy": engine.policy.overridden_by(settings.policy)}
    judge = verifier and Verifier(verifier, settings.reference_outputs, settings.threshold, assistant=engine.assistant)
    if judge:
        judge.require_sandbox(own["policy"])
    sampler = Sampler(
        settings, BudgetMeter.for_given(settings.budget, DEFAULT_CALLS), judge.role if judge else "verifier"
    )
    with MultiverseSaver(":memory:", serde=engine.saver.serde) as scratch:
        originals: dict[str, Run] = {}
        today = Version(engine.graph, own, scratch, originals)
        graph, factory = (baseline.graph, baseline.factory) if isinstance(baseline, Engine) else (baseline, None)
        old = None if graph is None else Version(graph, own | {"factory": factory}, scratch, originals)
        changed_runs, skipped = yield from _free_part(engine, given, sampler, old, today)
        found = yield from _paid_part(sampler, changed_runs, old, today, Scorer(judge) if judge else None, margin)
    reach = f"{len(changed_runs):,} of {count(len(given), 'run')} reach a change."
    if skipped:
        reach += f" {len(skipped):,} could not be tried."
        # Those may be the very runs that it harms.
        found |= {"verdict": "inconclusive"} if len(skipped) > len(given) / 2 else {}
    thread_id = yield from blocking(engine.history.thread_id_of, given[0])
    fields = {"id": uuid.uuid4().hex[:12], "thread_id": thread_id, "runs": len(given), "margin": margin}
    fields |= {"changes": grouped(changed_runs), "skipped": skipped, "cost": sampler.cost}
    fields |= found | {
        "summary": f"{reach} " + found["summary"],
        "needs": [need for need, _ in sampler.needs.most_common(5)],
    }
    result = sampler.credibility.conclude(Backtest.model_validate(fields), ())
    yield from blocking(engine.store.put_document, "backtest", result.id, thread_id, with_advice(result), touch=False)
    return result


def _free_part(
    engine: Engine, runs: list[RunLike], sampler: Sampler, baseline: Version | None, today: Version
) -> Work[tuple[list[ChangedRun], list[str]]]:
    """The runs that reach a change, and the thread ids of those that could not be tried."""

    def look(given: RunLike) -> Work[ChangedRun | str | None]:
        try:
            run = yield from blocking(engine.history.run, given)
            return (yield from find_change(run, engine.history, baseline, today))
        except (NotRecordedError, ReplayError, SetUpError) as error:
            sampler.needs[error.advice] += 1
            return engine.history.thread_id_of(given)

    found = yield from sampler.each(runs, look, "going through run {done} of {total}")
    return [each for each in found if isinstance(each, ChangedRun)], [each for each in found if isinstance(each, str)]


def _paid_part(
    sampler: Sampler,
    changed_runs: list[ChangedRun],
    baseline: Version | None,
    today: Version,
    scorer: Scorer | None,
    margin: float,
) -> Work[dict[str, Any]]:
    """The verdict and its evidence, as fields of a `Backtest`. Live calls are made only where they can tell."""
    if not changed_runs:
        return {"verdict": "unchanged", "summary": "Given the recorded answers and results, the graph does the same."}
    if baseline is None:
        # A recorded outcome is no control: runs that were picked for failing pass again by luck.
        sampler.needs[_NO_BASELINE] += 1
        return {"verdict": "inconclusive" if scorer else "changed", "summary": _NO_BASELINE}
    if scorer:
        return (yield from compare_outcomes(sampler, changed_runs, baseline, today, scorer, margin))
    if not all(each.is_in_a_request for each in changed_runs):
        return {"verdict": "changed", "summary": "The code itself takes another way, whatever the model answers."}
    return (yield from compare_decisions(sampler, changed_runs, baseline, today))
