"""A `create_agent` middleware that applies a saved fix to live traffic."""

import os
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelResponse
from langchain.agents.middleware import ModelRequest as AgentRequest
from langchain.chat_models import init_chat_model
from langchain_core.messages import BaseMessage, HumanMessage, SystemMessage, ToolCall, ToolMessage
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command

from langgraph_multiverse import FixFile, ModelRequest, StaleFixError, ToolMask
from langgraph_multiverse.compat.runnables import identifying_settings

_Result = ToolMessage | Command[Any]


class FixMiddleware(AgentMiddleware):
    """Applies the fix in a file to each model request of a `create_agent`.

    Put it last in `middleware=`, where it sees requests as the model did.

    It raises `StaleFixError` once the prompt differs from the one that the fix was made for. With `strict=False`, for a
    prompt that holds a date or a name, it raises only when a change to the prompt no longer fits.
    """

    def __init__(self, path: str | os.PathLike[str], *, strict: bool = True) -> None:
        self.path = os.fspath(path)
        self.strict = strict
        self.fix = FixFile.read(path)
        self.fix.require_live("model")
        self._masked = {each.target.tool for each in self.fix.interventions if isinstance(each, ToolMask)}
        self._model = cache(init_chat_model)

    @property
    def name(self) -> str:
        """A name with the file's path, so that an agent can have several fixes."""
        # An agent refuses two middlewares of one name.
        return f"FixMiddleware({self.path})"

    def wrap_model_call(self, request: AgentRequest, handler: Callable[[AgentRequest], ModelResponse]) -> ModelResponse:
        """Ask the model with the fix applied to the request."""
        return self._noted(handler(self._patched(request)))

    async def awrap_model_call(
        self, request: AgentRequest, handler: Callable[[AgentRequest], Awaitable[ModelResponse]]
    ) -> ModelResponse:
        """The async form of `wrap_model_call`."""
        return self._noted(await handler(self._patched(request)))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], _Result]) -> _Result:
        """Run a tool, unless the fix takes it away."""
        return self._refusal(request.tool_call) or handler(request)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[_Result]]
    ) -> _Result:
        """The async form of `wrap_tool_call`."""
        return self._refusal(request.tool_call) or await handler(request)

    def _patched(self, request: AgentRequest) -> AgentRequest:
        prompt = [request.system_message] if request.system_message else []
        params = {**identifying_settings(request.model), **request.model_settings}
        given = ModelRequest([*prompt, *request.messages], request.tools, params=params)
        try:
            patched = self.fix.apply(given, strict=self.strict)
        except StaleFixError as error:
            raise StaleFixError(f"{self.path}: {error}") from None
        messages: list[Any] = list(patched.messages)
        # With no system prompt, an edit of the prompt falls on the user's messages.
        if _said(messages) != _said(request.messages):
            raise StaleFixError(f"{self.path}: it would change what the user said. Remove it, or run the repair again.")
        has_prompt = bool(prompt and messages) and isinstance(messages[0], SystemMessage)
        return request.override(
            system_message=messages.pop(0) if has_prompt else None,
            messages=messages,
            tools=patched.tools,
            model=self._model(patched.model) if patched.model else request.model,
            model_settings={**request.model_settings, **patched.settings},
        )

    def _noted(self, response: ModelResponse) -> ModelResponse:
        for message in response.result:
            self.fix.note_answer(message)
        return response

    def _refusal(self, call: ToolCall) -> ToolMessage | None:
        """The error result for a call of a masked tool.

        A model may call a tool that it was not offered, having seen it earlier in the conversation.
        """
        if call["name"] not in self._masked:
            return None
        problem = f"Error: {call['name']} is not available."
        return ToolMessage(problem, name=call["name"], tool_call_id=call["id"], status="error")


def _said(messages: Sequence[BaseMessage]) -> list[object]:
    return [message.content for message in messages if isinstance(message, HumanMessage)]
