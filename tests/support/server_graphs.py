"""Further graphs for the tests under `langgraph dev`."""

from typing import Annotated, TypedDict

from langgraph.channels.transcript import TranscriptChannel
from langgraph.config import get_store
from langgraph.graph import START, StateGraph
from langgraph.types import interrupt
from langgraph_multiverse.adapters.server import recorded


class Chat(TypedDict):
    messages: Annotated[list, TranscriptChannel]


def approve(state):
    answer = interrupt(f"Remember {state['messages'][-1].text}?")
    get_store().put(("notes",), "last", {"answer": answer})
    return {"messages": [("assistant", f"{answer} after {len(state['messages'])}")]}


def notes(config):
    """A factory, with a transcript channel, a question and a write to the store."""
    return recorded(StateGraph(Chat).add_node(approve).add_edge(START, "approve"))
