"""A node that reads a model's stream is answered through the same seams as one that calls it."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import BaseMessage
from langchain_core.outputs import ChatGenerationChunk, ChatResult
from langchain_core.runnables import ensure_config

from langgraph_multiverse.capture.handler import RELAYED
from langgraph_multiverse.compat.runnables import MODEL_EVENT_STREAMS
from langgraph_multiverse.replay.hooks import models
from langgraph_multiverse.replay.hooks.wrapping import is_active
from langgraph_multiverse.sync_async import run_async, run_sync, twin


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
    """A streaming call, made as a whole one so that it passes the same seams."""

    def __init__(self, model: BaseChatModel, input: Any, config: Any, kwargs: dict[str, Any]) -> None:
        self.call = partial(twin, model.invoke, model.ainvoke, input, ensure_config(config), **kwargs)
        self.pieces: list[int] = []

    @contextmanager
    def _noting_pieces(self) -> Iterator[None]:
        token = models.PIECES.set(self.pieces)
        try:
            yield
        finally:
            models.PIECES.reset(token)

    def stream(self) -> Iterator[Any]:
        with self._noting_pieces():
            message: BaseMessage = run_sync(self.call())
        yield from models.chunks_of(message, self.pieces)

    async def astream(self) -> AsyncIterator[Any]:
        with self._noting_pieces():
            message: BaseMessage = await run_async(self.call())
        for chunk in models.chunks_of(message, self.pieces):
            yield chunk


def wrap_streams() -> None:
    def wrap(name: str, replace: Callable[[_Ask, Any], Any]) -> None:
        # Past LangChain's beta warning, which it would take our wrapper for the cause of.
        original = inspect.unwrap(getattr(BaseChatModel, name))

        @wraps(original)
        def streamed(model: Any, input: Any, config: Any = None, **kwargs: Any) -> Any:
            if is_active():
                return replace(_Ask(model, input, config, kwargs), original)
            return original(model, input, config, **kwargs)

        setattr(BaseChatModel, name, streamed)

    wrap("stream", lambda ask, _: ask.stream())
    wrap("astream", lambda ask, _: ask.astream())
    for name in MODEL_EVENT_STREAMS:
        wrap(name, lambda ask, original: original(_Relay(ask=ask), "", {"callbacks": [], "metadata": {RELAYED: True}}))
