"""Graphs put together at random from the things that nodes do, so that their combinations are tried too."""

import itertools
import operator
import random
from typing import Annotated

from langchain.agents import create_agent
from langgraph.config import get_store
from langgraph.func import task
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, Send, interrupt
from typing_extensions import TypedDict

from langgraph_multiverse import effect, uuid4
from tests.support.models import call
from tests.support.shapes import QUICK_RETRY, RECORDINGS, Log, delegating

# With fewer workers, nodes that wait for their tasks can take them all.
CONFIG = {"configurable": {"thread_id": "t"}, "max_concurrency": 200}
MODES = ["invoke", "ainvoke", "durability sync", "durability exit", "astream messages"]
ACTS = ["model", "same", "tool", "effect", "retriever", "store", "draw", "ask", "flaky", "tasks", "agent", "subgraph"]


class Logged(TypedDict):
    log: Annotated[list, operator.add]


class RandomGraph:
    def __init__(self, world, seed, acts=ACTS):
        self.world, self.rng, self.acts, self.names = world, random.Random(seed), acts, itertools.count()
        self.model, self.fare, self.retriever = world.model(), world.tool(), world.retriever()
        self.charge = effect(lambda what: world.touch(f"charge({what})"), name="charge")
        self.mode = self.rng.choice(MODES)
        self.graph = self._builder(2).compile(world.saver, store=InMemoryStore())

    def play(self, graph, turns=2):
        """Each turn to its end. Questions are answered all at once, or one at a time."""
        for turn in range(turns):
            RECORDINGS[self.mode](graph, {"topic": f"turn {turn}"}, CONFIG)
            self.answer(graph)

    def answer(self, graph):
        while asked := [each for task in graph.get_state(CONFIG).tasks if not task.result for each in task.interrupts]:
            chosen = asked if self.rng.random() < 0.5 else asked[:1]
            RECORDINGS[self.mode](graph, Command(resume={each.id: f"yes to {each.value}" for each in chosen}), CONFIG)

    def _builder(self, depth):
        builder, before = StateGraph(Log, output_schema=Logged), [START]
        for _ in range(self.rng.randint(1, 1 + depth)):
            layer = [f"n{next(self.names)}" for _ in range(self.rng.choice([1, 1, 2, 3]))]
            for name in layer:
                is_graph = depth and self.rng.random() < 0.15
                node = self._builder(depth - 1).compile() if is_graph else self._node(depth)
                builder.add_node(name, node, retry_policy=QUICK_RETRY)
            if len(before) == 1 and self.rng.random() < 0.25:
                sends = [(name, f"sent {number // 2}") for name in layer for number in range(3)]
                builder.add_conditional_edges(*before, lambda _, s=sends: [Send(to, {"topic": it}) for to, it in s])
            else:
                for name in layer:
                    builder.add_edge(before if len(before) > 1 else before[0], name)
            before = layer
        return builder

    def _node(self, depth):
        acts = [self._act(self.rng.choice(self.acts), depth) for _ in range(self.rng.randint(1, 3))]
        return lambda state: {"log": [act(state) for act in acts]}

    def _act(self, kind, depth):
        world, name = self.world, f"a{next(self.names)}"
        if kind == "tasks" and depth:
            inner = self._node(0)

            @task(retry_policy=QUICK_RETRY)
            def work(state):
                return inner(state)

            return lambda state: [future.result() for future in [work(state), work(state)]]
        if kind == "subgraph" and depth:
            subgraph = self._builder(depth - 1).compile()
            return lambda state: subgraph.invoke({"topic": state["topic"]})["log"]
        if kind == "agent":
            seat = call("seat", city=name)
            delegate = delegating(world, create_agent(world.model([seat, seat]), [world.tool("seat")]))
            return lambda state: delegate.invoke(name)
        if kind == "flaky":
            failures = iter([TimeoutError(name)])

            def script(request):
                for failure in failures:
                    raise failure

            model = world.model(script=script)
            return lambda state: model.invoke(name).text
        return {
            "same": lambda state: self.model.invoke("same").text,
            "tool": lambda state: self.fare.invoke(name),
            "effect": lambda state: self.charge(name),
            "retriever": lambda state: self.retriever.invoke(name)[0].page_content,
            "store": lambda state: _counted(name),
            "draw": lambda state: str(uuid4()),
            "ask": lambda state: interrupt(f"{name} of {state['topic']}"),
        }.get(kind, lambda state: self.model.invoke(f"{name} {state.get('log')}").text)


def _counted(key):
    before = get_store().get(("visits",), key)
    get_store().put(("visits",), key, {"count": (count := before.value["count"] + 1 if before else 1)})
    return count
