"""Answering a retriever's calls in a replay."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.runnables import ensure_config

from langgraph_multiverse.capture.frames import FRAMES, CallFrame
from langgraph_multiverse.interventions.responses import UNANSWERED, CallDetails, edit_documents, policy_at
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.records.interventions import RetrievalSubstitution
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.guard.scope import current_scope
from langgraph_multiverse.replay.hooks.wrapping import Proceed, stand_in
from langgraph_multiverse.replay.step import StepReplay, running_step
from langgraph_multiverse.replay.tracing import mark_in_trace
from langgraph_multiverse.sync_async import Work, twin


def call_retriever(proceed: Proceed, retriever: Any, input: Any, config: Any = None, **options: Any) -> Work[Any]:
    run_id, has_options = options.setdefault("run_id", uuid4()), len(options) > 1

    def answer(run_manager: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        kwargs |= {"run_manager": run_manager} if run_manager else {}
        live = partial(twin, retriever._get_relevant_documents, retriever._aget_relevant_documents, *args, **kwargs)
        frame = FRAMES.get(run_id)
        if isinstance(frame, CallFrame) and (running := running_step(frame)):
            mark_in_trace(ensure_config(config)["callbacks"], frame)
            return _retrieve(running, frame, live, has_options)
        active = current_scope()
        if hasattr(active, "running") and not active.replay.is_real:
            active.replay.counts.escaped.append("a retriever")
            if active.replay.policy.models == "recorded":
                active.replay.diverge(messages.escaped("A node", "a retriever"))
        return active.replay.permitted(live)  # type: ignore[no-any-return]

    return proceed(
        stand_in(retriever, "_get_relevant_documents", "_aget_relevant_documents", answer), input, config, **options
    )


def _retrieve(running: StepReplay, frame: CallFrame, live: Callable[[], Work[Any]], has_options: bool) -> Work[Any]:
    replay = running.replay
    hint = running.stands_for("retriever", frame.name, frame.inside, lambda e: e.request_hash == frame.request_hash)
    location = replay.location(running.step, "call", "retriever", hint)
    policy = policy_at(replay.bindings, location, CallDetails(), replay.policy)
    recorded = running.lookup(frame, hint)
    if recorded and not replay.matcher.is_kept(recorded):
        # Callbacks do not show options such as `k`, so they count as changed once the node's input has.
        changed = has_options and policy.models != "recorded" and not running.has_same_input()
        recorded = (
            None if changed or running.is_reached(recorded.nested_calls(), but=RetrievalSubstitution) else recorded
        )
    yield from running.inject(frame, location, CallDetails(), recorded)
    bindings = running.bindings_for(recorded)
    if (documents := edit_documents(bindings, location, UNANSWERED)) is not UNANSWERED:
        running.patched(frame)
    elif recorded:
        yield from running.linger(recorded)
        documents = running.serve(frame, recorded)
    else:
        if policy.models == "recorded":
            then = thaw(hint.entry.request[0]) if hint else None
            replay.diverge(messages.diverged(replay.where(running.step), frame.name, then, frame.request[0].thaw()))
        replay.note_miss(running.step, f"{frame.name} with a new query", policy)
        running.leave_record()
        frame.source = "live"
        documents = yield from replay.permitted(live)
    edited = edit_documents(bindings, location, documents)
    if edited != documents:
        running.patched(frame)
    return edited
