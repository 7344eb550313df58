"""A run's fork points: one before each decision, and one at its end."""

from bisect import bisect_left
from collections.abc import Sequence

from langgraph_multiverse.analysis.rollouts.outcomes import decisions
from langgraph_multiverse.analysis.rollouts.sampler import Rollouts
from langgraph_multiverse.analysis.stats.samples import Sample, reached
from langgraph_multiverse.analysis.stats.statistics import rate
from langgraph_multiverse.records.analysis import Point
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.sync_async import Work


class DecisionPoints:
    """An arm for redoing a run from each of its decisions, and the samples drawn of them so far."""

    def __init__(self, rollouts: Rollouts, run: Run, *, reuse: bool = True) -> None:
        self.steps = decisions(run)
        self._rollouts = rollouts
        self._reuse = reuse
        self._indices = [*(step.index for step in self.steps), len(run.steps)]
        self.arms = [rollouts.arm(run, at=index) for index in self._indices]
        self.samples: list[Sample] = []
        self._seen = [len(rollouts.outcomes(arm)) for arm in self.arms]

    def draw(self, forks: Sequence[int]) -> Work[list[Sample]]:
        """One more sample from each of these forks, which are positions in `arms`.

        Those that finished are in `samples` even if the budget runs out midway.
        """
        before = len(self.samples)
        try:
            yield from self._rollouts.draw([self.arms[fork] for fork in forks], reuse=self._reuse)
        finally:
            for fork in forks:
                for outcome in self._rollouts.outcomes(self.arms[fork])[self._seen[fork] :][:1]:
                    self._seen[fork] += 1
                    departed, unlike = (bisect_left(self._indices, at) for at in (outcome.departed, outcome.unlike))
                    self.samples.append(Sample(fork, departed, outcome.passed, unlike))
        return self.samples[before:]

    def points(self) -> list[Point]:
        """The success curve so far: a point for each fork."""
        nodes = [*(step.node for step in self.steps), ""]
        tallies = [reached(self.samples, fork) for fork in range(len(nodes))]
        return [
            Point(step=index, node=node, tally=counts, success=rate(counts))
            for index, node, counts in zip(self._indices, nodes, tallies, strict=True)
        ]
