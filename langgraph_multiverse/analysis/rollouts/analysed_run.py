"""A run under analysis: the ways of rolling it out, and the judging of each rollout."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from langgraph_multiverse.analysis.options import Settings, longest_rollout
from langgraph_multiverse.analysis.rollouts.fingerprint import fingerprint
from langgraph_multiverse.analysis.rollouts.outcomes import Arm, Outcome, decisions
from langgraph_multiverse.analysis.verifier import Verifier
from langgraph_multiverse.errors import MultiverseError, UsageError
from langgraph_multiverse.hashing import digest, link
from langgraph_multiverse.records.in_process import is_in_process
from langgraph_multiverse.records.interventions import Intervention, ModelResponseSubstitution, parse_intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Run
from langgraph_multiverse.replay.rollouts import RolloutRunner
from langgraph_multiverse.sync_async import Work


class AnalysedRun:
    """A recorded run with its verifier and policy. It makes the run's arms and judges their rollouts."""

    def __init__(
        self,
        run: Run,
        runner: RolloutRunner,
        verifier: Verifier,
        options: Settings,
        answer: Callable[[Any], Any] | None,
    ) -> None:
        self.run = run
        self.runner = runner
        self._verifier = verifier
        self._answer = answer
        self._policy = runner.engine.policy.overridden_by(options.policy)
        self._decisions = decisions(run)
        self._fingerprints: dict[int, tuple[Any, str]] = {}
        judge = fingerprint(verifier.function, verifier.reference_outputs, verifier.threshold, answer)
        agent = fingerprint(runner.engine.graph, mutable=False), fingerprint(runner.engine.context)
        self._key = link(run.root_hash, run.thread_id, judge, *agent, str(options.seed))

    def arm(
        self,
        interventions: Iterable[Intervention | Mapping[str, Any]],
        at: int | Call | None,
        policy: ReplayPolicy | None,
    ) -> Arm:
        parsed = tuple(map(parse_intervention, interventions))
        first = self.runner.fork_point(parsed) if parsed else 0
        at = first if at is None else at
        whole = self._policy.overridden_by(policy)
        # A mask can send an agent round in circles, and one such rollout must not take the whole budget.
        if (limit := whole.max_model_calls) is None:
            limit = longest_rollout(sum(len(step.calls) for step in self._decisions))
        # An arm that only replays is no sample of anything, whatever the policy says of models.
        whole = whole.model_copy(update={"models": "resample", "max_model_calls": limit})
        step = at.step if isinstance(at, Call) else at
        forced = {each.target.call for each in parsed if isinstance(each, ModelResponseSubstitution)}
        later = (call for decision in self._decisions if decision.index >= step for call in decision.calls)
        price = sum(call.kind == "model" and call.id not in forced for call in later)
        objects = [*whole.stubs.values(), whole.simulator, whole.human, *(each.value for each in parsed)]
        code = [self._fingerprint(each) for each in objects if is_in_process(each)]
        stated = [[str(each) for each in parsed], whole.model_dump(mode="json"), getattr(at, "id", at)]
        return Arm(link(self._key, repr(stated), *code), self.run, parsed, at, whole, price)

    def judge_itself(self) -> Work[Outcome]:
        run = self.run
        if run.status not in ("completed", "failed"):
            return Outcome(need=f"The run is {run.status}, so it has no outcome yet. Resume it first.")
        try:
            return (yield from self._score(run, self._verifier))
        except MultiverseError:
            raise
        except Exception as error:
            raise UsageError(
                f"The verifier raised {type(error).__name__} on run {run.thread_id!r} itself: {error}. "
                "It gets the graph's final state; see that it can judge this one."
            ) from error

    def judge(self, arm: Arm, rolled: Run) -> Work[Outcome]:
        try:
            return (yield from self._score(rolled, self._verifier.given(arm.reference_outputs)))
        except Exception as error:
            need = f"The verifier raised {type(error).__name__} on some rollouts ({error!s:.200}). Mend it."
            return Outcome(need=need, accident=True)

    def described(self, outcome: Outcome, arm: Arm, rolled: Run, started: float) -> Outcome:
        """The outcome, with what else there is to remember of its rollout."""
        made = {(step.address, step.action_hash) for step in rolled.steps if step.status == "completed"}
        changed = (s.index for s in self._decisions if s.index >= arm.step and (s.address, s.action_hash) not in made)
        trust = rolled.trust
        flags = {"stale_tools": trust.stale_tools, "unfired": trust.unfired} if trust else {}
        departed = next(changed, len(self.run.steps))
        facts = {"departed": departed, "started": started, "cost": rolled.cost, "run": rolled}
        return outcome.model_copy(update=facts | flags)

    def _score(self, run: Run, verifier: Verifier) -> Work[Outcome]:
        if run.status == "failed":
            return Outcome(passed=False, score=0.0)
        score = yield from verifier.score(run)
        if self._answer:
            answer: str | None = digest(self._answer(run.values))
        else:
            answer = next((call.response_hash for call in reversed(run.calls) if call.kind == "model"), None)
        return Outcome(passed=score >= verifier.threshold, score=score, answer=answer)

    def _fingerprint(self, value: Any) -> str:
        # Taken once, or a stub that logs its calls would make a new arm each time.
        if id(value) not in self._fingerprints:
            self._fingerprints[id(value)] = value, fingerprint(value)
        return self._fingerprints[id(value)][1]
