"""Telling which kind of source a caller has given."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from langgraph.checkpoint.base import BaseCheckpointSaver

from langgraph_multiverse.errors import MultiverseError, NotFoundError, NotRecordedError, UsageError
from langgraph_multiverse.history.runs import History
from langgraph_multiverse.importing.checkpoints import Checkpoints
from langgraph_multiverse.importing.files import SUFFIXES, Named, are_spans, read_items, sources_in, traced_threads
from langgraph_multiverse.importing.langsmith_api import RemoteTraces, is_url, project_threads
from langgraph_multiverse.importing.source import Source, SourceRecord
from langgraph_multiverse.importing.stock import StockThread, stock_thread_ids
from langgraph_multiverse.journal.tracing import ids_in
from langgraph_multiverse.store.db.database import is_postgres


class Given(Source):
    """The arguments of `import_run`. Telling what they are may take a file or a query, so it waits for `read`."""

    def __init__(self, source: object, saver: object = None, project: str | None = None) -> None:
        self._source, self._saver, self._project = source, saver, project

    def read(self, history: History) -> SourceRecord:
        return self._chosen(history).read(history)

    def _chosen(self, history: History) -> Source:
        """The source that the arguments stand for."""
        given, saver = self._source, self._saver
        if isinstance(given, Mapping) and "configurable" in given:
            given = given["configurable"].get("thread_id")
        if saver is not None:
            if not isinstance(given, str | int | UUID):
                raise UsageError(f"With a saver, the source is a thread's id, not a {type(given).__name__}.")
            if isinstance(saver, BaseCheckpointSaver):
                return Checkpoints(saver, str(given))
            if isinstance(saver, str | os.PathLike):
                return StockThread(saver, str(given))
            raise UsageError(f"saver takes a checkpointer, or a stock one's file or URL, not {type(saver).__name__}.")
        if isinstance(given, os.PathLike):
            return _only(sources_in(read_items(Path(given)), str(given)), str(given))
        if isinstance(given, str | int | UUID):
            return self._named(history, str(given))
        if isinstance(given, Iterable) and not isinstance(given, bytes):
            items = [given] if isinstance(given, Mapping) else list(given)
            return _only(sources_in(items, "the conversation"), "The list")
        raise UsageError(f"Expected messages, a file, a trace or a thread's id, and got {type(given).__name__}.")

    def _named(self, history: History, name: str) -> Source:
        """The source that a text names: a migrated thread, a file, or else a trace or thread in LangSmith."""
        if self._project is None and not is_url(name):
            if history.store.thread(name):
                if not _is_migrated(history, name):
                    raise UsageError(
                        f"Thread {name!r} is a run already. If today's code does not replay it, rebase it."
                    )
                return Checkpoints(history.saver, name)
            if os.path.lexists(name):
                return _only(sources_in(read_items(Path(name)), name), name)
            if not ids_in(name):
                raise NotFoundError(
                    f"{name!r:.200} is no file, and no thread in {history.store.location}. "
                    "For a thread of another checkpointer give its saver, and for one in LangSmith its project."
                )
        return RemoteTraces(name, self._project)


def _only(found: list[Named], name: str) -> Source:
    """The one source that was found. It raises if there are several."""
    if len(found) > 1:
        raise UsageError(f"{name} holds {len(found):,} conversations. Give one, or use `multiverse import` for all.")
    return found[0][1]


def _is_migrated(history: History, thread_id: str) -> bool:
    """Whether a thread came from another checkpointer, and so has turns that were never recorded."""
    try:
        return history.origin(thread_id) is None and history.run(thread_id).incomplete
    except NotRecordedError:
        return True


class _Unreadable(Source):
    """Stands for a file that could not be read, so that it fails in its turn and the others go on."""

    def __init__(self, error: MultiverseError) -> None:
        self._error = error

    def read(self, history: History) -> SourceRecord:
        raise self._error


def all_sources(history: History, names: Iterable[str], project: str | None, only: Iterable[str]) -> list[Named]:
    """Everything in these files, folders and databases, or in a project. `only` picks a database's threads."""
    found: list[Named] = []
    files: list[Path] = []
    names, wanted = list(names), list(only)
    for name in names:
        if os.path.isdir(name):
            files += sorted(path for path in Path(name).rglob("*") if _is_data_file(path))
        elif is_postgres(name) or _is_sqlite(name):
            found += _threads_in(history, name, wanted)
        elif os.path.isfile(name):
            files.append(Path(name))
        else:
            found.append((name, Given(name, project=project)))
    if project and not names:
        found += [(id, RemoteTraces(id, project)) for id in wanted or project_threads(project)]
    return [*found, *_in_files(files)]


def _is_data_file(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and path.is_file()


def _is_sqlite(name: str) -> bool:
    with suppress(OSError), open(name, "rb") as file:
        return file.read(15) == b"SQLite format 3"
    return False


def _threads_in(history: History, location: str, wanted: list[str]) -> list[Named]:
    """A source for each thread of a database. In our own, those are the ones that were migrated."""
    own = history.store.location
    if location == own or (os.path.exists(location) and os.path.exists(own) and os.path.samefile(location, own)):
        listed = wanted or [each.thread_id for each in reversed(history.store.threads(roots_only=True, limit=None))]
        return [(id, Given(id)) for id in listed if wanted or _is_migrated(history, id)]
    return [(id, StockThread(location, id)) for id in wanted or stock_thread_ids(location)]


def _in_files(paths: Iterable[Path]) -> Iterator[Named]:
    """The sources in these files.

    An export has a file for each trace, so the traces of a thread are gathered from all of them.
    """
    rows: list[Any] = []
    for path in paths:
        try:
            items = read_items(path)
            found = sources_in(items, str(path))
        except MultiverseError as error:
            yield str(path), _Unreadable(error)
            continue
        if are_spans(items):
            rows += items
        else:
            yield from found
    yield from traced_threads(rows, "these files") if rows else ()
