"""The store as a replay sees it: its own writes, over the record, over the real store as it was before the run."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from langgraph.store.base import BaseStore, GetOp, Item, ListNamespacesOp, Op, PutOp, Result, SearchOp
from langgraph.store.memory import InMemoryStore

from langgraph_multiverse.capture.exchanges import exchange, start_exchange
from langgraph_multiverse.capture.frames import Frame, current_frame
from langgraph_multiverse.capture.recording_store import WrappedStore, describe, reads_first
from langgraph_multiverse.errors import BlockedCallError
from langgraph_multiverse.journal.entries import CallEntry
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.journal.sinks import clone
from langgraph_multiverse.journal.tree import TreeCall
from langgraph_multiverse.replay.calls.pending import PendingCall, StoreCall
from langgraph_multiverse.replay.calls.responder import Responder, Response
from langgraph_multiverse.replay.guard.scope import SCOPE
from langgraph_multiverse.replay.state.replay import ReplayState
from langgraph_multiverse.replay.state.scopes import ReplayScope, within
from langgraph_multiverse.sync_async import Work
from langgraph_multiverse.values.hashing import digest

Key = tuple[tuple[str, ...], str]
Values = dict[Key, Any]
"""Items' values by key. None stands for an item that is deleted or hidden."""

_ALL = 1_000_000
"""A limit that no search of the overlay reaches."""


class MemoryStore(Responder):
    """Answers operations on the graph's memory store, from the record and the replay's overlay."""

    def respond(self, call: PendingCall) -> Work[Response | None]:
        if not isinstance(call, StoreCall) or (overlay := _graphs_overlay(call.replay)) is None:
            return None
        if call.recorded is None:
            call.leave_record("patched" if isinstance(call.op, PutOp) else "live")
            return Response((yield from overlay.unrecorded(call.op)))
        found = yield from call.serve(call.recorded)
        if not isinstance(call.op, PutOp) and (changed := overlay.changes_since(call.recorded)):
            merged = _merge(call.op, found, changed)
            if digest(merged) != digest(found):
                call.running.patched(call.frame)
                return Response(merged)
        return Response(found)

    def observe(self, replay: ReplayState, served: CallEntry) -> None:
        if served.kind == "store" and (overlay := _graphs_overlay(replay)):
            overlay.repeat(served)


class OverlayStore(WrappedStore):
    """Takes a real memory store's place in one replay. Writes stay in it.

    The real store has moved on since the base run, not least by that run's own writes. So a read that is on record is
    served from there, with whatever this replay has written otherwise merged in. Any other read goes to the real store,
    with each key that the base run wrote set back to what it held before, and then the replay's own writes put on top.
    What others have written since cannot be told apart, and shows.
    """

    def __init__(self, inner: BaseStore, replay: ReplayState, *, is_recorded: bool) -> None:
        super().__init__(inner)
        self.replay = replay
        self.is_recorded = is_recorded
        self.written: Values = {}
        self.wrote_anew = False
        _divert(type(inner))
        for entry in replay.tree.entries if is_recorded else ():
            if type(entry) is CallEntry and entry.kind == "store":
                self.repeat(entry)

    @classmethod
    def standing_in_for(cls, real: BaseStore, replay: ReplayState, *, is_recorded: bool = False) -> "OverlayStore":
        """The replay's one overlay of this store. `is_recorded` says that the base run recorded its operations."""
        overlay = replay.stand_in_for(real, lambda: cls(real, replay, is_recorded=is_recorded))
        assert isinstance(overlay, OverlayStore)
        return overlay

    def repeat(self, entry: CallEntry) -> None:
        """Apply a recorded operation that was made inside something served."""
        if entry.name in ("put", "delete") and not entry.error:
            key, value = _write_of(entry)
            self.written[key] = value

    def perform(self, ops: list[Op]) -> Work[list[Result]]:
        return self._perform(ops, current_frame() if self.is_recorded else None)

    def _perform(self, ops: list[Op], owner: Frame | None) -> Work[list[Result]]:
        results: list[Result] = [None] * len(ops)
        for position in reads_first(ops):
            op = ops[position]
            answer = partial(self.unrecorded, op)
            frame = start_exchange(owner, "store", *describe(op)) if owner else None
            results[position] = yield from (exchange(owner, frame, op, answer) if owner else answer())
        return results

    def real(self, op: Op) -> Work[Any]:
        """Make an operation on the real store, past the guard and past `_divert`."""
        return within(None, partial(super().real, op))

    def changes_since(self, read: TreeCall) -> Values:
        """How the store differs, in this replay, from what a recorded read saw."""
        replay = self.replay
        # Until it can differ, reads are served as they were, in whatever order parallel steps now come to them.
        if not replay.diverged or replay.matcher.is_kept(read) or (replay.plan.strict and not self.wrote_anew):
            return {}
        then = dict(
            _write_of(call.entry) for call in replay.base_run.store_writes if call.entry.time <= read.entry.time
        )
        now = {**{key: self._before_run().get(key) for key in then}, **self.written}
        return {key: value for key, value in now.items() if key not in then or digest(then[key]) != digest(value)}

    def unrecorded(self, op: Op) -> Work[Any]:
        """Answer an operation that the record lacks: keep a write, or read the real store through the overlay."""
        if isinstance(op, PutOp):
            self.written[tuple(op.namespace), op.key] = clone(op.value)
            self.wrote_anew = True
            return None
        changed = {**self._before_run(), **self.written}
        if isinstance(op, GetOp) and (tuple(op.namespace), op.key) in changed:
            return _merge(op, None, changed)
        # Reading must not keep a real item alive, and a page has to stay full once items are hidden.
        wider: Any = op if isinstance(op, ListNamespacesOp) else op._replace(refresh_ttl=False)
        if not isinstance(op, GetOp):
            wider = wider._replace(offset=0, limit=op.offset + op.limit + len(changed))
        try:
            found = yield from self.real(wider)
        except BlockedCallError as error:  # A store that cannot be read from here is no failure of the graph.
            self.replay.block("the store", error.advice)
        if isinstance(op, ListNamespacesOp):
            found = yield from self._still_inhabited(found, changed)
        return _merge(op, found, changed, offset=getattr(op, "offset", 0))

    def _still_inhabited(self, namespaces: list[tuple[str, ...]], changed: Values) -> Work[list[tuple[str, ...]]]:
        """Those of the real store's namespaces that keep an item once the changed ones are taken out."""
        kept = []
        for namespace in namespaces:
            if any(key[0][: len(namespace)] == namespace for key in changed):
                probe = SearchOp(namespace, limit=len(changed) + 1, refresh_ttl=False)
                items = yield from self.real(probe)
                if all((item.namespace, item.key) in changed for item in items):
                    continue
            kept.append(namespace)
        return kept

    def _before_run(self) -> Values:
        """What the keys that the base run wrote held before it did."""
        base_run = self.replay.base_run
        if "store before" not in base_run.tree.notes:
            before: Values = {}
            for each in base_run.with_bases():
                for call in reversed(each.store_writes):
                    item = thaw((call.entry.extra or {}).get("before"))
                    if call.entry.source == "live":
                        before[_write_of(call.entry)[0]] = item and item["value"]
            base_run.tree.notes["store before"] = before
        known: Values = base_run.tree.notes["store before"]
        return known


class _HeldStore(WrappedStore):
    """The overlay, for code that holds the real store itself. The base run did not record what such code did."""

    inner: OverlayStore

    def perform(self, ops: list[Op]) -> Work[list[Result]]:
        return self.inner._perform(ops, None)


@cache
def _divert(kind: type[BaseStore]) -> None:
    """Within a replay, send calls of the graph's real store to its overlay."""

    def diverted(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def called(store: BaseStore, /, *args: Any, **kwargs: Any) -> Any:
            scope = SCOPE.get()
            overlay = scope.replay.stand_ins.get(id(store)) if isinstance(scope, ReplayScope) else None
            if not isinstance(overlay, OverlayStore):
                return original(store, *args, **kwargs)
            return getattr(_HeldStore(overlay), name)(*args, **kwargs)

        @wraps(original)
        async def awaited(*args: Any, **kwargs: Any) -> Any:
            return await called(*args, **kwargs)

        return awaited if name.startswith("a") else called

    for operation in ("batch", "get", "search", "put", "delete", "list_namespaces"):
        for name in (operation, f"a{operation}"):
            setattr(kind, name, diverted(name, getattr(kind, name)))


def _graphs_overlay(replay: ReplayState) -> OverlayStore | None:
    """The overlay of the graph's own store, which is the first that a replay makes."""
    return next((each for each in list(replay.stand_ins.values()) if isinstance(each, OverlayStore)), None)


def _write_of(entry: CallEntry) -> tuple[Key, Any]:
    """The key and the value of a recorded put or delete."""
    request = entry.request[0].thaw()
    return (tuple(request["namespace"]), request["key"]), request["value"]


def _merge(op: GetOp | SearchOp | ListNamespacesOp, found: Any, changed: Values, offset: int = 0) -> Any:
    """A read's result with changed items put in. Those have no score, and rank after the rest."""
    overlay = InMemoryStore()
    overlay.batch([PutOp(*key, clone(value)) for key, value in changed.items() if value is not None])
    if isinstance(op, GetOp):
        return overlay.batch([op])[0] if (tuple(op.namespace), op.key) in changed else found
    ours: Any = overlay.batch([op._replace(offset=0, limit=_ALL)])[0]
    if isinstance(op, ListNamespacesOp):
        return sorted({*map(tuple, found), *ours})[offset : offset + op.limit]
    new: dict[Key, Item] = {(item.namespace, item.key): item for item in ours}
    keys = [(item.namespace, item.key) for item in found]
    merged = [new.pop(key, None) if key in changed else item for key, item in zip(keys, found, strict=True)]
    return [item for item in (*merged, *new.values()) if item is not None][offset : offset + op.limit]
