"""Repairs as methods of `Multiverse`. numpy and scipy load only when one is called."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Unpack

from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.repair.options import RepairOptions
from langgraph_multiverse.replay.history import RunLike
from langgraph_multiverse.twins import Work, run_async, run_sync

if TYPE_CHECKING:
    from langgraph_multiverse.replay.engine import Engine

Runs = RunLike | Iterable[RunLike]


class Repairs:
    engine: "Engine"

    def repair(self, run: Runs, verifier: Callable[..., Any], **options: Unpack[RepairOptions]) -> Repair:
        """Find, validate and minimise a fix for a failed run, or the one fix that mends the most of several."""
        return run_sync(self._repair(run, verifier, options))

    async def arepair(self, run: Runs, verifier: Callable[..., Any], **options: Unpack[RepairOptions]) -> Repair:
        return await run_async(self._repair(run, verifier, options))

    def _repair(self, run: Runs, verifier: Callable[..., Any], options: RepairOptions) -> Work[Repair]:
        from langgraph_multiverse.repair.loop import repair

        return repair(self.engine, run, verifier, options)
