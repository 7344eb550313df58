"""Answering a retriever's calls in a replay."""

from collections.abc import Callable
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.runnables import ensure_config

from langgraph_multiverse.capture.frames import FRAMES, CallFrame
from langgraph_multiverse.interventions.responses import UNANSWERED, Action, edit_documents, policy_at
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.records.interventions import RetrievalSubstitution
from langgraph_multiverse.replay import messages
from langgraph_multiverse.replay.guard.patches import ACTIVE
from langgraph_multiverse.replay.hooks.wrapping import Proceed, stand_in
from langgraph_multiverse.replay.step import Playing, playing_of
from langgraph_multiverse.replay.tracing import mark_in_trace
from langgraph_multiverse.sync_async import Work, twin


def call_retriever(proceed: Proceed, retriever: Any, input: Any, config: Any = None, **options: Any) -> Work[Any]:
    run_id, has_options = options.setdefault("run_id", uuid4()), len(options) > 1

    def answer(run_manager: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        kwargs |= {"run_manager": run_manager} if run_manager else {}
        live = partial(twin, retriever._get_relevant_documents, retriever._aget_relevant_documents, *args, **kwargs)
        frame = FRAMES.get(run_id)
        if isinstance(frame, CallFrame) and (playing := playing_of(frame)):
            mark_in_trace(ensure_config(config)["callbacks"], frame)
            return _retrieve(playing, frame, live, has_options)
        active = ACTIVE.get()
        if hasattr(active, "playing") and not active.session.is_real:
            active.session.tally.escaped.append("a retriever")
            if active.session.policy.models == "recorded":
                active.session.diverge(messages.escaped("A node", "a retriever"))
        return active.session.permitted(live)  # type: ignore[no-any-return]

    return proceed(
        stand_in(retriever, "_get_relevant_documents", "_aget_relevant_documents", answer), input, config, **options
    )


def _retrieve(playing: Playing, frame: CallFrame, live: Callable[[], Work[Any]], has_options: bool) -> Work[Any]:
    session = playing.session
    hint = playing.stands_for("retriever", frame.name, frame.inside, lambda e: e.request_hash == frame.request_hash)
    place = session.place(playing.step, "call", "retriever", hint)
    policy = policy_at(session.aims, place, Action(), session.policy)
    recorded = playing.lookup(frame, hint)
    if recorded and not session.record.is_kept(recorded):
        # Callbacks do not show options such as `k`, so they count as changed once the node's input has.
        changed = has_options and policy.models != "recorded" and not playing.has_same_input()
        recorded = (
            None if changed or playing.is_reached(recorded.nested_calls(), but=RetrievalSubstitution) else recorded
        )
    yield from playing.inject(frame, place, Action(), recorded)
    aims = playing.aims_for(recorded)
    if (documents := edit_documents(aims, place, UNANSWERED)) is not UNANSWERED:
        playing.patched(frame)
    elif recorded:
        yield from playing.linger(recorded)
        documents = playing.serve(frame, recorded)
    else:
        if policy.models == "recorded":
            then = thaw(hint.entry.request[0]) if hint else None
            session.diverge(messages.diverged(session.where(playing.step), frame.name, then, frame.request[0].thaw()))
        session.note_miss(playing.step, f"{frame.name} with a new query", policy)
        playing.leave_record()
        frame.source = "live"
        documents = yield from session.permitted(live)
    edited = edit_documents(aims, place, documents)
    if edited != documents:
        playing.patched(frame)
    return edited
