"""With a verifier: pairs of whole rollouts, until it is clear whether today's version passes more or less often."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from langgraph_multiverse.analysis.rollouts.outcomes import Outcome
from langgraph_multiverse.analysis.rollouts.scoring import Scorer
from langgraph_multiverse.analysis.stats.paired import Pairs
from langgraph_multiverse.analysis.stats.statistics import ALPHA, Passed, tally
from langgraph_multiverse.backtest.changes import ChangedRun, Fork
from langgraph_multiverse.backtest.sampling import Sampler
from langgraph_multiverse.backtest.versions import Version
from langgraph_multiverse.records.backtest import RunComparison
from langgraph_multiverse.sync_async import Work

PROMISING = 3.0
"""With this much evidence that it is better, a backtest does not settle for `no_worse`."""
MOST_PAIRS = 2_000
"""It ends rollouts that cost nothing, which no budget would."""
FEWEST_PAIRS, MOST_UNDECIDED = 4, 0.3
"""After so many pairs, it stops if more than this share of the rollouts is undecided: more would not help."""


def compare_outcomes(
    sampler: Sampler,
    changed_runs: Sequence[ChangedRun],
    baseline: Version,
    today: Version,
    scorer: Scorer,
    margin: float,
) -> Work[dict[str, Any]]:
    """Roll out pairs until there is a verdict or no budget. Returns it and its evidence, as fields of a `Backtest`."""

    def judge(job: tuple[Version, Fork]) -> Work[Outcome]:
        rolled = yield from sampler.roll_out(*job, scorer)
        outcome = rolled if isinstance(rolled, Outcome) else rolled.outcome or Outcome()
        if outcome.need:
            sampler.needs[outcome.need] += 1
        return outcome

    pairs, turns, verdict = Pairs(), sampler.in_turn(changed_runs), None
    seen: dict[str, list[tuple[Passed, Passed]]] = defaultdict(list)
    undecided = 0
    while verdict is None and pairs.total < MOST_PAIRS:
        chosen = list(islice(turns, max(1, sampler.options.concurrency // 2)))
        jobs = [job for each in chosen for job in ((baseline, each.baseline), (today, each.today))]
        is_hopeless = pairs.total >= FEWEST_PAIRS and undecided > MOST_UNDECIDED * 2 * pairs.total
        if is_hopeless or not sampler.can_pay(sum(_price(fork, scorer) for _, fork in jobs)):
            break
        outcomes = yield from sampler.each(jobs, judge, f"comparing outcomes, {pairs.total} pairs so far")
        undecided += sum(outcome.passed is None for outcome in outcomes)
        for changed_run, old, new in zip(chosen, outcomes[::2], outcomes[1::2], strict=True):
            pairs.add(new.passed, old.passed)
            seen[changed_run.thread_id].append((old.passed, new.passed))
        verdict = verdict_of(pairs, margin, patient=True)
    verdict = verdict or verdict_of(pairs, margin, patient=False) or "inconclusive"
    results = [
        RunComparison(thread_id=id, baseline=tally(old for old, _ in own), today=tally(new for _, new in own))
        for id, own in seen.items()
    ]
    every = [pair for own in seen.values() for pair in own]
    old_tally, new_tally = tally(old for old, _ in every), tally(new for _, new in every)
    counts = f"{new_tally.passes} of {new_tally.total} rollouts passed, and {old_tally.passes} of the baseline's"
    said = {
        "better": "Today's graph is better",
        "worse": "Today's graph is worse",
        "no_worse": f"Today's graph is no worse, within {margin:.0%}",
        "inconclusive": "The evidence is too thin for a verdict",
    }[verdict]
    effect = pairs.difference(ALPHA)
    found = {"verdict": verdict, "effect": effect, "baseline": old_tally, "today": new_tally, "undecided": undecided}
    # Any two versions differ by luck on some runs, so those are named only beside a difference that is none.
    named = {"better": {"mended": _moved(results, 1)}, "worse": {"broken": _moved(results, -1)}}.get(verdict, {})
    return found | named | {"summary": f"{said}: {counts}. The difference is {effect}."}


def verdict_of(pairs: Pairs, margin: float, *, patient: bool) -> str | None:
    """The verdict that the pairs so far allow, if any. `better` and `worse` share one error rate.

    While it is `patient`, it does not settle for `no_worse` if `better` looks within reach.
    """
    gain = pairs.evidence_above(0)
    if max(gain, loss := pairs.evidence_below(0)) >= 2 / ALPHA:
        return "better" if gain > loss else "worse"
    may_be_better = patient and gain >= PROMISING and pairs.evidence_below(margin) < 1 / ALPHA
    return "no_worse" if pairs.evidence_above(-margin) >= 1 / ALPHA and not may_be_better else None


def _moved(results: Sequence[RunComparison], direction: int) -> list[RunComparison]:
    """The runs that went that way in half their pairs or more, the plainest first."""

    def net(result: RunComparison) -> int:
        more, fewer = (result.today, result.baseline)[::direction]
        return more.passes - fewer.passes - fewer.undecided

    return sorted((each for each in results if 2 * net(each) >= each.today.total), key=net, reverse=True)


def _price(fork: Fork, scorer: Scorer) -> int:
    """The live calls that a rollout will probably make: those on record from its step on, and a judge's."""
    return sum(call.kind == "model" and call.step >= fork.step for call in fork.run.calls) + scorer.verifier.is_judge
