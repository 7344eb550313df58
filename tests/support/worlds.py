"""Generated agents with a planted fault, whose true success curves are known.

A world is a chain of decisions. The recorded run makes its planted decisions; every later one is drawn afresh.
"""

import operator
import random
import time
import uuid
from dataclasses import dataclass
from typing import Annotated, TypedDict

from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from scipy.stats import binom

from langgraph_multiverse import Multiverse, MultiverseSaver
from langgraph_multiverse.analysis.rollouts.likeness import Conduct, Likeness, words
from langgraph_multiverse.analysis.stats.samples import Sample
from langgraph_multiverse.analysis.stats.search import Search
from tests.support.models import ScriptedModel, call


@dataclass(frozen=True)
class Slip:
    """One step errs. Others may too, now and then, and a later one may put the error right."""

    n: int
    fault: int
    again: float = 0.4
    background: float = 0.0
    rescuer: int | None = None
    rescue: float = 0.0

    @classmethod
    def drawn(cls, n, rng):
        fault = rng.randrange(n)
        rescuer = rng.randrange(fault + 1, n) if fault < n - 1 and rng.random() < 0.5 else None
        return cls(n, fault, rng.uniform(0.1, 0.7), rng.uniform(0, 0.2), rescuer, rng.uniform(0, 0.15))

    @property
    def recorded(self):
        return ["slip" if step == self.fault else "fine" for step in range(self.n)]

    def decide(self, earlier, rng):
        step = len(earlier)
        if step == self.fault:
            return "slip" if rng.random() < self.again else "fine"
        if rng.random() > self._clean:
            return "blunder"
        if step == self.rescuer and "slip" in earlier and rng.random() < self.rescue:
            return "rescue"
        return "fine"

    def passes(self, decisions):
        return "blunder" not in decisions and ("slip" not in decisions or "rescue" in decisions)

    def success(self, fork):
        rescue = self.rescue if self.rescuer is not None and fork <= self.rescuer else 0.0
        if fork > self.fault:
            return rescue * self._clean ** (self.n - fork)
        return (1 - self.again * (1 - rescue)) * self._clean ** (self.n - fork - 1)

    @property
    def _clean(self):
        return (1 - self.background) ** (1 / max(self.n - 1, 1))


@dataclass(frozen=True)
class Decline:
    """Every step is a little sloppy, and the run fails once too many were. No one step loses it."""

    n: int
    chance: float = 0.5
    allowed: int | None = None
    fault = None

    @classmethod
    def drawn(cls, n, rng):
        chance = rng.uniform(0.4, 0.6)
        return cls(n, chance, int(binom.ppf(rng.uniform(0.7, 0.95), n, chance)))

    @property
    def recorded(self):
        return ["sloppy"] * self.n

    def decide(self, earlier, rng):
        return "sloppy" if rng.random() < self.chance else "fine"

    def passes(self, decisions):
        return decisions.count("sloppy") <= self.allowed

    def success(self, fork):
        return binom.cdf(self.allowed - fork, self.n - fork, self.chance)


@dataclass(frozen=True)
class Slope:
    """The chance of success falls by the same amount with each recorded step."""

    n: int
    start: float = 0.9
    fault = None

    @classmethod
    def drawn(cls, n, rng):
        return cls(n, rng.uniform(0.6, 1.0))

    @property
    def recorded(self):
        return ["sloppy"] * (self.n - 1) + ["slip"]

    def decide(self, earlier, rng):
        if len(earlier) < self.n - 1:
            return "fine"
        return "fine" if rng.random() < self.success(earlier.count("sloppy")) else "slip"

    def passes(self, decisions):
        return decisions[-1] == "fine"

    def success(self, fork):
        return self.start * (1 - fork / self.n)


def simulate(world, rng, *, repeats, width=4, budget=None):
    """Search a world with no graph. With `repeats`, equal decisions are worded alike. Returns the live calls too."""
    n, recorded, calls = world.n, world.recorded, 0

    def worded(decisions):
        texts = (each if repeats else f"{each} {rng.getrandbits(32):x}" for each in decisions)
        return {number: Conduct("", words(text)) for number, text in enumerate(texts)}

    likeness = Likeness(worded(recorded))
    search = Search([n - fork for fork in range(n + 1)], seed=rng.randrange(2**32))
    while calls < (budget or 150 * max(n, 7)) and (forks := search.plan(width)):
        samples = []
        for fork in forks:
            decisions = recorded[:fork]
            while len(decisions) < n:
                decisions.append(world.decide(decisions, rng))
            departed = next((j for j in range(fork, n) if not repeats or decisions[j] != recorded[j]), n)
            unlike = likeness.first_unlike(worded(decisions), departed)
            samples.append(Sample(fork, departed, world.passes(decisions), unlike))
            calls += n - fork
        search.observe(samples)
    return search, calls


class Notes(TypedDict):
    notes: Annotated[list[str], operator.add]


class Chain:
    """A world as a real graph: one node and one scripted model call a decision, recorded once as `run`."""

    def __init__(self, world, *, repeats=True, seed=0, latency=0.0, checkpointer=True, temperature=None):
        self.world, self.repeats, self.latency = world, repeats, latency
        self.rng = random.Random(seed)
        self.recording = False
        self.model = ScriptedModel(self._script, temperature=temperature, requests=Counted())
        builder = StateGraph(Notes)
        builder.add_sequence([(f"step{step}", self._node) for step in range(world.n)])
        builder.add_edge(START, "step0")
        self.graph = builder.compile(checkpointer=MultiverseSaver(":memory:") if checkpointer else None)

    def record(self, thread_id="failed"):
        self.mv = Multiverse(self.graph)
        self.recording = True
        self.mv.graph.invoke({"notes": []}, {"configurable": {"thread_id": thread_id}})
        self.recording = False
        self.run = self.mv.run(thread_id)
        self.model.requests.clear()
        return self

    def verifier(self):
        world = self.world
        return lambda outputs: world.passes([note.split()[0] for note in outputs["notes"]])

    def _node(self, state):
        return {"notes": [self.model.invoke("\n".join(["Go on.", *state["notes"]])).text]}

    def _script(self, request):
        earlier = [note.split()[0] for note in request.text.splitlines()[1:]]
        if self.latency and not self.recording:
            time.sleep(self.latency)
        decision = self.world.recorded[len(earlier)] if self.recording else self.world.decide(earlier, self.rng)
        return decision if self.repeats else f"{decision} {uuid.uuid4().hex[:8]}"


class Counted(list):
    """Counts requests without keeping them."""

    def append(self, request):
        super().append(None)


class Scripted:
    """A world of your own: `decide(earlier, rng)` and `passes(decisions)`, and the decisions on record."""

    def __init__(self, recorded, decide, passes):
        self.n, self.recorded, self.decide, self.passes = len(recorded), recorded, decide, passes


def recorded(graph, inputs, thread_id="failed", **options):
    mv = Multiverse(graph, **options)
    mv.graph.invoke(inputs, {"configurable": {"thread_id": thread_id}})
    return mv, mv.run(thread_id)


RULES = [f"Rule {word} applies to every quote." for word in "ABCDEFGHIJKLMNOPQRSTUVWX"]


def quoting_agent(*, bad=(5,), needed=(2, 11, 17), lookups=2, seed=0, sure=1.0):
    """An agent that looks fares up, then quotes. Each `bad` rule spoils the quote, as does losing a `needed` one."""
    rng = random.Random(seed)

    @tool
    def get_fare(leg: int) -> str:
        """The fare of one leg."""
        return f"leg {leg}: 60 USD"

    def script(request):
        if "get_fare" in request.tool_names and len(request.results) < lookups:
            return call("get_fare", leg=len(request.results))
        present = {number for number, rule in enumerate(RULES) if rule in request.system}
        informed = sum("60 USD" in result for result in request.results) == lookups
        right = informed and present >= set(needed) and not present & set(bad) and rng.random() < sure
        return "The right fare." if right else "A wrong fare."

    model = ScriptedModel(script, requests=Counted())
    agent = create_agent(model, [get_fare], system_prompt=" ".join(RULES), checkpointer=MultiverseSaver(":memory:"))
    mv, run = recorded(agent, {"messages": "What is the fare?"})
    model.requests.clear()
    return mv, run, model


def is_right(outputs):
    return "right" in outputs["messages"][-1].text
