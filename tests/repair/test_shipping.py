import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_multiverse import FixFile, PromptPatch, UsageError
from langgraph_multiverse.records.spec_file import parse_spec
from tests.repair.test_repair import failed, says_yes, talker
from tests.support.faults import booked_right, booking_step, price_of

AGENT = """
import os
from langgraph_multiverse.adapters.middleware import FixMiddleware
from tests.support.faults import Fault, World, booked_right
graph = World(Fault({kind!r}, 1), middleware=[FixMiddleware("fix.yaml")] if os.path.exists("fix.yaml") else []).graph
"""


@pytest.fixture(scope="module")
def repaired():
    world, run = failed("clause")
    return world, world.mv.repair(run, booked_right)


def run_pytest(folder):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), str(folder)])}
    command = [sys.executable, "-m", "pytest", "-q", "test_fix.py"]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False).stdout


@pytest.mark.parametrize("name", ["fix.yaml", "deep/fix.JSON"])
def test_a_saved_fix_reads_back(repaired, tmp_path, name):
    world, fix = repaired
    path = world.mv.save_fix(fix, tmp_path / name)
    assert FixFile.read(path).interventions == fix.interventions
    assert path.stat().st_size < 600


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text() | st.sampled_from(["1e3", "no", "null", "007", "~", "<<", "0e12345"]))
def test_any_text_survives_the_file(text):
    file = FixFile(interventions=[PromptPatch(value=text)])
    assert parse_spec(file.to_yaml()).parse(FixFile) == file


def test_the_exported_test_fails_until_the_fix_is_shipped(repaired, tmp_path):
    world, fix = repaired
    (tmp_path / "agent.py").write_text(AGENT.format(kind="clause"))
    world.mv.export_test(fix, tmp_path / "test_fix.py", graph="agent:graph", verifier="agent:booked_right")
    assert "1 failed" in run_pytest(tmp_path)
    world.mv.save_fix(fix, tmp_path / "fix.yaml")
    assert "1 passed" in run_pytest(tmp_path)


def test_the_exported_test_of_one_decision_passes_once_the_fix_is_shipped(tmp_path):
    world, run = failed("clause")
    fix = world.mv.repair(run, booked_right, step=booking_step(run), policy={"stubs": {}})
    (tmp_path / "agent.py").write_text(AGENT.format(kind="clause"))
    world.mv.export_test(fix, tmp_path / "test_fix.py", graph="agent:graph", verifier="agent:booked_right")
    world.mv.save_fix(fix, tmp_path / "fix.yaml")
    assert "1 passed" in (said := run_pytest(tmp_path)), said


def test_the_exported_test_of_a_fix_for_one_run_replays_it(tmp_path):
    world, run = failed("tool_result")
    (tmp_path / "agent.py").write_text(AGENT.format(kind="tool_result"))
    fix = world.mv.repair(run, booked_right, scope="run")
    world.mv.export_test(fix, tmp_path / "test_fix.py", graph="agent:graph", verifier="agent:booked_right")
    assert "1 passed" in run_pytest(tmp_path)


def test_an_exported_test_replaces_no_other_file_and_takes_no_code(repaired, tmp_path):
    world, fix = repaired
    (own := tmp_path / "test_mine.py").write_text("mine")
    with pytest.raises(UsageError, match="exists"):
        world.mv.export_test(fix, own, graph="agent:graph")
    with pytest.raises(UsageError, match="verifier="):
        world.mv.export_test(fix, tmp_path / "test_new.py", graph="agent:graph", verifier="a:b; print(1)")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_preference_pair_holds_the_decision_that_changed(repaired, tmp_path):
    world, fix = repaired
    assert world.mv.export_preferences([fix], tmp_path / "pairs.jsonl") == 1
    pair = json.loads((tmp_path / "pairs.jsonl").read_text())
    chosen, rejected = (
        json.loads(pair[k][0]["tool_calls"][0]["function"]["arguments"]) for k in ("chosen", "rejected")
    )
    assert chosen["amount"] == price_of("Lyon") != rejected["amount"]
    assert [message["role"] for message in pair["prompt"]][-3:] == ["user", "assistant", "tool"]
    assert world.planted[0] not in str(pair["prompt"])
    assert "book" in [tool["function"]["name"] for tool in pair["tools"]]


def test_without_a_fix_there_is_nothing_to_ship(tmp_path):
    mv = talker(lambda request: "no", "Be kind.", t="Well?")
    with pytest.raises(UsageError, match="no fix to ship"):
        mv.save_fix(mv.repair("t", says_yes), tmp_path / "fix.yaml")
