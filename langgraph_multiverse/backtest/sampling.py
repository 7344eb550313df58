"""Drawing rollouts of both versions under one budget."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, Unpack

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.analysis.options import Settings
from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.credibility import Credibility
from langgraph_multiverse.analysis.rollouts.outcomes import CUT_SHORT, Outcome
from langgraph_multiverse.analysis.rollouts.pool import each_at_once
from langgraph_multiverse.analysis.rollouts.scoring import Rolled, Scorer
from langgraph_multiverse.backtest.changes import Fork
from langgraph_multiverse.backtest.versions import Version
from langgraph_multiverse.errors import SandboxError
from langgraph_multiverse.records.analysis import Progress
from langgraph_multiverse.records.policy import PolicyKeys
from langgraph_multiverse.records.run import Cost
from langgraph_multiverse.render.formats import money
from langgraph_multiverse.replay.sandbox import SetUpError
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work

K = TypeVar("K")
T = TypeVar("T")

OUT_OF_BUDGET = Advice("The budget ran out. Raise ", way_out("budget"), ", or allow a wider ", way_out("margin"), ".")


def _out_of_dollars(meter: BudgetMeter) -> Advice:
    if meter.unpriced and not meter.is_capped:
        return meter.exhausted("dollars")
    return Advice(f"The budget of {money(meter.budget.dollars or 0)} ran out. Raise ", way_out("budget_dollars"), ".")


class Sampler:
    """The budget, the progress and the needs of one backtest."""

    def __init__(self, options: Settings, meter: BudgetMeter, role: str) -> None:
        self.options, self.meter = options, meter
        self.credibility = Credibility(role)
        self.needs: Counter[str] = Counter()
        self._rng = random.Random(options.seed or 0)
        self._rollouts = 0

    @property
    def cost(self) -> Cost:
        """What has been spent so far."""
        return self.meter.cost.model_copy(update={"rollouts": self._rollouts})

    def in_turn(self, items: Sequence[K]) -> Iterator[K]:
        """The items in random order without end, each once before any twice."""
        while True:
            yield from self._rng.sample(items, len(items))

    def can_pay(self, calls: int) -> bool:
        """Whether to go on with so many more calls. If the budget forbids it, that becomes a need."""
        if limit := self.meter.lacking(calls):
            self.needs[_out_of_dollars(self.meter) if limit == "dollars" else OUT_OF_BUDGET] += 1
            return False
        return not self.credibility.doubt

    def each(self, items: Sequence[K], work: Callable[[K], Work[T]], phase: str) -> Work[list[T]]:
        """Do the work for each item, several at once, and report progress. `phase` may have `{done}` and `{total}`."""

        def report(done: int) -> None:
            if progress := self.options.progress:
                said = phase.format(done=done, total=len(items))
                progress(Progress(task="backtest", phase=said, cost=self.cost, budget=self.meter.budget))

        return each_at_once(items, work, self.options.concurrency, report, self.meter.halted.set)

    def roll_out(
        self, version: Version, fork: Fork, scorer: Scorer | None, **policy: Unpack[PolicyKeys]
    ) -> Work[Rolled | Outcome]:
        """One rollout of a version. If it could not be made, an undecided `Outcome` that says why."""
        try:
            rolled = yield from version.roll_out(fork.run, fork.step, self.meter, scorer, **policy)
        except (SetUpError, SandboxError) as error:
            return Outcome(need=error.advice, accident=True)
        except Stop:
            return CUT_SHORT
        self._rollouts += 1
        self.credibility.note_responses(rolled.receipts)
        return rolled
