"""A scripted chat model: a function of the request decides each answer."""

import json
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field


@dataclass
class Request:
    """What the script is shown."""

    messages: list[BaseMessage]
    tools: list[dict] = field(default_factory=list)
    params: dict = field(default_factory=dict)

    @property
    def last(self):
        return self.messages[-1]

    @property
    def text(self):
        return "\n".join(message.text for message in self.messages)

    @property
    def system(self):
        return "\n".join(message.text for message in self.messages if message.type == "system")

    @property
    def tool_names(self):
        return [tool["function"]["name"] for tool in self.tools]

    @property
    def results(self):
        """The text of each tool result since the user last spoke."""
        found = []
        for message in self.messages:
            if message.type == "human":
                found = []
            elif message.type == "tool":
                found.append(message.text)
        return found


def call(tool, /, **args):
    """An answer that calls one tool. Return a list of these to call several at once."""
    return {"name": tool, "args": args, "id": f"call_{uuid.uuid4().hex[:12]}", "type": "tool_call"}


class ScriptedModel(BaseChatModel):
    """Its `script(request)` returns text, `call(...)`, a list of calls or an AIMessage.

    `live_calls` counts the times the script ran, and `requests` holds what it was shown. Copies share both.
    """

    script: Callable[[Request], Any]
    model: str = "scripted"
    temperature: float | None = None
    requests: Any = Field(default_factory=list, repr=False, exclude=True)

    def __init__(self, script=None, **fields):
        super().__init__(script=script, **fields)

    @property
    def live_calls(self):
        return len(self.requests)

    @property
    def _llm_type(self):
        return "scripted"

    @property
    def _identifying_params(self):
        return {"model": self.model, "temperature": self.temperature}

    def bind_tools(self, tools, *, tool_choice=None, **params):
        if tool_choice is not None:
            params["tool_choice"] = tool_choice
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **params)

    def _answer(self, messages, tools=None, **params):
        request = Request(list(messages), list(tools or ()), {**self._identifying_params, **params})
        self.requests.append(request)
        answer = self.script(request)
        if isinstance(answer, dict):
            answer = [answer]
        if isinstance(answer, list):
            answer = AIMessage("", tool_calls=answer)
        elif isinstance(answer, str):
            answer = AIMessage(answer)
        # A token is four characters here.
        read, written = sum(len(str(m.content)) for m in messages) // 4 + 1, len(str(answer.content)) // 4 + 1
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return answer.model_copy(update={"usage_metadata": answer.usage_metadata or usage})

    def _generate(self, messages, stop=None, run_manager=None, **params):
        return ChatResult(generations=[ChatGeneration(message=self._answer(messages, **params))])

    def _stream(self, messages, stop=None, run_manager=None, **params):
        answer = self._answer(messages, **params)
        text = answer.content
        for piece in re.findall(r"\S+\s*|\s+", text) if isinstance(text, str) else [text]:
            yield ChatGenerationChunk(message=AIMessageChunk(piece))
        calls = [
            {"name": each["name"], "args": json.dumps(each["args"]), "id": each["id"], "index": index}
            for index, each in enumerate(answer.tool_calls)
        ]
        last = AIMessageChunk("", tool_call_chunks=calls, usage_metadata=answer.usage_metadata)
        yield ChatGenerationChunk(message=last)
