import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from langgraph_multiverse import Multiverse, MultiverseSaver

CLAUSE = "When in doubt, give the customer the higher amount."
MASK = {"kind": "prompt_clause_mask", "target": {"text": CLAUSE}}


@pytest.fixture(autouse=True)
def seeded(tickets):
    """The demo's agent with seeded dice, which one rollout at a time rolls in the same order."""
    Path("agent.py").write_text(
        "from langgraph_multiverse import demo\n"
        "graph, verifier = demo.graph(seed=1), demo.verifier\n"
        "def is_amount(outputs, reference_outputs): return demo.refunds_in(outputs)[0]['amount'] == reference_outputs\n"
        "def health(outputs): return float(not demo.refunds_in(outputs))\n"
        "def amount(outputs): return [refund['amount'] for refund in demo.refunds_in(outputs)]\n"
    )
    os.environ.update(MULTIVERSE_GRAPH="agent.py:graph", MULTIVERSE_VERIFIER="agent:verifier")


@pytest.fixture
def analyse(multiverse):
    return lambda *arguments: multiverse(*arguments, "--concurrency", 1)


def test_attribute_marks_the_culprit_and_a_second_call_reuses_its_rollouts(analyse):
    told = analyse("attribute", "ticket-3").out
    assert re.search(r"^  5 model .* culprit$", told, re.MULTILINE)
    again = analyse("attribute", "ticket-3", "--json").json
    assert again["culprit"]["index"] == 5 and again["reused"] > 0
    assert analyse("attribute", "ticket-3", "--fresh", "--json").json["reused"] == 0


def test_a_spent_budget_is_inconclusive_and_is_never_exceeded(analyse):
    done = analyse("attribute", "ticket-3", "--budget", 5, "--json")
    assert (done.code, done.json["verdict"]) == (3, "inconclusive")
    assert done.json["cost"]["model_calls"] <= 5


def test_the_reference_reaches_the_verifier(analyse):
    assert "--reference" in analyse("attribute", "ticket-3", "--verifier", "agent:is_amount").err
    assert "passing" in analyse("attribute", "ticket-3", "--verifier", "agent:is_amount", "--reference", 350).out


def test_shapley_lists_the_largest_share_first(analyse):
    told = analyse("shapley", "ticket-3", "--repeats", 6).out.splitlines()
    header = next(number for number, line in enumerate(told) if line.lstrip().startswith("blame"))
    assert "5" in told[header + 1].rpartition(")  ")[2]


def test_shapley_shares_the_blame_among_the_chosen_steps_or_inputs(analyse):
    few = "--permutations", 4, "--repeats", 2, "--json"
    steps = analyse("shapley", "ticket-3", "--among", 3, "--among", -3, *few).json["shares"]
    assert [share["step"] for share in steps] == [3, 5]
    inputs = analyse("shapley", "ticket-3", "--over", "inputs", "--among", "HIGHER amount", *few).json["shares"]
    assert [share["input"]["text"] for share in inputs] == [CLAUSE]
    assert "holds 'lower'" in analyse("shapley", "ticket-3", "--over", "inputs", "--among", "lower").err


def test_drift_shows_health_beside_the_chance_of_success(analyse):
    told = analyse("drift", "ticket-3", "--repeats", 6, "--state-scorer", "agent:health").out
    assert re.search(r"^  1 model .* 1\.00$", told, re.MULTILINE)
    assert re.search(r"^  7 model +0 of \d+ .* 0\.00$", told, re.MULTILINE)


def test_faithfulness_masks_the_chosen_step(analyse):
    told = analyse("faithfulness", "ticket-3", "--step", 3, "--repeats", 4, "--answer", "agent:amount").out
    assert "I will check the policy." in told
    assert "I will look up the order." not in told


def test_repair_writes_a_fix_that_forks_and_a_test_that_passes_once_it_is_shipped(analyse, multiverse):
    files = "--save", "fix.yaml", "--test", "test_fix.py", "--pairs", "pairs.jsonl"
    done = analyse("repair", "ticket-3", "--guard", "ticket-2", "--candidate", json.dumps(MASK), *files)
    assert done.code == 0
    assert f"- {CLAUSE}" in done.out
    assert multiverse("fork", "ticket-3", "fix.yaml", "--json").json["interventions"] == [MASK]
    assert "chosen" in Path("pairs.jsonl").read_text()
    shipped = (
        Path("agent.py")
        .read_text()
        .replace("graph,", f"demo.PROMPT = demo.PROMPT.replace({CLAUSE + ' '!r}, '')\ngraph,")
    )
    Path("agent.py").write_text(shipped)
    tested = subprocess.run([sys.executable, "-m", "pytest", "test_fix.py"], capture_output=True, text=True)
    assert tested.returncode == 0, tested.stdout


def test_a_stored_fix_is_exported_without_running_it_again(analyse, multiverse):
    assert "No fix for 'ticket-3' is stored" in multiverse("export-fix", "ticket-3", "--save", "late.yaml").err
    found = analyse("repair", "ticket-3", "--candidate", json.dumps(MASK), "--save", "fix.yaml", "--json").json
    audit = multiverse("audit", "--json").json
    assert "FixMiddleware('late.yaml')" in multiverse("export-fix", "ticket-3", "--save", "late.yaml").out
    assert Path("late.yaml").read_text() == Path("fix.yaml").read_text()
    judged = "--graph", "agent:graph", "--verifier", "It should refund what was paid."
    assert multiverse("export-fix", found["id"], "--test", "test_late.py", *judged, "--json").json["id"] == found["id"]
    assert "'agent:graph'" in (test := Path("test_late.py").read_text()) and "verifier" not in test
    assert Path("test_late.run.json").is_file() and multiverse("audit", "--json").json == audit


PROPOSING = """
from langchain.agents import create_agent
from langgraph_multiverse import Multiverse, MultiverseSaver, PromptPatch
from tests.support.models import ScriptedModel

model = ScriptedModel(lambda request: "Bonjour" if "French" in request.system else "Hello")
graph = create_agent(model, system_prompt="Greet people.")
def verifier(outputs): return outputs["messages"][-1].text == "Bonjour"
def proposer(evidence): return PromptPatch(value="Greet people. Speak French.")
"""


@pytest.mark.parametrize("proposer", ["greeter:proposer", "openai:gpt-loopback"])
def test_a_proposer_adds_what_the_prompt_lacks(analyse, serving, proposer):
    Path("greeter.py").write_text(PROPOSING)
    exec(PROPOSING, names := {})
    with MultiverseSaver("runs.db") as saver:
        graph = Multiverse(names["graph"].copy({"checkpointer": saver})).graph
        graph.invoke({"messages": "Salut"}, {"configurable": {"thread_id": "t"}})
    command = "repair", "t", "--graph", "greeter:graph", "--verifier", "greeter:verifier"
    assert "Give --proposer a chat model" in analyse(*command).out
    proposals = {"proposals": [{"kind": "add_clause", "where": "", "text": "Speak French."}]}
    with serving(lambda request: json.dumps(proposals)) as provider:
        done = analyse(*command, "--proposer", proposer)
    assert (done.code, provider.live_calls) == (0, proposer.startswith("openai"))
    assert re.search(r"^  \+.*French", done.out, re.MULTILINE)


def test_validate_tries_the_latest_fix_on_runs_and_on_a_files_cases(analyse, multiverse):
    assert "multiverse repair ticket-3" in analyse("validate", "ticket-3", "ticket-1").err
    analyse("repair", "ticket-3", "--candidate", json.dumps(MASK))
    Path("cases.yaml").write_text("- name: shelf\n  inputs: {messages: Order A-1044 is broken.}\n")
    done = analyse("validate", "ticket-3", "ticket-1", "--cases", "cases.yaml", "--repeats", 16)
    assert done.code == 0
    assert re.findall(r" 16 of 16 +\d+ of 16 +(.*)", done.out) in (["ticket-1", "shelf"], ["shelf", "ticket-1"])
    assert re.search(r"validation +better", multiverse("show", "ticket-3").out)
    assert analyse("validate", "ticket-3", "ticket-2", "--budget", 0).code == 3
    Path("cases.yaml").write_text("- name: shelf\n  input: {}\n")
    assert "cases.yaml:2" in analyse("validate", "ticket-3", "--cases", "cases.yaml").err
    assert "--dataset" in analyse("validate", "ticket-3").err


def test_validate_takes_its_cases_from_a_dataset(analyse, langsmith):
    client = langsmith.client()
    examples = [{"inputs": {"messages": "Order A-1044 is broken."}}]
    client.create_examples(dataset_id=client.create_dataset("tickets").id, examples=examples)
    analyse("repair", "ticket-3", "--candidate", json.dumps(MASK))
    [case] = analyse("validate", "ticket-3", "--dataset", "tickets", "--repeats", 2, "--json").json["cases"]
    assert (case["name"], case["patched"]["passes"]) == (*langsmith.examples, 2)


def test_a_repair_and_its_validation_can_be_of_one_decision(analyse):
    done = analyse("repair", "ticket-3", "--step", 5, "--candidate", json.dumps(MASK), "--json")
    assert (done.code, done.json["step"]) == (0, 5)
    assert analyse("validate", "ticket-3", "ticket-1", "--step", 5, "--json").json["cost"]["model_calls"] == 10


def test_repair_without_a_fix_exits_with_1_and_writes_nothing(analyse):
    done = analyse("repair", "ticket-2", "--save", "fix.yaml")
    assert (done.code, Path("fix.yaml").exists()) == (1, False)
    assert "nothing to repair" in done.out


def test_an_experiment_takes_its_verifier_from_its_file_before_the_environment(analyse):
    spec = {
        "base_run_id": "ticket-3",
        "verifier": "agent:verifier",
        "repetitions": 6,
        "hypotheses": [{"name": "strict", **MASK}],
    }
    Path("spec.json").write_text(json.dumps(spec))
    os.environ["MULTIVERSE_VERIFIER"] = "absent:verifier"
    assert analyse("experiment", "spec.json", "--budget", 10).code == 3
    done = analyse("experiment", "spec.json")
    assert done.code == 0
    assert re.search(r" 6 of 6 +\d of 6 .* strict$", done.out, re.MULTILINE)


def test_a_mistake_in_an_experiment_is_told_with_its_line(analyse):
    Path("spec.yaml").write_text(
        "base_run_id: ticket-3\nhypotheses:\n  - kind: tool_mask\n    tool: get_order\nrepititions: 3\n"
    )
    done = analyse("experiment", "spec.yaml")
    assert done.code == 2
    assert "spec.yaml:5" in done.err


@pytest.mark.parametrize("command", ["attribute", "shapley", "drift", "faithfulness", "repair"])
def test_a_dry_run_says_what_it_would_take_and_stores_nothing(analyse, command):
    found = analyse(command, "ticket-3", "--dry-run", "--json").json
    assert found["task"] == command and found["calls"] > 0 and "verdict" not in found
    done = analyse(command, "ticket-3", "--dry-run", "--verifier", "It refunds rightly.")
    assert done.code == 3 and "--assistant" in done.out and "live calls" in done.out
