import os
from pathlib import Path

import pytest
from langchain.agents import create_agent

from langgraph_multiverse import Multiverse, MultiverseSaver
from tests.support import bookings
from tests.support.models import ScriptedModel

PROJECT = """
from pathlib import Path
from tests.support import bookings
from tests.support.models import ScriptedModel

graph = bookings.build_graph(ScriptedModel(bookings.Agent(slip=0.3)))
sandbox = bookings.Copies(Path("backup.db").resolve())
customer, cancelled = bookings.customer, bookings.cancelled
judge = ScriptedModel(lambda request: "VERDICT: " + ("PASS" if "Cancelled, receipt" in request.last.text else "FAIL"))
"""
FLAGS = ("--graph", "desk:graph", "--sandbox", "desk:sandbox", "--user", "desk:customer")


@pytest.fixture
def desk(tmp_path):
    desk = bookings.Desk(tmp_path)
    with MultiverseSaver("runs.db") as saver:
        desk.agent.slip, desk.mv = 1.0, Multiverse(bookings.build_graph(desk.model, saver))
        desk.production.write_bytes(desk.sandbox.backup.read_bytes())
        desk.talk("t")
    Path("desk.py").write_text(PROJECT)
    os.environ["MULTIVERSE_DB"] = "runs.db"
    return desk


@pytest.mark.parametrize(
    "judging",
    [("--verifier", "desk:cancelled"), ("--verifier", "It should have cancelled.", "--assistant", "desk:judge")],
    ids=["the world", "a sentence"],
)
def test_a_conversation_is_attributed_with_a_sandbox_and_a_user(multiverse, desk, judging):
    found = multiverse("attribute", "t", *FLAGS, *judging, "--json").json
    assert (found["verdict"], found["culprit"]["index"]) == ("culprit", desk.slip_step)
    assert bookings.status(desk.production) == "refunded"


def test_a_replay_is_judged_in_the_sandbox_of_its_flags(multiverse, desk):
    done = multiverse("replay", "t", *FLAGS, "--verifier", "desk:cancelled", "--json")
    assert (done.code, done.json["passed"]) == (1, False)


def test_a_sentence_without_an_assistant_says_how_to_give_one(multiverse, desk):
    done = multiverse("attribute", "t", *FLAGS, "--verifier", "It should have cancelled.")
    assert (done.code, "--assistant" in done.err) == (2, True)


FACTORY = """
from langchain.agents import create_agent
from tests.support.models import ScriptedModel

def make(config):
    prompt = f"You work for {config['configurable']['tenant']}."
    return create_agent(ScriptedModel(lambda request: "Hello."), system_prompt=prompt)
"""


def test_a_factory_builds_each_runs_graph_from_its_recorded_configurable(multiverse):
    Path("agent.py").write_text(FACTORY)
    with MultiverseSaver("runs.db") as saver:
        for tenant in ("acme", "globex"):
            model, prompt = ScriptedModel(lambda request: "Hello."), f"You work for {tenant}."
            graph = Multiverse(create_agent(model, system_prompt=prompt, checkpointer=saver)).graph
            graph.invoke({"messages": [("user", "Hi")]}, {"configurable": {"thread_id": tenant, "tenant": tenant}})
    for tenant in ("acme", "globex"):
        done = multiverse("replay", tenant, "--db", "runs.db", "--graph", "agent:make", "--json")
        assert (done.code, done.json["trust"]["faithful"]) == (0, True)
