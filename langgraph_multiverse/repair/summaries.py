"""A repair's finding in words: what was tried, and what to do next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from langgraph_multiverse.advice import joined, way_out
from langgraph_multiverse.analysis.rollouts.outcomes import decisions, only_one_decision
from langgraph_multiverse.interventions.kinds import kind_of
from langgraph_multiverse.records.interventions import ToolMask
from langgraph_multiverse.records.repair import SHIPPABLE, Edit, Trial
from langgraph_multiverse.repair import wording
from langgraph_multiverse.repair.pipeline import ConfirmedFix, RepairSettings
from langgraph_multiverse.repair.rules import final_answer, scope_of
from langgraph_multiverse.repair.run_search import RunSearch

_ORIGINS = {
    "candidate": "given candidate",
    "decision": "passing decision",
    "instruction": "instruction",
    "proposer": "proposal",
}


def of_fix(
    found: ConfirmedFix,
    edits: Sequence[Edit],
    min_rate: float,
    trials: Sequence[Trial],
    failed: list[str],
    step: int | None,
) -> str:
    changed = " and ".join(dict.fromkeys(f"the {edit.label}" for edit in edits))
    reach = "for the agent" if scope_of(found.fix) == "agent" else "for this run only"
    sentences = [f"{found.trial.result.capitalize()} {reach} by changing {changed}.", found.trial.note]
    if found.trial.result == "fixed":
        sentences.append(f"Its pass rate is above {min_rate:.0%}, with 99% confidence.")
    else:
        sentences.append(
            f"It does better with 99% confidence, by {found.trial.gain}, but was not shown to reach {min_rate:.0%}."
        )
    if step is not None and found.whole:
        counts = f"{found.whole.passes} of {found.whole.total}"
        sentences.append(
            f"Only the decision at step {step} was tested to that standard; {counts} whole rollouts passed."
        )
    elif step is not None:
        sentences.append(only_one_decision(step).strip() + " Whole rollouts could not be judged.")
    if found.guards:
        sentences.append(f"It keeps {_counted(len(found.guards), 'guard')} passing, with the same actions.")
    sentences += _untested(found, edits)
    if found.origin == "instruction":
        sentences.append("The instruction was drawn from one passing rollout: see that it holds for other tasks.")
    if len(failed) > 1:
        mended = {trial.thread_id for trial in trials if trial.result in SHIPPABLE}
        left = ", ".join(thread_id for thread_id in failed if thread_id not in mended)
        sentences.append(f"It mends {len(mended)} of {len(failed)} runs{f', but not {left}' if left else ''}.")
    if not found.minimal:
        sentences.append("Its text could not be shrunk to the end.")
    return " ".join(sentences)


def _untested(found: ConfirmedFix, edits: Sequence[Edit]) -> Iterator[str]:
    """What a fix takes from the agent was put there for some task, and no guard that still holds is such a task."""
    for intervention, edit in zip(found.fix, edits, strict=True):
        if scope_of([intervention]) == "run":
            continue
        if isinstance(intervention, ToolMask):
            yield f"No guard exercised the {edit.label}, which it takes away: see that no other task needs that."
        elif kind_of(intervention).subject == "prompt":
            for piece in wording.by_sentence(edit.before, edit.after):
                if not piece.new.strip() and (clause := piece.old.strip()):
                    yield f'No guard exercised the deleted clause "{clause:.200}": see that no other task needs it.'


def without_fix(
    searches: Sequence[RunSearch], needs: Sequence[str], settings: RepairSettings, step: int | None
) -> dict[str, Any]:
    attempts = [attempt for search in searches for attempt in search.pipeline.attempts]
    doubts = [attempt.note for attempt in attempts if attempt.result == "undecided"]
    doubts += [
        f"{' + '.join(map(str, attempt.interventions)):.300}: " + attempt.note
        for attempt in attempts
        if attempt.result == "unsettled"
    ]
    open_questions = tuple(dict.fromkeys([*needs, *doubts]))[:8]
    if not searches and not open_questions:
        return {
            "verdict": "no_fix",
            "summary": "The run passes the verifier: there is nothing to repair." + only_one_decision(step),
        }
    found = searches[0].attribution if searches else None
    steps = open_questions or _next_steps(searches[0], settings)
    opening = "No fix could be confirmed." if open_questions else "No fix was found."
    # An attribution's few redos may all have failed by chance, which the repair's own then show.
    is_refuted = found and found.verdict == "systematic" and _has_passed_when_redone(searches[0])
    sentences = [
        opening,
        found.summary if found and found.verdict != "inconclusive" and not is_refuted else "",
        _tried(searches),
        steps[0],
    ]
    return {
        "verdict": "inconclusive" if open_questions else "no_fix",
        "summary": joined(" ", filter(None, sentences)) + only_one_decision(step),
        "needs": steps,
        "attribution_id": found and found.id,
    }


def _tried(searches: Sequence[RunSearch]) -> str:
    origins = Counter(attempt.origin for search in searches for attempt in search.pipeline.attempts)
    parts = [_counted(origins[origin], name) for origin, name in _ORIGINS.items() if origins[origin]]  # type: ignore[index]
    masked = [each for search in searches for each in search.masks.searches if each.drawn]
    if masked:
        groups, masks = sum(each.drawn for each in masked), sum(len(each.masks) for each in masked)
        parts.append(f"{_counted(groups, 'group')} of {_counted(masks, 'mask')}")
    return f"Tried: {', '.join(parts)}." if parts else ""


def _has_passed_when_redone(search: RunSearch) -> bool:
    return search.evaluator.rollouts.tally(search.evaluator.arm(())).passes > 0


def _next_steps(search: RunSearch, settings: RepairSettings) -> tuple[str, ...]:
    steps, results = [], {attempt.result: attempt for attempt in search.pipeline.attempts}
    culprit, answer = search.attribution and search.attribution.culprit, final_answer(search.evaluator.run)
    if len(made := decisions(search.evaluator.run)) == 1 and _has_passed_when_redone(search):
        culprit = made[0]
    if "breaks_guard" in results:
        steps.append(results["breaks_guard"].note + " Look for a narrower change that spares it.")
    if "no_better" in results or search.evaluator.background() >= search.evaluator.min_rate:
        steps.append("The run mostly passes when it is only redone, so a retry may be all that it needs.")
    if culprit and answer and culprit.index == answer.step:
        steps.append("The slip is in the final answer, which a repair never writes. Change the prompt or the model.")
    if "refused" in results:
        steps.append("A candidate was not tried. " + results["refused"].note)
    own = "your own " + way_out("candidates") + "."
    if settings.proposer is None:
        steps.append("Give " + way_out("proposer") + " a chat model, which can add what is missing, or try " + own)
    else:
        steps.append("Try a stronger proposer, more " + way_out("rounds") + " or " + own)
    where = "on this task" if search.evaluator.step is None else "on a run that ends after this step"
    return (*steps, f"See that the verifier can pass at all {where}.")


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
