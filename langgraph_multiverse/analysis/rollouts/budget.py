"""One budget over every live model call of an analysis, whichever thread or task makes it."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.analysis.rollouts.deadline import Overdue, within
from langgraph_multiverse.analysis.rollouts.token_limits import most_read, most_written, text_size
from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.merkle import call_usage
from langgraph_multiverse.providers.failures import asked_delay, is_transient
from langgraph_multiverse.providers.prices import Usage, asked_of, usage_of
from langgraph_multiverse.records.analysis import Budget
from langgraph_multiverse.records.run import Cost, Run
from langgraph_multiverse.render.formats import money
from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work, twin

T = TypeVar("T")

ATTEMPTS = 6
"""How often a call is made before a failure that may pass, such as a rate limit, is given up on."""
LONGEST_PAUSE = 60.0
"""In seconds. A provider that asks for a longer one is tried again sooner."""
POLL_SECONDS = 0.01
"""How often a call that waits for others looks again."""
_BACKOFF = wait_random_exponential(multiplier=0.5, max=20)


DEFAULT_DOLLARS = 5.0
"""Half of what attributing a real conversation has cost at GPT-4o's list price, with no prompt cached."""
LONG_ANSWER = 4_096
"""In tokens. The default cap sets this aside, since a whole output limit can cost more than the cap itself."""


class CappedBudget(Budget):
    """A limit on calls under which the default cap on dollars still holds, for a form that always states its calls."""


@dataclass
class Account:
    """Tokens or dollars: an amount that is known only after a call, so that the call first sets its most aside."""

    spent: float = 0
    held: float = 0
    largest: float = 0
    """The most that one call has used. It stands in for what a request does not show."""
    ceiling: float = 0
    """The most that one call has had to set aside."""

    def room_for(self, calls: int) -> float:
        """What so many more calls need. Each gives back what it did not use, so only the last needs its ceiling."""
        return (calls - 1) * self.largest + max(self.ceiling, 2 * self.largest) if calls else 0


class Reading(NamedTuple):
    """What a worker's meter has seen."""

    calls: int
    accounts: dict[str, Account]
    usage: Usage
    unpriced: str | None
    models: frozenset[tuple[str, str]]


class BudgetMeter:
    """Counts an analysis's live calls, tokens, dollars and seconds, and stops a rollout that would pass the budget.

    Calls and seconds can be checked before a call is made. Tokens and dollars are known only afterwards, while other
    calls are under way. So each call first holds the most that it could use, waiting if others hold too much, and then
    gives back the rest. A rollout in another process cannot ask, so it gets a loan for a meter of its own: `lend` holds
    that, and `settle` charges what was really spent.
    """

    def __init__(self, budget: Budget, *, is_capped: bool = False, may_grow: bool = False) -> None:
        """With `is_capped`, the limit on dollars is the default one: it binds only the calls that have a price.

        With `may_grow`, the limit on calls is a default too, which `allow` raises.
        """
        self.budget = budget
        self.is_capped = is_capped
        self.calls = 0
        self.accounts = {"tokens": Account(), "dollars": Account()}
        self.unpriced: str | None = None
        """The name of a model whose answer could not be priced."""
        self.models: frozenset[tuple[str, str]] = frozenset()
        """The names by which models were called, each with a name that its provider answered with."""
        self.halted = threading.Event()
        """Set when the analysis is interrupted, so that rollouts in other threads end at their next call."""
        self._may_grow = may_grow
        self._usage = Usage()
        self._started = time.monotonic()
        self._lock = threading.Lock()

    @classmethod
    def for_given(cls, budget: Budget, default_calls: int | None = None) -> "BudgetMeter":
        """The meter for a caller's budget, which is capped in dollars unless it says how much may be spent."""
        is_capped = isinstance(budget, CappedBudget) or (budget.calls, budget.tokens, budget.dollars) == (None,) * 3
        calls = default_calls if budget.calls is None else budget.calls
        return cls(budget.model_copy(update={"calls": calls}), is_capped=is_capped, may_grow=budget.calls is None)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def cost(self) -> Cost:
        return Cost(
            model_calls=self.calls,
            tokens=int(self.accounts["tokens"].spent),
            seconds=self.seconds,
            input_tokens=self._usage.input,
            cached_tokens=self._usage.cached,
            output_tokens=self._usage.output,
            dollars=None if self.unpriced else self.accounts["dollars"].spent,
        )

    @property
    def calls_left(self) -> int:
        return sys.maxsize if self.budget.calls is None else self.budget.calls - self.calls

    @property
    def reading(self) -> Reading:
        """What it has counted, for a worker to send back to `settle`."""
        return Reading(self.calls, self.accounts, self._usage, self.unpriced, self.models)

    @property
    def largest(self) -> dict[str, float]:
        """The most that one call has used, in tokens and in dollars."""
        return {unit: account.largest for unit, account in self.accounts.items()}

    def allow(self, calls: int) -> None:
        """Raise the limit to so many calls, unless the caller gave a number."""
        if self._may_grow:
            self.budget = self.budget.model_copy(update={"calls": max(calls, self.budget.calls or 0)})

    def expect(self, largest: dict[str, float]) -> None:
        """Note that calls may be as large as this, in each unit."""
        for unit, amount in largest.items():
            self.accounts[unit].largest = max(self.accounts[unit].largest, amount)
        if largest.get("dollars"):
            self._cap()

    def expect_calls_of(self, run: Run) -> None:
        """Expect calls as large as this run's.

        Raises if the caller limits dollars, and this run's model has no price.
        """
        calls = [each for each in run.tree.entries if type(each) is CallEntry and each.kind == "model"]
        usages = [call_usage(call) for call in calls if call.tokens]
        tokens, dollars = [call.tokens for call in calls], [usage.dollars or 0 for usage in usages]
        self.expect({"tokens": max(tokens, default=0), "dollars": max(dollars, default=0)})
        is_todays = not (run.imported_from or run.rebased_from)
        if usages and is_todays and self._needs_prices and not any(usage.is_priced for usage in usages):
            raise UsageError(_no_price(usages[0].model or calls[0].name))

    def call(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]:
        """Make one live call, again if its failure may pass. `reply` finds the message in what an attempt gives."""
        # Setting up retries would be an eighth of a rollout's overhead, so it waits for the first refusal.
        try:
            return (yield from self._once(attempt, request, reply))
        except Exception as error:
            if not is_transient(error):
                raise
            refusal = error
        pauses: list[float] = []
        for trial in Retrying(
            retry=retry_if_exception(is_transient),
            wait=_pause,
            stop=stop_after_attempt(ATTEMPTS),
            sleep=pauses.append,
            reraise=True,
        ):
            if pauses:
                yield from self._sleep(pauses.pop())
            with trial:
                if trial.retry_state.attempt_number == 1:
                    raise refusal
                return (yield from self._once(attempt, request, reply))
        raise AssertionError("tenacity raises the last error")

    def in_time(self, work: Work[T]) -> Work[T]:
        """Do the work, or raise `Stop` if the seconds run out before it ends."""
        if self.budget.seconds is None:
            return (yield from work)
        try:
            if self._seconds_left <= 0:
                raise Overdue
            return (yield from within(self._seconds_left, work))
        except Overdue:
            raise _ran_out("seconds") from None

    def lacking(self, calls: int) -> str | None:
        """The limit that so many more calls would break, if any."""
        if calls > self.calls_left:
            return "calls"
        if calls and self.unpriced and self._needs_prices:
            return "dollars"
        for unit, account in self.accounts.items():
            if calls and account.room_for(calls) > self._left(unit):
                return unit
        return "seconds" if self._seconds_left <= 0 else None

    def exhausted(self, limit: str) -> Advice:
        """What to say of a limit that is `lacking`."""
        if limit == "dollars" and self.unpriced and self._needs_prices:
            return _no_price(self.unpriced)
        most, ceiling = getattr(self.budget, limit), self.accounts.get(limit, Account()).ceiling
        whole = money(most) if limit == "dollars" else f"{most:,} {limit}"
        one = money(ceiling) if limit == "dollars" else f"{ceiling:,.0f}"
        room = f" One call may use up to {one}." if ceiling else ""
        return Advice(
            f"The budget of {whole} ran out.{room} Run the analysis again, with a larger ",
            way_out("budget_dollars" if limit == "dollars" else "budget"),
            " if you like: it continues where it stopped.",
            code="out_of_budget",
        )

    def part(self, share: float) -> Budget:
        """A budget that allows only this share of what is left."""
        spent = {"calls": self.calls, "seconds": self.seconds} | {u: each.spent for u, each in self.accounts.items()}
        limits = {name: (spent[name], limit) for name, limit in self.budget if limit is not None}
        return Budget(**{name: type(most)(used + (most - used) * share) for name, (used, most) in limits.items()})

    def lend(self, calls: int, most: int, borrowers: int) -> Work[Budget]:
        """Set a share aside for a rollout of about `calls` that runs out of reach. `settle` ends the loan."""
        limited = {unit: self.accounts[unit] for unit in self._limited}
        wanted = {unit: max(each.room_for(calls + 2), self._left(unit) / borrowers) for unit, each in limited.items()}
        held = yield from self._hold({unit: each.room_for(calls) for unit, each in limited.items()}, wanted)
        with self._lock:
            share = min(most, max(calls, self.calls_left // borrowers), self.calls_left)
            self.calls += share
        seconds = None if self.budget.seconds is None else max(0.0, self._seconds_left)
        return Budget(share, int(held["tokens"]) if "tokens" in held else None, seconds, held.get("dollars"))

    def settle(self, loan: Budget, spent: Reading | None) -> None:
        """End a loan, and charge what its rollout spent.

        With no word of what was spent, as from a worker that died, the whole loan counts as spent.
        """
        lent = {unit: getattr(loan, unit) or 0 for unit in self.accounts}
        if spent is None:
            whole = {unit: Account(spent=amount) for unit, amount in lent.items()}
            unknown = "of a worker that was lost" if loan.dollars is None else None
            spent = Reading(loan.calls or 0, whole, Usage(), unknown, frozenset())
        with self._lock:
            self.calls += spent.calls - (loan.calls or 0)
            for unit, theirs in spent.accounts.items():
                account = self.accounts[unit]
                account.held -= lent[unit]
                account.spent += theirs.spent
                account.ceiling = max(account.ceiling, theirs.ceiling)
            self.expect({unit: theirs.largest for unit, theirs in spent.accounts.items()})
            self._count(spent.usage)
            self.unpriced = self.unpriced or spent.unpriced
            self.models |= spent.models

    @property
    def _needs_prices(self) -> bool:
        """Whether the caller limited dollars, so that a call with no price cannot be allowed."""
        return self.budget.dollars is not None and not self.is_capped

    @property
    def _limited(self) -> list[str]:
        """Those of tokens and dollars that have a limit."""
        return [unit for unit in self.accounts if getattr(self.budget, unit) is not None]

    @property
    def _seconds_left(self) -> float:
        return math.inf if self.budget.seconds is None else self.budget.seconds - self.seconds

    def _left(self, unit: str) -> float:
        limit: float | None = getattr(self.budget, unit)
        return math.inf if limit is None else limit - self.accounts[unit].spent

    def _cap(self) -> None:
        """Put the default limit on dollars in force, now that a model is known to have a price."""
        if self.is_capped and self.budget.dollars is None:
            self.budget = self.budget.model_copy(update={"dollars": DEFAULT_DOLLARS})

    def _sleep(self, seconds: float) -> Work[Any]:
        return twin(self.halted.wait, asyncio.sleep, max(0.0, min(seconds, self._seconds_left)))

    def _hold(self, least: dict[str, float], most: dict[str, float]) -> Work[dict[str, float]]:
        """Set tokens and dollars aside, once the calls under way have left enough of both."""
        while True:
            with self._lock:
                self._require(0, least)
                # Sums of fractions leave a speck in `held`, which must not keep a lone call waiting for ever.
                free = {unit: self._left(unit) - round(self.accounts[unit].held, 9) for unit in least}
                if all(free[unit] >= amount for unit, amount in least.items()):
                    held = {unit: min(most[unit], free[unit]) for unit in least}
                    held |= {"tokens": int(held["tokens"])} if "tokens" in held else {}
                    for unit, amount in held.items():
                        self.accounts[unit].held += amount
                    return held
            yield from self._sleep(POLL_SECONDS)

    def _require(self, calls: int, amounts: dict[str, float]) -> None:
        """Raise `Stop` unless the budget has room for so many calls and these amounts."""
        if self.halted.is_set():
            raise Stop("The analysis was interrupted.")
        if self.unpriced and self._needs_prices:
            raise _ran_out("dollars")
        short = {"calls": calls > self.calls_left} | {unit: each > self._left(unit) for unit, each in amounts.items()}
        for limit, is_short in (short | {"seconds": self._seconds_left <= 0}).items():
            if is_short:
                raise _ran_out(limit)

    def _once(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]:
        """Make one attempt at a call: hold the most that it can use, and then charge what it did use."""
        asked = self._priced(request.model)
        if asked.is_priced:
            self._cap()
        read = most_read(request) if self._limited else 0
        ceilings = self._ceilings(request, asked._replace(input=read))
        held = (yield from self._hold(ceilings, ceilings)) if ceilings else {}
        used: dict[str, float] = {}
        try:
            with self._lock:
                self._require(1, {})
                self.calls += 1
            try:
                result = yield from self.in_time(attempt())
            except Stop:
                used = held  # The provider may yet finish the call, and bill it.
                raise
            used = self._note(request.model, reply(result), asked._replace(input=read), held)
            return result
        finally:
            with self._lock:
                for unit, account in self.accounts.items():
                    account.held -= held.get(unit, 0)
                    account.spent += used.get(unit, 0)

    def _priced(self, model: object) -> Usage:
        """The model that a client's calls are billed as. Only its answers tell which one is behind a deployment."""
        asked = asked_of(model)
        answered = (asked._replace(model=name) for called, name in self.models if called == _name_of(model))
        return next((each for each in (asked, *answered) if each.is_priced), asked)

    def _ceilings(self, request: LiveRequest, asked: Usage) -> dict[str, float]:
        """The most that a call can use, in each unit that is limited."""
        if not (units := self._limited):
            return {}
        written = most_written(request) or 0
        most = {"tokens": float(asked.input + written)}
        if "dollars" in units:
            asked = asked._replace(output=min(written, LONG_ANSWER) if self.is_capped else written)
            # Writing a prompt to a cache costs more than only reading it.
            dearest = asked._replace(written=asked.input, written_for_an_hour=asked.input)
            most["dollars"] = max(asked.dollars or 0, dearest.dollars or 0)
        with self._lock:
            guesses = {unit: 2 * self.accounts[unit].largest for unit in units}
            ceilings = {
                unit: max(most[unit], guess) if written else most[unit] + guess for unit, guess in guesses.items()
            }
            for unit, amount in ceilings.items():
                self.accounts[unit].ceiling = max(self.accounts[unit].ceiling, amount)
        return ceilings

    def _note(self, model: object, message: Any, asked: Usage, held: dict[str, float]) -> dict[str, float]:
        """Take in the usage that an answer reports. Returns the tokens and dollars to charge for it."""
        usage = usage_of(message)
        billed = usage if usage.is_priced else usage._replace(model=asked.model, provider=asked.provider)
        tokens, dollars = tokens_of(message), billed.dollars if usage.input or usage.output else None
        largest = {"tokens": tokens, "dollars": dollars or 0}
        if held and not tokens:
            # Or a model that reports no usage would never reach its limit.
            sized = billed._replace(input=asked.input, output=text_size(message))
            tokens = int(min(sized.input + sized.output, held.get("tokens", 0)))
            dollars = min(sized.dollars or 0, held["dollars"]) if sized.is_priced and "dollars" in held else None
        with self._lock:
            self.expect(largest)
            self._count(usage)
            if dollars is None:
                self.unpriced = billed.model or type(model).__name__
            if usage.model:
                self.models |= {(_name_of(model), usage.model)}
        return {"tokens": tokens, "dollars": dollars or 0}

    def _count(self, usage: Usage) -> None:
        own = self._usage
        self._usage = Usage(
            input=own.input + usage.input, output=own.output + usage.output, cached=own.cached + usage.cached
        )


def _name_of(model: object) -> str:
    asked = getattr(model, "model_name", None) or getattr(model, "model", None)
    return asked if isinstance(asked, str) else type(model).__name__


def _no_price(model: str) -> Advice:
    return Advice(
        f"The model {model!r} has no known price, so a limit on dollars cannot be held. Limit calls or tokens with ",
        way_out("budget"),
        ", or upgrade genai-prices if the model is new.",
    )


def _ran_out(limit: str) -> Stop:
    return Stop(Advice(f"The budget ran out of {limit}.", code="out_of_budget"))


def _pause(state: RetryCallState) -> float:
    """The seconds before the next attempt: what the provider asked for, or else a growing random time."""
    error = state.outcome.exception() if state.outcome else None
    asked = asked_delay(error) if error else None
    return _BACKOFF(state) if asked is None else min(asked, LONGEST_PAUSE)
