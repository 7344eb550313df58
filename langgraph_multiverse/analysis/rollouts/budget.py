"""One budget over every live model call of an analysis, whichever thread or task makes it."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from langgraph_multiverse.advice import Advice
from langgraph_multiverse.analysis.rollouts.deadline import Overdue, within
from langgraph_multiverse.analysis.rollouts.token_limits import most_read, most_written, text_size
from langgraph_multiverse.capture.recorder import tokens_of
from langgraph_multiverse.providers.failures import asked_delay, is_transient
from langgraph_multiverse.records.analysis import Budget
from langgraph_multiverse.records.run import Cost
from langgraph_multiverse.replay.limits import Stop
from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.sync_async import Work, twin

T = TypeVar("T")

ATTEMPTS = 6
LONGEST_PAUSE = 60.0
POLL_SECONDS = 0.01
_BACKOFF = wait_random_exponential(multiplier=0.5, max=20)


class Reading(NamedTuple):
    """What a worker's meter has seen."""

    calls: int = 0
    tokens: int = 0
    largest_call: int = 0
    ceiling: int = 0
    models: frozenset[tuple[str, str]] = frozenset()


class BudgetMeter:
    """Counts an analysis's live calls, tokens and seconds, and stops a rollout that would pass the budget."""

    def __init__(self, budget: Budget, largest_call: int = 0) -> None:
        self.budget = budget
        self.calls = 0
        self.tokens = 0
        self.largest_call = largest_call
        """In tokens. It stands in for what a request does not show."""
        self.ceiling = 0
        """The most tokens that one call has had to set aside."""
        self.models: frozenset[tuple[str, str]] = frozenset()
        """The names by which models were called, each with a name that its provider answered with."""
        self.halted = threading.Event()
        """Set when the analysis is interrupted, so that rollouts in other threads end at their next call."""
        self._held_tokens = 0
        self._started = time.monotonic()
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def cost(self) -> Cost:
        return Cost(model_calls=self.calls, tokens=self.tokens, seconds=self.seconds)

    @property
    def calls_left(self) -> int:
        return sys.maxsize if self.budget.calls is None else self.budget.calls - self.calls

    @property
    def reading(self) -> Reading:
        return Reading(self.calls, self.tokens, self.largest_call, self.ceiling, self.models)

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
        """Raises `Stop` if the seconds run out before the work ends."""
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
        if calls and self._tokens_for(calls) > self._tokens_left:
            return "tokens"
        return "seconds" if self._seconds_left <= 0 else None

    def part(self, share: float) -> Budget:
        """A budget that allows only this share of what is left."""
        limits = {name: (getattr(self, name), limit) for name, limit in self.budget if limit is not None}
        return Budget(**{name: type(most)(used + (most - used) * share) for name, (used, most) in limits.items()})

    def lend(self, calls: int, most: int, borrowers: int) -> Work[Budget]:
        """Set a share aside for a rollout of about `calls` that runs out of reach. `settle` ends the loan."""
        tokens = None
        if self.budget.tokens is not None:
            tokens = int(max(self._tokens_for(calls + 2), self._tokens_left / borrowers))
            tokens = yield from self._hold(min(self._tokens_for(calls), tokens), tokens)
        with self._lock:
            share = min(most, max(calls, self.calls_left // borrowers), self.calls_left)
            self.calls += share
        return Budget(share, tokens, None if self.budget.seconds is None else max(0.0, self._seconds_left))

    def settle(self, loan: Budget, spent: Reading | None) -> None:
        """With no word of what was spent, as from a worker that died, the whole loan counts as spent."""
        lent = Reading(loan.calls or 0, loan.tokens or 0)
        spent = spent or lent
        with self._lock:
            self._held_tokens -= lent.tokens
            self.calls += spent.calls - lent.calls
            self.tokens += spent.tokens
            self.largest_call = max(self.largest_call, spent.largest_call)
            self.ceiling = max(self.ceiling, spent.ceiling)
            self.models |= spent.models

    @property
    def _tokens_left(self) -> float:
        return math.inf if self.budget.tokens is None else self.budget.tokens - self.tokens

    @property
    def _seconds_left(self) -> float:
        return math.inf if self.budget.seconds is None else self.budget.seconds - self.seconds

    def _tokens_for(self, calls: int) -> int:
        """Each call gives back what it did not use, so only the last needs room for its ceiling."""
        return (calls - 1) * self.largest_call + max(self.ceiling, 2 * self.largest_call) if calls else 0

    def _sleep(self, seconds: float) -> Work[Any]:
        return twin(self.halted.wait, asyncio.sleep, max(0.0, min(seconds, self._seconds_left)))

    def _hold(self, least: int, most: int) -> Work[int]:
        """Set tokens aside, once the calls under way have left enough."""
        while True:
            with self._lock:
                self._require(calls=0, tokens=least)
                if (held := int(min(most, self._tokens_left - self._held_tokens))) >= least:
                    self._held_tokens += held
                    return held
            yield from self._sleep(POLL_SECONDS)

    def _require(self, *, calls: int, tokens: int) -> None:
        if self.halted.is_set():
            raise Stop("The analysis was interrupted.")
        short = {"calls": calls > self.calls_left, "tokens": tokens > self._tokens_left}
        for limit, is_short in (short | {"seconds": self._seconds_left <= 0}).items():
            if is_short:
                raise _ran_out(limit)

    def _once(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]:
        read = held = used = 0
        if self.budget.tokens is not None:
            read, guess = most_read(request), 2 * self.largest_call
            ceiling = max(read + (most_written(request) or guess), guess)
            with self._lock:
                self.ceiling = max(self.ceiling, ceiling)
            held = yield from self._hold(ceiling, ceiling)
        try:
            with self._lock:
                self._require(calls=1, tokens=0)
                self.calls += 1
            try:
                result = yield from self.in_time(attempt())
            except Stop:
                used = held  # The provider may yet finish the call, and bill it.
                raise
            message = reply(result)
            # Or a model that reports no usage would never reach a limit on tokens.
            used = tokens_of(message) or (read and min(read + text_size(message), held))
            self._note(request.model, message)
            return result
        finally:
            with self._lock:
                self._held_tokens -= held
                self.tokens += used

    def _note(self, model: Any, message: Any) -> None:
        said = getattr(message, "response_metadata", {})
        answered = said.get("model_name") or said.get("model")
        with self._lock:
            self.largest_call = max(self.largest_call, tokens_of(message))
            if answered:
                asked = getattr(model, "model_name", None) or getattr(model, "model", None)
                self.models |= {(asked if isinstance(asked, str) else type(model).__name__, str(answered))}


def _ran_out(limit: str) -> Stop:
    return Stop(Advice(f"The budget ran out of {limit}.", code="out_of_budget"))


def _pause(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    asked = asked_delay(error) if error else None
    return _BACKOFF(state) if asked is None else min(asked, LONGEST_PAUSE)
