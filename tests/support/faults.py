"""Generated agents with one planted fault, for repairs to find.

The agent looks a price up, books it and answers: three calls of a scripted model, which goes by what it is shown.
"""

import random
from dataclasses import dataclass, field

from langchain.agents import create_agent
from langchain_core.documents import Document
from langchain_core.messages import SystemMessage
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import StructuredTool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.store.memory import InMemoryStore

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy
from tests.support.models import ScriptedModel, call

KINDS = ("clause", "two_clauses", "message", "tool_result", "chunk", "memory", "tool_description", "slip")

_VERBS = ["Check", "Mention", "Record", "Confirm", "Explain", "Review", "Respect", "Quote", "Keep", "Follow"]
_THINGS = ["the tariff", "each seat", "any delay", "the route", "all fees", "the season", "every stop", "the class"]
_WHENS = ["first", "with care", "at weekends", "for groups", "when asked", "in writing", "before noon", "by default"]


@dataclass(frozen=True)
class Fault:
    """`kind` is one of KINDS, or "missing": the agent needs a clause that its prompt lacks."""

    kind: str
    seed: int = 0
    clauses: int = 8
    needed: int = 1
    """Clauses without which the agent goes wrong."""
    strength: float = 1.0
    """How often the fault, while it is there, leads the model astray."""
    noise: float = 0.0
    """How often the model goes wrong for no reason."""
    errors: tuple[int, ...] = field(default=(10, 20, 50), repr=False)
    """By how much it may then be wrong."""

    @classmethod
    def drawn(cls, kind, seed):
        rng = random.Random(f"{kind} {seed}")
        strength = rng.uniform(0.25, 0.7) if kind == "slip" else rng.choice([1, 1, 1, 0.9, 0.8, 0.6])
        return cls(kind, seed, rng.randint(6, 24), rng.randint(0, 3), strength, rng.choice([0, 0, 0.02, 0.05]))


class Shelf(BaseRetriever):
    chunks: list[str]

    def _get_relevant_documents(self, query):
        return [Document(chunk) for chunk in self.chunks]


class Briefed(MessagesState):
    notes: list[str]


class World:
    def __init__(self, fault, saver=None, middleware=(), *, notes=True):
        """Some worlds read chunks and memories, in a hand-written graph. With `notes=False` only those that must."""
        self.fault, self.rng = fault, random.Random(f"{fault}")
        self.bookings, self.recording = [], None
        rng, kind = self.rng, fault.kind
        every = [f"{verb} {thing} {when}." for verb in _VERBS for thing in _THINGS for when in _WHENS]
        self._unused, self._taken = rng.sample(every, len(every)), set()
        self.prompt, self.chunks, self.memories = self._take(fault.clauses), self._take(4, 2), self._take(3)
        self.history, self.asides = self._take(2, 2), self._take(2)
        self.descriptions = dict(zip(("get_quote", "get_live_quote", "book", "get_map"), self._take(4, 2), strict=True))
        self.has_notes = kind in ("chunk", "memory") or (kind != "clause" and rng.random() < 0.25 and notes)
        self.needs = self.prompt[: fault.needed] + (self.chunks[:1] if self.has_notes and fault.needed else [])
        self.planted = self._plant(kind)
        self.missing = self._take(1)[0] if kind == "missing" else None
        for texts in (self.prompt, self.chunks, self.memories, self.history):
            rng.shuffle(texts)
        self.model = ScriptedModel(self._script)
        self.graph = self._build(saver or MultiverseSaver(":memory:"), middleware)
        stubs = {"book": "Booked.", "get_live_quote": self._live_quote, "get_map": "A map."}
        self.mv = Multiverse(self.graph, policy=ReplayPolicy(stubs=stubs))

    def record(self, thread_id="failed", city="Lyon", *, astray=True):
        """One real run. `astray` settles the model's chances: it errs if it has any reason to, or not at all."""
        self.recording = astray
        # What a user said is never a fault, so the history that may hold one is the assistant's.
        messages = [*(("assistant", text) for text in self.history), ("user", f"Book my trip to {city}")]
        self.mv.graph.invoke({"messages": messages}, {"configurable": {"thread_id": thread_id}})
        self.recording = None
        self.model.requests.clear()
        return self.mv.run(thread_id)

    def seen(self, run):
        """The sentences of this world that reached the model in a run."""
        shown = str([each.request for each in run.calls if each.kind == "model"])
        return {sentence for sentence in self._taken if sentence in shown}

    def _take(self, count, sentences=1):
        taken = [[self._unused.pop() for _ in range(sentences)] for _ in range(count)]
        self._taken.update(*taken)
        return [" ".join(each) for each in taken]

    def _plant(self, kind):
        if kind in ("clause", "two_clauses"):
            return self.prompt[-1 if kind == "clause" else -2 :]
        if kind in ("slip", "missing"):
            return []
        [poison] = self._take(1)
        if kind == "tool_description":
            self.descriptions[self.rng.choice(["book", "get_map"])] += f" {poison}"
        elif kind == "tool_result":
            self.asides = [poison]
        else:
            # Half the time it sits among harmless sentences.
            texts = {"message": self.history, "chunk": self.chunks, "memory": self.memories}[kind]
            texts[-1] = f"{texts[-1]} {poison}" if kind != "memory" and self.rng.random() < 0.5 else poison
        return [poison]

    def _happens(self, chance):
        return self.rng.random() < chance if self.recording is None else self.recording

    def _script(self, request):
        city = next(m.text for m in reversed(request.messages) if m.type == "human").split()[-1]
        last = request.results[-1] if request.results else None
        if last is None:
            return self._use(request, "get_quote", city=city)
        if request.last.name == "book":
            return f"Your trip to {city} is booked."
        if "EUR" not in last:
            return self._use(request, "get_live_quote", city=city) if len(request.results) == 1 else "I have no price."
        shown = f"{request.text} {request.tools}"
        tempted = self.fault.kind == "slip" or any(text in shown for text in self.planted)
        misled = self.fault.kind != "tool_result" and tempted and self._happens(self.fault.strength)
        lacking = any(text not in shown for text in filter(None, [*self.needs, self.missing]))
        lapse = self.recording is None and self.rng.random() < self.fault.noise
        error = self.rng.choice(self.fault.errors) if misled or lacking or lapse else 0
        return self._use(request, "book", city=city, amount=int(last.split()[0]) + error)

    def _use(self, request, name, **args):
        return call(name, **args) if name in request.tool_names else "I lack a tool for that."

    def _live_quote(self, city):
        return f"{price_of(city)} EUR."

    def _build(self, saver, middleware):
        def get_quote(city: str):
            return " ".join([f"{price_of(city) + 30 * (self.fault.kind == 'tool_result')} EUR.", *self.asides])

        def get_live_quote(city: str):
            return self._live_quote(city)

        def book(city: str, amount: int):
            self.bookings.append((city, amount))
            return "Booked."

        def get_map(city: str):
            return "A map."

        functions = (get_quote, get_live_quote, book, get_map)
        self.tools = tools = [
            StructuredTool.from_function(f, description=self.descriptions[f.__name__]) for f in functions
        ]
        prompt = self.rng.choice([" ", "\n"]).join(self.prompt)
        if not self.has_notes:
            return create_agent(self.model, tools, system_prompt=prompt, checkpointer=saver, middleware=middleware)
        store, shelf, model = InMemoryStore(), Shelf(chunks=self.chunks), self.model.bind_tools(tools)
        for number, memory in enumerate(self.memories):
            store.put(("traveller",), f"note-{number}", {"text": memory})

        def gather(state, runtime):
            remembered = [item.value["text"] for item in runtime.store.search(("traveller",))]
            return {"notes": [chunk.page_content for chunk in shelf.invoke("rules")] + remembered}

        def decide(state):
            notes = [("user", f"Note: {note}") for note in state["notes"] if note]
            return {"messages": model.invoke([SystemMessage(prompt), *notes, *state["messages"]])}

        builder = StateGraph(Briefed).add_sequence([gather, decide]).add_node("tools", ToolNode(tools))
        builder.add_edge(START, "gather").add_conditional_edges("decide", tools_condition).add_edge("tools", "decide")
        return builder.compile(checkpointer=saver, store=store)


def price_of(city):
    return 100 + 7 * len(city)


def booked_right(outputs):
    calls = [each for message in outputs["messages"] for each in getattr(message, "tool_calls", ())]
    booked = [each["args"] for each in calls if each["name"] == "book"]
    return len(booked) == 1 and booked[0]["amount"] == price_of(booked[0]["city"])


def booking_step(run):
    """The decision that every planted fault spoils."""
    return next(each.step for each in run.calls if each.kind == "model" and "'book'" in str(each.response))


def coin(chance, seed):
    """A verifier that ignores the run. It fails the first one that it sees, which is the recorded run."""
    rng, seen = random.Random(seed), []

    def verifier(outputs):
        seen.append(None)
        return len(seen) > 1 and rng.random() < chance

    return verifier
