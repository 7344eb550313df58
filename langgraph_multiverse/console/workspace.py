"""What one console has open: the store, the graph if it was given one, and what it has read."""

import secrets
import time
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any

from langgraph_multiverse.analysis.options import Options, checked, default_calls
from langgraph_multiverse.analysis.rollouts.budget import DEFAULT_DOLLARS, CappedBudget
from langgraph_multiverse.analysis.rollouts.fingerprint import fingerprint
from langgraph_multiverse.analysis.verifier import Verifier, VerifierLike
from langgraph_multiverse.console.findings import Findings
from langgraph_multiverse.console.jobs import Jobs
from langgraph_multiverse.errors import NotFoundError, NotRecordedError, UsageError
from langgraph_multiverse.history.finding import Query
from langgraph_multiverse.history.verdicts import put_score, score_of
from langgraph_multiverse.listing import PAGE, ListedRun, RunPage, list_runs, summary, withheld_label
from langgraph_multiverse.multiverse import Multiverse
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.analysis import Budget
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.diff import Diff
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.records.summary import Label
from langgraph_multiverse.records.triage import Triage
from langgraph_multiverse.records.withheld import read_runs, withheld_diff, withheld_run
from langgraph_multiverse.replay.assistant import ModelLike
from langgraph_multiverse.store.tables.threads import ThreadInfo
from langgraph_multiverse.values.hashing import noted
from langgraph_multiverse.values.withholding import Withholder

Proposer = ModelLike | Callable[..., object] | None
"""What `repair` takes as `proposer=`."""

OPEN_RUNS = 6
OPEN_STATES = 6
SUMMARIES = 2_000
RUNNING_SECONDS = 0.5
"""A running run is read again after this long, which is as often as it tells of its calls."""
LIST_SECONDS = 0.3
"""A page of long runs takes longer than this to read. Its other rows are filled in by later requests."""


def _withheld(run: Run, reading: int) -> tuple[Run, Withholder]:
    """`reading` is for the cache: two readings of a run are equal although one of them found it running."""
    withholder = read_runs(Withholder(), run)
    return withheld_run(run, withholder), withholder


class Workspace:
    """What one console has open: the store, the graph and verifier if it was given them, its jobs, and its caches.

    A run exists here in two forms. `run` gives it as it is recorded, for forking and analysing. `shown` gives it with
    stand-ins for its secrets, and only that may reach a page. Each reading of a run has one `withholder`, so that a
    stand-in which the user leaves in an edit becomes its secret again.

    Other processes write to the store meanwhile, so no cache is cleared: its key has the time of the thread's last
    write. Requests run in several threads, and at worst two of them read the same thing.
    """

    def __init__(
        self,
        reader: Reader,
        verifier: VerifierLike | None,
        proposer: Proposer,
        options: Options,
        import_paths: Mapping[str, str],
    ) -> None:
        self.reader = reader
        self.store = reader.history.store
        self.verifier = verifier
        self.proposer = proposer
        self.options = dict(options)
        self.settings = checked(options)
        if verifier is not None:
            self._checked(verifier)
        self.token = secrets.token_urlsafe(24)
        self.jobs = Jobs()
        self.import_paths = dict(import_paths)
        """Where an exported test imports the `graph` and the `verifier` from, if that is known."""
        self.triages: dict[str, Triage] = {}
        self.sentences: dict[str, str] = {}
        """The sentence that was last judged by, for each thread id and each triage's id."""
        self._summaries: dict[ThreadInfo, ListedRun] = {}
        self._run = lru_cache(OPEN_RUNS)(self._read_run)
        self._state = lru_cache(OPEN_STATES)(self._read_state)
        self.diff: Callable[[Run, Run], Diff] = lru_cache(2)(self._read_diff)
        self._withheld = lru_cache(OPEN_RUNS)(_withheld)

    @property
    def can_run(self) -> bool:
        """Whether it has the graph, and so can replay and analyse."""
        return isinstance(self.reader, Multiverse)

    @property
    def has_assistant(self) -> bool:
        """Whether a model is at hand to judge by a sentence."""
        return self.can_run and bool(self.multiverse.engine.assistant)

    @property
    def can_judge(self) -> bool:
        """Whether it can tell a passing rollout from a failing one."""
        return self.has_assistant or (self.can_run and self.verifier is not None)

    @property
    def multiverse(self) -> Multiverse:
        """The facade with the graph. It raises in a console that only reads."""
        if not isinstance(self.reader, Multiverse):
            raise UsageError("This console only reads. Start it with --graph module:attribute to run things.")
        return self.reader

    def run(self, thread_id: str) -> Run:
        """A run as it is now, read again only if its thread has changed."""
        thread = self.store.thread(thread_id)
        if thread is None:
            return self.reader.run(thread_id)
        moment = time.monotonic() // RUNNING_SECONDS if self.store.is_running(thread_id) else None
        return self._run(thread_id, thread.updated, moment)

    def _read_run(self, thread_id: str, updated: datetime, moment: float | None) -> Run:
        """The last two arguments are for the cache. A crash changes a run's status, and writes nothing."""
        return self.reader.run(thread_id)

    def shown(self, thread_id: str) -> Run:
        """The run with stand-ins for its secrets."""
        run = self.run(thread_id)
        return self._withheld(run, id(run))[0]

    def withholder(self, run: Run) -> Withholder:
        """What gives this run's secrets their stand-ins, and takes them back."""
        run = self.run(run.thread_id)
        return self._withheld(run, id(run))[1]

    def _read_diff(self, a: Run, b: Run) -> Diff:
        """Two runs compared, with stand-ins.

        The page's heading has had the first run read for secrets, which is most of the work.
        """
        return withheld_diff(self.reader.diff(a, b), read_runs(self.withholder(a).copy(), b))

    def shown_state(self, run: Run, index: int, after: bool) -> Any:
        """The state around a step, as plain data with stand-ins; or, where no checkpoint holds it, the error."""
        run, withholder = self.run(run.thread_id), self.withholder(run)
        step = self.step(run, index)
        # Mostly the state after a step is that before the next, and stepping need read only one.
        for following in run.steps[index + 1 : index + 2] if after and step.status == "completed" else ():
            is_top_level = step.enclosing is None and following.enclosing is None
            if is_top_level and following.kind == "node" and following.layer != step.layer:
                return self._state(run, withholder, index + 1, False)
        return self._state(run, withholder, index, after)

    def _read_state(self, run: Run, withholder: Withholder, index: int, after: bool) -> Any:
        try:
            return withholder.rewritten(noted(self.reader.state(run, index, after=after)))
        except NotRecordedError as error:
            return error.with_traceback(None)

    def step(self, run: Run, index: int) -> Step:
        """A step by its index."""
        if not 0 <= index < len(run.steps):
            raise NotFoundError(f"Run {run.thread_id!r} has steps 0 to {len(run.steps) - 1}, and no step {index}.")
        return run.steps[index]

    def page(self, query: Query, number: int) -> RunPage:
        """One page of the list of runs. Those that there was no time to read have the status `unread`."""
        deadline = time.monotonic() + LIST_SECONDS

        def summarise(thread: ThreadInfo) -> ListedRun:
            known = self._summaries.get(thread)
            if known and (
                known.status == "completed" or (known.status == "running") == self.store.is_running(thread.thread_id)
            ):
                return known
            if time.monotonic() > deadline:
                return ListedRun(**thread._asdict(), status="unread")
            if len(self._summaries) >= SUMMARIES:
                self._summaries.clear()
            self._summaries[thread] = read = summary(self.reader, thread, self.run)
            return read

        return list_runs(self.reader, query, offset=(number - 1) * PAGE, summarise=summarise)

    def findings(self, run: Run | ListedRun) -> Findings:
        """What is stored about a run, read anew for each request."""
        return Findings(self.reader, run.thread_id, run.root_hash)

    def label(self, thread_id: str) -> Label | None:
        """The person's verdict on a run, with stand-ins in its note."""
        return withheld_label(self.reader, thread_id, self.withholder(self.run(thread_id)))

    def restored(self, run: Run, text: str) -> str:
        """A note or a sentence as it was typed, with the secrets that its field showed stand-ins for."""
        self.label(run.thread_id)  # The run may have been read anew since, without its note.
        return self.withholder(run).restored(text, as_json=False)

    def triage(self, id: str) -> Triage:
        """A triage that was made since the console started."""
        if id not in self.triages:
            raise NotFoundError("This triage is no longer known. Its scores were kept, so start it again.")
        return self.triages[id]

    def judge(self, run: Run) -> None:
        """Score a run with the console's verifier, and store the score.

        A verifier may be a paid model, so it runs only after the user has run something, once for each run.
        """
        if self.verifier is None:
            return
        reference = self.settings.reference_outputs
        judge = fingerprint(self._checked(self.verifier).function, reference)
        if (known := score_of(self.store, run.thread_id, run.root_hash)) and known.verifier == judge:
            return
        score = self.reader.score(run, self.verifier, reference_outputs=reference, policy=self.settings.policy)
        if score is not None:
            put_score(self.store, run, score, self.settings.threshold, judge)

    def required_verifier(self, sentence: str) -> VerifierLike:
        """The sentence that the user typed, or else the console's own verifier."""
        if (verifier := sentence or self.verifier) is None:
            raise UsageError(
                "Say what should have happened, to tell passing runs from failing ones."
                if self.has_assistant
                else "Start the console with --assistant or --verifier, to tell passing runs from failing ones."
            )
        self._checked(verifier)
        return verifier

    def _checked(self, verifier: VerifierLike) -> Verifier:
        assistant = self.multiverse.engine.assistant if self.can_run else None
        return Verifier(verifier, self.settings.reference_outputs, self.settings.threshold, assistant=assistant)

    @property
    def default_dollars(self) -> float | None:
        """The most that a job spends if its form names no dollars. A console that was given a budget has only that."""
        given = self.settings.budget
        return DEFAULT_DOLLARS if (given.calls, given.tokens, given.dollars) == (None,) * 3 else given.dollars

    def options_within(self, calls: int, dollars: float | None) -> dict[str, Any]:
        """The console's options for a job, which reports its own progress and has the budget of its form."""
        given, kept = self.settings.budget, {name: value for name, value in self.options.items() if name != "progress"}
        dollars = given.dollars if dollars is None else dollars
        kind = CappedBudget if dollars is None and self.default_dollars else Budget
        return {**kept, "budget": kind(calls=calls, tokens=given.tokens, seconds=given.seconds, dollars=dollars)}

    def policy(self, branch: Branch | None = None) -> ReplayPolicy:
        """The policy that a replay started here runs under."""
        stated = self.multiverse.engine.policy.overridden_by(branch.policy if branch else None)
        return stated.overridden_by(self.settings.policy)

    def budget(self, run: Run, task: str) -> int:
        """The live model calls that are proposed to the user."""
        calls = default_calls(sum(call.kind == "model" for call in run.calls)) * (2 if task == "repair" else 1)
        return calls if self.settings.budget.calls is None else self.settings.budget.calls
