"""Recording a turn of a real thread."""

import threading
from collections import OrderedDict, deque
from collections.abc import Mapping
from functools import partial
from typing import Any
from uuid import UUID
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableConfig

from langgraph_multiverse.capture import under_way
from langgraph_multiverse.capture.frames import FRAMES
from langgraph_multiverse.capture.recorder import Recorder, logger
from langgraph_multiverse.capture.recording_store import RecordingStore
from langgraph_multiverse.compat.graphs import DURABILITY, RUNTIME, is_default_recursion_limit
from langgraph_multiverse.errors import StorageError
from langgraph_multiverse.journal.entries import Ending, Entry
from langgraph_multiverse.journal.requests import Conversations, without_secrets
from langgraph_multiverse.journal.search_terms import SearchTerms
from langgraph_multiverse.journal.sinks import JournalSink
from langgraph_multiverse.journal.tracing import trace_of
from langgraph_multiverse.os_fork import at_fork, module_lock
from langgraph_multiverse.store import Store
from langgraph_multiverse.store.db.leases import Release
from langgraph_multiverse.store.shared import SharedState
from langgraph_multiverse.store.tables.index import Addition
from langgraph_multiverse.sync_async import Work, twin

MAX_LINGERING = 256
"""How many cancelled runs keep their frames. It is far more than a loop has threads in which they can go on."""
MAX_REMEMBERED_THREADS = 256
"""With `MAX_REMEMBERED_BYTES`, it bounds `_RecentRequests`. A thread that is forgotten is hashed anew, once."""
MAX_REMEMBERED_BYTES = 64 * 2**20
_NOT_SETTINGS = frozenset({"thread_id", "checkpoint_id", "checkpoint_ns", "checkpoint_map", "run_id"})
# The last two would file a replay's trace under the real conversation.
_OTHERS_METADATA = ("ls_", "lc_", "langgraph_", "multiverse_", "session_id", "conversation_id")


class _RecentRequests:
    """The last requests of recent threads, so that a new turn need not hash its whole history again."""

    def __init__(self) -> None:
        self.threads: OrderedDict[str, tuple[Conversations, int]] = OrderedDict()
        self.weight = 0
        self.lock = threading.Lock()

    def take(self, thread_id: str) -> Conversations:
        """A thread's last requests, for one turn alone to use."""
        with self.lock:
            conversations, weight = self.threads.pop(thread_id, ({}, 0))
            self.weight -= weight
            return conversations

    def put_back(self, thread_id: str, conversations: Conversations) -> None:
        """Remember a thread's last requests, and forget the oldest threads' beyond the limits."""
        weight = sum(conversation.weight for conversation in list(conversations.values()))
        with self.lock:
            self.weight += weight - self.threads.pop(thread_id, ({}, 0))[1]
            self.threads[thread_id] = conversations, weight
            while len(self.threads) > MAX_REMEMBERED_THREADS or self.weight > MAX_REMEMBERED_BYTES:
                self.weight -= self.threads.popitem(last=False)[1][1]


_lingering: deque[UUID] = deque()
_lingering_lock = module_lock()
_RECENT_REQUESTS: WeakKeyDictionary[SharedState, _RecentRequests] = WeakKeyDictionary()
at_fork(after_in_child=_RECENT_REQUESTS.clear)  # Another thread may have held the lock of one.


class LiveRecorder(Recorder):
    """Records one turn of a real thread.

    Callbacks do not say whether a run is a graph, nor how it is configured. The saver's first read does. So one of
    these is made for each outermost run, and watches its thread: at `loaded` it takes the thread's lease and starts the
    turn. If that never comes, the run was no graph, and nothing is recorded. Its entries wait in the store's buffer for
    the next checkpoint, but are flushed after each live call and at the end.
    """

    def __init__(self, store: Store, thread_id: str, run_id: UUID, fed: object, *, virtual_time: bool) -> None:
        self.journal = JournalSink(store, thread_id)
        super().__init__(store, self.journal, {}, virtual_time=virtual_time)
        self.thread_id = thread_id
        self.run_id = run_id
        self._input = fed
        self._awaits_graph = True
        self._is_wrapper = False
        self._release: Release | None = None
        self._has_ended = False
        self._terms = SearchTerms()
        self._checksum, self._status = 0, "stopped"
        store.watch(thread_id, self)

    def may_only_wrap(self) -> bool:
        return self._awaits_graph

    def mark_as_wrapper(self) -> None:
        """Note that this run only wraps others, one of which may be the graph. It then never starts a turn."""
        self._is_wrapper = True

    def loaded(self, config: RunnableConfig, checkpoint_id: str | None) -> None:
        """Start the turn, if this is the first time that a running graph reads the thread."""
        runtime = config["configurable"].get(RUNTIME)
        if not self._awaits_graph or self._is_wrapper or runtime is None:
            return
        self._awaits_graph = False
        if (named := str(config["configurable"]["thread_id"])) != self.thread_id:  # Such as 0.
            self.store.unwatch(self.thread_id, self)
            self.thread_id = self.journal.thread_id = named
            self.store.watch(named, self)
        self._take_lease()
        try:
            run_id = config.get("metadata", {}).get("run_id")
            self.journal.run_id = None if run_id is None else str(run_id)
            self.conversations = self._recent_requests.take(self.thread_id)
            trace = trace_of(config, self.run_id)
            self.had_context = runtime.context is not None
            recorded = isinstance(runtime.store, RecordingStore)
            settings, self._checksum = settings_of(config), self.store.last_seen(self.thread_id)[1]
            self.start_turn(self._input, checkpoint_id, settings, store_recorded=recorded, trace=trace)
            self._terms.add_turn(self._input, settings, is_first=checkpoint_id is None)
            under_way.follow(self, self.thread_id)
        except Exception as error:
            self.note_gap("the turn's input", error)
        if self._has_ended:
            under_way.forget(self)

    def emit(self, entry: Entry) -> None:
        super().emit(entry)
        self._terms.add_entry(entry)

    def note_text(self, value: object) -> None:
        self._terms.add(value)

    def _index(self) -> None:
        """Add the turn's terms to the search index. If in doubt it adds nothing, and a search reads the run."""
        mask, checksum = self.store.last_seen(self.thread_id)
        # The process may have forgotten the thread's row, and a later turn must not pass for its first.
        is_known = bool(self._checksum) != self._terms.has_first_turn
        if is_known and checksum != self._checksum and not self.gaps:
            addition = Addition(mask, self._checksum, checksum, self._terms.entry(self._status))
            self._checksum = checksum
            self.store.add_to_index(self.thread_id, addition)

    def _take_lease(self) -> None:
        try:
            self._release = self.store.lease(self.thread_id)
        except StorageError as error:
            logger.warning(
                "Thread %r will not show as running, so do not resume it meanwhile. %s", self.thread_id, error
            )
        if self._has_ended:  # It was cancelled while the saver was reading, in another thread.
            self._give_lease_back()

    def _give_lease_back(self) -> None:
        if self._release:
            self._release()

    def abandon(self, run_id: UUID) -> None:
        """Keep a cancelled run's frame for a while.

        A sync node that is cancelled goes on in its thread, and a resume must not repeat what it still does.
        """
        self.run_ids.discard(run_id)
        with _lingering_lock:
            _lingering.append(run_id)
            if len(_lingering) > MAX_LINGERING:
                FRAMES.pop(_lingering.popleft(), None)

    def flush(self) -> Work[None]:
        if not self._awaits_graph:
            if self._has_ended:
                yield from self._finish()
            else:
                yield from twin(self.store.flush, self.store.aflush, self.thread_id)
            yield from self.index_trace(self.journal)

    def _finish(self) -> Work[None]:
        """Store the turn's end. The lease lasts until then, so that no other process takes the turn for a crash."""
        try:
            yield from twin(self.store.flush, self.store.aflush, self.thread_id)
            yield from twin(self._close, partial(self.store.shared.offload, self._close))
        except BaseException:
            self._give_lease_back()
            raise

    def _close(self) -> None:
        self._give_lease_back()
        self._index()

    def end_turn(self, error: BaseException | None) -> Ending:
        self._has_ended = True
        under_way.forget(self)
        self.store.unwatch(self.thread_id, self)
        if self._awaits_graph:
            return "completed"
        self._recent_requests.put_back(self.thread_id, self.conversations)
        self._status = status = super().end_turn(error)
        return status

    @property
    def _recent_requests(self) -> _RecentRequests:
        return _RECENT_REQUESTS.get(self.store.shared) or _RECENT_REQUESTS.setdefault(
            self.store.shared, _RecentRequests()
        )


def settings_of(config: RunnableConfig) -> dict[str, Any]:
    """What a replay must pass again: plain `configurable` and `metadata` less secrets, and how the graph ran."""
    given, noted = config["configurable"], config.get("metadata", {})
    sections = {
        "configurable": {k: v for k, v in given.items() if not k.startswith("__")},
        "metadata": {k: v for k, v in noted.items() if k not in given and not str(k).startswith(_OTHERS_METADATA)},
    }
    settings: dict[str, Any] = {}
    for name, section in sections.items():
        if values := without_secrets({k: v for k, v in section.items() if k not in _NOT_SETTINGS and _is_plain(v)}):
            settings[name] = values
    if not is_default_recursion_limit(limit := config.get("recursion_limit")):
        settings["recursion_limit"] = limit
    if workers := config.get("max_concurrency"):
        settings["max_concurrency"] = workers
    if given.get(DURABILITY) == "exit":
        settings["durability"] = "exit"
    return settings


def _is_plain(value: object) -> bool:
    """Whether a setting is data, rather than a client or a function."""
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    simple = ("builtins", "datetime", "uuid", "decimal")
    return type(value).__module__ in simple and not callable(value) and type(value) is not object
