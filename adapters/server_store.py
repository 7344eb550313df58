"""The LangGraph server's store, as a replay outside the server sees it."""

import asyncio
from collections.abc import Iterable
from typing import Any

import httpx
from langgraph.store.base import BaseStore, GetOp, Item, Op, PutOp, Result, SearchItem, SearchOp
from langgraph_sdk import get_sync_client

from langgraph_multiverse import BlockedCallError
from langgraph_multiverse.advice import way_out


class ServerStore(BaseStore):
    """Reads from the server at `url`, and never writes. With no URL it blocks, since an empty store would mislead."""

    def __init__(self, url: str | None) -> None:
        self.url = url
        self._store: Any = url and get_sync_client(url=url).store

    def batch(self, ops: Iterable[Op]) -> list[Result]:
        """Answer reads from the server. A write raises `BlockedCallError`."""
        try:
            return [self._read(op) for op in ops]
        except httpx.HTTPError as error:
            raise BlockedCallError(
                f"The store of the server at {self.url} could not be read ({error}). See that it is running."
            ) from error

    async def abatch(self, ops: Iterable[Op]) -> list[Result]:
        """The async form of `batch`."""
        return await asyncio.to_thread(self.batch, ops)

    def _read(self, op: Op) -> Result:
        if isinstance(op, PutOp):
            raise BlockedCallError(f"Only the server writes to its store, and the graph put {op.key!r}. Run it there.")
        if not self.url:
            raise BlockedCallError(
                f"The graph asked the server's store for something that is not on record: {op}. " + way_out("server")
            )
        if isinstance(op, GetOp):
            return self._get(op)
        if isinstance(op, SearchOp):
            page = {"filter": op.filter, "query": op.query, "limit": op.limit, "offset": op.offset}
            found = self._store.search_items(op.namespace_prefix, refresh_ttl=False, **page)
            return [SearchItem(**_fields(item), score=item.get("score")) for item in found["items"]]
        ends = {condition.match_type: list(condition.path) for condition in op.match_conditions or ()}
        listed = self._store.list_namespaces(max_depth=op.max_depth, limit=op.limit, offset=op.offset, **ends)
        return [tuple(namespace) for namespace in listed["namespaces"]]

    def _get(self, op: GetOp) -> Item | None:
        try:
            found = self._store.get_item(op.namespace, op.key, refresh_ttl=False)
        except httpx.HTTPStatusError as error:
            if error.response.status_code != 404:
                raise
            return None
        return Item(**_fields(found)) if found else None


def _fields(item: dict[str, Any]) -> dict[str, Any]:
    return {name: item[name] for name in ("namespace", "key", "value", "created_at", "updated_at")}
