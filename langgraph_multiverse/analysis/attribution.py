"""Why a run failed: the step that lost it, or the inputs that doom it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.analysis.causes import find_causes
from langgraph_multiverse.analysis.confirmation import confirm
from langgraph_multiverse.analysis.decision_points import DecisionPoints
from langgraph_multiverse.analysis.inputs import maskable
from langgraph_multiverse.analysis.rollouts.outcomes import Arm
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget, Rollouts
from langgraph_multiverse.analysis.stats.search import Search
from langgraph_multiverse.analysis.stats.statistics import tally
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.analysis import Attribution
from langgraph_multiverse.records.interventions import (
    Intervention,
    ModelResponseSubstitution,
    Target,
    ToolResultSubstitution,
)
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.sync_async import Work

Fields = dict[str, Any]

_UNSETTLED = Advice("The rollouts did not settle on one step. Try ", way_out("drift"), " or ", way_out("shapley"), ".")


def attribute(
    rollouts: Rollouts, run: Run, *, forced: Mapping[int, Any] | None = None, search_inputs: bool = True
) -> Work[Attribution]:
    base = yield from rollouts.check_failure(run)
    if base.passed:
        found: Fields = {"verdict": "passing", "summary": "The run passes the verifier: there is nothing to blame."}
    elif base.need:
        found = {"verdict": "inconclusive", "summary": base.need, "needs": (base.need,)}
    elif forced is not None:
        found = yield from _by_forcing(rollouts, run, forced)
    else:
        found = yield from _by_redoing(rollouts, run)
        if found["verdict"] == "systematic" and search_inputs:
            found |= yield from _by_masking(rollouts, run, found["summary"])
    result = Attribution(thread_id=run.thread_id, **(rollouts.findings() | found))
    return (yield from rollouts.publish("attribution", result))


def _by_redoing(rollouts: Rollouts, run: Run, *, reuse: bool = True) -> Work[Fields]:
    decision_points, reused = DecisionPoints(rollouts, run, reuse=reuse), rollouts.reused
    if not decision_points.steps:
        return {"verdict": "systematic", "summary": "The run made no model call, so no redo can change it."}
    greedy = all(c.news.get("params", {}).get("temperature") == 0 for c in run.calls if c.kind == "model")
    search = Search([arm.price for arm in decision_points.arms], seed=rollouts.rng.getrandbits(32), greedy=greedy)
    with suppress(OutOfBudget):
        while plan := search.plan(rollouts.concurrency):
            suspect = search.suspect
            rollouts.phase = (
                "searching" if suspect is None else f"confirming step {decision_points.steps[suspect].index}"
            )
            search.observe((yield from decision_points.draw(plan)))
    if search.verdict == "systematic" and rollouts.reused > reused:
        # It takes so few rollouts that their checks could miss a model that now passes half the time.
        return (yield from _by_redoing(rollouts, run, reuse=False))
    points = [point for point in decision_points.points() if point.tally.total]
    found: Fields = {"verdict": search.verdict, "curve": points}
    if search.verdict == "culprit" and search.suspect is not None:
        culprit, effect = decision_points.steps[search.suspect], search.effect(search.suspect)
        redone, kept = search.tally(search.suspect), search.tally(search.suspect + 1)
        summary = (
            f"{_named(culprit)} lost the run: {redone.passes} of {redone.total} rollouts passed with it redone, "
            f"and {kept.passes} of {kept.total} with it kept. Its effect is {effect}."
        )
        p_value = search.p_value(search.suspect)
        found |= {"culprit": culprit, "effect": effect, "p_value": p_value, "summary": summary}
        return found | (
            yield from _example(rollouts, decision_points.arms[search.suspect], f"step {culprit.index} redone")
        )
    if search.verdict == "systematic":
        counts = tally(sample.passed for sample in decision_points.samples)
        return found | {"summary": f"Redoing does not help: {counts.passes} of {counts.total} rollouts passed."}
    found["suspects"] = [decision_points.steps[decision].index for decision in search.likeliest()]
    if search.verdict == "diffuse":
        found["summary"] = "No one step lost the run: its chance of success fell over several."
        best = max(decision_points.arms, key=lambda arm: rollouts.tally(arm).passes)
        return found | (yield from _example(rollouts, best, f"redone from step {best.step}"))
    lean = f" It leans to {_named(run.steps[found['suspects'][0]]).lower()}." if found["suspects"] else ""
    needs = rollouts.needs or (_UNSETTLED,)
    return found | {"summary": f"The evidence is too thin for a verdict.{lean} " + needs[0], "needs": needs}


def _by_masking(rollouts: Rollouts, run: Run, summary: str) -> Work[Fields]:
    if not (inputs := maskable(run)):
        return {"summary": f"{summary} It has no input that could be masked."}
    try:
        found = yield from find_causes(rollouts, run, inputs)
    except OutOfBudget:
        return {"summary": f"{summary} The search of its {len(inputs)} inputs was not finished."}
    if found is None:
        rollouts.require_new()
        why = rollouts.needs[0] if rollouts.needs else "Something may be missing rather than wrong."
        return {"summary": f"{summary} No mask of its {len(inputs)} inputs was shown to help. " + why}
    effect, labels = found.causes[0].effect, " and ".join(item.label for item in found.inputs)
    summary += f" Masking {labels} raises the pass rate by {effect}."
    fields = {"causes": found.causes, "effect": effect, "p_value": found.p_value, "summary": summary}
    return fields | (yield from _example(rollouts, found.arm, "causes masked"))


def _by_forcing(rollouts: Rollouts, run: Run, forced: Mapping[int, Any]) -> Work[Fields]:
    """The earliest step whose given value mends the run. Later ones may do so too, by overwriting its error."""
    if not isinstance(forced, Mapping) or not forced:
        raise UsageError("forced maps step indices to what those steps should have given, such as {3: 'yes'}.")
    arms = {index: rollouts.arm(run, [_forcing(run, index, value)]) for index, value in forced.items()}
    with suppress(OutOfBudget):
        for index in sorted(arms):
            rollouts.phase = f"forcing step {index}"
            culprit, arm = run.steps[index], arms[index]
            confirmed = yield from confirm(rollouts, arm, rollouts.arm(run, at=index + 1), 1 / len(arms))
            if confirmed:
                effect, p_value = confirmed
                summary = f"{_named(culprit)} lost the run: the given value raises the pass rate by {effect}."
                found = {"culprit": culprit, "effect": effect, "p_value": p_value, "summary": summary}
                return {"verdict": "culprit", **found} | (yield from _example(rollouts, arm, f"step {index} forced"))
            if rollouts.tally(arm).undecided:
                break
    needs = rollouts.needs or ("Give other values, or leave forced= out to redo each step instead.",)
    summary = "None of the given values was seen to help. " + needs[0]
    return {"verdict": "inconclusive", "summary": summary, "needs": needs}


def _forcing(run: Run, index: int, value: Any) -> Intervention:
    if not isinstance(index, int) or not 0 <= index < len(run.steps):
        raise UsageError(f"forced names step {index!r}, but the run's steps are 0 to {len(run.steps) - 1}.")
    if isinstance(value, Intervention):
        return value
    calls = [call for call in run.steps[index].calls if call.kind in ("model", "tool", "effect") and not call.parent]
    if len(calls) != 1:
        raise UsageError(
            f"{_named(run.steps[index])} made {len(calls)} model or tool calls, so a plain value does not say "
            "what to force. Give an intervention for it instead."
        )
    kind = ModelResponseSubstitution if calls[0].kind == "model" else ToolResultSubstitution
    return kind(target=Target(call=calls[0].id), value=value)


def _example(rollouts: Rollouts, arm: Arm, name: str) -> Work[Fields]:
    kept = yield from rollouts.keep_passing(arm, name)
    return {"passing": kept, "passing_thread_id": kept and kept.thread_id}


def _named(step: Step) -> str:
    return f"Step {step.index} ({step.node})"
