"""Groups of failures, by the symptoms that set them apart from the runs that pass."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from langgraph_multiverse.records.triage import FailureGroup, GroupKind
from langgraph_multiverse.triage.symptoms import Symptom, Symptoms

GUARDS = 3
"""Passing runs that a group offers to its repair. Each costs that repair some rollouts."""
BY_CHANCE = 0.05
"""How often a triage may group runs by a tool that differs only by chance: the error rate of the analyses."""


def by_symptoms(failed: Sequence[Symptoms], passed: Sequence[Symptoms]) -> Iterator[FailureGroup]:
    """The groups of failures that share a symptom which the passing runs mostly lack.

    The plainest kind of symptom comes first, and a run goes to the first group that it fits. Some fit none.
    """
    tools = {tool for run in (*failed, *passed) for tool in run.tools}

    def shown(run: Symptoms) -> set[Symptom]:
        calls = (f"The run {'calls' if tool in run.tools else 'never calls'} {tool}" for tool in tools)
        return {*run.seen, *(Symptom("calls", text) for text in calls)}

    left = {run: shown(run) for run in failed}
    in_passing = Counter(symptom for run in passed for symptom in shown(run))

    def by_chance(symptom: Symptom, count: int) -> float:
        return fisher_exact(count, len(left), in_passing[symptom], len(passed))

    def sets_apart(symptom: Symptom, count: int) -> bool:
        if symptom.kind == "calls":  # Among many tools, some differ by chance.
            return by_chance(symptom, count) <= BY_CHANCE / len(tools)
        return symptom.kind == "exception" or count * max(len(passed), 1) > 2 * in_passing[symptom] * len(left)

    for kind in ("exception", "loop", "tool_error", "calls"):
        while True:
            counts = Counter(symptom for seen in left.values() for symptom in seen if symptom.kind == kind)
            if not (telling := [symptom for symptom in sorted(counts) if sets_apart(symptom, counts[symptom])]):
                break
            best = min(telling, key=lambda each: by_chance(each, counts[each]) if kind == "calls" else -counts[each])
            members = [run for run, seen in left.items() if best in seen]
            also = f" (also in {in_passing[best]} of {len(passed)} passing runs)" if passed else ""
            yield group(best.kind, best.text + also, members, passed)
            for run in members:
                del left[run]


def group(kind: GroupKind, summary: str, members: Sequence[Symptoms], passed: Sequence[Symptoms]) -> FailureGroup:
    """A group of these failures, with its shortest as the example and the likeliest passing runs as guards."""
    example = min(members, key=lambda run: run.steps)
    nearest = sorted(passed, key=lambda run: (len(run.tools ^ example.tools), run.steps))[:GUARDS]
    return FailureGroup(
        kind=kind,
        summary=summary,
        thread_ids=tuple(run.thread_id for run in members),
        example=example.thread_id,
        guards=tuple(run.thread_id for run in nearest),
    )


def fisher_exact(failing: int, failed: int, passing: int, passed: int) -> float:
    """The chance that a symptom which has nothing to do with failing is in `failing` or more of the `failed` runs.

    It is in `passing` of the `passed` ones. SciPy has this test, but takes longer to load than a whole triage.
    """
    shown, every = failing + passing, _log_choose(failed + passed, failing + passing)
    splits = range(failing, min(failed, shown) + 1)
    return sum(math.exp(_log_choose(failed, k) + _log_choose(passed, shown - k) - every) for k in splits)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
