"""Carrying out one rollout, in this process or on a worker, and judging it."""

import time
from collections import defaultdict

from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.checked_runs import CheckedRuns
from langgraph_multiverse.analysis.rollouts.credibility import Credibility, undecided
from langgraph_multiverse.analysis.rollouts.outcomes import CUT_SHORT, Arm, Outcome
from langgraph_multiverse.analysis.rollouts.prompt_caches import SHORTEST_CACHED, Opener, OpeningMeter
from langgraph_multiverse.analysis.rollouts.scoring import Rolled, roll
from langgraph_multiverse.analysis.rollouts.workers import WorkerLost, Workers
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.sandbox import SetUpError
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work


class Roller:
    """Turns an arm into one new outcome. Many threads or tasks call it at once."""

    def __init__(
        self, runs: CheckedRuns, meter: BudgetMeter, credibility: Credibility, workers: Workers | None, *, trace: bool
    ) -> None:
        self.passing: dict[Arm, Run] = {}
        """Each arm's first rollout that passed, of those that ran in this process and so can still be stored."""
        self._runs = runs
        self._meter = meter
        self._credibility = credibility
        self._workers = workers
        self._trace = trace
        self._openers: dict[Arm, Opener] = defaultdict(Opener)

    @property
    def has_long_prompts(self) -> bool:
        """Whether calls are long enough for a provider to cache their prompts."""
        return self._meter.largest["tokens"] >= SHORTEST_CACHED

    def roll(self, arm: Arm, *, here: bool = False) -> Work[Outcome]:
        """A new rollout's outcome. With `here` it runs in this process, even if there are workers."""
        started = time.time()
        try:
            rolled, outcome, receipts = yield from self._play(arm, here=here)
        except (WorkerLost, SetUpError) as error:
            return Outcome(need=str(error), accident=True, started=started, departed=arm.step)
        except Stop:
            return CUT_SHORT.model_copy(update={"started": started, "departed": arm.step})
        outcome = outcome or undecided(rolled) or ((yield from self.judge(arm, rolled)) if arm.is_judged else Outcome())
        self._credibility.note_responses(receipts)
        self._credibility.note_verdict(arm.run, rolled, arm.reference_outputs, outcome)
        if outcome.passed and rolled.tree is not None:
            self.passing.setdefault(arm, rolled)
        return self._runs[arm.run].described(outcome, arm, rolled, started)

    def judge(self, arm: Arm, rolled: Run) -> Work[Outcome]:
        """What the verifier says of a rollout whose sandbox has closed."""
        scorer = self._runs[arm.run].scorer(arm)
        try:
            return (yield from self._meter.in_time(scorer.outcome(rolled, None, self._meter)))
        except Stop:
            return CUT_SHORT

    def _play(self, arm: Arm, *, here: bool) -> Work[Rolled]:
        """Run the graph. A verifier that takes the world goes along, to judge while the sandbox is open."""
        analysed = self._runs[arm.run]
        scorer = analysed.scorer(arm)
        early = scorer if scorer.verifier.wants_world and arm.is_judged else None
        opener = self._openers[arm] if self.has_long_prompts else None
        if self._workers and not here:
            # A worker's calls are out of sight, so there the whole of the first rollout goes ahead.
            work = self._workers.roll(analysed.runner, arm, early, self._trace)
            return opener.open(work) if opener else work
        meter = OpeningMeter(self._meter, opener) if opener else self._meter
        return roll(analysed.runner, early, meter, trace=self._trace, **arm.options)
