import os
import subprocess
import sys
from pathlib import Path

import pytest

from langgraph_multiverse import Multiverse, PromptClauseMask, ToolResultSubstitution
from tests.support.fares import STUBS, Fares, refunds_the_fare
from tests.support.providers import Provider
from tests.support.shapes import SHAPES, World, record_shape
from tests.support.waiting import PATIENCE

Failed = pytest.fail.Exception


@pytest.fixture
def path(tmp_path):
    fares = Fares()
    run = fares.ask()
    fares.mv.replay(fares.mv.fork(run, PromptClauseMask(text="Always round up."), name="exact", policy=STUBS))
    fares.mv.fork(run, ToolResultSubstitution(tool="refund", value="ok"), name="never replayed")
    return fares.mv.export(run, tmp_path / "refund.json")


@pytest.mark.parametrize("form", ["compiled", "builder", "multiverse", "factory"])
def test_unchanged_code_passes_with_nothing_live(replay_export, path, form):
    fares = Fares()
    forms = {"compiled": fares.graph, "builder": fares.graph.builder, "multiverse": fares.mv}
    assert replay_export(forms.get(form, lambda: fares.graph), path).trust.faithful
    assert (fares.model.live_calls, fares.ran, fares.saver.store.threads()) == (0, [], [])


async def test_it_works_in_an_async_test_with_an_async_verifier(replay_export, path):
    async def verifier(outputs):
        return refunds_the_fare(outputs)

    assert replay_export(Fares().graph, path, branch="exact", verifier=verifier).status == "completed"


def test_a_changed_prompt_fails_with_a_diff_whatever_the_graphs_own_policy_allows(replay_export, path):
    fares = Fares(prompt="You refund fares. Never round up.")
    with pytest.raises(Failed) as failure:
        replay_export(Multiverse(fares.graph, {"models": "resample", "live_tools": ["refund"]}), path)
    assert "-system: You refund fares. Always round up.\n  +system: You refund fares. Never" in str(failure.value)
    assert fares.model.live_calls == 0


def test_a_node_that_writes_something_else_fails_with_a_diff(replay_export, tmp_path):
    world = World()
    mv, run = world.record(world.chain(("price", lambda state: {"topic": "480 USD"})))
    with pytest.raises(Failed, match=r"update /topic: \[-480-\]\{\+481\+\} USD"):
        replay_export(world.chain(("price", lambda state: {"topic": "481 USD"})), mv.export(run, tmp_path / "a.json"))


def test_the_verifier_judges_the_replay(replay_export, path):
    with pytest.raises(Failed, match="the verifier gives it 0"):
        replay_export(Fares().graph, path, verifier=refunds_the_fare)


def test_a_fix_passes_only_once_it_is_in_the_code(replay_export, path):
    options = {"branch": "exact", "fixed": True, "verifier": refunds_the_fare}
    with pytest.raises(Failed, match=r"\+system: You refund fares. Always round up."):
        replay_export(Fares().graph, path, **options)
    assert replay_export(Fares(prompt="You refund fares.").graph, path, **options).status == "completed"


def test_a_branch_with_no_replay_needs_a_verifier(replay_export, path):
    with pytest.raises(Failed, match="give a verifier"):
        replay_export(Fares().graph, path, branch="never replayed")
    assert replay_export(Fares().graph, path, branch="never replayed", verifier=lambda outputs: True).branch_id


def test_a_failure_names_the_classes_that_were_not_built(replay_export, tmp_path):
    _, mv, run = record_shape("effects")
    graph, path = SHAPES["effects"](World())[0], mv.export(run, tmp_path / "a.json")
    with pytest.raises(Failed, match=r"tests.support.shapes.Fare, which no schema"):
        replay_export(graph, path)
    assert replay_export(graph, path, trusted=True).trust.faithful


AGENT = """
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

graph = create_agent(ChatOpenAI(model="gpt-4o", base_url={url!r}), system_prompt="Be brief.")
"""


def test_a_project_replays_a_real_clients_run_with_no_key_and_no_server(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "recording")
    with Provider(lambda request: "Hello.") as provider:
        source, names = AGENT.format(url=provider.openai().openai_api_base), {}
        exec(source, names)
        mv, run = World().record(names["graph"].copy({"checkpointer": World().saver}), {"messages": "hi"})
    mv.export(run, tmp_path / "checks" / "hello.json")
    (tmp_path / "agent.py").write_text(source)
    (tmp_path / "checks" / "test_it.py").write_text(
        "import sys\n"
        "def test_the_plugin_is_light():\n"
        "    assert not {'langgraph', 'langgraph_multiverse.errors'} & {*sys.modules}\n"
        "def test_hello(replay_export):\n    replay_export('agent:graph', 'hello.json')\n"
    )
    settings = {name: value for name, value in os.environ.items() if not name.endswith("_API_KEY")}
    command = [sys.executable, "-m", "pytest", "-q", str(Path("checks"))]
    done = subprocess.run(command, cwd=tmp_path, env=settings, capture_output=True, text=True, timeout=PATIENCE)
    assert "2 passed" in done.stdout, done.stdout
