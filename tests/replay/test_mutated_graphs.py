"""Random graphs whose code is changed after recording, in ways that are easy to miss."""

import random
from typing import Annotated

import pandas
import pytest
from langchain_core.embeddings import Embeddings
from langchain_core.language_models import LLM
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.graph import add_messages
from langgraph.store.memory import InMemoryStore

from langgraph_multiverse import Multiverse, ReplayError
from tests.support.random_graphs import ACTS, RandomGraph
from tests.support.shapes import Log, World, chain

CHANGEABLE = ["table", "complete", "embed", "temperature", "scribble"]
POLICIES = [None, {"models": "reuse"}]


class Talk(Log):
    messages: Annotated[list, add_messages]


class MutableGraph(RandomGraph):
    """A random graph, and then an edit of some messages. `mutant` names the one part whose code is different."""

    def __init__(self, world, seed, mutant=None):
        self.mutant, self.parts = mutant, []
        super().__init__(world, seed, [*ACTS, *CHANGEABLE * 3])
        removes, other = self.rng.random() < 0.5, self._is_mutant("messages")

        def edit(state):
            chosen = state["messages"][-1 if other else 0].id
            return {"messages": [RemoveMessage(id=chosen) if removes else AIMessage("edited", id=chosen)]}

        say = ("say", lambda state: {"messages": ["first", "second", "third"]})
        inner = ("inner", self.graph.builder.compile())
        self.graph = chain(say, inner, edit, state=Talk, checkpointer=world.saver, store=InMemoryStore())

    def _is_mutant(self, kind):
        self.parts.append((kind, len(self.parts)))
        return self.parts[-1] == self.mutant

    def _act(self, kind, depth):
        if kind not in CHANGEABLE:
            return super()._act(kind, depth)
        world, number = self.world, int(self._is_mutant(kind))

        class ScriptedCompleter(LLM):
            _llm_type = "scripted"

            def _call(self, prompt, stop=None, **options):
                return world.touch("completion")

        class ScriptedEmbeddings(Embeddings):
            embed_documents = None

            def embed_query(self, text):
                return [random.Random(world.touch("embedding")).random()]

        return {
            "table": lambda state: self.charge(pandas.Series([0] * 50 + [number] + [0] * 50)),
            "complete": lambda state: ScriptedCompleter().invoke("go on", top_k=number),
            "embed": lambda state: ScriptedEmbeddings().embed_query(f"text {number}"),
            "temperature": lambda state: world.model(temperature=number).invoke("hi").text,
            "scribble": lambda state: state.get("log", []).extend(["in place"] * number),
        }[kind]


def outcome(run):
    return run.values["log"], [message.text for message in run.values["messages"]]


@pytest.mark.parametrize("seed", range(10))
def test_no_faithful_replay_of_changed_code_has_another_final_state_or_a_live_call(seed):
    world = World()
    drawn = MutableGraph(world, seed)
    mv = Multiverse(drawn.graph)
    drawn.play(mv.graph, turns=1)
    run, rng, verdicts = mv.run("t"), random.Random(seed), {}
    for mutant in [None, drawn.parts[-1], *rng.sample(drawn.parts[:-1], min(3, len(drawn.parts) - 1))]:
        world.live.clear()
        try:
            replay = Multiverse(MutableGraph(world, seed, mutant).graph).replay(run, policy=rng.choice(POLICIES))
        except ReplayError as error:
            replay = error.run
        verdicts[mutant] = replay.trust.faithful
        if replay.trust.faithful:
            assert (outcome(replay), world.live) == (outcome(run), []), mutant
    # A write in place may leave no trace. Every other change does.
    assert [
        mutant for mutant, faithful in verdicts.items() if faithful and (not mutant or mutant[0] != "scribble")
    ] == [None]
