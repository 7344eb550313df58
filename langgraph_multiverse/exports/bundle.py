"""A run with its branches, snapshots and replays as one file, and such a file back into any store."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, TypeVar

from langgraph.pregel import Pregel
from pydantic import BeforeValidator, FailFast, Field, TypeAdapter, ValidationError

from langgraph_multiverse.advice import Advice, advice_of, way_out
from langgraph_multiverse.errors import CorruptionError, LimitError, MultiverseError, NotFoundError, UsageError
from langgraph_multiverse.exports import file_format
from langgraph_multiverse.exports.checks import check_checkpoints, check_entries, check_transcripts
from langgraph_multiverse.exports.expansion import Allowance
from langgraph_multiverse.exports.stand_ins import withhold, withholder_for
from langgraph_multiverse.exports.untrusted import LOADED, destinations, safe_document
from langgraph_multiverse.history.runs import ALIASES, ORIGIN, History, ReplayOf, last_turn
from langgraph_multiverse.journal.entries import Entry, TurnStart, decode
from langgraph_multiverse.journal.state import address, snapshot_of
from langgraph_multiverse.records.base import Record, collector_paused, explain
from langgraph_multiverse.records.branch import Branch, Snapshot
from langgraph_multiverse.records.files import write_bytes
from langgraph_multiverse.records.origin import Origin
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store import InertSerializer, Store, transfer
from langgraph_multiverse.store.tables.log import JOURNAL
from langgraph_multiverse.store.transfer import Document, PackedRow, PortableRow, Thread
from langgraph_multiverse.values.hashing import add_aliases
from langgraph_multiverse.values.withholding import Redact

T = TypeVar("T")
_List = Annotated[list[T], FailFast()]  # An error for each of a million items would take gigabytes.
_Hash = Annotated[str, Field(pattern="^[0-9a-f]{32}$")]


def _checked_as_a_list(aliases: object) -> Any:
    """Check the aliases' hashes as one list, since pydantic 2.13 cannot stop at a mapping's first error."""
    if isinstance(aliases, dict):
        TypeAdapter(_List[_Hash]).validate_python([*aliases, *aliases.values()])
    return aliases


class _Thread(Record):
    name: str
    replay_of: ReplayOf | None
    branches: _List[Branch]
    snapshots: _List[Snapshot]
    rows: _List[PackedRow]
    origin: Origin | None = None


class _Content(Record):
    """What a file holds, and which of its threads, up to which checkpoint and turn, is the exported run."""

    thread_id: str
    checkpoint_id: str | None
    turn: str
    root_hash: str
    blobs: _List[bytes]
    threads: _List[_Thread]
    """Each after the one that it is a replay of."""
    aliases: Annotated[dict[_Hash, _Hash], BeforeValidator(_checked_as_a_list)] = Field(default_factory=dict)

    def run_in(self, history: History) -> Run:
        return history.run(address(self.thread_id, self.checkpoint_id), self.turn)


def write(history: History, run: Run, path: Path, redact: Redact = None) -> Path:
    """Export a run to a file."""
    return write_bytes(path, dumps(history, run, redact=redact))


def read(history: History, path: Path, *, trusted: bool = False) -> Run:
    """Load an export's file into the store, and give its run."""
    try:
        with path.open("rb") as file, _naming(f"Cannot load {path}"):
            file_format.check_file_size(size := path.stat().st_size)
            data = file.read(size or file_format.MAX_FILE_BYTES + 1)
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else UsageError
        raise kind(f"Cannot load {path}: {error.strerror}. Name a file that " + way_out("export") + " wrote.") from None
    return loads(history, data, trusted=trusted, name=str(path))


def dumps(history: History, run: Run, *, for_worker: bool = False, redact: Redact = None) -> bytes:
    """A run with all that belongs to it, as the bytes of an export.

    A worker's copy leaves out the replays that the run does not stand on. Its live calls need the secrets.
    """
    if history.store.thread(run.thread_id) is None or run.checkpoint_id is None:
        raise NotFoundError(f"Run {run.thread_id!r} has no checkpoint in {history.store.location} to export.")
    threads = _related(history, run.thread_id, not for_worker)
    stored = [transfer.rows_of(history.store, thread["name"]) for thread in threads]
    blobs, rows = transfer.packed(stored)
    place = {"thread_id": run.thread_id, "checkpoint_id": run.checkpoint_id, "root_hash": run.root_hash}
    content: dict[str, Any] = {
        **place,
        "turn": last_turn(run),
        "blobs": blobs,
        "threads": [{**thread, "rows": own} for thread, own in zip(threads, rows, strict=True)],
        "aliases": {new: old for thread in threads for new, old in history.aliases(thread["name"]).items()},
    }
    if not for_worker:
        content = _withheld(history.store, content, stored, redact)
    about = {**place, "thread_id": content["thread_id"], "status": run.status, "steps": len(run.steps)}
    about["branches"] = [branch["name"] for thread in content["threads"] for branch in thread["branches"]]
    with _naming(f"Cannot export run {run.thread_id!r}"):
        return file_format.encode(content, about)


def _withheld(store: Store, content: dict[str, Any], rows: list[list[PortableRow]], redact: Redact) -> dict[str, Any]:
    """The content with stand-ins for its secrets, once it is shown that it still loads."""
    withholder = withholder_for(store, redact)
    with collector_paused(), MultiverseSaver(":memory:", serde=InertSerializer()) as scratch:
        try:
            if (changed := withhold(store, content, rows, withholder)) is not content:
                _checked(History(scratch), file_format.encode(changed, {}), trusted=True)
        except (CorruptionError, ValueError, LookupError, AttributeError, TypeError) as error:
            raise UsageError(
                f"Run {content['thread_id']!r} cannot be exported with stand-ins ({error!r:.200}). A pattern to "
                "redact may also match the names that hold its record together: make it narrower."
            ) from error
    return changed


def _related(history: History, thread_id: str, replays: bool) -> list[dict[str, Any]]:
    """The thread, its replays and theirs, and the threads that any of them or their branches stand on."""
    store, family = history.store, [thread_id]
    for name in family if replays else ():
        resumed = (history.replays(branch) for branch in history.branches(name) if branch.resumes)
        origins = (*history.replays(name), *(origin for found in resumed for origin in found))
        family += [origin.thread_id for origin in origins if origin.thread_id not in family]
    threads: dict[str, dict[str, Any]] = {}
    bases: dict[str, list[str]] = {}
    for name in family:
        if name in threads:
            continue
        origin, branches = history.replay_of(name), store.documents("branch", name)
        threads[name] = {
            "name": name,
            "replay_of": origin and origin.model_dump(mode="json"),
            "branches": branches,
            "snapshots": store.documents("snapshot", name),
        }
        if made_from := history.origin(name):
            threads[name]["origin"] = made_from.model_dump(mode="json")
        bases[name] = [origin.base_thread_id] if origin else []
        made_by = store.document("branch", origin.branch_id) if origin and origin.branch_id else None
        resumed_from = [branch["resumes"]["thread_id"] for branch in branches if branch["resumes"]]
        needed = [*bases[name], *resumed_from, *([made_by["base_run_id"]] if made_by else [])]
        family += [other for other in needed if other not in threads and store.thread(other)]
    return [threads[name] for name in TopologicalSorter(bases).static_order()]


def loads(history: History, data: bytes, *, trusted: bool = False, name: str = "the export") -> Run:
    """Load an export's bytes into the store, and give its run.

    The file is checked whole in a store of its own. Only then is it written, in one transaction.
    """
    with (
        _naming(f"Cannot load {name}"),
        MultiverseSaver(":memory:", serde=InertSerializer()) as scratch,
        collector_paused(),
    ):
        content, threads = _checked(History(scratch), data, trusted)
        if (graph := history.graph) is not None:
            _check_states(graph, history.saver, scratch, content)
    store = history.store
    threads = [
        thread._replace(
            documents=[*_new_documents(store, given, trusted), *_new_aliases(store, given, content.aliases)],
            mark=_merged(store, thread.mark, trusted),
        )
        for thread, given in zip(transfer.readdressed(store, threads), content.threads, strict=True)
    ]
    transfer.add(store, threads)
    store.audit("load", content.thread_id, {"root_hash": content.root_hash, "trusted": trusted})
    return content.run_in(history)


def _checked(scratch: History, data: bytes, trusted: bool) -> tuple[_Content, list[Thread]]:
    """Load a file into a scratch store and read it back. Whatever goes wrong there is the file's fault."""
    store = scratch.store
    try:
        content = _Content.model_validate(file_format.decode(data, trusted=trusted))
        _check_references(content)
        spend = None if trusted else Allowance(len(data)).spend
        all_rows = transfer.unpacked(
            store, content.blobs, (t.rows for t in content.threads), trusted=trusted, spend=spend
        )
        threads = [_thread(store, *pair, trusted) for pair in zip(content.threads, all_rows, strict=True)]
        transfer.add(store, threads)
        add_aliases(content.aliases)
        for thread in threads:
            check_checkpoints(transfer.read_checkpoints(store, thread.name))
            if thread.name != content.thread_id:
                store.journal(thread.name)  # It raises if a row is missing.
                scratch.final_values(thread.name, None)
        run = content.run_in(scratch)
        if run.root_hash != content.root_hash:
            raise ValueError("its steps do not add up to its root hash")
    except RecursionError:
        raise LimitError("its steps, branches or replays are nested too deeply") from None
    except MultiverseError:
        raise
    except Exception as error:  # These bytes may be anything, and so may what a reader makes of them.
        fault = explain(error) if isinstance(error, ValidationError) else f"{type(error).__name__}: {error}"
        raise CorruptionError(f"it is damaged ({fault!r:.300}). Export the run again") from None
    return content, threads


def _check_references(content: _Content) -> None:
    """Refuse a file that speaks of what it does not hold. It could attach itself to a thread, or go in circles."""
    names: set[str] = set()
    parents = {branch.id: [branch.parent_branch_id] for thread in content.threads for branch in thread.branches}
    TopologicalSorter[Any](parents).prepare()
    for thread in content.threads:
        origin = thread.replay_of
        homes = {*(b.base_run_id for b in thread.branches), *(s.thread_id for s in thread.snapshots)}
        if thread.name in names or not homes <= {thread.name}:
            raise ValueError(f"thread {thread.name!r} is given twice, or with another's branches")
        points: list[ReplayOf | Branch | Snapshot] = [*thread.branches, *thread.snapshots, *filter(None, [origin])]
        for point in points:
            bytes.fromhex(point.base_turn or "")
        if origin and (origin.thread_id != thread.name or origin.base_thread_id not in names):
            raise ValueError(f"replay {thread.name!r} comes without its base run")
        names.add(thread.name)


def _check_states(graph: Pregel[Any], target: MultiverseSaver, scratch: MultiverseSaver, content: _Content) -> None:
    """Refuse a file whose states this graph cannot build. Its reducers may refuse what a store takes."""
    saver = copy.copy(scratch)
    saver.serde = getattr(target.serde, "serde", target.serde)  # Less any encryption.
    saver.store.shared.schemas.add(graph)
    reader = graph.copy({"checkpointer": saver})
    for place in {(content.thread_id, content.checkpoint_id), *((thread.name, None) for thread in content.threads)}:
        try:
            snapshot_of(reader, *place)
        except Exception as error:
            raise UsageError(
                f"this graph cannot read the state of {place[0]!r} ({type(error).__name__}: {error!s:.200}). "
                "Load it with the graph that made it, or with none: Reader.open(database).load(path)"
            ) from None


def _thread(store: Store, given: _Thread, rows: list[PortableRow], trusted: bool) -> Thread:
    """One thread of a file, checked and ready to be stored."""
    entries = [decode(entry) for row in rows if row.kind == JOURNAL for entry in transfer.entries_of(store, row)]
    check_entries(entries, trusted=trusted)
    check_transcripts(rows)
    owner = given.replay_of.base_thread_id if given.replay_of else None
    return Thread(given.name, owner, rows, list(_new_documents(store, given, trusted)), _mark(given.name, entries))


def _mark(name: str, entries: list[Entry]) -> Document:
    """The document that marks a thread as loaded, with the destinations that its turns' configs name."""
    configs = {e.settings.node.data: e.settings for e in entries if type(e) is TurnStart and e.settings}  # type: ignore[attr-defined]
    found = (pair for kept in configs.values() for pair in destinations(kept.thaw().get("configurable", {})))
    return Document(LOADED, name, [list(pair) for pair in found])


def _merged(store: Store, mark: Document, trusted: bool) -> Document:
    """A thread's mark with its earlier one. Only the user's trust takes a destination off the list."""
    earlier = store.document(mark.kind, mark.id) or []
    return mark._replace(data=[] if trusted else [*earlier, *(pair for pair in mark.data if pair not in earlier)])


def _new_aliases(store: Store, thread: _Thread, aliases: dict[str, str]) -> Iterator[Document]:
    """The document of a file's aliases. Only a real thread gets one, and its replays find it there."""
    if aliases and not thread.replay_of:
        yield Document(ALIASES, thread.name, {**aliases, **(store.document(ALIASES, thread.name) or {})})


def _new_documents(store: Store, thread: _Thread, trusted: bool) -> Iterator[Document]:
    """A thread's documents that the store lacks. Trusting a file anew gives its branches their models back."""
    if (origin := thread.replay_of) and not store.document("replay", thread.name):
        yield Document("replay", thread.name, origin.model_dump(mode="json"))
    if thread.origin and not store.document(ORIGIN, thread.name):
        yield Document(ORIGIN, thread.name, thread.origin.model_dump(mode="json"))
    for snapshot in thread.snapshots:
        if not store.document("snapshot", key := f"{thread.name}\n{snapshot.name}"):
            yield Document("snapshot", key, snapshot.model_dump(mode="json"))
    for branch in thread.branches:
        present, data = store.document("branch", branch.id), safe_document(branch, trusted=trusted)
        if present is None or present == safe_document(branch, trusted=False) != data:
            yield Document("branch", branch.id, data)


@contextmanager
def _naming(action: str) -> Iterator[None]:
    """Begin the message of any error of ours with what was being done."""
    try:
        yield
    except MultiverseError as error:
        raise type(error)(Advice(f"{action}: ", advice_of(error), "" if str(error).endswith(".") else ".")) from None
