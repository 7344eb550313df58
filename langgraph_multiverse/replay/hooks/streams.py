"""The hooks by which a node that reads a model's stream is answered as one that invokes the model is."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import RunnableConfig, ensure_config

from langgraph_multiverse.capture.frames import CallFrame
from langgraph_multiverse.capture.handler import RELAYED
from langgraph_multiverse.compat.runnables import MODEL_EVENT_STREAMS
from langgraph_multiverse.replay.calls.chunks import Streamed, as_stream
from langgraph_multiverse.replay.hooks import models
from langgraph_multiverse.replay.hooks.wrapping import is_active
from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin


class _Relay(BaseChatModel):
    """Streams what another model answers as a whole, for LangChain's event protocol."""

    ask: Any

    @property
    def _llm_type(self) -> str:
        return "relay"

    def _generate(self, *args: Any, **kwargs: Any) -> ChatResult:
        raise NotImplementedError

    def _stream(self, *args: Any, **kwargs: Any) -> Iterator[ChatGenerationChunk]:
        return (ChatGenerationChunk(message=chunk) for chunk in self.ask.stream())

    async def _astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[ChatGenerationChunk]:
        async for chunk in self.ask.astream():
            yield ChatGenerationChunk(message=chunk)


class _Ask:
    """A streaming call, made as a whole one so that it passes the same hooks, and then divided into chunks."""

    def __init__(
        self, model: BaseChatModel, input: LanguageModelInput, config: RunnableConfig | None, kwargs: dict[str, Any]
    ) -> None:
        self.call = partial(twin, model.invoke, model.ainvoke, input, ensure_config(config), **kwargs)
        self._frames: list[CallFrame] = []

    def _answer(self) -> Work[Streamed]:
        token = models.READ.set(self._frames)
        try:
            message = yield from self.call()
        except Exception as error:
            if not self._frames:
                raise
            return as_stream(self._frames[0], error)
        finally:
            models.READ.reset(token)
        return as_stream(self._frames[0] if self._frames else None, message)

    def stream(self) -> Iterator[Any]:
        chunks, ending = run_sync(self._answer())
        yield from chunks
        run_sync(ending)

    async def astream(self) -> AsyncIterator[Any]:
        chunks, ending = await run_async(self._answer())
        for chunk in chunks:
            yield chunk
        await run_async(ending)


def wrap_streams() -> None:
    """Patch each of a chat model's ways to stream."""

    def wrap(name: str, replace: Callable[[_Ask, Any], Any]) -> None:
        # Past LangChain's beta warning, which it would take our wrapper for the cause of.
        original = inspect.unwrap(getattr(BaseChatModel, name))

        @wraps(original)
        def streamed(
            model: BaseChatModel, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
        ) -> Any:
            if is_active():
                return replace(_Ask(model, input, config, kwargs), original)
            return original(model, input, config, **kwargs)

        setattr(BaseChatModel, name, streamed)

    wrap("stream", lambda ask, _: ask.stream())
    wrap("astream", lambda ask, _: ask.astream())
    for name in MODEL_EVENT_STREAMS:
        wrap(name, lambda ask, original: original(_Relay(ask=ask), "", {"callbacks": [], "metadata": {RELAYED: True}}))
