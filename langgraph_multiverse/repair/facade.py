"""Repairs as methods of `Multiverse`. numpy and scipy load only when one is called."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.repair.options import RepairOptions
from langgraph_multiverse.sync_async import Work, run_async, run_sync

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

    def save_fix(self, fix: Repair, path: str | Path) -> Path:
        """Write the fix as a YAML or JSON file, for `FixMiddleware` or another fork."""
        from langgraph_multiverse.repair.export import save_fix

        return save_fix(self.engine, fix, Path(path))

    def export_test(
        self, fix: Repair, path: str | Path, *, graph: str, verifier: str | None = None, reference_outputs: Any = None
    ) -> Path:
        """Write a pytest file, and the record beside it. `graph` and `verifier` are given as "module:name"."""
        from langgraph_multiverse.repair.export import export_test

        return export_test(self.engine, fix, Path(path), graph, verifier, reference_outputs)

    def export_preferences(self, fixes: Repair | Iterable[Repair], path: str | Path) -> int:
        """Write a chosen and a rejected response for each fix, as JSON Lines. Returns how many pairs."""
        from langgraph_multiverse.repair.export import export_preferences

        return export_preferences(self.engine, [fixes] if isinstance(fixes, Repair) else fixes, Path(path))

    def _repair(self, run: Runs, verifier: Callable[..., Any], options: RepairOptions) -> Work[Repair]:
        from langgraph_multiverse.repair.search import repair

        return repair(self.engine, run, verifier, options)
