"""Without a verifier: which decisions change, at one live call a sample.

Today's model is asked each changed request once. Where it does something else than the record, both versions are
asked again and again, and the one that repeats the record more often shows that they differ by more than noise.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from langgraph_multiverse.analysis.rollouts.credibility import undecided
from langgraph_multiverse.analysis.rollouts.likeness import Conduct, Likeness, conduct_in
from langgraph_multiverse.analysis.rollouts.outcomes import Outcome, decisions, own_model_calls
from langgraph_multiverse.analysis.stats.paired import Pairs
from langgraph_multiverse.analysis.stats.statistics import ALPHA, Passed
from langgraph_multiverse.backtest.changes import ChangedRun, Fork
from langgraph_multiverse.backtest.sampling import Sampler
from langgraph_multiverse.backtest.versions import Version
from langgraph_multiverse.records.backtest import ChangedDecision
from langgraph_multiverse.render.digests import gist
from langgraph_multiverse.render.formats import count
from langgraph_multiverse.sync_async import Work

FEWEST_SAMPLES, MOST_SAMPLES = 30, 300
"""Of today's version, before any is followed up. A shift in one sample of ten escapes the fewest 4% of the time."""
MOST_PAIRS = 30
"""Of one decision, after which it is left as no different."""
ENOUGH_NAMED = 10
"""Once so many decisions are shown to change, more would cost calls and alter no verdict."""
NO_TOOLS: dict[str, Any] = {"live_tools": (), "live_nodes": (), "stubs": {}, "simulator": None, "user": "recorded"}


@dataclass(eq=False)
class _Decision:
    """A model call whose request has changed, and the samples of it under both versions."""

    thread_id: str
    baseline: Fork
    today: Fork
    reference: Conduct | None
    """What the baseline did once. None until it is asked, where the recorded answer was to another request."""
    pairs: Pairs = field(default_factory=Pairs)
    did: dict[tuple[bool, Passed], str] = field(default_factory=dict)
    """What a sample did, by whether it was today's and whether it repeated the reference."""


def compare_decisions(
    sampler: Sampler, changed_runs: Sequence[ChangedRun], baseline: Version, today: Version
) -> Work[dict[str, Any]]:
    """Ask both versions the changed requests. Returns the verdict and its evidence, as fields of a `Backtest`."""

    def repeats(job: tuple[_Decision, bool]) -> Work[Passed]:
        decision, is_todays = job
        version, fork = (today, decision.today) if is_todays else (baseline, decision.baseline)
        step = fork.run.steps[fork.step]
        rolled = yield from sampler.roll_out(
            version, fork, None, **NO_TOOLS, max_model_calls=len(own_model_calls(step))
        )
        made = (
            [] if isinstance(rolled, Outcome) else [each for each in rolled.run.steps if each.address == step.address]
        )
        answers = [call for each in made[-1:] for call in own_model_calls(each) if call.response]
        if isinstance(rolled, Outcome) or not answers:
            outcome = rolled if isinstance(rolled, Outcome) else undecided(rolled.run)
            sampler.needs[(outcome and outcome.need) or "Some rollouts did not reach their decision."] += 1
            return None
        now = conduct_in(rolled.run, fork.step)[step.address]
        decision.reference = then = decision.reference or now
        is_alike = Likeness({"": then}).first_unlike({"": now._replace(heard=then.heard)}, 0) > 0
        decision.did[is_todays, is_alike] = gist(answers[-1].response)
        return is_alike

    changed = [decision for changed_run in changed_runs for decision in _changed_requests(changed_run)]
    sample = list(islice(sampler.in_turn(changed), min(max(len(changed), FEWEST_SAMPLES), MOST_SAMPLES)))
    if not sampler.can_pay(len(sample)):
        return {"verdict": "inconclusive", "summary": f"It takes {len(sample)} calls or more to compare the decisions."}
    unknown = [(each, False) for each in dict.fromkeys(sample) if each.reference is None]
    yield from sampler.each(unknown, repeats, "asking the baseline, {done} of {total}")
    first = yield from sampler.each([(each, True) for each in sample], repeats, "asking decision {done} of {total}")
    suspects = list(dict.fromkeys(each for each, repeated in zip(sample, first, strict=True) if repeated is False))
    # Half of the error rate is for all the pairs together, and half is shared among the suspects.
    pooled, bar, named = Pairs(), 4 * len(suspects) / ALPHA, list[_Decision]()
    while suspects and len(named) < ENOUGH_NAMED:
        chosen = suspects[: max(1, sampler.options.concurrency // 2)]
        if not sampler.can_pay(2 * len(chosen)):
            break
        jobs = [(each, is_todays) for each in chosen for is_todays in (False, True)]
        results = yield from sampler.each(jobs, repeats, f"checking {count(len(suspects), 'decision')} against noise")
        for each, old, new in zip(chosen, results[::2], results[1::2], strict=True):
            for pairs in (pooled, each.pairs):
                pairs.add(old, new)
            named += [each] * (_evidence(each.pairs) >= bar)
            if (
                each in named
                or each.pairs.total >= MOST_PAIRS
                or (each.pairs.total >= 2 and _evidence(each.pairs) <= 1)
            ):
                suspects.remove(each)
    asked = f"{len(set(sample)):,} of {count(len(changed), 'changed request')} were asked again"
    if named or _evidence(pooled) >= 4 / ALPHA:
        how = (
            f"At least {count(len(named), 'decision')} changed"
            if named
            else "Decisions changed a little, at many steps"
        )
        return {"verdict": "changed", "decisions": [*map(_told, named)], "summary": f"{how}. {asked}."}
    if suspects or None in first or sampler.needs:
        return {"verdict": "inconclusive", "summary": f"Some decisions could not be compared. {asked}."}
    return {"verdict": "unchanged", "summary": f"No decision changed by more than the model's own noise. {asked}."}


def _changed_requests(changed_run: ChangedRun) -> list[_Decision]:
    old, new = changed_run.baseline.run, changed_run.today.run
    is_own_record = not any(difference.kind == "request" for difference in old.differences)
    recorded = conduct_in(old) if is_own_record else {}
    return [
        _Decision(changed_run.thread_id, Fork(old, then.index), Fork(new, now.index), recorded.get(then.address))
        for then, now in zip(decisions(old), decisions(new), strict=False)
        if [call.request_hash for call in then.calls] != [call.request_hash for call in now.calls]
    ]


def _evidence(pairs: Pairs) -> float:
    """The e-value that one version repeats the reference more often than the other."""
    return max(pairs.evidence_above(0), pairs.evidence_below(0))


def _told(decision: _Decision) -> ChangedDecision:
    baseline_repeats = decision.pairs.evidence_above(0) > 1
    return ChangedDecision(
        thread_id=decision.thread_id,
        step=decision.baseline.step,
        baseline=decision.did[False, baseline_repeats],
        today=decision.did[True, not baseline_repeats],
    )
