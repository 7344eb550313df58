"""The callback handler: it follows LangChain's run tree and tells a recorder what happens."""

import asyncio
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, TypeVar
from uuid import UUID

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, Generation, LLMResult
from langchain_core.tracers.context import register_configure_hook
from langgraph.callbacks import GraphCallbackHandler, GraphInterruptEvent

from langgraph_multiverse.capture.embeddings import watch_embeddings
from langgraph_multiverse.capture.frames import (
    FRAMES,
    LATEST_STEPS,
    CallFrame,
    Frame,
    StepFrame,
    current_frame,
    frame_under,
)
from langgraph_multiverse.capture.injected import InjectedContainers
from langgraph_multiverse.capture.live import LiveRecorder
from langgraph_multiverse.capture.model_settings import model_settings
from langgraph_multiverse.capture.recorder import Recorder, logger
from langgraph_multiverse.capture.streams import text_length, watch_custom_chunks
from langgraph_multiverse.compat.graphs import current_task_writes
from langgraph_multiverse.compat.stack import (
    dispatcher,
    model_start,
    own_metadata,
    starting_config,
    starting_tool_input,
)
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.sync_async import Work, run_async, run_sync
from langgraph_multiverse.values.hashing import is_first_edition, plain

PATCHED_SETTINGS = "multiverse_model_patch"
"""Metadata by which a replay says that it changed a model, which may not show in the model's parameters."""

RELAYED = "multiverse_relayed"
"""Metadata of a model run that only passes on what a recorded call answered."""

F = TypeVar("F", bound=Callable[..., None])


def _start_event(event: F) -> F:
    """Wrap a start callback: it is given the frame that it starts in as `owner`, and it never raises.

    A failure to record is logged, and marks the run incomplete.
    """

    @wraps(event)
    def guarded(self: Any, *args: Any, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any) -> None:
        if run_id in FRAMES:
            return  # The handler is attached twice, or a replay has opened this turn.
        owner = frame_under(parent_run_id)
        try:
            event(self, *args, run_id=run_id, parent_run_id=parent_run_id, owner=owner, **kwargs)
        except Exception as error:
            if owner is None:
                logger.warning("Could not start recording this run.", exc_info=error)
            else:
                owner.recorder.note_gap(f"the start of {kwargs.get('name') or 'a call'}", error)

    return guarded  # type: ignore[return-value]


class _EndEvent:
    """An end event, after which the journal may need a write.

    LangChain awaits a handler's method if it is a coroutine function, and else calls it on the event loop. So
    its async dispatcher is handed a coroutine function, which keeps the write off the loop.
    """

    def __init__(self, outcome: Callable[..., tuple[Any, BaseException | None]]) -> None:
        """`outcome(result, details)` gives the value and the error with which the run ended."""
        self.outcome = outcome

    def __get__(self, handler: object, owner: object = None) -> Callable[..., Any]:
        return self._awaited if sys._getframe(1).f_code.co_flags & inspect.CO_COROUTINE else self._called

    def _called(self, result: object, *, run_id: UUID, **kwargs: Any) -> None:
        if recorder := _end(run_id, result, partial(self.outcome, result, kwargs)):
            run_sync(_flush(recorder))

    async def _awaited(self, result: object, *, run_id: UUID, **kwargs: Any) -> None:
        if recorder := _end(run_id, result, partial(self.outcome, result, kwargs)):
            await run_async(_flush(recorder))


def _is_dispatched_async() -> bool:
    """Whether the event under way comes from an async run. A sync one may be under a loop too, as in a notebook."""
    frame = dispatcher()
    return frame is not None and bool(frame.f_code.co_flags & inspect.CO_COROUTINE)


def _flush(recorder: Recorder) -> Work[None]:
    """Write the recorder's entries. A failure marks the run incomplete, and is not raised."""
    try:
        yield from recorder.flush()
    except Exception as error:
        recorder.note_gap("the journal", error)


def _end(run_id: UUID, result: object, outcome: Callable[[], tuple[Any, BaseException | None]]) -> Recorder | None:
    """End the frame that this run began. Returns its recorder if something now has to be made durable."""
    frame = FRAMES.get(run_id)
    if frame is None:
        return None
    recorder = frame.recorder
    if isinstance(result, asyncio.CancelledError) and frame.step:
        recorder.abandon(run_id)
    else:
        recorder.leave(run_id)
    if frame.run_id != run_id:
        return None
    try:
        value, error = outcome()
        if isinstance(frame, StepFrame):
            recorder.end_step(frame, value, error)
            return None
        if isinstance(frame, CallFrame):
            recorder.end_call(frame, value, error)
            return recorder if frame.is_live else None
        recorder.end_turn(error)
    except Exception as failure:
        name = frame.name if isinstance(frame, CallFrame) else frame.step.entry.node if frame.step else "a turn"
        recorder.note_gap(f"the result of {name}", failure)
    return recorder


def _start_model_call(run_id: UUID, messages: Sequence[BaseMessage], event: Mapping[str, Any]) -> None:
    """Open the frame of a model's call, if a recorded step makes it."""
    metadata, reported, owner = event.get("metadata") or {}, event.get("invocation_params") or {}, event["owner"]
    if owner is None or owner.step is None or RELAYED in metadata:
        return
    model, options, is_nested, is_read = model_start(reported)
    if is_nested:
        return  # A model that wraps others answers for them, and a replay that serves it never reaches them.
    params = model_settings(model, reported, options)
    if PATCHED_SETTINGS in metadata:
        params = {**params, "patched": metadata[PATCHED_SETTINGS]}
    name = str(metadata.get("ls_model_name") or params.get("_type") or "model")
    frame = owner.recorder.start_model_call(owner, run_id, name, messages, params, model)
    frame.chunks = [] if is_read else None
    owner.recorder.enter(run_id, frame)


def replies_of(result: LLMResult) -> list[BaseMessage]:
    """A model's answers to its first prompt. A text-completion model's become the assistant's messages."""
    return [
        each.message if isinstance(each, ChatGeneration) else _as_message(each, result.llm_output or {})
        for each in result.generations[0]
    ]


def _as_message(generation: Generation, output: Mapping[str, Any]) -> AIMessage:
    """A text-completion model's answer as a message, with its token counts."""
    info = plain(generation.generation_info or {})
    usage = info.pop("usage_metadata", None)
    # OpenAI's and Bedrock's clients give the counts for the whole call, and Ollama's with each answer.
    counts = output.get("token_usage") or output.get("usage") or {}
    read = counts.get("prompt_tokens") or info.get("prompt_eval_count") or 0
    written = counts.get("completion_tokens") or info.get("eval_count") or 0
    if not usage and read + written:
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
    return AIMessage(generation.text, response_metadata=info, usage_metadata=usage)


def _reply(result: LLMResult) -> Any:
    """What goes on record as a model's response: its message, or a list if it gave several."""
    messages = replies_of(result)
    return messages[0] if len(messages) == 1 else messages


def _model_failure(error: BaseException, details: Mapping[str, Any]) -> tuple[Any, BaseException | None]:
    """The outcome of a model's call that raised. If the node only left the stream, it is the answer so far."""
    partial_result = details.get("response")
    if isinstance(error, GeneratorExit) and partial_result and any(partial_result.generations):
        return _reply(partial_result), None  # The node stopped reading the stream.
    return None, error


class RecordingHandler(GraphCallbackHandler):
    """Records the runs under a frame that is open already.

    LangChain reports a tree of runs, each with its parent's id. A run that starts a node or a call gets a frame of its
    own in `FRAMES`, and any other run is entered there under its parent's frame, so one look-up finds where an event
    belongs. The handler itself holds no state, and so serves any number of turns at once. It runs inline, because it
    looks at the stack for what the events leave out.
    """

    run_inline = True

    def open_turn(self, run_id: UUID, outer: Frame | None, inputs: object, metadata: Mapping[str, Any]) -> None:
        """Called when a run begins outside any turn. Here it does nothing, as a replay opens its own turns."""

    @_start_event
    def on_chain_start(
        self, serialized: object, inputs: object, *, run_id: UUID, parent_run_id: UUID | None = None, **kwargs: Any
    ) -> None:
        """Open a turn or a step, or else file the run under the frame that it starts in."""
        owner, metadata = kwargs["owner"] or LATEST_STEPS.get(parent_run_id), kwargs.get("metadata") or {}
        if owner is None or owner.recorder.may_only_wrap():
            self.open_turn(run_id, owner, inputs, metadata)
            return
        if owner.step:
            metadata = own_metadata(metadata)
        ns = metadata.get("langgraph_checkpoint_ns")
        if ns and (owner.step is None or ns != owner.step.ns):
            owner = owner.recorder.start_step(owner, run_id, parent_run_id, metadata, inputs)
            watch_custom_chunks(starting_config())
        owner.recorder.enter(run_id, owner)

    @_start_event
    def on_chat_model_start(
        self, serialized: object, messages: Sequence[Sequence[BaseMessage]], *, run_id: UUID, **kwargs: Any
    ) -> None:
        _start_model_call(run_id, messages[0], kwargs)

    @_start_event
    def on_llm_start(self, serialized: object, prompts: Sequence[str], *, run_id: UUID, **kwargs: Any) -> None:
        if not is_first_edition():
            _start_model_call(run_id, [HumanMessage(prompts[0])], kwargs)

    def on_llm_new_token(self, token: object, *, run_id: UUID, **kwargs: Any) -> None:
        """Note how a model's stream is divided."""
        frame = FRAMES.get(run_id)
        if isinstance(frame, CallFrame) and frame.recorder.handler is self:
            frame.pieces.append(text_length(token))
            if frame.chunks is not None and (chunk := kwargs.get("chunk")) is not None:
                frame.chunks.append(chunk)

    @_start_event
    def on_tool_start(self, serialized: Any, input_str: str, *, run_id: UUID, **kwargs: Any) -> None:
        if (owner := kwargs["owner"]) and owner.step:
            arguments = {"input": input_str} if kwargs.get("inputs") is None else kwargs["inputs"]
            frame = owner.recorder.start_call(owner, run_id, "tool", serialized["name"], arguments)
            frame.tool_call_id = kwargs.get("tool_call_id")
            if (writes := current_task_writes()) is not None:
                frame.writes = writes, len(writes)
            frame.injected = InjectedContainers.of(starting_tool_input(), arguments)
            owner.recorder.enter(run_id, frame)

    @_start_event
    def on_retriever_start(self, serialized: object, query: str, *, run_id: UUID, **kwargs: Any) -> None:
        if (owner := kwargs["owner"]) and owner.step:
            name = kwargs.get("name") or "retriever"
            owner.recorder.enter(run_id, owner.recorder.start_call(owner, run_id, "retriever", name, {"query": query}))

    def on_interrupt(self, event: GraphInterruptEvent) -> None:
        """Note that the root graph has paused."""
        if event.run_id and (frame := FRAMES.get(event.run_id)) and frame.step is None:
            frame.recorder.paused = True

    on_chain_end = on_tool_end = on_retriever_end = _EndEvent(lambda value, _: (value, None))
    on_chain_error = on_tool_error = on_retriever_error = _EndEvent(lambda error, _: (None, error))
    on_llm_end = _EndEvent(lambda result, _: (_reply(result), None))
    on_llm_error = _EndEvent(_model_failure)


class _RunningHandler:
    """Gives LangChain the handler of the step under way, for calls whose own `callbacks` replace the graph's."""

    def get(self) -> object:
        frame = current_frame()
        return frame and frame.recorder.handler


register_configure_hook(_RunningHandler(), inheritable=True)  # type: ignore[arg-type]


class MultiverseCallbackHandler(RecordingHandler):
    """Records each turn, node and call of a graph whose checkpointer is `saver`. It holds no state of its own."""

    def __init__(self, saver: MultiverseSaver, *, virtual_time: bool = False) -> None:
        if not isinstance(saver, MultiverseSaver):
            raise UsageError(
                f"MultiverseCallbackHandler needs the graph's MultiverseSaver, not {type(saver).__name__}. "
                "Compile the graph with checkpointer=MultiverseSaver('runs.db') and pass that same object."
            )
        self.saver = saver
        self.virtual_time = virtual_time
        watch_embeddings()

    def open_turn(self, run_id: UUID, outer: Frame | None, inputs: object, metadata: Mapping[str, Any]) -> None:
        """Start a recorder for the run. It records once the saver shows that the run is a graph's."""
        thread_id = metadata.get("thread_id", "")  # LangGraph leaves out one that is false.
        if outer is not None and isinstance(outer.recorder, LiveRecorder):
            outer.recorder.mark_as_wrapper()
        recorder = LiveRecorder(self.saver.store, str(thread_id), run_id, inputs, virtual_time=self.virtual_time)
        recorder.handler = self
        recorder.awaited = _is_dispatched_async()
        recorder.enter(run_id, Frame(recorder, run_id, None))
