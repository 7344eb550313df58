"""Real tool-calling conversations, played turn by turn through `create_agent` with a scripted model."""

import json
import os
from functools import cache
from pathlib import Path

import pytest
from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool

from tests.support.models import ScriptedModel

DATA = Path(os.environ.get("MULTIVERSE_DATA") or Path(__file__).resolve().parents[3] / "shared" / "data")
CLOSING = "Goodbye."  # What the model says where the real conversation has no more answers.


@cache
def conversations():
    """The 100 conversations: dicts with `id`, `reward`, and `messages` in OpenAI's form. Do not edit them."""
    path = DATA / "transcripts.jsonl"
    if not path.exists():
        pytest.skip(f"{path} is absent: set MULTIVERSE_DATA to the folder that holds it")
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def joined(length):
    """One conversation of about this many messages, made of the real ones end to end."""
    messages = conversations()[0]["messages"][:1]
    while len(messages) <= length:
        for conversation in conversations():
            messages += _answered(conversation["messages"])
    end = max(n for n, message in enumerate(messages[: length + 2]) if message["role"] == "user")
    return {"id": f"joined-{length}", "messages": messages[:end]}


def _answered(messages):
    """Without the system prompt, and ending on an answer."""
    if messages[-1]["role"] == "user":
        return messages[1:-1]
    return messages[1:] + [{"role": "assistant", "content": CLOSING}] * (messages[-1]["role"] == "tool")


class Player:
    """One conversation's agent. `play()` feeds it the user's turns; pass `graph=` to use a wrapped graph.

    The model answers by how many messages it is shown, so it works in replays and forks too.
    `model_calls` and `tool_calls` count what ran live. `options` go to `create_agent`.
    """

    def __init__(self, conversation, checkpointer, **options):
        self.thread_id = conversation["id"]
        self.messages = _answered(conversation["messages"])
        self.turns = [message["content"] for message in self.messages if message["role"] == "user"]
        self.model_calls = self.tool_calls = 0
        self._position = 0
        self._results = {}
        for position, message in enumerate(self.messages):
            for call in _calls(message):
                results = self._results.setdefault(call["name"], {}).setdefault(_key(call["args"]), {})
                results[position] = self.messages[position + 1]["content"]
        self.model = ScriptedModel(self._answer)
        self.tools = [self._tool(name) for name in self._results]
        prompt = conversation["messages"][0]["content"]
        self.graph = create_agent(self.model, self.tools, system_prompt=prompt, checkpointer=checkpointer, **options)

    def config(self, thread_id=None, callbacks=None):
        return {"configurable": {"thread_id": thread_id or self.thread_id}, "callbacks": callbacks or []}

    def inputs(self):
        return [{"messages": [{"role": "user", "content": turn}]} for turn in self.turns]

    def play(self, thread_id=None, *, callbacks=None, graph=None, **options):
        """Returns the final state. `options` go to `invoke`."""
        for turn in self.inputs():
            state = (graph or self.graph).invoke(turn, self.config(thread_id, callbacks), **options)
        return state

    async def aplay(self, thread_id=None, *, callbacks=None, graph=None, **options):
        for turn in self.inputs():
            state = await (graph or self.graph).ainvoke(turn, self.config(thread_id, callbacks), **options)
        return state

    def _answer(self, request):
        self.model_calls += 1
        del self.model.requests[:-1]  # A long conversation's requests would fill the memory.
        self._position = len(request.messages) - 1
        message = self.messages[self._position] if self._position < len(self.messages) else {}
        if message.get("role") != "assistant":
            return CLOSING
        return AIMessage(message["content"] or "", tool_calls=_calls(message))

    def _tool(self, name):
        def run(**args):
            self.tool_calls += 1
            results = self._results[name].get(_key(args), {0: "Error: not found"})
            return results.get(self._position, results[min(results)])

        schema = {"type": "object", "properties": {}, "additionalProperties": True}
        return StructuredTool(name=name, description=name.replace("_", " "), args_schema=schema, func=run)


def _calls(message):
    return [
        {
            "name": call["function"]["name"],
            "args": json.loads(call["function"]["arguments"]),
            "id": call["id"],
        }
        for call in message.get("tool_calls") or ()
    ]


def _key(args):
    return json.dumps(args, sort_keys=True)
