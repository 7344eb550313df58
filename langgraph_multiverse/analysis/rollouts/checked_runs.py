"""Checking, before anything is paid for, that a run replays and that its verifier can judge it."""

from collections.abc import Iterator

from langgraph_multiverse.analysis.options import Settings, default_calls
from langgraph_multiverse.analysis.rollouts.analysed_run import AnalysedRun
from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.cache import RolloutCache
from langgraph_multiverse.analysis.rollouts.credibility import Credibility
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, Outcome, count_model_calls
from langgraph_multiverse.analysis.rollouts.rebasing import rebased
from langgraph_multiverse.analysis.rollouts.scoring import Scorer
from langgraph_multiverse.importing.rebase import OUTDATED
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.rollouts import new_runner
from langgraph_multiverse.sync_async import Work, blocking


class CheckedRuns:
    """The runs of one analysis that are known to replay, each with its own outcome and its thread's stored rollouts."""

    def __init__(
        self,
        engine: Engine,
        scorer: Scorer,
        options: Settings,
        meter: BudgetMeter,
        credibility: Credibility,
        step: int | None,
    ) -> None:
        """With `step`, each run is judged as it stood after that step."""
        self._engine = engine
        self._scorer = scorer
        self._options = options
        self._meter = meter
        self._credibility = credibility
        self._step = step
        self._analysed: dict[Run, AnalysedRun] = {}
        self._outcomes: dict[Run, Outcome] = {}
        self._caches: dict[str, RolloutCache] = {}
        self._model_calls = 0

    def __getitem__(self, run: Run) -> AnalysedRun:
        return self._analysed[run]

    def __iter__(self) -> Iterator[Run]:
        return iter(self._analysed)

    @property
    def caches(self) -> list[RolloutCache]:
        """The stored rollouts of all their threads."""
        return list(self._caches.values())

    def cache(self, arm: Arm) -> RolloutCache:
        """The stored rollouts of the thread that an arm is of."""
        return self._caches[arm.run.thread_id]

    def check(self, run: Run, reference_outputs: object) -> Work[Outcome]:
        """The run's own outcome. The first time, this replays it, and raises unless it comes out as recorded."""
        if run in self._outcomes:
            return self._outcomes[run]
        engine, options, thread_id = self._engine, self._options, run.thread_id
        runner = yield from new_runner(engine, run, policy=options.policy)
        analysed = AnalysedRun(run, runner, self._scorer.given(reference_outputs), options)
        if thread_id not in self._caches:
            self._caches[thread_id] = yield from blocking(RolloutCache, engine.store, thread_id, reuse=options.reuse)
        self._meter.expect_calls_of(run)
        model_calls = self._model_calls + count_model_calls(run)
        self._meter.allow(default_calls(model_calls))
        outcome = yield from analysed.check(self._meter, self._step)
        self._analysed[run], self._outcomes[run], self._model_calls = analysed, outcome, model_calls
        if self._step is None:
            self._credibility.note_verdict(run, run, None, outcome)
        if outcome.passed is False:
            self._credibility.note_failure(run, runner.served_nodes)
        return outcome

    def on_todays_code(self, run: Run, reference_outputs: object) -> Work[Run]:
        """Check the run or, if today's code does not replay it, its rebase. Returns the one that was checked."""
        try:
            yield from self.check(run, reference_outputs)
        except OUTDATED as error:
            run = yield from rebased(self._engine, run, self._options.policy, error)
            yield from self.check(run, reference_outputs)
        return run

    def check_failure(self, run: Run, reference_outputs: object) -> Work[Outcome]:
        """A judge that passes a run which is said to have failed has not seen what went wrong, so that is undecided."""
        outcome = yield from self.check(run, reference_outputs)
        if outcome.passed and self._scorer.verifier.is_judge:
            return Outcome(need=f"The judge passes run {run.thread_id!r}. If it did go wrong, say more exactly how.")
        return outcome

    def check_usable(self, run: Run, reference_outputs: object) -> Work[Outcome]:
        """If a run that has ended cannot be judged, neither can its rollouts, so the evidence is distrusted."""
        outcome = yield from self.check(run, reference_outputs)
        if run.status in ("completed", "failed") or self._step is not None:
            self._credibility.distrust(outcome.need)
        return outcome

    def check_success(self, run: Run, reference_outputs: object) -> Work[Outcome]:
        """A judge that fails a run which is said to have passed cannot be believed, so the evidence is distrusted."""
        outcome = yield from self.check_usable(run, reference_outputs)
        if outcome.passed is False and self._scorer.verifier.is_judge:
            need = f"The judge fails the guard {run.thread_id!r}. Word its sentence so that it fits every run."
            self._credibility.distrust(need)
        return outcome
