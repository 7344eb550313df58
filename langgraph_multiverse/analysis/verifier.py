"""The user's verifier, in any of its accepted shapes, as one function from a run to a score."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, SupportsFloat

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.twins import Work, blocking, twin

_NAMES = ("outputs", "inputs", "calls", "reference_outputs")


class Verifier:
    def __init__(self, function: Callable[..., Any], reference_outputs: Any = None, threshold: float = 0.5):
        if not callable(function):
            raise UsageError(
                f"A verifier is a function of the final state, not {type(function).__name__}. "
                'For example: lambda outputs: "42" in outputs["messages"][-1].text'
            )
        if not isinstance(threshold, int | float) or not 0 < threshold <= 1:
            raise UsageError(f"threshold must be above 0 and at most 1, not {threshold!r}.")
        self.function = function
        self.reference_outputs = reference_outputs
        self.threshold = threshold
        self._parameters = _parameters(function, has_reference=reference_outputs is not None)

    def score(self, run: Run) -> Work[float]:
        """The run's score in 0..1. Whatever the function raises is raised."""
        return self.score_of(lambda name: run.values if name == "outputs" else getattr(run, name))

    def score_of(self, lookup: Callable[[str], Any]) -> Work[float]:
        args, kwargs = [], {}
        for parameter, name in self._parameters:
            value = self.reference_outputs if name == "reference_outputs" else lookup(name)
            if parameter.kind is parameter.POSITIONAL_ONLY:
                args.append(value)
            else:
                kwargs[parameter.name] = value
        result = yield from blocking(self.function, *args, **kwargs)
        if inspect.isawaitable(result):
            result = yield from twin(_wait_for, _awaited, result)
        return _as_score(result)


def _parameters(function: Callable[..., Any], *, has_reference: bool) -> list[tuple[inspect.Parameter, str]]:
    """Each parameter to fill, and the name of what it gets."""
    lone = inspect.Parameter("outputs", inspect.Parameter.POSITIONAL_ONLY)
    try:
        every = list(inspect.signature(function).parameters.values())
    except ValueError:
        return [(lone, "outputs")]
    named = [p for p in every if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named and any(p.kind is p.VAR_KEYWORD for p in every):
        named = [
            inspect.Parameter(name, lone.KEYWORD_ONLY, default=None) for name in _NAMES if name != "calls"
        ]
    if not named and every:
        return [(lone, "outputs")]
    filled = [(p, p.name) for p in named if p.name in _NAMES]
    others = [p for p in named if p.name not in _NAMES and p.default is p.empty]
    if not filled and len(others) <= 1 and named:
        return [((others or named)[0], "outputs")]
    if others or not filled:
        problem = f"cannot fill {', '.join(p.name for p in others)}" if others else "takes no argument"
        raise UsageError(
            f"The verifier's signature does not fit: it {problem}. "
            f"Give it one parameter, for the final state, or name its parameters from {', '.join(_NAMES)}."
        )
    if not has_reference and any(name == "reference_outputs" and p.default is p.empty for p, name in filled):
        raise UsageError("The verifier takes reference_outputs. Pass reference_outputs= to the analysis.")
    return [(p, name) for p, name in filled if has_reference or name != "reference_outputs"]


def _as_score(result: Any) -> float:
    score = result
    if isinstance(score, Mapping):
        score = score.get("results", score.get("score"))
    score = getattr(score, "score", score)
    if (
        isinstance(score, list)
        and score
        and all(isinstance(s, Mapping) or hasattr(s, "score") for s in score)
    ):
        return min(map(_as_score, score))
    if not isinstance(score, SupportsFloat) or not 0 <= float(score) <= 1:
        raise UsageError(
            f'The verifier returned {result!r:.200}. It must return a bool, a score in 0..1 or {{"score": ...}}.'
        )
    return float(score)


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


def _wait_for(result: Awaitable[Any]) -> Any:
    # In a thread of its own, because a notebook's thread already runs a loop.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, _awaited(result)).result()
