"""The options that every analysis takes."""

from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any, TypedDict

from langgraph_multiverse.records.analysis import Budget, Progress
from langgraph_multiverse.records.policy import ReplayPolicy


class Options(TypedDict, total=False):
    reference_outputs: Any
    threshold: float
    budget: Budget | int | Mapping[str, Any] | None
    policy: ReplayPolicy | None
    concurrency: int | None
    executor: Executor | None
    progress: Callable[[Progress], object] | None
    seed: int | None
    trace: bool
    reuse: bool
