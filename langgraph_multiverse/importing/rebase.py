"""One of our own runs as a source, and finding the rebase of it that today's code replays."""

import secrets
from contextlib import suppress

from langgraph_multiverse.errors import BlockedCallError, DivergenceError, NotFoundError, UsageError
from langgraph_multiverse.history.base_run import BaseRun
from langgraph_multiverse.history.branches import PolicyLike, as_policy
from langgraph_multiverse.history.runs import REBASE, REPLAY_MARK, History, RunLike
from langgraph_multiverse.importing.importer import record_anew
from langgraph_multiverse.importing.source import Source, SourceRecord
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.replay.engine import Engine
from langgraph_multiverse.replay.rollouts import require_replay
from langgraph_multiverse.replay.sandbox import OpenSandbox, in_sandbox
from langgraph_multiverse.sync_async import Work, blocking

OUTDATED = (DivergenceError, BlockedCallError)
"""What a run raises that today's code does not replay."""


class RecordedRun(Source):
    """A run of this store. What it differed in from its own source still holds of its rebase."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def read(self, history: History) -> SourceRecord:
        run = self._run
        return SourceRecord("run", f"run {run.thread_id!r}", run.root_hash, BaseRun(history, run), run.differences)


def rebase(engine: Engine, given: RunLike) -> Work[Run]:
    """A run that today's code replays: this one if it does, or else its rebase."""
    run = yield from blocking(engine.history.run, given)
    try:
        yield from require_replay(engine, run)
    except OUTDATED:
        return (yield from rebase_outdated(engine, run))
    return run


def rebase_outdated(engine: Engine, run: Run, policy: PolicyLike = None) -> Work[Run]:
    """The rebase of a run that is known not to replay.

    An earlier rebase is used for as long as it replays, so that its stored rollouts are too.
    """
    if run.branch_id:
        raise UsageError(
            f"{run.thread_id!r} is a replay of a branch, whose interventions were aimed at other code. "
            f"Rebase {run.base_thread_id!r}, and fork that."
        )
    if run.status == "running":
        raise UsageError(f"Run {run.thread_id!r} is still running. Wait for it to end.")
    history = engine.history
    for link in reversed((yield from blocking(engine.store.documents, REBASE, run.thread_id))):
        if link["of"] == run.root_hash:
            with suppress(NotFoundError, *OUTDATED):
                earlier = yield from blocking(history.run, link["thread_id"])
                if earlier.root_hash == link["root_hash"]:
                    yield from require_replay(engine, earlier, policy)
                    return earlier
    thread_id = f"{run.thread_id.replace(REPLAY_MARK, '-')}@{secrets.token_hex(3)}"

    def record(sandbox: OpenSandbox | None) -> Work[Run]:
        return record_anew(engine, RecordedRun(run).read(history), thread_id, sandbox and sandbox.given.context)

    rebased = yield from in_sandbox(engine.policy.overridden_by(as_policy(policy)).sandbox, run, record)
    try:
        yield from require_replay(engine, rebased, policy)  # Code that reads the clock differs every time.
    except Exception:
        yield from blocking(engine.saver.delete_thread, thread_id)
        raise
    made = {"thread_id": thread_id, "of": run.root_hash, "root_hash": rebased.root_hash}
    yield from blocking(engine.store.put_document, REBASE, thread_id, run.thread_id, made)
    return rebased
