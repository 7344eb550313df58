"""What a store holds, for the command line and the console: a page of runs, and a run's stored results."""

from collections.abc import Callable
from datetime import datetime
from typing import Any, Literal

from langgraph_multiverse.errors import MultiverseError, NotFoundError, NotRecordedError, UsageError
from langgraph_multiverse.history.runs import REBASE, RunLike
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.advised import restored
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.run import Run, Status
from langgraph_multiverse.render.digests import gist
from langgraph_multiverse.store.threads import ThreadInfo
from langgraph_multiverse.withholding import Withholder

RESULT_KINDS = ("attribution", "shapley", "faithfulness", "drift", "repair", "validation", "experiment")
PAGE = 25


class RunSummary(Record):
    thread_id: str
    status: Status | Literal["unrecorded", "unreadable", "unread"]
    """`unrecorded`: the thread has checkpoints only. `unreadable`: `error` says why. `unread`: left for later."""
    created: datetime
    updated: datetime
    error: str | None = None
    task: str = ""
    """The start of the first input, on one line."""
    steps: int = 0
    turns: int = 0
    model_calls: int = 0
    tool_calls: int = 0
    tokens: int = 0
    root_hash: str | None = None
    branches: int = 0
    base_thread_id: str | None = None
    branch_id: str | None = None


class RunPage(Record):
    runs: tuple[RunSummary, ...]
    total: int
    """How many runs match, on all pages."""
    offset: int
    limit: int | None


class Result(Record):
    """A stored analysis, repair, validation or experiment. `data` is its record's `model_dump(mode="json")`."""

    kind: str
    id: str
    data: dict[str, Any]


def list_runs(
    reader: Reader,
    *,
    search: str | None = None,
    limit: int | None = PAGE,
    offset: int = 0,
    replays: bool = False,
    summarise: Callable[[ThreadInfo], RunSummary] | None = None,
) -> RunPage:
    """Runs whose thread id contains `search`, the last written first. Only that page's runs are read."""
    if offset < 0 or (limit or 0) < 0:
        raise UsageError("The limit and the offset of a list of runs cannot be negative.")
    store, wanted = reader.history.store, (search or "").strip() or None
    threads = store.threads(roots_only=not replays, search=wanted, limit=limit, offset=offset)
    return RunPage(
        runs=tuple(summarise(thread) if summarise else summary(reader, thread) for thread in threads),
        total=store.count_threads(roots_only=not replays, search=wanted),
        offset=offset,
        limit=limit,
    )


def summary(reader: Reader, thread: ThreadInfo, load: Callable[[str], Run] | None = None) -> RunSummary:
    """One thread that cannot be read must not hide the others, so its error goes into its summary."""
    known: dict[str, Any] = {name: getattr(thread, name) for name in ("thread_id", "created", "updated")}
    try:
        run = (load or reader.run)(thread.thread_id)
        calls = run.calls
        failure, task = Withholder()([run.error, run.steps[0].update])
        return RunSummary(
            **known,
            **run.model_dump(include={"status", "root_hash", "base_thread_id", "branch_id"}),
            error=failure,
            task=gist(task),
            steps=len(run.steps),
            turns=len({step.turn for step in run.steps}),
            model_calls=sum(call.kind == "model" for call in calls),
            tool_calls=sum(call.kind == "tool" for call in calls),
            tokens=sum(call.tokens for call in calls),
            branches=len(reader.branches(run)),
        )
    except NotRecordedError:
        return RunSummary(**known, status="unrecorded")
    except MultiverseError as error:
        return RunSummary(**known, status="unreadable", error=str(error))


def results(reader: Reader, run: RunLike, kind: str | None = None) -> list[Result]:
    """The stored results of a run and its rebases, kind by kind, the oldest of each first."""
    history = reader.history
    threads = [history.thread_id_of(run)]
    for thread_id in threads:
        threads += [link["thread_id"] for link in history.store.documents(REBASE, thread_id)]
    return [
        Result(kind=each, id=data["id"], data=restored(data))
        for each in ((kind,) if kind else RESULT_KINDS)
        for thread_id in threads
        for data in history.store.documents(each, thread_id)
    ]


def result(reader: Reader, id: str) -> Result:
    for kind in RESULT_KINDS:
        if data := reader.history.store.document(kind, id):
            return Result(kind=kind, id=id, data=restored(data))
    raise NotFoundError(f"There is no stored result {id!r} in {reader.history.store.location}.")
