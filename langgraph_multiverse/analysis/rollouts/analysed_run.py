"""A run under analysis: the ways of rolling it out, and the judging of each rollout."""

import dataclasses
import time
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any

from langgraph_multiverse.analysis.options import Settings, longest_rollout
from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.credibility import contradicts_itself
from langgraph_multiverse.analysis.rollouts.fingerprint import fingerprint
from langgraph_multiverse.analysis.rollouts.likeness import Likeness, conduct_in
from langgraph_multiverse.analysis.rollouts.outcomes import (
    CUT_SHORT,
    Arm,
    Outcome,
    actions_of,
    chosen,
    decisions,
    held,
    own_model_calls,
)
from langgraph_multiverse.analysis.rollouts.scoring import Scorer
from langgraph_multiverse.analysis.verifier import Verifier
from langgraph_multiverse.errors import InterventionError, MultiverseError, UsageError
from langgraph_multiverse.records.analysis import ModelRole
from langgraph_multiverse.records.in_process import is_in_process
from langgraph_multiverse.records.interventions import Intervention, ModelResponseSubstitution, parse_intervention
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Call, Run, Trust
from langgraph_multiverse.replay.rollouts import RolloutRunner, just_the_run
from langgraph_multiverse.replay.sandbox import SetUpError
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import link

JUDGE_CHECKS = 5
"""How often a judge must say the same of a recorded run. One that tosses a coin fails a run so often 3% of the time."""
FUNCTION_CHECKS, CHECKING_SECONDS = 24, 2.0
"""A function is asked on while that is quick, and so free. One that passes 70% of runs gets by once in 5,000."""
EDITION = "2"
"""Part of every arm's key. Raise it when outcomes that an earlier release stored no longer count as evidence."""


class AnalysedRun:
    """A recorded run with its verifier and policy. It makes the run's arms and judges their rollouts.

    Stored outcomes are found by their arm's key, so the key has to change with anything that could change them. Its
    first part is the same for all arms: the run, and fingerprints of the agent's and the verifier's code. Each arm adds
    its interventions, its policy and its fork point.
    """

    def __init__(self, run: Run, runner: RolloutRunner, scorer: Scorer, options: Settings) -> None:
        verifier = scorer.verifier
        self.run = run
        self.runner = runner
        self._scorer = scorer
        self._policy = runner.engine.policy.overridden_by(options.policy)
        self._decisions = decisions(run)
        self._matching: dict[tuple[Intervention, int], bool] = {}
        self._fingerprints: dict[int, tuple[object, str]] = {}
        verifier.require_sandbox(self._policy)
        judge = fingerprint(verifier.function, verifier.reference_outputs, verifier.threshold, scorer.answer)
        agent = (
            fingerprint(runner.engine.graph, mutable=False),
            fingerprint(runner.engine.context, runner.engine.assistant.given),
        )
        self._key = link(EDITION, run.root_hash, run.thread_id, judge, *agent, str(options.seed))

    @cached_property
    def _likeness(self) -> Likeness:
        return Likeness(conduct_in(self.run))

    def arm(
        self,
        interventions: Iterable[Intervention | Mapping[str, Any]],
        at: int | Call | None,
        policy: ReplayPolicy | None,
    ) -> Arm:
        """The arm that redoes the run from `at` with these interventions. It raises if one matches nothing."""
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
        price += self._scorer.verifier.is_judge
        objects = [*whole.objects().values(), *(each.value for each in parsed)]
        code = [self._fingerprint(each) for each in objects if is_in_process(each)]
        stated = [[str(each) for each in parsed], whole.model_dump(mode="json"), getattr(at, "id", at)]
        return Arm(link(self._key, repr(stated), *code), self.run, parsed, at, whole, price)

    def decision_arm(
        self, interventions: Iterable[Intervention], step: int, policy: ReplayPolicy | None, *, from_first_match: bool
    ) -> Arm:
        """The arm that redoes only this step.

        Where an intervention acts before it, the decisions in between answer as they did.
        """
        parsed = tuple(interventions)
        earlier = [each for each in parsed if from_first_match or not self._matches_from(each, step)]
        at = min(self.runner.fork_point(earlier), step) if earlier else step
        between = (call for each in self._decisions if at <= each.index < step for call in own_model_calls(each))
        given = {each.target.call for each in parsed if isinstance(each, ModelResponseSubstitution)}
        kept = [held(call) for call in between if call.response and call.id not in given]
        return self.ending_at(self.arm([*parsed, *kept], at, policy), step)

    def ending_at(self, arm: Arm, step: int) -> Arm:
        """The same arm, with rollouts that end after this step and so cost less."""
        later = sum(call.kind == "model" for each in self._decisions if each.index > step for call in each.calls)
        return dataclasses.replace(arm, key=link(arm.key, f"until {step}"), until=step, price=max(arm.price - later, 0))

    def _matches_from(self, intervention: Intervention, step: int) -> bool:
        """Whether the intervention has something to change at this step or later."""
        if (key := (intervention, step)) not in self._matching:
            try:
                self.runner.fork_point([intervention], step)
            except InterventionError:
                self._matching[key] = False
        return self._matching.setdefault(key, True)

    def scorer(self, arm: Arm) -> Scorer:
        """What judges the arm's rollouts: the run's verifier, with the arm's own reference if it has one."""
        return self._scorer.given(arm.reference_outputs)

    def check(self, meter: BudgetMeter, step: int | None) -> Work[Outcome]:
        """Replay the run, which raises unless it comes out as recorded, and judge it: whole, or up to a step."""
        judge = partial(self._judge_itself, meter)
        try:
            if step is None:
                return (yield from self.runner.rehearse(judge))
            chosen(self.run, [step], f"step, for run {self.run.thread_id!r},")
            yield from self.runner.rehearse(just_the_run)
            policy = ReplayPolicy(models="recorded")
            return (yield from self.runner.inspected_rollout(judge, at=step, until=step, policy=policy))
        except SetUpError as error:
            return Outcome(need=error.advice, accident=True)

    def _judge_itself(self, meter: BudgetMeter, run: Run, world: object) -> Work[Outcome]:
        """The recorded run's outcome. The verifier is asked several times, to see that it agrees with itself."""
        if run.status not in ("completed", "failed"):
            return Outcome(need=f"The run is {run.status}, so it has no outcome yet. Resume it first.")
        verifier, seen, started = self._scorer.verifier, list[Outcome](), time.monotonic()
        while len({outcome.passed for outcome in seen}) < 2 and not _is_checked(verifier, len(seen), started):
            try:
                seen.append((yield from self._scorer.score(run, world, meter)))
            except Stop:
                return CUT_SHORT
            except Exception as error:
                return self._verifier_failure(error)
        if seen[0].passed != seen[-1].passed:
            return Outcome(need=contradicts_itself(verifier.role))
        return seen[0]

    def _verifier_failure(self, error: Exception) -> Outcome:
        """The outcome of a run whose judge raised: its model may be down for now. A function's error is raised."""
        raised = f"raised {type(error).__name__} on run {self.run.thread_id!r}"
        if self._scorer.verifier.is_judge:
            return Outcome(need=f"The judge {raised}: {error!s:.300}", accident=True)
        if isinstance(error, MultiverseError):
            raise error
        raise UsageError(
            f"The verifier {raised} itself: {error}. It gets the graph's final state; see that it can judge this one."
        ) from error

    def described(self, outcome: Outcome, arm: Arm, rolled: Run, started: float) -> Outcome:
        """The outcome, with what else there is to remember of its rollout."""
        made = {(step.address, step.action_hash) for step in rolled.steps if step.status == "completed"}
        changed = (s.index for s in self._decisions if s.index >= arm.step and (s.address, s.action_hash) not in made)
        trust = rolled.trust
        flags = (
            {"stale_tools": trust.stale_tools, "unfired": trust.unfired, "model_roles": _model_roles(trust)}
            if trust
            else {}
        )
        departed = next(changed, len(self.run.steps))
        indices = [*(step.index for step in self._decisions), len(self.run.steps)]
        unlike = indices[self._likeness.first_unlike(conduct_in(rolled, arm.step), indices.index(departed))]
        facts = {"departed": departed, "unlike": unlike, "started": started, "cost": rolled.cost, "run": rolled}
        return outcome.model_copy(update=facts | flags | actions_of(rolled, arm))

    def _fingerprint(self, value: object) -> str:
        # Taken once, or a stub that logs its calls would make a new arm each time.
        if id(value) not in self._fingerprints:
            self._fingerprints[id(value)] = value, fingerprint(value)
        return self._fingerprints[id(value)][1]


def _is_checked(verifier: Verifier, times: int, started: float) -> bool:
    """Whether a verifier has been asked often enough about the recorded run."""
    is_dear = verifier.is_judge or time.monotonic() - started > CHECKING_SECONDS
    return times >= (JUDGE_CHECKS if is_dear else FUNCTION_CHECKS)


def _model_roles(trust: Trust) -> tuple[ModelRole, ...]:
    """The parts that a model played in one rollout, beside the agent's own."""
    used: dict[ModelRole, object] = {"user": trust.user_cost.model_calls, "simulator": trust.simulated}
    return tuple(role for role in used if used[role])
