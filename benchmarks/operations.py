"""Each public operation through Python, sync and async, and the CLI: `python -m benchmarks.operations`.

Every case runs in a process of its own, whose peak memory is printed. Cells are wall milliseconds.
"""

import argparse
import asyncio
import multiprocessing
import operator
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

from langchain_core.messages import convert_to_messages
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send
from typing_extensions import TypedDict

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader, StatePatch, ToolResultSubstitution, demo
from tests.support.models import ScriptedModel
from tests.support.postgres import new_database
from tests.support.transcripts import Player, joined

CONFIG = {"configurable": {"thread_id": "t"}}
CASE = "MULTIVERSE_BENCHMARK_CASE"
TURNS = 10


class Conversation:
    """Real conversations end to end through `create_agent`, a step a message. The fork is at the last tool result."""

    patch = ToolResultSubstitution(call_kind="tool", occurrence=-1, value="Error: try again")

    def __init__(self, saver, messages):
        self.player = Player(joined(messages), saver)
        self.graph, self.inputs = self.player.graph, self.player.inputs()


class LongHistory:
    """Ten turns on top of a history that arrives whole. A step a message would take LangGraph very long."""

    patch = StatePatch(node="reply", turn=TURNS - 1, pointer="/messages/0/content", value="Hello")

    def __init__(self, saver, messages):
        model = ScriptedModel(lambda request: model.requests.clear() or f"Heard {len(request.messages)}")
        builder = StateGraph(MessagesState)
        builder.add_node("reply", lambda state: {"messages": [model.invoke(state["messages"])]})
        self.graph = builder.add_edge(START, "reply").compile(checkpointer=saver)
        history = convert_to_messages(joined(messages)["messages"][1:])
        self.inputs = [{"messages": history}, *({"messages": f"Question {n}"} for n in range(TURNS - 1))]


class Wide(TypedDict):
    value: str
    answers: Annotated[list, operator.add]


class FanOut:
    """One superstep of `Send`s that all make the same model request."""

    patch = StatePatch(step=1, pointer="/value", value="Other")

    def __init__(self, saver, width, value="Same"):
        model = ScriptedModel(lambda request: model.requests.clear() or request.text[:10])
        builder = StateGraph(Wide).add_node("ask", lambda sent: {"answers": [model.invoke(sent["value"]).text]})
        builder.add_conditional_edges(START, lambda state: [Send("ask", {"value": state["value"]})] * width)
        self.graph, self.inputs = builder.compile(checkpointer=saver), [{"value": value}]


CASES = {
    "100 messages": lambda saver: Conversation(saver, 100),
    "1,000 messages": lambda saver: Conversation(saver, 1000),
    "10,000 messages": lambda saver: LongHistory(saver, 10_000),
    "1,000-way fan-out": lambda saver: FanOut(saver, 1000),
    "50 MB value": lambda saver: FanOut(saver, 1, os.urandom(25_000_000).hex()),
}


def graph():
    """The case's graph, for the CLI."""
    return CASES[os.environ[CASE]](None).graph


class Sheet(dict):
    def __call__(self, name, function, *args, **kwargs):
        began = time.perf_counter()
        result = function(*args, **kwargs)
        result = asyncio.run(result) if asyncio.iscoroutine(result) else result
        self[name] = (time.perf_counter() - began) * 1000
        return result

    def command(self, location, name, *arguments):
        command = [sys.executable, "-m", "langgraph_multiverse", name, "--db", location, *map(str, arguments)]
        self(f"CLI {name}", subprocess.run, command, check=True, capture_output=True)

    def finished(self):
        return {**self, "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def time_case(name, location, folder):
    os.environ[CASE], timed, export = name, Sheet(), Path(folder) / "run.json"
    with MultiverseSaver(location) as saver:
        case = CASES[name](saver)
        mv = Multiverse(case.graph)
        timed("record", lambda: [mv.graph.invoke(fed, CONFIG) and None for fed in case.inputs])
        run = timed("run", mv.run, "t")
        timed("state", mv.state, run, len(run.steps) - 1)
        timed("targets", run.targets)
        assert timed("replay", mv.replay, run).trust.faithful
        assert timed("areplay", mv.areplay, run).trust.faithful
        branch = timed("fork", mv.fork, run, case.patch)
        other = timed("replay a branch", mv.replay, branch)
        timed("areplay a branch", mv.areplay, branch)
        timed("diff", lambda: str(mv.diff(run, other)))
        timed("to_html", run.to_html)
        timed("export", mv.export, run, export)
        timed("load", Reader.open(Path(folder) / "loaded.db", create=True).load, export)
        assert timed("verify", saver.store.verify).ok
    timed.command(location, "runs")
    timed.command(location, "show", "t")
    timed.command(location, "diff", "t", other.thread_id)
    timed.command(location, "replay", branch.id, "--graph", "benchmarks.operations:graph")
    timed.command(location, "export", "t", "--out", export)
    timed.command(location, "verify")
    return timed.finished()


def time_analyses(location):
    timed = Sheet()
    with MultiverseSaver(location) as saver:
        mv = demo.graph(saver, seed=demo.SEED)
        *_, run = demo.handle_tickets(mv)
        for name in ("attribute", "shapley", "faithfulness", "drift", "repair"):
            for method in (name, f"a{name}"):
                cost = timed(method, getattr(mv, method), run, demo.verifier, reuse=False).cost
                timed[f"{method}, a rollout"] = timed.pop(method) / max(cost.rollouts, 1)
        timed("1,000 forks", lambda: [mv.fork(run, Conversation.patch) for _ in range(1000)])
        timed("list 1,000 branches", mv.branches, run)
    timed.command(location, "branches", run.thread_id)
    return timed.finished()


def apart(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def print_table(title, columns):
    print(f"\n| {title} | {' | '.join(columns)} |\n|---{'|---:' * len(columns)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(f'{column[row]:,.0f}' for column in columns.values())} |", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--backend", nargs="+", choices=["sqlite", "postgres"], default=["sqlite", "postgres"])
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    options = parser.parse_args()
    analyses = {}
    with tempfile.TemporaryDirectory() as root:
        for backend in options.backend:

            def place(backend=backend):
                folder = tempfile.mkdtemp(dir=root)
                return new_database() if backend == "postgres" else f"{folder}/runs.db", folder

            print_table(backend, {name: apart(time_case, name, *place()) for name in options.only})
            analyses[backend] = apart(time_analyses, place()[0])
    print_table("The demo's agent", analyses)


if __name__ == "__main__":
    main()
