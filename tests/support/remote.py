"""A graph that workers import. Its scripted model notes each live call in the folder that the state names."""

import operator
import os
import time
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph

from langgraph_multiverse import Multiverse, MultiverseSaver
from tests.support.models import ScriptedModel


class State(TypedDict):
    notes: Annotated[list[str], operator.add]
    folder: str


def script(request):
    folder, _, notes = request.text.partition("\n")
    if not (log := Path(folder, "calls")).exists():
        return "slip" if notes.count("\n") == 2 else "fine"
    with log.open("a") as calls:
        calls.write(f"{os.getpid()}\n")
    try:
        # Whichever worker comes first takes the file, and dies in the middle of its rollout.
        if len(callers(folder)) > 12:
            Path(folder, "die").unlink()
            os._exit(1)
    except FileNotFoundError:
        time.sleep(0.01)
    return f"fine {time.time_ns()}"


def node(state):
    return {"notes": [model.invoke("".join(f"{line}\n" for line in [state["folder"], *state["notes"]])).text]}


def callers(folder):
    """The process of each live call so far."""
    return [int(line) for line in Path(folder, "calls").read_text().split()]


def record(folder):
    mv = Multiverse(graph)
    mv.graph.invoke({"folder": str(folder), "notes": []}, {"configurable": {"thread_id": str(folder)}})
    Path(folder, "calls").touch()
    return mv, mv.run(str(folder))


def no_slip(outputs):
    return "slip" not in outputs["notes"]


model = ScriptedModel(script)
builder = StateGraph(State).add_sequence([(f"step{step}", node) for step in range(5)]).add_edge(START, "step0")
graph = builder.compile(checkpointer=MultiverseSaver(":memory:"))
