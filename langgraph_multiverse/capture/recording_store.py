"""Recording LangGraph's memory store. It fires no callbacks, so `mv.graph` wraps it."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from langgraph.store.base import BaseStore, GetOp, Op, PutOp, Result, SearchOp

from langgraph_multiverse.capture.exchanges import exchange, start_exchange
from langgraph_multiverse.capture.frames import CallFrame, current_frame
from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin


class WrappedStore(BaseStore):
    """A store that stands in front of another, with one body for `batch` and `abatch`."""

    def __init__(self, inner: BaseStore) -> None:
        self.inner = inner
        self.supports_ttl = inner.supports_ttl
        self.ttl_config = inner.ttl_config

    def __getattr__(self, name: str) -> Any:
        if name == "inner":
            raise AttributeError(name)
        return getattr(self.inner, name)

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        return run_sync(self.perform(list(ops)))

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        return await run_async(self.perform(list(ops)))

    def perform(self, ops: list[Op]) -> Work[list[Result]]:
        """Answer a batch of operations. Subclasses override this."""
        return twin(self.inner.batch, self.inner.abatch, ops)

    def real(self, op: Op) -> Work[Any]:
        """Have the inner store answer one operation."""
        results = yield from twin(self.inner.batch, self.inner.abatch, [op])
        return results[0]


class RecordingStore(WrappedStore):
    """A LangGraph store whose reads and writes are recorded. `Multiverse.graph` wraps the graph's store in one."""

    def perform(self, ops: list[Op]) -> Work[list[Result]]:
        owner = current_frame()
        if owner is None:
            return (yield from super().perform(ops))
        results: list[Result] = [None] * len(ops)
        for position in reads_first(ops):
            op = ops[position]
            frame = start_exchange(owner, "store", *describe(op))
            results[position] = yield from exchange(owner, frame, op, partial(self._live, op, frame))
        return results

    def _live(self, op: Op, frame: CallFrame | None) -> Work[Any]:
        """Make one operation for real, and before a write note the value that it replaces."""
        if isinstance(op, PutOp) and frame is not None:
            # A branch that does not make this write must still see what it replaced.
            try:
                if before := (yield from self.real(GetOp(op.namespace, op.key, refresh_ttl=False))):
                    frame.extra["before"] = frame.recorder.sink.freeze(before.dict())
            except Exception as error:
                frame.recorder.note_gap(f"the earlier value of {op.key!r}", error)
        return (yield from self.real(op))


def reads_first(ops: list[Op]) -> list[int]:
    """The positions of a batch's operations, in the order in which LangGraph's stores make them."""
    return sorted(range(len(ops)), key=lambda position: isinstance(ops[position], PutOp))


def describe(op: Op) -> tuple[str, dict[str, Any]]:
    """An operation's name and request."""
    if isinstance(op, GetOp):
        return "get", {"namespace": op.namespace, "key": op.key}
    if isinstance(op, PutOp):
        return "delete" if op.value is None else "put", {
            "namespace": op.namespace,
            "key": op.key,
            "value": op.value,
        }
    if isinstance(op, SearchOp):
        asked = {"query": op.query, "filter": op.filter, "limit": op.limit, "offset": op.offset}
        return "search", {"namespace": op.namespace_prefix, **asked}
    return "list_namespaces", op._asdict()
