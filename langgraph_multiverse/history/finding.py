"""Finding runs by their words, status, errors, tools, label, time and metadata."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import Any, get_args

from langgraph.types import StateSnapshot

from langgraph_multiverse.errors import MultiverseError, NotRecordedError, UsageError
from langgraph_multiverse.history.runs import History, RunLike
from langgraph_multiverse.history.verdicts import labels
from langgraph_multiverse.journal.search_terms import terms_of, words_of
from langgraph_multiverse.records.base import nearest
from langgraph_multiverse.records.run import Run, Status
from langgraph_multiverse.records.summary import Label, RunSummary
from langgraph_multiverse.store.tables.index import Addition, Indexed, IndexEntry
from langgraph_multiverse.store.tables.threads import ThreadInfo
from langgraph_multiverse.values.hashing import plain

STATUSES = (*get_args(Status), "unrecorded", "unreadable")
LABELS = {"passed": True, "failed": False}


@dataclass(frozen=True)
class Query:
    """What a run must match. `Reader.runs` says what each field means."""

    text: str | None = None
    status: str | None = None
    error: str | bool | None = None
    tool: str | None = None
    label: bool | str | None = None
    since: datetime | date | timedelta | None = None
    metadata: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.status is not None and self._status not in STATUSES:
            raise UsageError(f"There is no status {self.status!r}. {nearest(self._status, STATUSES)}")
        if not isinstance(self._label, bool | None):
            raise UsageError(f'label takes True or "passed", or False or "failed", not {self.label!r}.')
        if not isinstance(self.since, date | timedelta | None):
            raise UsageError(f"since takes a datetime, a date or a timedelta, not {self.since!r:.80}.")
        if not isinstance(self.metadata, Mapping | None):
            raise UsageError(f'metadata takes a mapping, such as {{"tenant": "acme"}}, not {self.metadata!r:.80}.')

    @cached_property
    def earliest(self) -> datetime:
        """`since` as a moment. A date or a time with no zone is local."""
        since = datetime.fromtimestamp(0, UTC) if self.since is None else self.since
        if isinstance(since, timedelta):
            return datetime.now(UTC) - since
        return (since if isinstance(since, datetime) else datetime.combine(since, time())).astimezone(UTC)

    def takes_label(self, label: Label | None) -> bool:
        """Whether a run with this label may match. It is asked first, since it needs no index entry."""
        return self._label is None or (label is not None and label.passed is self._label)

    def takes(self, thread_id: str, entry: IndexEntry) -> bool:
        """Whether a run's index entry meets all the conditions but those on label and time."""
        name, errors = thread_id.casefold(), "\n".join(entry.errors).casefold()
        has_error = bool(errors) and (not isinstance(self.error, str) or self.error.strip().casefold() in errors)
        return (
            all(word in entry.words or word in name for word in self._words)
            and (self.status is None or entry.status == self._status)
            and (self.error is None or has_error == (self.error is not False))
            and (self.tool is None or self.tool.strip().casefold() in map(str.casefold, entry.tools))
            and all(key in entry.metadata and _is_same(entry.metadata[key], value) for key, value in self._metadata)
        )

    @cached_property
    def _words(self) -> list[str]:
        return words_of(str(self.text or ""))

    @cached_property
    def _status(self) -> str:
        return str(self.status).strip().lower()

    @cached_property
    def _label(self) -> Any:
        return LABELS.get(self.label.strip().lower(), self.label) if isinstance(self.label, str) else self.label

    @cached_property
    def _metadata(self) -> list[tuple[str, Any]]:
        return list(plain(dict(self.metadata or {})).items())


def find(history: History, query: Query) -> Iterator[RunSummary]:
    """The summaries of the runs that match, the last written first."""
    for thread, entry, label in matches(history, query):
        known = {name: getattr(entry, name) for name in ("status", "task", "errors", "tools", "metadata")}
        yield RunSummary(
            thread_id=thread.thread_id, created=thread.created, updated=thread.updated, label=label, **known
        )


def matches(
    history: History, query: Query, *, replays: bool = False
) -> Iterator[tuple[ThreadInfo, IndexEntry, Label | None]]:
    """The threads that match, the last written first. A run that the index lacks is read, and indexed for next time."""
    labelled = labels(history.store)
    for found in history.store.indexed(replays=replays):
        if (thread := found.thread).updated < query.earliest:
            break
        if query.takes_label(label := labelled.get(thread.thread_id)):
            entry = found.entry or _read(history, found)
            if query.takes(thread.thread_id, entry):
                yield thread, entry, label


def chosen_runs(history: History, given: RunLike | Iterable[RunLike] | None) -> list[RunLike]:
    """One run or several, as a list. None stands for every thread but replays."""
    if given is None:
        return [thread.thread_id for thread in history.store.threads(roots_only=True, limit=None)]
    return as_run_list(given)


def as_run_list(given: RunLike | Iterable[RunLike]) -> list[RunLike]:
    """One run or several, as a list. Some ways of naming one run are iterable themselves."""
    is_one = isinstance(given, Run | RunSummary | str | Mapping | StateSnapshot) or not isinstance(given, Iterable)
    return [given] if is_one else list(given)  # type: ignore[list-item, arg-type]


def _read(history: History, found: Indexed) -> IndexEntry:
    """Read and index a run that the index lacks. One that cannot be read is listed so, and hides no other."""
    try:
        run = history.run(found.thread.thread_id)
        entry = terms_of(run.tree).entry(run.status)
    except NotRecordedError:
        entry = IndexEntry()
    except MultiverseError as error:
        return IndexEntry(errors=[str(error)], status="unreadable")
    if entry.status != "running":
        history.store.add_to_index(found.thread.thread_id, Addition(found.mask, 0, found.checksum, entry))
    return entry


def _is_same(held: object, wanted: object) -> bool:
    """Whether a value of the metadata is the wanted one, or reads the same: a command line cannot tell 7 from "7"."""
    return bool(held == wanted) or str(held) == str(wanted)
