"""The analyses as methods of `Multiverse`. numpy and scipy load only when one is called."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Unpack

from langgraph_multiverse.analysis.options import Options, refuse_unknown
from langgraph_multiverse.records.analysis import Attribution, Drift, Faithfulness, Shapley
from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.records.validation import Case, Validation
from langgraph_multiverse.sync_async import Work, blocking, run_async, run_sync

if TYPE_CHECKING:
    from langgraph_multiverse.replay.engine import Engine

Check = Callable[..., Any]


class AttributeOptions(Options, total=False):
    forced: Mapping[int, Any] | None
    search_inputs: bool


class ShapleyOptions(Options, total=False):
    over: Literal["steps", "inputs"]
    among: Iterable[Any] | None
    permutations: int
    repeats: int


class FaithfulnessOptions(Options, total=False):
    steps: Iterable[Step | int] | None
    mask: str | Callable[[str], str]
    answer: Callable[[Any], Any] | None
    repeats: int


class DriftOptions(Options, total=False):
    state_scorer: Check | None
    repeats: int


class ValidateOptions(Options, total=False):
    repeats: int


_ANALYSES: dict[str, tuple[str, Any]] = {
    "attribute": ("attribution", AttributeOptions),
    "shapley": ("shapley", ShapleyOptions),
    "faithfulness": ("faithfulness", FaithfulnessOptions),
    "drift": ("drift", DriftOptions),
}


class Analyses:
    engine: "Engine"

    def attribute(self, run: Run | str, verifier: Check, **options: Unpack[AttributeOptions]) -> Attribution:
        """Find the step that lost a run or, if redoing never helps, the inputs that doom it."""
        result: Attribution = run_sync(self._analyse("attribute", run, verifier, options))
        return result

    async def aattribute(self, run: Run | str, verifier: Check, **options: Unpack[AttributeOptions]) -> Attribution:
        result: Attribution = await run_async(self._analyse("attribute", run, verifier, options))
        return result

    def shapley(self, run: Run | str, verifier: Check, **options: Unpack[ShapleyOptions]) -> Shapley:
        """Share the blame for a failure among the run's steps, or among its inputs."""
        result: Shapley = run_sync(self._analyse("shapley", run, verifier, options))
        return result

    async def ashapley(self, run: Run | str, verifier: Check, **options: Unpack[ShapleyOptions]) -> Shapley:
        result: Shapley = await run_async(self._analyse("shapley", run, verifier, options))
        return result

    def faithfulness(self, run: Run | str, verifier: Check, **options: Unpack[FaithfulnessOptions]) -> Faithfulness:
        """Mask the run's reasoning, to learn whether it caused the answer."""
        result: Faithfulness = run_sync(self._analyse("faithfulness", run, verifier, options))
        return result

    async def afaithfulness(
        self, run: Run | str, verifier: Check, **options: Unpack[FaithfulnessOptions]
    ) -> Faithfulness:
        result: Faithfulness = await run_async(self._analyse("faithfulness", run, verifier, options))
        return result

    def drift(self, run: Run | str, verifier: Check, **options: Unpack[DriftOptions]) -> Drift:
        """Chart the run's chance of success, and its health, from step to step."""
        result: Drift = run_sync(self._analyse("drift", run, verifier, options))
        return result

    async def adrift(self, run: Run | str, verifier: Check, **options: Unpack[DriftOptions]) -> Drift:
        result: Drift = await run_async(self._analyse("drift", run, verifier, options))
        return result

    def validate(
        self, fix: Repair, verifier: Check, cases: Iterable[Case], **options: Unpack[ValidateOptions]
    ) -> Validation:
        """Try a fix on other runs and on new inputs, each beside a control without it."""
        return run_sync(self._validate(fix, verifier, cases, options))

    async def avalidate(
        self, fix: Repair, verifier: Check, cases: Iterable[Case], **options: Unpack[ValidateOptions]
    ) -> Validation:
        return await run_async(self._validate(fix, verifier, cases, options))

    def _validate(self, fix: Repair, verifier: Check, cases: Iterable[Case], options: Any) -> Work[Validation]:
        from langgraph_multiverse.analysis.validation import validate

        refuse_unknown(options, ValidateOptions.__optional_keys__)
        return validate(self.engine, fix, verifier, list(cases), **options)

    def _analyse(self, task: str, run: Run | str, verifier: Check, options: Mapping[str, Any]) -> Work[Any]:
        from langgraph_multiverse.analysis.rollouts.sampler import Rollouts

        module, known = _ANALYSES[task]
        refuse_unknown(options, known.__optional_keys__)
        shared = {name: value for name, value in options.items() if name in {*Options.__optional_keys__, "answer"}}
        # An analysis may start over, and an iterator would then be empty.
        own = {name: list(v) if isinstance(v, Iterator) else v for name, v in options.items() if name not in shared}
        rollouts = Rollouts(self.engine, verifier, task=task, **shared)
        analyse = getattr(import_module(f"{__package__}.{module}"), task)
        subject = yield from blocking(self.engine.run, run)
        return (yield from rollouts.conduct(partial(analyse, rollouts, subject, **own)))
