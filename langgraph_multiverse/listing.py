"""What a store holds, for the command line and the console: a page of runs, and a run's stored results."""

from collections.abc import Callable
from typing import Any

from langgraph_multiverse.errors import MultiverseError, NotFoundError, NotRecordedError, UsageError
from langgraph_multiverse.history.finding import Query, matches
from langgraph_multiverse.history.runs import REBASE, RunLike
from langgraph_multiverse.history.verdicts import label_of
from langgraph_multiverse.journal.search_terms import terms_of
from langgraph_multiverse.reader import Reader
from langgraph_multiverse.records.advised import restored
from langgraph_multiverse.records.base import Record
from langgraph_multiverse.records.repair import Repair
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.summary import Label, RunSummary
from langgraph_multiverse.render.digests import gist
from langgraph_multiverse.store.tables.threads import ThreadInfo
from langgraph_multiverse.values.withholding import Withholder

RESULT_KINDS = ("attribution", "shapley", "faithfulness", "drift", "repair", "validation", "experiment", "backtest")
PAGE = 25
"""Runs on one page of a list: about a screenful."""


class ListedRun(RunSummary):
    """A run's summary, with what only reading the run can tell."""

    error: str | None = None
    """That of its last turn."""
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
    """One page of a list of runs."""

    runs: tuple[ListedRun, ...]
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
    query: Query | None = None,
    *,
    limit: int | None = PAGE,
    offset: int = 0,
    replays: bool = False,
    summarise: Callable[[ThreadInfo], ListedRun] | None = None,
) -> RunPage:
    """The runs that match, the last written first. Only that page's runs are read."""
    if offset < 0 or (limit or 0) < 0:
        raise UsageError("The limit and the offset of a list of runs cannot be negative.")
    store = reader.history.store
    if query in (None, Query()):
        threads = store.threads(roots_only=not replays, limit=limit, offset=offset)
        total = store.count_threads(roots_only=not replays)
    else:
        found = [thread for thread, *_ in matches(reader.history, query or Query(), replays=replays)]
        threads, total = found[offset:][:limit], len(found)
    listed = (summarise(thread) if summarise else summary(reader, thread) for thread in threads)
    runs = tuple(run.model_copy(update={"label": withheld_label(reader, run.thread_id)}) for run in listed)
    return RunPage(runs=runs, total=total, offset=offset, limit=limit)


def summary(reader: Reader, thread: ThreadInfo, load: Callable[[str], Run] | None = None) -> ListedRun:
    """Read a thread for its row in a list.

    One thread that cannot be read must not hide the others, so its error goes into its summary.
    """
    known: dict[str, Any] = {name: getattr(thread, name) for name in ("thread_id", "created", "updated")}
    try:
        run = (load or reader.run)(thread.thread_id)
        calls, terms = run.calls, terms_of(run.tree, with_words=False).entry(run.status)
        failure, errors, task, metadata = Withholder()([run.error, terms.errors, run.steps[0].update, terms.metadata])
        return ListedRun(
            **known,
            **run.model_dump(include={"status", "root_hash", "base_thread_id", "branch_id"}),
            error=failure,
            errors=errors,
            tools=tuple(terms.tools),
            metadata=metadata,
            task=gist(task),
            steps=len(run.steps),
            turns=len({step.turn for step in run.steps}),
            model_calls=sum(call.kind == "model" for call in calls),
            tool_calls=sum(call.kind == "tool" for call in calls),
            tokens=sum(call.tokens for call in calls),
            branches=len(reader.branches(run)),
        )
    except NotRecordedError:
        return ListedRun(**known, status="unrecorded")
    except MultiverseError as error:
        return ListedRun(**known, status="unreadable", error=str(error), errors=(str(error),))


def withheld_label(reader: Reader, thread_id: str, withholder: Withholder | None = None) -> Label | None:
    """A run's label, with stand-ins for the secrets in its note."""
    label = label_of(reader.history.store, thread_id)
    return label and label.model_copy(update={"note": (withholder or Withholder())(label.note)})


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
    """A stored result of any kind, by its id."""
    for kind in RESULT_KINDS:
        if data := reader.history.store.document(kind, id):
            return Result(kind=kind, id=id, data=restored(data))
    raise NotFoundError(f"There is no stored result {id!r} in {reader.history.store.location}.")


def repair(reader: Reader, id: str) -> Repair:
    """A stored repair, by its id."""
    if (found := result(reader, id)).kind != "repair":
        raise UsageError(f"The result {id!r} is no repair, so it has no fix.")
    return Repair.model_validate(found.data)


def backtests(reader: Reader) -> list[Result]:
    """All stored backtests, the oldest first."""
    stored = reader.history.store.documents("backtest")
    return [Result(kind="backtest", id=data["id"], data=restored(data)) for data in stored]
