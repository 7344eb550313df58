"""Judging each run once, keeping its score, and putting the failures into groups."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from langgraph_multiverse.advice import Advice, way_out
from langgraph_multiverse.analysis.judge import Judge
from langgraph_multiverse.analysis.options import Options, checked
from langgraph_multiverse.analysis.rollouts.budget import BudgetMeter
from langgraph_multiverse.analysis.rollouts.fingerprint import fingerprint
from langgraph_multiverse.analysis.rollouts.pool import each_at_once
from langgraph_multiverse.analysis.stored_runs import score_stored
from langgraph_multiverse.analysis.verifier import Verifier, VerifierLike
from langgraph_multiverse.errors import NotRecordedError, UsageError
from langgraph_multiverse.history import verdicts
from langgraph_multiverse.history.finding import chosen_runs
from langgraph_multiverse.history.runs import RunLike
from langgraph_multiverse.records.analysis import Progress
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.triage import FailureGroup, Triage
from langgraph_multiverse.render.formats import count
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.state.limits import Stop
from langgraph_multiverse.sync_async import Work, blocking
from langgraph_multiverse.triage.default_budget import default_calls
from langgraph_multiverse.triage.grouping import by_symptoms, group
from langgraph_multiverse.triage.mistakes import kind_of_mistake
from langgraph_multiverse.triage.symptoms import Symptoms, symptoms_of

K = TypeVar("K")
T = TypeVar("T")

_OUT_OF_BUDGET = Advice("The budget ran out. Scores are kept, so run it again or raise ", way_out("budget"), ".")


def triage(
    engine: Engine, runs: RunLike | Iterable[RunLike] | None, verifier: VerifierLike | None, options: Options
) -> Work[Triage]:
    """Judge the runs, by default all, and group those that failed."""
    given = yield from blocking(chosen_runs, engine.history, runs)
    return (yield from _Triage(engine, given, verifier, options).run())


class _Triage:
    """One triage under way, with its budget and its needs."""

    def __init__(self, engine: Engine, runs: list[RunLike], verifier: VerifierLike | None, options: Options) -> None:
        self._engine, self._runs, self._options = engine, runs, checked(options)
        budget, reference, threshold = self._options.budget, self._options.reference_outputs, self._options.threshold
        self._meter = BudgetMeter.for_given(budget, default_calls(len(runs)))
        self._verifier = Verifier(verifier, reference, threshold, assistant=engine.assistant) if verifier else None
        self._verifier_id = fingerprint(self._verifier and self._verifier.function, reference)
        self._needs: Counter[str] = Counter()

    def run(self) -> Work[Triage]:
        judged = yield from self._for_each(self._runs, self._judge, "judging")
        failed, passed, unjudged = ([run for run, own in judged if own is verdict] for verdict in (False, True, None))
        groups = list(by_symptoms(failed, passed))
        grouped = {thread_id for each in groups for thread_id in each.thread_ids}
        groups += yield from self._by_reading([run for run in failed if run.thread_id not in grouped], passed)
        if unjudged and not self._verifier:
            self._needs["To judge the runs that raised nothing, give " + way_out("verifier") + "."] += 1
        found = f"{len(failed):,} of {count(len(judged), 'run')} failed"
        found += f", in {count(len(groups), 'group')}. A group is a lead, not a cause." if groups else "."
        return Triage(
            id=uuid.uuid4().hex[:12],
            summary=found + (f" {len(unjudged):,} could not be judged." if unjudged else ""),
            groups=tuple(sorted(groups, key=lambda each: (-len(each.thread_ids), each.kind == "other"))),
            passing=tuple(run.thread_id for run in passed),
            unjudged=tuple(run.thread_id for run in unjudged),
            needs=tuple(need for need, _ in self._needs.most_common(5)),
            cost=self._meter.cost,
        )

    def _for_each(self, items: Sequence[K], work: Callable[[K], Work[T]], phase: str) -> Work[list[T]]:
        def report(done: int) -> None:
            if progress := self._options.progress:
                said = f"{phase} {done:,} of {len(items):,}"
                progress(Progress(task="triage", phase=said, cost=self._meter.cost, budget=self._meter.budget))

        return each_at_once(items, work, self._options.concurrency, report, self._meter.halted.set)

    def _judge(self, given: RunLike) -> Work[tuple[Symptoms, bool | None]]:
        """A run's symptoms, and whether it passed. A label counts first, then its status, then the verifier."""
        history = self._engine.history
        try:
            run = yield from blocking(history.run, given)
        except NotRecordedError:
            return Symptoms(history.thread_id_of(given), 0, frozenset(), frozenset()), None
        symptoms = symptoms_of(run)
        if label := (yield from blocking(verdicts.label_of, history.store, run.thread_id)):
            return symptoms, label.passed
        if run.status != "completed":
            return symptoms, False if run.status == "failed" else None
        if self._verifier is None:
            return symptoms, False if symptoms.seen else None
        return symptoms, (yield from self._verify(run, self._verifier))

    def _verify(self, run: Run, verifier: Verifier) -> Work[bool | None]:
        """Whether the verifier passes a run.

        Only a judge's score is used again: it was paid for, and a function may have changed unseen.
        """
        store = self._engine.store
        known = yield from blocking(verdicts.score_of, store, run.thread_id, run.root_hash)
        if known and verifier.is_judge and known.verifier == self._verifier_id:
            return known.passed
        scoring = score_stored(self._engine, run, verifier, self._options.policy, self._meter)
        if (score := (yield from self._trying(scoring, verifier.role))) is None:
            return None
        return (
            yield from blocking(verdicts.put_score, store, run, score, verifier.threshold, self._verifier_id)
        ).passed

    def _by_reading(self, failed: list[Symptoms], passed: list[Symptoms]) -> Work[list[FailureGroup]]:
        """The groups of the failures that no symptom explains."""
        engine, kinds = self._engine, Counter[str]()
        judge = self._verifier and self._verifier.function

        def read(failure: Symptoms) -> Work[str | None]:
            run = yield from blocking(engine.history.run, failure.thread_id)
            label = yield from blocking(verdicts.label_of, engine.store, run.thread_id)
            wanted = (label and label.note) or (judge.criterion if isinstance(judge, Judge) else None)
            known = [kind for kind, _ in kinds.copy().most_common()]
            reading = kind_of_mistake(engine.assistant.model("triage"), run, wanted, known, self._meter)
            if kind := (yield from self._trying(reading, "assistant")):
                kinds[kind] += 1
            return kind

        members: dict[str | None, list[Symptoms]] = {}
        named = (yield from self._for_each(failed, read, "reading")) if engine.assistant else [None] * len(failed)
        for failure, kind in zip(failed, named, strict=True):
            members.setdefault(kind, []).append(failure)
        return [
            group("assistant", f"As the assistant reads it: {kind}", runs, passed)
            if kind
            else group("other", "Nothing that is free to see sets these apart", runs, passed)
            for kind, runs in members.items()
        ]

    def _trying(self, work: Work[T], role: str) -> Work[T | None]:
        """The work's result, or None and a need if it fails. One run that cannot be judged must not lose the others."""
        try:
            return (yield from work)
        except Stop:
            self._needs[_OUT_OF_BUDGET] += 1
        except UsageError:
            raise
        except Exception as error:
            self._needs[f"The {role} raised {type(error).__name__} on some runs: {error!s:.200}"] += 1
        return None
