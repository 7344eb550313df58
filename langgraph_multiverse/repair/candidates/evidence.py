"""What a proposer is told. Neither the verifier nor the reference answer comes near it."""

from collections.abc import Iterator, Sequence

from langgraph_multiverse.analysis.rollouts.outcomes import asked_for
from langgraph_multiverse.analysis.user_words import task_of
from langgraph_multiverse.records.repair import Attempt, Evidence
from langgraph_multiverse.records.run import Call, Run, Step
from langgraph_multiverse.repair.candidates.decisions import other_choices
from langgraph_multiverse.repair.changes import shown

MAX_ITEMS = 40
MAX_ITEM, MAX_PROMPT = 1_000, 12_000


def gather(run: Run, culprit: Step | None, passing: Run | None, attempts: Sequence[Attempt]) -> Evidence:
    text = "\n".join(_lines(run, culprit.index if culprit else None, passing, attempts))
    return Evidence(run=run, culprit=culprit, passing=passing, attempts=tuple(attempts), text=text)


def _lines(run: Run, culprit: int | None, passing: Run | None, attempts: Sequence[Attempt]) -> Iterator[str]:
    targets, task = run.targets(), task_of(run)
    of_kind = {kind: [t for t in targets if t.kind == kind][-MAX_ITEMS:] for kind in ("prompt", "tool", "message")}
    yield from (f"Prompt: {_cut(target.text, MAX_PROMPT)}" for target in of_kind["prompt"][:3])
    yield from (f"Tool {target.id}: {_cut(target.text)}" for target in of_kind["tool"])
    yield from (f"User: {_cut(t.text)}" for t in of_kind["message"] if t.role == "user" and t.text != task)
    yield f"Task: {_cut(task, MAX_PROMPT)}"
    centre = len(run.steps) if culprit is None else culprit
    nearest = sorted(enumerate(run.calls), key=lambda pair: abs(pair[1].step - centre))[:MAX_ITEMS]
    yield from (_call(call) for _, call in sorted(nearest, key=lambda pair: pair[0]))
    if run.error:
        yield f"The run raised: {_cut(run.error)}"
    if culprit is not None:
        yield f"Step {culprit} lost the run. Its calls' ids start with '{culprit}.'."
    for own, other in other_choices(run, passing)[:1] if passing else ():
        # Only tool calls: the words of a passing answer could be written into the prompt as they are.
        if asked := ", ".join(f"{name}({shown(arguments)})" for name, arguments in asked_for(other)):
            yield f"A run that passed made this call at step {own.index} instead: {_cut(asked)}"
    for attempt in attempts[-MAX_ITEMS // 2 :]:
        result = "It mends this run only; look for a general fix." if attempt.result == "fixed" else attempt.note
        yield f"Tried: {_cut(' + '.join(map(str, attempt.interventions)))} {result}"


def _call(call: Call) -> str:
    asked = "model" if call.kind == "model" else f"{call.name}({_cut(shown(call.request))})"
    return f"Call {call.id}: {asked} -> {_cut(call.error or shown(call.response))}"


def _cut(text: str, limit: int = MAX_ITEM) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} [...] {text[-limit // 2 :]}"
