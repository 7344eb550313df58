"""One budget over every live model call of an analysis, whichever thread or task makes it."""

import asyncio
import math
import sys
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

from langgraph_multiverse.records.analysis import Budget
from langgraph_multiverse.records.run import Cost
from langgraph_multiverse.replay.engine import Stop
from langgraph_multiverse.twins import Work, twin

T = TypeVar("T")

ATTEMPTS = 6
LONGEST_PAUSE = 60.0
OUT_OF_BUDGET = "The budget ran out"
_BACKOFF = wait_random_exponential(multiplier=0.5, max=20)


class Meter:
    def __init__(self, budget: Budget, largest_call: int = 0) -> None:
        self.budget = budget
        self.calls = 0
        self.tokens = 0
        self.largest_call = largest_call
        """In tokens. What a call uses is known only afterwards, so twice this is held back for each."""
        self.halted = False
        """Set when the analysis is interrupted, so that rollouts in other threads end at their next call."""
        self._held_tokens = 0
        self._slowest_call = 0.0
        self._started = time.monotonic()
        self._lock = threading.Lock()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def calls_left(self) -> int:
        return sys.maxsize if self.budget.calls is None else self.budget.calls - self.calls

    def call(self, attempt: Callable[[], Work[T]], tokens: Callable[[T], int]) -> Work[T]:
        """Make one live call, again if it is rate-limited. Every attempt counts as a call."""
        pauses: list[float] = []
        for trial in Retrying(
            retry=retry_if_exception(is_rate_limit),
            wait=_pause,
            stop=stop_after_attempt(ATTEMPTS),
            sleep=pauses.append,
            reraise=True,
        ):
            if pauses:
                yield from twin(time.sleep, asyncio.sleep, max(0.0, min(pauses.pop(), self._seconds_left)))
            with trial:
                return (yield from self._once(attempt, tokens))
        raise AssertionError("tenacity raises the last error")

    def lacking(self, calls: int) -> str | None:
        """The limit that so many more calls would break, if any."""
        if calls > self.calls_left:
            return "calls"
        if calls and (calls + 1) * self.largest_call >= self._tokens_left:
            return "tokens"
        return "seconds" if self._seconds_left <= (self._slowest_call if calls else 0) else None

    def lend(self, calls: int, most: int, borrowers: int) -> Budget:
        """Set a share aside for a rollout of about `calls` that runs out of reach. `settle` ends the loan."""
        with self._lock:
            share = min(most, max(calls, self.calls_left // borrowers), self.calls_left)
            wanted = max((calls + 2) * self.largest_call, self._tokens_left / borrowers)
            tokens = None if self.budget.tokens is None else int(max(0, min(wanted, self._tokens_left)))
            self.calls += share
            self._held_tokens += tokens or 0
        return Budget(share, tokens, None if self.budget.seconds is None else max(0.0, self._seconds_left))

    def settle(self, loan: Budget, spent: Cost | None) -> None:
        """With no word of what was spent, as from a worker that died, the whole loan counts as spent."""
        lent_calls, lent_tokens = loan.calls or 0, loan.tokens or 0
        with self._lock:
            self._held_tokens -= lent_tokens
            self.calls -= lent_calls - spent.model_calls if spent else 0
            self.tokens += spent.tokens if spent else lent_tokens

    @property
    def _tokens_left(self) -> float:
        return math.inf if self.budget.tokens is None else self.budget.tokens - self.tokens - self._held_tokens

    @property
    def _seconds_left(self) -> float:
        return math.inf if self.budget.seconds is None else self.budget.seconds - self.seconds

    def _once(self, attempt: Callable[[], Work[T]], tokens: Callable[[T], int]) -> Work[T]:
        with self._lock:
            if self.halted:
                raise Stop("The analysis was interrupted.")
            if limit := self.lacking(1):
                raise Stop(f"{OUT_OF_BUDGET} of {limit}.")
            held = 2 * self.largest_call
            self.calls += 1
            self._held_tokens += held
        used, started = 0, time.monotonic()
        try:
            result = yield from attempt()
            used = tokens(result)
            return result
        finally:
            with self._lock:
                self._held_tokens -= held
                self.tokens += used
                self.largest_call = max(self.largest_call, used)
                self._slowest_call = max(self._slowest_call, time.monotonic() - started)


def is_rate_limit(error: BaseException) -> bool:
    # OpenAI also answers 429 when an account has no credit left, which no waiting mends.
    if getattr(error, "code", None) == "insufficient_quota":
        return False
    status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    names = " ".join(kind.__name__ for kind in type(error).__mro__)
    return status in (429, 529) or any(name in names for name in ("RateLimit", "ResourceExhausted", "Throttling"))


def _pause(state: RetryCallState) -> float:
    error = state.outcome.exception() if state.outcome else None
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    try:
        return min(float(headers["retry-after"]), LONGEST_PAUSE)
    except (KeyError, ValueError):
        return _BACKOFF(state)
