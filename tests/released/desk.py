"""The graph behind `0.1.0/desk.json`: a call of each kind that later releases hash or record in another way.

`python -m tests.released.desk`, with 0.1.0 installed, wrote that file.
"""

import operator
from pathlib import Path
from typing import Annotated, TypedDict

import pandas
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.language_models import LLM
from langgraph.graph import START, StateGraph

from langgraph_multiverse import Multiverse, MultiverseSaver, effect
from tests.support.providers import Provider

EXPORT = Path(__file__).parent / "0.1.0" / "desk.json"
LIVE = []


class State(TypedDict):
    log: Annotated[list, operator.add]


class ScriptedCompleter(LLM):
    @property
    def _llm_type(self):
        return "scripted"

    def _call(self, prompt, stop=None, **options):
        LIVE.append("completion")
        return prompt.upper()


@effect
def upload(table):
    LIVE.append("upload")
    return int(table["price"].sum())


def desk(provider):
    nodes = {
        "claude": lambda: provider.anthropic(timeout=7, max_retries=3, betas=["x"]).invoke("Hello").text,
        "gpt": lambda: provider.openai(max_tokens=50).invoke("Hello").text,
        "upload": lambda: upload(pandas.DataFrame({"price": range(101)})),
        "complete": lambda: ScriptedCompleter().invoke("go on"),
        "embed": lambda: len(DeterministicFakeEmbedding(size=4).embed_query("kettle")),
    }
    steps = [(name, lambda _, act=act: {"log": [act()]}) for name, act in nodes.items()]
    return StateGraph(State).add_sequence(steps).add_edge(START, "claude")


if __name__ == "__main__":
    with Provider() as server, MultiverseSaver(":memory:") as saver:
        mv = Multiverse(desk(server).compile(checkpointer=saver))
        mv.graph.invoke({"log": []}, {"configurable": {"thread_id": "desk"}})
        mv.export("desk", EXPORT)
        print(mv.run("desk").root_hash)
