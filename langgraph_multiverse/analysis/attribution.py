"""Why a run failed: the step that lost it, or the inputs that doom it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.analysis.causes import find_causes
from langgraph_multiverse.analysis.confirmation import confirm
from langgraph_multiverse.analysis.decision_points import DecisionPoints
from langgraph_multiverse.analysis.first_guess import prior_odds
from langgraph_multiverse.analysis.inputs import maskable
from langgraph_multiverse.analysis.options import default_calls
from langgraph_multiverse.analysis.rollouts.outcomes import Arm
from langgraph_multiverse.analysis.rollouts.sampler import OutOfBudget, Rollouts
from langgraph_multiverse.analysis.stats.search import Search
from langgraph_multiverse.analysis.stats.statistics import tally
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.records.analysis import Attribution
from langgraph_multiverse.records.interventions import (
    Intervention,
    ModelResponseSubstitution,
    Target,
    ToolResultSubstitution,
)
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.sync_async import Work, blocking

Fields = dict[str, Any]
"""Some of the fields of an `Attribution`."""

_UNSETTLED = Advice("The rollouts did not settle on one step. Try ", way_out("drift"), " or ", way_out("shapley"), ".")


def attribute(
    rollouts: Rollouts,
    run: Run,
    *,
    forced: Mapping[int, Any] | None = None,
    search_inputs: bool | None = None,
    guess: Step | int | None = None,
    passing: Iterable[RunLike] = (),
) -> Work[Attribution]:
    """Find why a run failed, and store the result.

    Its steps are redone to find the one that lost it. If no redo helps, its inputs are masked. With `forced`, the given
    values are tried in place of both.
    """
    base = yield from rollouts.check_failure(run)
    if base.passed:
        found: Fields = {"verdict": "passing", "summary": "The run passes the verifier: there is nothing to blame."}
    elif base.need:
        found = {"verdict": "inconclusive", "summary": base.need, "needs": (base.need,)}
    elif forced is not None:
        found = yield from _by_forcing(rollouts, run, forced)
    else:
        others = yield from blocking(lambda: [rollouts.engine.history.run(other) for other in passing])
        found = yield from _by_redoing(rollouts, run, (yield from prior_odds(rollouts, run, guess, others)))
        if found["verdict"] in {None: ("systematic",), True: ("systematic", "never_likely"), False: ()}[search_inputs]:
            found |= yield from _by_masking(rollouts, run, found["summary"], thorough=bool(search_inputs))
    result = Attribution(thread_id=run.thread_id, **(rollouts.findings() | found))
    return (yield from rollouts.publish("attribution", result))


def _by_redoing(rollouts: Rollouts, run: Run, odds: list[float] | None, *, reuse: bool = True) -> Work[Fields]:
    """Let a `Search` choose the decisions to redo the run from, until it has a verdict or the budget is spent."""
    points, reused = DecisionPoints(rollouts, run, reuse=reuse), rollouts.reused
    if not points.steps:
        return {"verdict": "systematic", "summary": "The run made no model call, so no redo can change it."}
    calls = [call for call in run.calls if call.kind == "model"]
    search = Search(
        [arm.price for arm in points.arms],
        seed=rollouts.rng.getrandbits(32),
        greedy=all(call.news.get("params", {}).get("temperature") == 0 for call in calls),
        odds=odds,
        patience=max(1, (rollouts.options.budget.calls or 0) / default_calls(len(calls))),
    )
    with suppress(OutOfBudget):
        while plan := search.plan(rollouts.concurrency):
            rollouts.guess = None if search.guess is None else points.steps[search.guess].index
            doing = "searching" if search.suspect is None else "confirming"
            rollouts.phase = doing if rollouts.guess is None else f"{doing}; best guess so far: step {rollouts.guess}"
            search.observe((yield from points.draw(plan)))
    rollouts.guess = None
    if search.verdict == "systematic" and rollouts.reused > reused:
        # It takes so few rollouts that their checks could miss a model that now passes half the time.
        return (yield from _by_redoing(rollouts, run, odds, reuse=False))
    # A blocked rollout did something else than the run. One that a provider failed shows nothing.
    leans = any(outcome.passed or outcome.blocked for arm in points.arms for outcome in rollouts.outcomes(arm))
    found = _finding(search, points.steps, search.likeliest() if leans else [], rollouts.needs)
    found |= {"verdict": search.verdict, "curve": [point for point in points.points() if point.tally.total]}
    if search.verdict == "culprit" and search.suspect is not None:
        return found | (
            yield from _example(rollouts, points.arms[search.suspect], f"step {found['culprit'].index} redone")
        )
    # The later a passing rollout starts, the less there is to compare.
    passed = [arm for arm in points.arms if rollouts.tally(arm).passes]
    return (
        found | (yield from _example(rollouts, passed[-1], f"redone from step {passed[-1].step}")) if passed else found
    )


def _finding(search: Search, steps: list[Step], likeliest: list[int], needs: tuple[str, ...]) -> Fields:
    """A finished search, in words and in the result's fields."""
    if search.verdict == "culprit" and (suspect := search.suspect) is not None:
        effect, told = search.effect(suspect), _told(search, suspect, suspect, "it")
        summary = f"{_named(steps[suspect])} lost the run: {told} Its effect is {effect}."
        return {"culprit": steps[suspect], "effect": effect, "p_value": search.p_value(suspect), "summary": summary}
    counts = tally(sample.passed for sample in search.samples)
    if search.verdict == "systematic":
        helps = "seldom helps" if counts.passes else "does not help"
        return {"summary": f"Redoing {helps}: {counts.passes} of {counts.total} rollouts passed."}
    suspects = [steps[decision] for decision in likeliest]
    found: Fields = {"suspects": [step.index for step in suspects]}
    if search.verdict == "never_likely":
        summary = (
            f"The agent seldom passes this task, from whichever step it is redone: {counts.passes} of {counts.total} "
            "rollouts passed. Look to its prompt and tools, and not to one step."
        )
        return found | {"summary": summary}
    if search.stretch:
        (first, last), effect = search.stretch, search.effect(*search.stretch)
        stretch = steps[first].index, steps[last].index
        where = f"in steps {stretch[0]} to {stretch[1]}" if first < last else f"mostly at step {stretch[0]}"
        summary = f"The run was lost {where}, and no one step was shown to be the cause: "
        return found | {"stretch": stretch, "effect": effect, "summary": summary + _told(search, first, last, "that")}
    lean = f" It leans to {_named(suspects[0]).lower()}." if suspects else ""
    needs = needs or (_UNSETTLED,)
    return found | {"summary": f"The evidence is too thin for a verdict.{lean} " + needs[0], "needs": needs}


def _told(search: Search, first: int, last: int, pronoun: str) -> str:
    """How the rollouts went with these decisions redone and with them kept, as the end of a sentence."""
    redone, kept = search.tally(first), search.tally(last + 1)
    return (
        f"{redone.passes} of {redone.total} rollouts passed with {pronoun} redone, "
        f"and {kept.passes} of {kept.total} with {pronoun} kept."
    )


def _by_masking(rollouts: Rollouts, run: Run, summary: str, *, thorough: bool) -> Work[Fields]:
    """Look for the inputs whose masking mends the run. `summary` says what redoing has shown."""
    if not (inputs := maskable(run)):
        return {"summary": f"{summary} It has no input that could be masked."}
    try:
        found = yield from find_causes(rollouts, run, inputs, thorough=thorough)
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


def _forcing(run: Run, index: int, value: object) -> Intervention:
    """The intervention that makes a step's one call give this value."""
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
    """The fields that hold a stored rollout of the arm which passed."""
    kept = yield from rollouts.keep_passing(arm, name)
    return {"passing": kept, "passing_thread_id": kept and kept.thread_id}


def _named(step: Step) -> str:
    return f"Step {step.index} ({step.node})"
