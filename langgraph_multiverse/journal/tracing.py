"""The link between a recorded turn and its LangSmith trace, in both directions. Nothing here sends anything."""

import re
from collections.abc import Iterator, Sequence
from typing import Any
from uuid import UUID

from langchain_core.runnables import RunnableConfig
from langchain_core.tracers.langchain import LangChainTracer
from langsmith import get_current_run_tree
from langsmith.run_helpers import get_tracing_context
from langsmith.utils import get_tracer_project, tracing_is_enabled

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.journal.entries import TurnEnd, TurnStart, decode
from langgraph_multiverse.os_fork import module_lock
from langgraph_multiverse.records.run import Run, Step
from langgraph_multiverse.store import Store

DOCUMENT = "trace"
MAX_SHARERS = 5
"""How many threads are noted for a trace that spans several. Two are enough to know that it is ambiguous."""
MAX_REFERENCE_LENGTH = 20_000
"""Characters of a URL that are searched for ids. LangSmith's own are far shorter."""

_ID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_sharing = module_lock()


def trace_of(config: RunnableConfig, run_id: UUID) -> Sequence[Any]:
    """`[trace id, run id, project]` if LangSmith traces this run."""
    callbacks = config.get("callbacks") or []
    handlers = callbacks if isinstance(callbacks, list) else callbacks.handlers
    tracer = next((handler for handler in handlers if isinstance(handler, LangChainTracer)), None)
    context = get_tracing_context()
    if context["enabled"] is False or (tracer is None and not tracing_is_enabled()):
        return ()
    outer = (tracer and tracer.run_map.get(str(run_id))) or get_current_run_tree()
    project = (outer and outer.session_name) or (tracer and tracer.project_name) or context["project_name"]
    return [(outer.trace_id if outer else run_id).bytes, run_id.bytes, project or get_tracer_project()]


def index_trace(store: Store, thread_id: str, trace: Sequence[Any]) -> None:
    """Make a turn findable by its trace's id, and by its own where it ran inside a larger trace."""
    trace_id, run_id = (str(UUID(bytes=raw)) for raw in trace[:2])
    if store.thread(thread_id) is None:
        return  # It was deleted while it ran.
    store.put_document(DOCUMENT, run_id, thread_id, [thread_id])
    if trace_id != run_id:
        with _sharing:
            sharers = store.document(DOCUMENT, trace_id) or []
            if thread_id not in sharers and len(sharers) < MAX_SHARERS:
                store.put_document(DOCUMENT, trace_id, thread_id, [*sharers, thread_id])


def ids_in(reference: str) -> list[str]:
    """The ids in a LangSmith URL, or the one id given. Its URLs have many shapes, so all of them are tried."""
    text = reference.strip()[:MAX_REFERENCE_LENGTH]
    is_url = text.lower().startswith(("http://", "https://"))
    found = _ID.findall(text) if is_url or _ID.fullmatch(text) else []
    return list(dict.fromkeys(id.lower() for id in found))


def thread_of(store: Store, ids: Sequence[str]) -> str | None:
    """The thread whose trace has one of these ids. Studio's and the thread view's URLs hold the thread's own."""
    noted = (store.document(DOCUMENT, id) or () for id in ids)
    candidates = [found for names in noted if (found := [name for name in names if store.thread(name)])]
    threads = min(candidates, key=len, default=None) or [id for id in ids if store.thread(id)]
    if len(threads) > 1:
        raise UsageError(
            f"This trace spans several threads, among them {', '.join(map(repr, threads))}. "
            "Give a thread id, or the URL of one graph's run within the trace."
        )
    return threads[0] if threads else None


def step_of(run: Run, ids: Sequence[str]) -> Step | None:
    """The step that the ids name most closely: by one of its calls, by itself, or as the first of the trace."""

    def matches() -> Iterator[Step]:
        yield from (run.steps[call.step] for call in run.calls if call.trace_run_id in ids)
        yield from (step for step in run.steps if step.trace_run_id in ids and step.kind == "node")
        yield from (step for step in run.steps if step.trace_run_id in ids)
        yield from (step for step in run.steps if step.trace_id in ids)

    return next(matches(), None)


def end_of(store: Store, thread_id: str, ids: Sequence[str]) -> tuple[str | None, str] | None:
    """The checkpoint at which a traced turn ended, and that turn."""
    wanted, found = {UUID(id).bytes for id in ids}, None
    for entry in map(decode, store.journal(thread_id)):
        if type(entry) is TurnStart and wanted.intersection(entry.trace[:2]):
            found = entry.checkpoint_id, entry.turn.hex()
        elif type(entry) is TurnEnd and found and found[1] == entry.turn.hex():
            found = entry.last_checkpoint_id or found[0], found[1]
    return found
