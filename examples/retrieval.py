"""A help desk answers from retrieved policy and what it remembers of the user. One memory is out of date.

python examples/retrieval.py [--model provider:name]
"""

import re
from uuid import uuid4

from common import Scripted, chosen_model, debug
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore
from typing_extensions import TypedDict

from langgraph_multiverse import Multiverse, MultiverseSaver

POLICY = ["The Basic plan has 5 seats.", "The Team plan has 20 seats.", "Invoices go out monthly."]
MEMORIES = {
    "tone": "Likes short answers.",
    "signup": "Signed up for the Team plan.",
    "trial": "Is on the Basic plan.",
}


class State(TypedDict, total=False):
    question: str
    context: list[str]
    answer: str


def script(text, results):
    plans = re.findall(r"(?:on|for) the (\w+) plan", text)
    seats = re.search(rf"{plans[-1]} plan has (\d+)", text) if plans else None
    return f"You have {seats[1]} seats." if seats else "I do not know."


def build(saver=None, model=None):
    model = model or Scripted(script=script)
    retriever = InMemoryVectorStore.from_texts(POLICY, DeterministicFakeEmbedding(size=8)).as_retriever()
    store = InMemoryStore()
    for key, text in MEMORIES.items():
        store.put(("users", "42"), key, {"text": text})

    def gather(state, runtime):
        chunks = [chunk.page_content for chunk in retriever.invoke(state["question"])]
        return {"context": chunks + [memory.value["text"] for memory in runtime.store.search(("users", "42"))]}

    def answer(state):
        prompt = [("system", "Answer from the notes."), ("user", "\n".join([*state["context"], state["question"]]))]
        return {"answer": model.invoke(prompt).text}

    builder = StateGraph(State).add_sequence([gather, answer]).add_edge(START, "gather")
    return Multiverse(builder.compile(checkpointer=saver or MultiverseSaver("runs.db"), store=store))


def verifier(outputs):
    return "20" in outputs["answer"]


if __name__ == "__main__":
    mv, thread_id = build(model=chosen_model()), f"seats-{uuid4().hex[:4]}"
    print(
        mv.graph.invoke({"question": "How many seats do I have?"}, {"configurable": {"thread_id": thread_id}})["answer"]
    )
    debug(mv, thread_id, verifier)
