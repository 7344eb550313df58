"""From a finished rollout to its outcome."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from langgraph_multiverse.analysis.rollouts.credibility import undecided, without_stale
from langgraph_multiverse.analysis.rollouts.outcomes import CUT_SHORT, Outcome
from langgraph_multiverse.analysis.verifier import Verifier
from langgraph_multiverse.providers.caching import Receipt, receipt
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.plan import LiveRequest, Meter
from langgraph_multiverse.replay.rollouts import RolloutRunner
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import digest

T = TypeVar("T")


@dataclass(frozen=True)
class Scorer:
    """A verifier as an analysis applies it. It goes to a worker with the rollout, if it has to see that one's world."""

    verifier: Verifier
    answer: Callable[[Any], object] | None = None
    """Picks from a final state what `Outcome.answer` hashes; by default the last model response."""

    def given(self, reference_outputs: object) -> "Scorer":
        """The same with another reference, if there is one."""
        return replace(self, verifier=self.verifier.given(reference_outputs))

    def score(self, run: Run, world: object, meter: Meter) -> Work[Outcome]:
        """The outcome of a run that has ended. Whatever the verifier raises is raised."""
        if run.status == "failed":
            return Outcome(passed=False, score=0.0)
        score = yield from self.verifier.score(run, world, meter)
        if self.answer:
            answer: str | None = digest(self.answer(run.values))
        else:
            answer = next((call.response_hash for call in reversed(run.calls) if call.kind == "model"), None)
        return Outcome(passed=score >= self.verifier.threshold, score=score, answer=answer)

    def outcome(self, rolled: Run, world: object, meter: Meter) -> Work[Outcome]:
        """The outcome of a rollout, however it ended. A fault of the verifier's leaves it undecided."""
        try:
            return undecided(rolled) or without_stale((yield from self.score(rolled, world, meter)), rolled)
        except Stop:
            return CUT_SHORT
        except Exception as error:
            need = f"The {self.verifier.role} raised {type(error).__name__} on some rollouts ({error!s:.200}). Mend it."
            return Outcome(need=need, accident=True)


class Rolled(NamedTuple):
    """A rollout, and its outcome if that had to be taken before its sandbox closed."""

    run: Run
    outcome: Outcome | None
    receipts: tuple[Receipt, ...]


class _ReceiptKeeper:
    """A meter that keeps what the provider said of each of one rollout's answers."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.receipts: list[Receipt] = []

    def call(self, attempt: Callable[[], Work[T]], request: LiveRequest, reply: Callable[[T], Any]) -> Work[T]:
        result = yield from self._meter.call(attempt, request, reply)
        self.receipts += filter(None, [receipt(reply(result))])
        return result


def roll(runner: RolloutRunner, scorer: Scorer | None, meter: Meter, **options: Any) -> Work[Rolled]:
    """Run one rollout, with the options of `RolloutRunner.inspected_rollout`. A `scorer` judges it in its sandbox."""
    keeper = _ReceiptKeeper(meter)

    def inspect(run: Run, world: object) -> Work[Rolled]:
        outcome = (yield from scorer.outcome(run, world, meter)) if scorer else None
        return Rolled(run, outcome, tuple(keeper.receipts))

    return runner.inspected_rollout(inspect, meter=keeper, **options)
