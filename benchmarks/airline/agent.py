"""The stand-in as a real `create_agent` graph, with the sandbox, user and verifier that its team would write."""

import json
import random
import uuid
from contextlib import contextmanager

from langchain.agents import create_agent
from langchain_core.messages import AIMessage
from langchain_core.tools import StructuredTool

from benchmarks.airline.stand_in import Bookings
from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy, Sandbox
from tests.support.models import ScriptedModel
from tests.support.worlds import Counted

ROLES = {"system": "system", "human": "user", "ai": "assistant", "tool": "tool"}
ANY_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": True}


def as_dicts(messages):
    def calls(message):
        made = getattr(message, "tool_calls", ())
        return [{"function": {"name": call["name"], "arguments": json.dumps(call["args"])}} for call in made]

    return [{"role": ROLES[each.type], "content": each.text, "tool_calls": calls(each)} for each in messages]


def as_message(said):
    functions = [call["function"] for call in said.get("tool_calls") or ()]
    calls = [
        {"name": f["name"], "args": json.loads(f["arguments"]), "id": f"call_{uuid.uuid4().hex}"} for f in functions
    ]
    return AIMessage(said["content"] or "", tool_calls=calls)


class Airline:
    """One task's agent. `production_calls` counts the calls of its real tools since the last recording."""

    def __init__(self, task, seed, saver=None):
        self.task, self.rng = task, random.Random(seed)
        self.production_calls = 0
        self._production, self._script = Bookings(task), []
        self._names = sorted({made.split()[0] for made in task.results})
        self.model = ScriptedModel(self._answer, requests=Counted())
        graph = create_agent(
            self.model,
            [self._tool(name) for name in self._names],
            system_prompt=task.trials[0]["messages"][0]["content"],
            checkpointer=saver or MultiverseSaver(":memory:"),
        )
        self.mv = Multiverse(graph, policy=ReplayPolicy(sandbox=self.sandbox, user=self.customer))

    @contextmanager
    def sandbox(self, run):
        bookings = Bookings(self.task)
        yield Sandbox(tools={name: _calling(bookings, name) for name in self._names}, world=bookings)

    def customer(self, messages):
        return self.task.customer(as_dicts(messages), self.rng)

    def passed(self, world, outputs):
        return self.task.passed(world, as_dicts(outputs["messages"]))

    def record(self, thread_id, messages):
        """Hold this very conversation, with the production tools."""
        self._production = Bookings(self.task)
        self._script = [message for message in messages if message["role"] == "assistant"]
        for text in (message["content"] for message in messages if message["role"] == "user"):
            self.mv.graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": thread_id}})
        assert not self._script
        self.model.requests.clear()
        self.production_calls = 0
        return self.mv.run(thread_id)

    def _answer(self, request):
        return as_message(
            self._script.pop(0) if self._script else self.task.agent(as_dicts(request.messages), self.rng)
        )

    def _tool(self, name):
        def run(**args):
            self.production_calls += 1
            return self._production.call(name, args)

        return StructuredTool(name=name, description=name.replace("_", " "), args_schema=ANY_ARGUMENTS, func=run)


def _calling(bookings, name):
    return lambda **args: bookings.call(name, args)
