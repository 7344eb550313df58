import json
import os
import sys
from pathlib import Path

import pytest

from langgraph_multiverse import MultiverseSaver
from tests.support.providers import LoopbackServer

CHEAPER = json.dumps({"kind": "tool_result_substitution", "tool": "get_order", "value": "paid $7"})


def refund_of(run):
    return run["steps"][6]["calls"][0]


@pytest.fixture
def bare(tickets):
    """The demo's agent without its policy, in a project's `src` folder."""
    Path("src").mkdir()
    Path("src/agent.py").write_text(
        "from langgraph_multiverse import demo\n"
        "from tests.support.models import ScriptedModel\n"
        "graph = demo.graph().engine.graph\n"
        "inventor = ScriptedModel(lambda request: 'invented')\n"
        "words = 'no model'\n"
    )
    os.environ["MULTIVERSE_GRAPH"] = "src/agent.py:graph"


@pytest.mark.parametrize("place", ["agent", "src/agent.py"])
def test_a_simulator_of_ones_own_invents_a_result_which_is_marked(multiverse, bare, place):
    multiverse("fork", "ticket-3", CHEAPER, "--name", "cheaper")
    done = multiverse("replay", "cheaper", "--simulator", f"{place}:inventor")
    assert (done.code, done.err) == (0, "")
    assert "invented  the result of call 6.0" in done.out
    refund = refund_of(multiverse("show", "cheaper", "--json").json)
    assert (refund["source"], refund["response"]) == ("simulated", "invented")


def test_a_simulator_that_a_provider_serves_is_stored_with_its_branch(multiverse, bare, serving):
    with serving(lambda request: "invented") as provider:
        multiverse("fork", "ticket-3", CHEAPER, "--name", "cheaper", "--simulator", "openai:gpt-loopback")
        done = multiverse("replay", "cheaper", "--json")
    assert (done.err, provider.live_calls) == ("", 1)
    assert refund_of(done.json)["response"] == "invented"


@pytest.mark.parametrize(
    ("flag", "given", "advice"),
    [
        ("--simulator", "agent:words", "--simulator takes a chat model"),
        ("--simulator", "agent:inventer", "Did you mean 'inventor'"),
        ("--simulator", "nobody", "nobody"),
        ("--human", "agent:words", "--human takes a function"),
        ("--server", "127.0.0.1:2024", "http://"),
    ],
)
def test_a_wrong_value_is_refused_before_anything_runs(multiverse, bare, flag, given, advice):
    done = multiverse("replay", "ticket-3", flag, given)
    assert (done.code, done.out) == (2, "")
    assert advice in done.err
    assert len(multiverse("runs", "--replays", "--json").json) == 3


APP = """
import subprocess, sys, typing
from langgraph.config import get_store
from langgraph.graph import StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt
from langgraph_multiverse import *

State = typing.TypedDict("State", {"topic": str, "result": str})

def ask(state): return {"result": interrupt(f"Publish {state['topic']}?")}
def shout(state):
    program = f"print({state['topic']!r}.upper(), end='')"
    return {"result": subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout}
def recall(state):
    item = get_store().get(("notes",), state["topic"])
    return {"result": item.value["text"] if item else "unknown"}

def build(node): return StateGraph(State).add_node(node).set_entry_point(node.__name__)
asking, shouting, recalling = build(ask), build(shout), build(recall)

def approver(question): return f"yes to {question}"
async def slow_approver(question): return approver(question)
def broken_approver(question): return 1 / 0

def record(builder, saver):
    graph = Multiverse(builder.compile(saver, store=InMemoryStore())).graph
    config = {"configurable": {"thread_id": "t"}}
    if "__interrupt__" in graph.invoke({"topic": "tea"}, config):
        graph.invoke(Command(resume="no"), config)
"""


@pytest.fixture
def branch_of(multiverse):
    """Records one of the graphs, forks it on another topic, and gives a function that replays that branch."""

    def prepare(name):
        Path("app.py").write_text(APP)
        sys.path.insert(0, os.getcwd())
        with MultiverseSaver("runs.db") as saver:
            (app := __import__("app")).record(getattr(app, name), saver)
        os.environ.update(MULTIVERSE_DB="runs.db", MULTIVERSE_GRAPH=f"app:{name}")
        other = {"kind": "input_patch", "target": {"turn": 0}, "value": {"topic": "milk"}}
        assert multiverse("fork", "t", json.dumps(other), "--name", "milk").code == 0
        return lambda *flags: multiverse("replay", "milk", *flags)

    return prepare


@pytest.mark.parametrize("function", ["approver", "slow_approver"])
def test_human_answers_a_question_that_is_not_on_record(branch_of, function):
    replay = branch_of("asking")
    assert replay("--json").json["status"] == "interrupted"
    assert "--human" in replay().out
    assert replay("--human", f"app:{function}", "--json").json["values"]["result"] == "yes to Publish milk?"


def test_a_human_that_raises_is_no_bug_of_ours(branch_of):
    done = branch_of("asking")("--human", "app:broken_approver")
    assert done.code == 2
    assert "ZeroDivisionError at" in done.err


def test_a_node_starts_a_process_only_once_it_is_named(branch_of):
    replay = branch_of("shouting")
    for flags in ([], ["--live-node", "other"]):
        blocked = replay(*flags)
        assert (blocked.code, "--live-node shout" in blocked.err) == (1, True)
    assert replay("--live-node", "shout", "--json").json["values"]["result"] == "MILK"


class Store(LoopbackServer):
    """The part of a LangGraph server that answers one read of its store."""

    def answer(self, path, body):
        times = dict.fromkeys(["created_at", "updated_at"], "2025-01-01T00:00:00+00:00")
        return 200, {"namespace": ["notes"], "key": "milk", "value": {"text": "from the server"}, **times}


def test_server_answers_the_reads_that_are_not_on_record(branch_of, multiverse):
    replay = branch_of("recalling")
    Path("langgraph.json").write_text(json.dumps({"graphs": {"notes": "./app.py:recalling"}}))
    blocked = replay("--graph", "notes")
    assert (blocked.code, "--server URL" in blocked.err) == (1, True)
    with Store() as server:
        assert multiverse("replay", "t", "--graph", "notes", "--server", server.url).code == 0
        assert server.requests == []
        for graph in ("notes", "app:recalling"):
            done = replay("--graph", graph, "--server", server.url, "--json")
            assert done.json["values"]["result"] == "from the server"
    assert [request.startswith("/store/items?") and "key=milk" in request for request in server.requests] == [True] * 2
