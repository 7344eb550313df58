"""Experiments as methods of `Multiverse`. numpy, scipy and YAML load only when one is called."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

from langgraph_multiverse.analysis.options import Options
from langgraph_multiverse.sync_async import run_async, run_sync

if TYPE_CHECKING:
    from langgraph_multiverse.analysis.experiment_plan import SpecLike
    from langgraph_multiverse.records.experiment import Experiment
    from langgraph_multiverse.replay.engine import Engine


class Experiments:
    engine: "Engine"

    def experiment(
        self, spec: "SpecLike", verifier: Callable[..., Any] | None = None, **options: Unpack[Options]
    ) -> "Experiment":
        """Roll out each hypothesis of a spec beside an unpatched control. The arguments override the spec.

        `spec` is the path of a YAML or JSON file, a mapping or an `ExperimentSpec`. Rollouts are stored, so an
        experiment that was interrupted continues where it stopped.
        """
        from langgraph_multiverse.analysis.experiment import experiment

        return run_sync(experiment(self.engine, spec, verifier, **options))

    async def aexperiment(
        self, spec: "SpecLike", verifier: Callable[..., Any] | None = None, **options: Unpack[Options]
    ) -> "Experiment":
        from langgraph_multiverse.analysis.experiment import experiment

        return await run_async(experiment(self.engine, spec, verifier, **options))
