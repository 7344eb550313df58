"""The hooks around a text-completion model's call. To the responders, its prompt is one user's message."""

from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial, wraps
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler, Callbacks
from langchain_core.callbacks.manager import BaseRunManager
from langchain_core.language_models import BaseChatModel, BaseLLM, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult, Generation, GenerationChunk, LLMResult
from langchain_core.runnables import RunnableConfig, ensure_config

from langgraph_multiverse.capture.frames import FRAMES, CallFrame, Frame, frame_under
from langgraph_multiverse.capture.handler import replies_of
from langgraph_multiverse.compat.runnables import TEXT_MODEL_ANSWERS, TEXT_MODEL_STREAMS, prompt_text, text_completion
from langgraph_multiverse.compat.stack import in_model_or_handler
from langgraph_multiverse.replay.calls.block import unrecorded_model_call
from langgraph_multiverse.replay.calls.chunks import as_stream
from langgraph_multiverse.replay.calls.pending import ModelCall
from langgraph_multiverse.replay.graph.recorder import answer_call
from langgraph_multiverse.replay.graph.tracing import mark_in_trace
from langgraph_multiverse.replay.guard.scope import Action
from langgraph_multiverse.replay.hooks.models import prepare_request
from langgraph_multiverse.replay.hooks.wrapping import Proceed, stand_in, wrap_pair
from langgraph_multiverse.replay.plan import LiveRequest
from langgraph_multiverse.replay.state.scopes import HelperScope, apart, guarded_scope
from langgraph_multiverse.replay.state.step import StepReplay, running_step
from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin
from langgraph_multiverse.values.hashing import is_first_edition

_FOR_CALLBACKS = ("callbacks", "tags", "metadata", "run_name", "run_id")


def wrap_text_models() -> None:
    """Patch a text-completion model's ways to generate and to stream."""
    wrap_pair(BaseLLM, "generate", "agenerate", _generate)
    for name, whole in (("stream", _whole), ("astream", _awhole)):
        setattr(BaseLLM, name, _answered_stream(getattr(BaseLLM, name), whole))


class _TextCall:
    """One prompt, as interventions have changed it, and a copy of its model that the responders answer for."""

    def __init__(self, running: StepReplay, owner: Frame, model: BaseLLM, prompt: str, options: dict[str, Any]) -> None:
        self._running = running
        self._location, self._hint, self._model, messages, self.options = prepare_request(
            running, owner, model, [HumanMessage(prompt)], options
        )
        self.prompt = _prompt_of(messages)
        # An intervention may have put a chat model in its place.
        shown = self._model if isinstance(self._model, BaseLLM) else model
        self.stand_in = stand_in(shown, *TEXT_MODEL_ANSWERS, self._complete)
        vars(self.stand_in).update(zip(TEXT_MODEL_STREAMS, (self._stream, self._astream), strict=True), cache=False)

    def _answer(self, run_manager: BaseRunManager, kwargs: dict[str, Any]) -> Work[ChatResult]:
        """Have the responders answer the prompt, as they would a chat model's call."""
        running, frame = self._running, FRAMES.get(run_manager.run_id)
        if not isinstance(frame, CallFrame):
            running.replay.diverge("A model's call could not be recorded, so it was not made.")
        mark_in_trace(run_manager, frame)
        messages: list[BaseMessage] = [HumanMessage(self.prompt)]
        ask, request = partial(self._ask, run_manager, kwargs), LiveRequest(self._model, messages, kwargs)
        live = partial(ask, messages)
        call = ModelCall(running, frame, self._location, self._hint, live, request=request, messages=messages, ask=ask)
        result: ChatResult = yield from answer_call(call)
        return result

    def _ask(
        self, run_manager: BaseRunManager, kwargs: dict[str, Any], messages: list[BaseMessage]
    ) -> Work[ChatResult]:
        """Make the call for real."""
        model = self._model
        if isinstance(model, BaseChatModel):
            asking = partial(twin, model.invoke, model.ainvoke, messages, stop=kwargs.get("stop"))
            replies: list[BaseMessage] = [(yield from apart(HelperScope(self._running.replay), asking))]
        else:
            replies = replies_of((yield from twin(*text_completion(model, _prompt_of(messages), run_manager, kwargs))))
        return ChatResult(generations=[ChatGeneration(message=reply) for reply in replies])

    def _complete(self, run_manager: BaseRunManager, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Work[LLMResult]:
        replies = [generation.message for generation in (yield from self._answer(run_manager, kwargs)).generations]
        generations = [Generation(text=str(m.text), generation_info=m.response_metadata or None) for m in replies]
        usage: Any = getattr(replies[0], "usage_metadata", None)
        names = {"prompt_tokens": "input_tokens", "completion_tokens": "output_tokens", "total_tokens": "total_tokens"}
        output = usage and {"token_usage": {theirs: usage[ours] for theirs, ours in names.items()}}
        return LLMResult(generations=[generations], llm_output=output)

    def _stream(self, prompt: str, run_manager: BaseRunManager, **kwargs: Any) -> Iterator[GenerationChunk]:
        chunks, ending = run_sync(self._chunks(run_manager, kwargs))
        yield from chunks
        run_sync(ending)

    async def _astream(self, prompt: str, run_manager: BaseRunManager, **kwargs: Any) -> AsyncIterator[GenerationChunk]:
        chunks, ending = await run_async(self._chunks(run_manager, kwargs))
        for chunk in chunks:
            yield chunk
        await run_async(ending)

    def _chunks(
        self, run_manager: BaseRunManager, kwargs: dict[str, Any]
    ) -> Work[tuple[list[GenerationChunk], Work[None]]]:
        frame = found if isinstance(found := FRAMES.get(run_manager.run_id), CallFrame) else None
        try:
            reply = (yield from self._answer(run_manager, kwargs)).generations[0].message
        except Exception as error:
            chunks, ending = as_stream(frame, error)
            return [GenerationChunk(text=chunk.text) for chunk in chunks if chunk.text], ending
        chunks, ending = as_stream(frame, AIMessage(str(reply.text)))
        *earlier, last = [str(chunk.text) for chunk in chunks if chunk.text] or [""]
        info = {**reply.response_metadata, "usage_metadata": getattr(reply, "usage_metadata", None)}
        return [
            *(GenerationChunk(text=text) for text in earlier),
            GenerationChunk(text=last, generation_info=info),
        ], ending


def _generate(
    proceed: Proceed,
    model: BaseLLM,
    prompts: list[str],
    stop: list[str] | None = None,
    callbacks: Callbacks = None,
    **options: Any,
) -> Work[Any]:
    """The hook on `generate`. Each prompt goes to a stand-in of the model."""
    options |= {"stop": stop, "callbacks": callbacks}
    if in_model_or_handler() and guarded_scope() is None:
        return (yield from proceed(model, prompts, **options))
    results = []
    # Each prompt is a call of its own, with its own place in the record.
    for position, prompt in enumerate(prompts):
        own = _options_of(position, options)
        if (step := _step_under(own["callbacks"])) and not in_model_or_handler():
            call = _TextCall(*step, model, prompt, own)
            results.append((yield from proceed(call.stand_in, [call.prompt], **call.options)))
        else:
            results.append((yield from _unrecorded(partial(proceed, model, [prompt], **own), model, prompt)))
    if len(results) == 1:
        return results[0]
    return LLMResult(generations=[result.generations[0] for result in results])


def _whole(model: BaseLLM, *args: Any, **kwargs: Any) -> Iterator[str]:
    yield model.invoke(*args, **kwargs)


async def _awhole(model: BaseLLM, *args: Any, **kwargs: Any) -> AsyncIterator[str]:
    yield await model.ainvoke(*args, **kwargs)


def _answered_stream(original: Callable[..., Any], whole: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `stream` or `astream`. `whole` gives an unrecorded call's answer as one chunk."""

    @wraps(original)
    def streamed(model: BaseLLM, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        streams = any(getattr(type(model), name) is not getattr(BaseLLM, name) for name in TEXT_MODEL_STREAMS)
        step = _step_under(ensure_config(config).get("callbacks"))
        # One that cannot stream is invoked, and so passes the other hook.
        if not streams:
            return original(model, input, config, **kwargs)
        if step is None or in_model_or_handler():
            return (whole if guarded_scope() else original)(model, input, config, **kwargs)
        config = ensure_config(config)
        call = _TextCall(*step, model, prompt_text(model, input), {**kwargs, "metadata": config.get("metadata")})
        return original(
            call.stand_in, call.prompt, {**config, "metadata": call.options.pop("metadata")}, **call.options
        )

    return streamed


def _step_under(callbacks: Callbacks) -> tuple[StepReplay, Frame] | None:
    """The step that these callbacks belong to, and their frame. None where text models are not recorded."""
    owner = frame_under(getattr(callbacks, "parent_run_id", None))
    running = running_step(owner)
    return (running, owner) if running and owner and not is_first_edition() else None


def _options_of(position: int, options: dict[str, Any]) -> dict[str, Any]:
    """The options of one prompt. `batch` gives some as lists, with an item for each."""
    callbacks = options["callbacks"]
    is_batch = isinstance(callbacks, list) and callbacks and not isinstance(callbacks[0], BaseCallbackHandler)
    listed = [name for name in _FOR_CALLBACKS if isinstance(options.get(name), list) and (is_batch or name == "run_id")]
    later = {"run_id": None} if position else {}  # A single id is the first prompt's.
    return options | later | {name: options[name][position] for name in listed}


def _unrecorded(live: Callable[[], Work[LLMResult]], model: BaseLLM, prompt: str) -> Work[LLMResult]:
    """Make or refuse a call that no step records."""
    if (scope := guarded_scope()) is None:
        return live()
    if is_first_edition() and scope.running and (scope.running.is_kept or scope.replay.policy.models == "recorded"):
        scope.outbound(Action("a call of a text-completion model"))  # The record holds only its node's output.
    return unrecorded_model_call(scope, live, LiveRequest(model, prompt, {}), lambda result: replies_of(result)[0])


def _prompt_of(messages: list[BaseMessage]) -> str:
    return "\n\n".join(str(message.text) for message in messages)
