import os
import subprocess
from pathlib import Path

import pytest

from langgraph_multiverse import Multiverse, MultiverseSaver

AGENT = """
from pathlib import Path
from langchain.agents import create_agent
from langchain.agents.middleware import dynamic_prompt
from tests.support.models import ScriptedModel

OPENING = Path("opening.txt").read_text()

@dynamic_prompt
def prompt(request):
    from shop.rules import RULE  # Not until a node runs.
    return f"{OPENING} {RULE}"

model = ScriptedModel(lambda request: "No." if "Refuse" in request.system else "Refunded.")
graph = create_agent(model, middleware=[prompt])

def refunded(outputs):
    return outputs["messages"][-1].text == "Refunded."
"""


def git(*arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    subprocess.run(["git", *identity, *arguments], check=True, capture_output=True)


@pytest.fixture
def project(monkeypatch):
    Path("src/shop").mkdir(parents=True)
    files = {"src/shop/__init__.py": "", "src/shop/agent.py": AGENT, "src/shop/rules.py": "RULE = 'Refund.'"}
    for name, text in (files | {"opening.txt": "You run a shop."}).items():
        Path(name).write_text(text)
    git("init", "-b", "main")
    git("add", ".")
    git("commit", "-m", "First")
    monkeypatch.syspath_prepend("src")
    from shop.agent import graph

    with MultiverseSaver("runs.db") as saver:
        for name in ("a", "b"):
            Multiverse(graph.copy({"checkpointer": saver})).graph.invoke(
                {"messages": name}, {"configurable": {"thread_id": name}}
            )
    os.environ.update(MULTIVERSE_DB="runs.db", MULTIVERSE_GRAPH="src/shop/agent.py:graph")


def test_an_untouched_tree_is_unchanged(multiverse, project):
    done = multiverse("backtest", "--baseline", "main", "--json")
    assert (done.code, done.json["verdict"], done.json["cost"]["model_calls"]) == (0, "unchanged", 0)


def test_a_harmful_edit_fails_the_job_and_is_reported(multiverse, project, monkeypatch):
    monkeypatch.setattr("shop.rules.RULE", "Refuse.", raising=False)
    done = multiverse("backtest", "--baseline", "main", "--verifier", "shop.agent:refunded", "--markdown", "pr.md")
    assert (done.code, "worse" in done.out, "Refuse." in done.out) == (1, True, True)
    assert "### Broken" in Path("pr.md").read_text()
    decided = multiverse("backtest", "a", "--baseline", "HEAD", "--json")
    assert (decided.code, decided.json["decisions"][0]["today"]) == (1, "No.")


def test_the_baseline_reads_its_own_files(multiverse, project):
    Path("opening.txt").write_text("Refuse all.")
    git("commit", "-am", "Second")
    assert multiverse("backtest", "--baseline", "HEAD~1", "--json").json["verdict"] == "unchanged"
    assert multiverse("backtest", "--baseline", "HEAD", "--json").json["verdict"] == "changed"


@pytest.mark.parametrize("ref", ["nowhere", "--output=x"])
def test_a_reference_that_git_lacks_is_an_error(multiverse, project, ref):
    done = multiverse("backtest", f"--baseline={ref}")
    assert (done.code, "git cannot give the baseline" in done.err) == (2, True)
