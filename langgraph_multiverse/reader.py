"""The part of the facade that needs no graph: reading, forking and comparing what a store holds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import UUID

from langgraph.checkpoint.serde.base import SerializerProtocol

from langgraph_multiverse.errors import NotFoundError, NotRecordedError, UsageError
from langgraph_multiverse.history.answers import answer
from langgraph_multiverse.history.branches import (
    At,
    Given,
    PolicyLike,
    as_policy,
    fork,
    snapshot,
)
from langgraph_multiverse.history.diff import diff, unstable_actions
from langgraph_multiverse.history.finding import Query, find
from langgraph_multiverse.history.runs import History, RunLike
from langgraph_multiverse.history.verdicts import put_label
from langgraph_multiverse.records.branch import Branch, Snapshot
from langgraph_multiverse.records.diff import Diff, UnstableAction
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.records.summary import Label, RunSummary
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store import InertSerializer
from langgraph_multiverse.sync_async import Work, run_sync
from langgraph_multiverse.values.hashing import plain
from langgraph_multiverse.values.withholding import Redact, Withholder

if TYPE_CHECKING:
    from langgraph_multiverse.analysis.verifier import Verifier, VerifierLike


class Reader:
    """Reads, forks, compares and exports the runs of a database. It needs no graph, and runs none.

    Get one with `Reader.open`. A `Multiverse` is a `Reader` too. Wherever a run is taken, so is its thread id.
    """

    def __init__(self, history: History) -> None:
        self.history = history

    @classmethod
    def open(cls, location: str | Path, *, serde: SerializerProtocol | None = None, create: bool = False) -> "Reader":
        """Open a database without its graph. No class that it names is imported or built."""
        return Reader(History(MultiverseSaver(location, serde=serde or InertSerializer(), create=create)))

    @property
    def saver(self) -> MultiverseSaver:
        """The checkpointer that holds the runs."""
        return self.history.saver

    def run(self, thread: RunLike) -> Run:
        """A thread's history, by its id, a LangSmith trace's id or URL, or a config, whose `checkpoint_id` ends it."""
        return self.history.run(thread)

    def runs(
        self,
        text: str | None = None,
        *,
        status: str | None = None,
        error: str | bool | None = None,
        tool: str | None = None,
        label: bool | str | None = None,
        since: datetime | date | timedelta | None = None,
        metadata: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[RunSummary]:
        """The runs that match all that is given, the last written first. Replays are left out.

        Each word of `text` must be in a message, a tool call or the thread id, in any case. `error` is part of an
        exception in any turn, or True for any. `label` is True for "passed" or False for "failed".
        """
        if limit is not None and (not isinstance(limit, int) or limit < 0):
            raise UsageError(f"limit must be a whole number, 0 or more, not {limit!r}.")
        return list(islice(find(self.history, Query(text, status, error, tool, label, since, metadata)), limit))

    def label(self, run: RunLike, passed: bool, note: str | None = None) -> Label:
        """Keep a person's verdict on a run, in place of any earlier one. The note says what should have happened."""
        return put_label(self.history.store, self.history.thread_id_of(run), passed, note)

    def traced(self, id_or_url: str | UUID) -> tuple[Run, Step | None]:
        """The run that a LangSmith trace shows, and the step that the id or URL points at. It sends nothing."""
        return self.history.traced(str(id_or_url)) or (self.run(id_or_url), None)

    def score(
        self, run: RunLike, verifier: "VerifierLike", *, reference_outputs: Any = None, policy: PolicyLike = None
    ) -> float | None:
        """A verifier's score for a stored run: 0 if the run failed, None if it has no outcome.

        `policy` gives the sandbox, for a verifier that takes its `world`.
        """
        run = self.run(run)
        if run.trust and run.trust.undecided:
            return None
        if run.status == "failed" and not (run.trust and (run.trust.blocked or run.trust.live_error)):
            return 0.0
        if run.status != "completed":
            return None
        return run_sync(self._score(run, self._verifier(verifier, reference_outputs), as_policy(policy)))

    def _verifier(self, given: "VerifierLike", reference_outputs: Any) -> "Verifier":
        from langgraph_multiverse.analysis.verifier import Verifier

        return Verifier(given, reference_outputs)

    def _score(self, run: Run, verifier: "Verifier", given: ReplayPolicy) -> Work[float]:
        verifier.require_sandbox(ReplayPolicy())
        return verifier.score(run)

    def state(self, run: RunLike, at: Step | int | str, *, after: bool = False) -> Any:
        """The state of the step's own graph or subgraph, just before it ran or once it had written."""
        history, run = self.history, self.run(run)
        state = (history.state_after if after else history.state_before)(run, history.part(run, at))
        if state is None:
            raise NotRecordedError(
                "No checkpoint holds the state at this step: it ran with durability='exit', in a subgraph with "
                "checkpointer=False, or inside a tool that a replay served."
            )
        return state

    def fork(
        self,
        base: RunLike | Branch,
        *interventions: Given | Sequence[Given],
        name: str | None = None,
        at: At = None,
        policy: PolicyLike = None,
    ) -> Branch:
        """Store a hypothesis about a run, or add to a branch's. Nothing is run and nothing copied."""
        return fork(self.history, base, interventions, at=at, name=name, policy=policy)

    def answer(self, replay: RunLike, value: object, *, question: int = 0) -> Branch:
        """Give the result of the call at which a branch's replay was blocked, or answer the question that it asks.

        The branch keeps it, for that one call. Replayed, it gets there as that replay did, with nothing live.
        """
        return answer(self.history, self.run(replay), value, question)

    def branch(self, id_or_name: str) -> Branch:
        """A stored branch, by its id or its name."""
        return self.history.branch(id_or_name)

    def branches(self, run: RunLike) -> list[Branch]:
        """The branches of a run."""
        return self.history.branches(run)

    def replays(self, of: Branch | RunLike) -> list[Run]:
        """A branch's replays, oldest first; or all those of a run and its branches."""
        return [self.run(origin.thread_id) for origin in self.history.replays(of)]

    def snapshot(self, run: RunLike, at: At = None, *, name: str) -> Snapshot:
        """Name the point just before a step, or the run's end."""
        return snapshot(self.history, run, at, name)

    def diff(self, a: RunLike, b: RunLike) -> Diff:
        """Any two runs, aligned. To compare across stores, pass a `Run` that the other store gave."""
        return diff(self.run(a), self.run(b))

    def unstable_actions(
        self, action: Step | str | None = None, *, runs: Iterable[RunLike] | None = None
    ) -> list[UnstableAction]:
        """Steps with the same `action_hash` and another `output_hash`, grouped by action.

        It reads the given runs, or every run in the store but replays. `action`, a step or its `action_hash`,
        narrows it to that one.
        """
        action_hash = action.action_hash if isinstance(action, Step) else action
        return unstable_actions(self._recorded_runs() if runs is None else map(self.run, runs), action_hash)

    def _recorded_runs(self) -> Iterator[Run]:
        for thread in reversed(self.history.store.threads(roots_only=True, limit=None)):
            with suppress(NotRecordedError, NotFoundError):
                yield self.run(thread.thread_id)

    def export(self, run: RunLike, path: str | Path, *, redact: Redact = None) -> Path:
        """Write one portable file with the run's thread, its branches, snapshots and replays. It is not encrypted.

        Secrets are replaced by stand-ins. With `redact`, so are emails, phone and card numbers, and whatever its
        patterns or functions find.
        """
        from langgraph_multiverse.exports.bundle import write

        return write(self.history, self.run(run), Path(path), redact)

    def save_fix(self, fix: Repair, path: str | Path) -> Path:
        """Write the fix as a YAML or JSON file, for `FixMiddleware` or another fork."""
        from langgraph_multiverse.repair.export import save_fix

        return save_fix(self.history, fix, Path(path))

    def export_test(
        self, fix: Repair, path: str | Path, *, graph: str, verifier: str | None = None, reference_outputs: Any = None
    ) -> Path:
        """Write a pytest file, and the record beside it. `graph` and `verifier` are given as "module:name"."""
        from langgraph_multiverse.repair.export import export_test

        return export_test(self.history, fix, Path(path), graph, verifier, reference_outputs)

    def export_preferences(self, fixes: Repair | Iterable[Repair], path: str | Path) -> int:
        """Write a chosen and a rejected response for each fix, as JSON Lines. Returns how many pairs."""
        from langgraph_multiverse.repair.export import export_preferences

        return export_preferences(self.history, [fixes] if isinstance(fixes, Repair) else fixes, Path(path))

    def withholder(self, *runs: RunLike, redact: Redact = None) -> Callable[[object], Any]:
        """A function that gives any value as plain data, with stand-ins for its secrets and those of these runs."""
        from langgraph_multiverse.records.withheld import read_runs

        withholder = read_runs(Withholder(redact), *map(self.run, runs))
        return lambda value: withholder(plain(value))

    def load(self, path: str | Path, *, trusted: bool = False) -> Run:
        """Check an export, add what this store lacks of it, and return its run.

        Unless the file is `trusted`, only safe types and the graph's own classes are ever built from it, and the
        models and addresses that it names must be given again. `live_tools` and `live_nodes` always must.
        """
        from langgraph_multiverse.exports.bundle import read

        return read(self.history, Path(path), trusted=trusted)

    def audit(self, run: RunLike | None = None) -> list[dict[str, Any]]:
        """The hash-chained log of forks, replays, live tool calls and repairs."""
        return self.history.store.audit_trail(None if run is None else self.history.thread_id_of(run))
