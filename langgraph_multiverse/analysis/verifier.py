"""The user's verifier, in any of its accepted shapes, as one function from a run to a score."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, SupportsFloat

from langsmith import tracing_context

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.analysis.judge import Judge, ask_judge
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.assistant import Assistant
from langgraph_multiverse.replay.plan import Meter
from langgraph_multiverse.sync_async import Work, blocking, on_a_loop, twin

VerifierLike = Callable[..., Any] | Judge | str

_EVALUATOR_NAMES = ("outputs", "inputs", "reference_outputs")
"""What a function that takes only `**kwargs` is given, as LangSmith's evaluators are."""
_NAMES = (*_EVALUATOR_NAMES, "calls", "steps", "world")


class Verifier:
    """The user's function with its signature checked, or a judge with its model, and the score that passes."""

    def __init__(
        self,
        given: VerifierLike,
        reference_outputs: object = None,
        threshold: float = 0.5,
        role: str = "verifier",
        assistant: Assistant | None = None,
    ) -> None:
        given = Judge(given) if isinstance(given, str) else given
        if isinstance(given, Judge):
            given, role = Judge(given.criterion, (assistant or Assistant()).model("judge", given.model)), "judge"
        elif not callable(given):
            raise UsageError(
                f"A {role} is a function of the final state, or a sentence, not {type(given).__name__}. "
                'For example: lambda outputs: "42" in outputs["messages"][-1].text'
            )
        if not isinstance(threshold, int | float) or not 0 < threshold <= 1:
            raise UsageError(f"threshold must be above 0 and at most 1, not {threshold!r}.")
        self.function = given
        self.reference_outputs = reference_outputs
        self.threshold = threshold
        self.role = role
        has_reference = reference_outputs is not None
        self._parameters = [] if isinstance(given, Judge) else _parameters(given, role, has_reference=has_reference)

    @property
    def is_judge(self) -> bool:
        return isinstance(self.function, Judge)

    @property
    def wants_world(self) -> bool:
        """Whether it takes the world of a sandbox, and so has to be called before that closes."""
        return any(name == "world" for _, name in self._parameters)

    def given(self, reference_outputs: object) -> "Verifier":
        """The same verifier with another reference, if there is one."""
        return self if reference_outputs is None else Verifier(self.function, reference_outputs, self.threshold)

    def require_sandbox(self, policy: ReplayPolicy) -> None:
        """Raise if it cannot do without a world, and the policy has no sandbox to give one."""
        is_needed = any(name == "world" and each.default is each.empty for each, name in self._parameters)
        if is_needed and policy.sandbox is None:
            raise UsageError(f"The {self.role} takes the world of a sandbox. Give " + way_out("sandbox") + ".")

    def score(self, run: Run, world: object = None, meter: Meter | None = None) -> Work[float]:
        """The run's score in 0..1. Whatever the function or the judge's model raises is raised."""
        # Evaluators trace themselves, and an analysis would be billed for one trace a rollout.
        with tracing_context(enabled=False):
            if isinstance(judge := self.function, Judge):
                model = Assistant().model("judge", judge.model)
                return float((yield from ask_judge(judge.criterion, model, run, meter)))
            given = {"world": world, "reference_outputs": self.reference_outputs}
            args, kwargs = [], {}
            for parameter, name in self._parameters:
                value = given[name] if name in given else getattr(run, "values" if name == "outputs" else name)
                if parameter.kind is parameter.POSITIONAL_ONLY:
                    args.append(value)
                else:
                    kwargs[parameter.name] = value
            result = yield from blocking(judge, *args, **kwargs)
            if inspect.isawaitable(result):
                result = yield from on_a_loop(twin(lambda: result, lambda: result))
        return _as_score(result, self.role)


def _parameters(function: Callable[..., Any], role: str, *, has_reference: bool) -> list[tuple[inspect.Parameter, str]]:
    """Each parameter to fill, and the name of what it gets."""
    lone = inspect.Parameter("outputs", inspect.Parameter.POSITIONAL_ONLY)
    try:
        every = list(inspect.signature(function).parameters.values())
    except ValueError:
        return [(lone, "outputs")]
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named and any(p.kind is p.VAR_KEYWORD for p in every):
        named = [inspect.Parameter(name, lone.KEYWORD_ONLY, default=None) for name in _EVALUATOR_NAMES]
    if not named and every:
        return [(lone, "outputs")]
    filled = [(p, p.name) for p in named if p.name in _NAMES]
    others = [p for p in named if p.name not in _NAMES and p.default is p.empty]
    if not filled and len(others) <= 1 and named:
        return [((others or named)[0], "outputs")]
    if others or not filled:
        problem = f"cannot fill {', '.join(p.name for p in others)}" if others else "takes no argument"
        raise UsageError(
            f"The {role}'s signature does not fit: it {problem}. "
            f"Give it one parameter, for the final state, or name its parameters from {', '.join(_NAMES)}. "
            "Wrap an evaluator of (run, example) in adapters.langsmith.as_verifier."
        )
    if not has_reference and any(name == "reference_outputs" and p.default is p.empty for p, name in filled):
        raise UsageError(
            f"The {role} takes reference_outputs. Pass " + way_out("reference_outputs") + " to the analysis."
        )
    return [(p, name) for p, name in filled if has_reference or name != "reference_outputs"]


def _as_score(result: object, role: str) -> float:
    """A verifier's result as a number in 0..1. Of several scores, the lowest counts."""
    score = result
    if isinstance(score, Mapping):
        score = score.get("results", score.get("score"))
    score = getattr(score, "score", score)
    if isinstance(score, list) and score and all(isinstance(s, Mapping) or hasattr(s, "score") for s in score):
        return min(_as_score(each, role) for each in score)
    if not isinstance(score, SupportsFloat) or not 0 <= float(score) <= 1:
        raise UsageError(
            f'The {role} returned {result!r:.200}. It must return a bool, a score in 0..1 or {{"score": ...}}.'
        )
    return float(score)
