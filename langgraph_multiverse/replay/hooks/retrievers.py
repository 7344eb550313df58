"""The hook around a retriever's call."""

from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.retrievers import BaseRetriever
from langchain_core.runnables import RunnableConfig, ensure_config

from langgraph_multiverse.capture.frames import FRAMES, CallFrame
from langgraph_multiverse.compat.runnables import RETRIEVER_BODIES, bodies_of
from langgraph_multiverse.replay.calls.block import refuse_unrecorded_retriever
from langgraph_multiverse.replay.calls.pending import RetrieverCall
from langgraph_multiverse.replay.graph.recorder import answer_call
from langgraph_multiverse.replay.graph.tracing import mark_in_trace
from langgraph_multiverse.replay.hooks.wrapping import Proceed, stand_in
from langgraph_multiverse.replay.state.scopes import guarded_scope, permitted
from langgraph_multiverse.replay.state.step import running_step
from langgraph_multiverse.sync_async import Work, twin


def call_retriever(
    proceed: Proceed, retriever: BaseRetriever, input: str, config: RunnableConfig | None = None, **options: Any
) -> Work[Any]:
    """The hook on a retriever's `invoke`. It invokes a copy whose search is answered by the responders."""
    run_id = options["run_id"] = options.get("run_id") or uuid4()
    has_options = len(options) > 1

    def answer(run_manager: BaseRunManager | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[Any]:
        kwargs |= {"run_manager": run_manager} if run_manager else {}
        live = partial(twin, *bodies_of(retriever, RETRIEVER_BODIES), *args, **kwargs)
        frame = FRAMES.get(run_id)
        if isinstance(frame, CallFrame) and (running := running_step(frame)):
            mark_in_trace(ensure_config(config)["callbacks"], frame)
            position = running.position_of(frame)
            return answer_call(RetrieverCall(running, frame, *position, live, has_options=has_options))
        if scope := guarded_scope():
            refuse_unrecorded_retriever(scope)
            return permitted(scope.replay, live)
        return live()

    duplicate = stand_in(retriever, *RETRIEVER_BODIES, answer)
    return proceed(duplicate, input, config, **options)
