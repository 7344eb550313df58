"""Drawing outcomes: stored ones as far as their cache allows, and the rest anew, several at a time."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from langgraph_multiverse.advice import advice_of
from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.checked_runs import CheckedRuns
from langgraph_multiverse.analysis.rollouts.credibility import Credibility
from langgraph_multiverse.analysis.rollouts.early_stop import EarlyStop
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, Outcome
from langgraph_multiverse.analysis.rollouts.pool import TaskPool
from langgraph_multiverse.analysis.rollouts.prompt_caches import together
from langgraph_multiverse.analysis.rollouts.roller import Roller
from langgraph_multiverse.errors import MultiverseError
from langgraph_multiverse.sync_async import Work, blocking

ACCIDENTS_IN_A_ROW = 8
"""So many mean that the provider or the verifier is down. It is two rounds at the default concurrency."""


class OutOfBudget(MultiverseError):
    """No more rollouts can be drawn: the budget is spent, or the provider or verifier keeps failing."""


class StartOver(Exception):
    """The stored rollouts will not do, so the analysis begins again without them."""

    def __init__(self, *, outdated: bool) -> None:
        self.outdated = outdated
        """Whether new rollouts contradict the stored ones."""


@dataclass
class _Batch:
    """One call of `draw`. A slot is a position in `arms`, where one arm may stand many times."""

    arms: Sequence[Arm]
    reuse: bool
    report: Callable[[], None]
    drawn: dict[int, Outcome] = field(default_factory=dict)
    """The outcomes so far, by slot."""


class Draws:
    """The outcomes that one analysis has drawn, and the drawing of more.

    Only `Roller.roll` runs in the pool. All counting and storing is done by the caller's own thread or task, as each
    rollout ends, so nothing here needs a lock.
    """

    def __init__(
        self,
        runs: CheckedRuns,
        roller: Roller,
        meter: BudgetMeter,
        credibility: Credibility,
        *,
        concurrency: int,
        stops_early: bool,
    ) -> None:
        """With `stops_early`, drawing ends once most rollouts lack a sandbox, a stub or a user."""
        self.outcomes: dict[Arm, list[Outcome]] = defaultdict(list)
        """In the order in which they were asked for, and without their runs."""
        self.needs: Counter[str] = Counter()
        """What would have decided the undecided ones, and how often each came up."""
        self.rolled = self.reused = self.undecided = 0
        self._runs = runs
        self._roller = roller
        self._meter = meter
        self._credibility = credibility
        self._concurrency = concurrency
        self._stops_early = stops_early
        self._early_stop = EarlyStop()
        self._accidents = 0

    @property
    def all_outcomes(self) -> list[Outcome]:
        return [outcome for drawn in self.outcomes.values() for outcome in drawn]

    def draw(self, arms: Sequence[Arm], report: Callable[[], None], *, reuse: bool) -> Work[list[Outcome]]:
        """One outcome for each arm listed. `report` is called after each. If it raises, those so far still count."""
        batch = _Batch(arms, reuse, report)
        try:
            while wanted := self._take_stored(batch):
                ordered = together(wanted, arms) if self._roller.has_long_prompts else wanted
                try:
                    yield from self._roll_out(batch, deque(ordered))
                except OutOfBudget:
                    self._take_stored(batch)
                    raise
        finally:
            for slot in sorted(batch.drawn):
                self.outcomes[arms[slot]].append(batch.drawn[slot].model_copy(update={"run": None}))
        return [batch.drawn[slot] for slot in range(len(arms))]

    def start_over(self, *, outdated: bool) -> Work[None]:
        """Forget what was drawn. The caches hand out again what this analysis has paid for, and nothing older."""
        for cache in self._runs.caches:
            yield from blocking(cache.start_over, outdated=outdated)
        self.outcomes.clear()
        self.needs.clear()
        self._early_stop = EarlyStop()
        self.reused = self.undecided = 0

    def forget_accidents(self) -> None:
        """Let drawing go on, however many of the last rollouts could not be judged."""
        self._accidents = 0

    def _take_stored(self, batch: _Batch) -> list[int]:
        """Fill slots with stored outcomes.

        Returns the slots to roll out next: those that no stored outcome could fill, and one of each other arm.
        """
        cache = self._runs.cache
        if any(cache(arm).is_outdated(arm.key, self._meter.models) for arm in set(batch.arms)):
            raise StartOver(outdated=True)
        empty: dict[Arm, list[int]] = defaultdict(list)
        for slot, arm in enumerate(batch.arms):
            if slot in batch.drawn:
                continue
            if batch.reuse and (taken := cache(arm).take(arm.key)):
                outcome, is_reused = taken
                self.reused += is_reused
                self._fill(batch, slot, outcome)
            else:
                empty[arm].append(slot)
        left = {arm: cache(arm).left(arm.key) if batch.reuse else 0 for arm in empty}
        return sorted(slot for arm, slots in empty.items() for slot in slots[: max(1, len(slots) - left[arm])])

    def _roll_out(self, batch: _Batch, waiting: deque[int]) -> Work[None]:
        """Fill these slots with new rollouts. However it ends, their outcomes are stored and none runs on."""
        pool: TaskPool[int, Outcome] = TaskPool(self._concurrency)
        arms, meter = batch.arms, self._meter
        caches = {self._runs.cache(arms[slot]) for slot in waiting}
        try:
            while waiting or pool.running:
                yield from self._start(pool, arms, waiting)
                for slot, outcome in (yield from pool.finished()):
                    self.rolled += 1
                    self._runs.cache(arms[slot]).add(arms[slot].key, outcome)
                    self._fill(batch, slot, outcome)
                for cache in caches:
                    if cache.due:
                        yield from blocking(cache.save, meter.models)
        except BaseException:
            meter.halted.set()
            raise
        finally:
            try:
                for cache in caches:
                    yield from blocking(cache.save, meter.models)
                for cache in () if self._credibility.is_worth_storing else self._runs.caches:
                    yield from blocking(cache.retract)
            finally:
                yield from pool.close()
                meter.halted.clear()

    def _start(self, pool: TaskPool[int, Outcome], arms: Sequence[Arm], waiting: deque[int]) -> Work[None]:
        """Start waiting rollouts while the pool has room. It raises `OutOfBudget` if none is or can be under way."""
        while waiting and len(pool.running) < self._concurrency:
            # A rollout that cannot finish would be paid for and tell nothing.
            promised = sum(arms[slot].price for slot in (waiting[0], *pool.running))
            if obstacle := self._obstacle(promised):
                if pool.running:
                    return
                self.needs[obstacle] += 1
                raise OutOfBudget(obstacle)
            yield from pool.start(waiting[0], self._roller.roll(arms[waiting[0]]))
            waiting.popleft()

    def _obstacle(self, calls: int) -> str | None:
        """Why so many more live calls should not be made, if there is a reason."""
        if doubt := self._credibility.doubt:
            return doubt
        if limit := self._meter.lacking(calls):
            return self._meter.exhausted(limit)
        if self._accidents >= ACCIDENTS_IN_A_ROW:
            return f"The analysis stopped after {ACCIDENTS_IN_A_ROW} rollouts in a row could not be judged."
        return self._early_stop.reason(self._meter.calls) if self._stops_early else None

    def _fill(self, batch: _Batch, slot: int, outcome: Outcome) -> None:
        """Give a slot its outcome, count that, and report progress."""
        batch.drawn[slot] = outcome
        self._early_stop.note(outcome)
        self._accidents = self._accidents + 1 if outcome.accident else 0
        if outcome.need:
            limit = self._obstacle(1) if advice_of(outcome.need).code == "out_of_budget" else None
            self.needs[limit or outcome.need] += 1
            self.undecided += 1
        batch.report()
