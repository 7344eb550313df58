"""A policy's limits on one replay's steps, live model calls and tokens."""

import threading

from langgraph_multiverse.records.policy import ReplayPolicy


class Stop(Exception):
    """Ends a replay with the status `stopped`, and no error: it has reached a limit or a budget."""


class Limits:
    """Counts what a replay uses. Each `count_` method returns the `Stop` that is due, if one is."""

    def __init__(self, policy: ReplayPolicy) -> None:
        self._policy = policy
        self._steps = self._model_calls = self._tokens = 0
        self._lock = threading.Lock()

    def count_step(self) -> Stop | None:
        with self._lock:
            self._steps += 1
            if (limit := self._policy.max_steps) is not None and self._steps > limit:
                return Stop(f"The replay reached its limit of {limit} steps after the fork point (max_steps).")
        return None

    def count_model_call(self) -> Stop | None:
        with self._lock:
            if (limit := self._policy.max_model_calls) is not None and self._model_calls >= limit:
                return Stop(f"The replay reached its limit of {limit} live model calls (max_model_calls).")
            if (limit := self._policy.max_tokens) is not None and self._tokens >= limit:
                return Stop(f"The replay has used {self._tokens} tokens; its limit is {limit} (max_tokens).")
            self._model_calls += 1
        return None

    def add_tokens(self, tokens: int) -> None:
        with self._lock:
            self._tokens += tokens
