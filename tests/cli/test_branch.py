import io
import json
import os
import sys
from pathlib import Path

import pytest

from langgraph_multiverse import MultiverseSaver, demo

CHEAPER = {"kind": "tool_result_substitution", "target": {"tool": "get_order"}, "value": "paid $7"}
VERIFIER = "--verifier", "langgraph_multiverse.demo:verifier"


@pytest.fixture
def bare(tickets):
    """The demo's agent without its policy, and a branch in which it refunds another amount."""
    Path("agent.py").write_text(
        "from langgraph_multiverse import demo\n"
        "graph = demo.graph().engine.graph\n"
        "def receipt(order_id, amount): return f'stubbed {amount}'\n"
    )
    os.environ["MULTIVERSE_GRAPH"] = "agent:graph"


def refund_of(run):
    return next(call for step in run["steps"] for call in step["calls"] if call["name"] == "issue_refund")


def test_a_run_replays_with_nothing_live(multiverse, tickets):
    same = multiverse("replay", "ticket-3", "--json")
    assert (same.code, same.json["cost"]["model_calls"]) == (0, 0)
    assert same.json["root_hash"] == multiverse("show", "ticket-3", "--json").json["root_hash"]
    assert "the same as ticket-3, in all 8 steps" in multiverse("replay", "ticket-3").out


def test_the_verifier_decides_the_exit_code_of_a_replay(multiverse, tickets):
    assert [multiverse("replay", thread, *VERIFIER).code for thread in ("ticket-2", "ticket-3")] == [0, 1]


def test_changed_code_diverges_and_the_advice_is_a_flag_that_works(multiverse, tickets, monkeypatch):
    monkeypatch.setattr(demo, "PROMPT", "Refund what was paid.")
    done = multiverse("replay", "ticket-3", "--json")
    assert (done.code, done.json["status"] == "completed") == (1, False)
    assert done.err.endswith("  --models reuse\n")
    assert multiverse("replay", "ticket-3", "--models", "reuse", *VERIFIER).code == 0


@pytest.mark.parametrize("form", ["inline", "file", "fix file", "stdin"])
def test_an_intervention_comes_inline_from_a_file_or_on_standard_input(multiverse, tickets, monkeypatch, form):
    Path("file").write_bytes(b"\xef\xbb\xbfkind: tool_result_substitution\r\n\r\ntool: get_order\r\nvalue: paid $7\r\n")
    Path("fix file").write_text(json.dumps({"format": 1, "interventions": [CHEAPER]}))
    monkeypatch.setattr(sys, "stdin", io.StringIO(json.dumps([CHEAPER])))
    branch = multiverse(
        "fork", "ticket-3", {"inline": json.dumps(CHEAPER), "stdin": "-"}.get(form, form), "--json"
    ).json
    assert (branch["interventions"], branch["step"]) == ([CHEAPER], 2)


def test_a_branch_stands_for_its_latest_replay(multiverse, tickets):
    multiverse("fork", "ticket-3", json.dumps(CHEAPER), "--name", "cheaper")
    assert "multiverse replay" in multiverse("show", "cheaper").err
    replays = [multiverse("replay", "cheaper", "--json").json["thread_id"] for _ in range(2)]
    assert multiverse("branches", "ticket-3", "--json").json[0]["replays"] == replays
    compared = multiverse("diff", "cheaper", "--json").json
    assert (compared["b"]["thread_id"], compared["first_divergence"]["index"]) == (replays[-1], 2)
    assert [entry["action"] for entry in multiverse("audit", "ticket-3", "--json").json] == ["fork", "replay", "replay"]


@pytest.mark.parametrize(
    ("stub", "result"),
    [("ok", "ok"), ('"a:b"', "a:b"), ("agent:receipt", "stubbed 7"), ("@result.yaml", "from a file")],
)
def test_a_stub_is_text_json_a_function_or_a_file(multiverse, bare, stub, result):
    Path("result.yaml").write_text("from a file")
    multiverse("fork", "ticket-3", json.dumps(CHEAPER), "--name", "cheaper")
    refund = refund_of(multiverse("replay", "cheaper", "--stub", f"issue_refund={stub}", "--json").json)
    assert (refund["source"], refund["response"]) == ("stub", result)


def test_a_stub_flag_leaves_the_graphs_own_stubs_standing(multiverse, tickets):
    multiverse("fork", "ticket-3", json.dumps(CHEAPER), "--name", "cheaper")
    assert refund_of(multiverse("replay", "cheaper", "--stub", "other=1", "--json").json)["source"] == "stub"


def test_a_new_tool_call_is_blocked(multiverse, bare):
    multiverse("fork", "ticket-3", json.dumps(CHEAPER), "--name", "cheaper")
    done = multiverse("replay", "cheaper", "--json")
    assert (done.code, done.json["trust"]["blocked"]) == (1, "issue_refund")


def test_a_tool_runs_for_real_only_when_it_is_named(multiverse, tickets):
    multiverse("fork", "ticket-3", json.dumps(CHEAPER), "--name", "cheaper")
    done = multiverse("replay", "cheaper", "--live-tool", "issue_refund")
    assert demo.refunds.pop() == ("A-1043", 7)
    assert "issue_refund" in next(line for line in done.out.splitlines() if "ran for real" in line)


def test_a_limit_stops_a_replay(multiverse, tickets):
    multiverse("fork", "ticket-3", json.dumps(CHEAPER), "--name", "cheaper")
    done = multiverse("replay", "cheaper", "--max-model-calls", 1, *VERIFIER, "--json")
    assert (done.code, done.json["status"], done.json["cost"]["model_calls"]) == (3, "stopped", 1)


def test_a_branch_can_start_from_a_snapshot(multiverse, tickets):
    assert multiverse("snapshot", "ticket-3", "before", "--at", 5, "--json").json["step"] == 5
    assert (
        multiverse("fork", "ticket-3", '{"kind": "checkpoint_resume", "snapshot": "before"}', "--json").json["step"]
        == 5
    )


def test_resume_finishes_a_failed_run_without_repeating_its_refund(multiverse, monkeypatch):
    class Failing(demo.ScriptedModel):
        def _decide(self, messages, offered):
            if messages[-1].name == "issue_refund":
                raise TimeoutError
            return super()._decide(messages, offered)

    with MultiverseSaver("runs.db") as saver, pytest.raises(TimeoutError):
        next(demo.handle_tickets(demo.graph(saver, Failing())))
    refunds = len(demo.refunds)
    command = "resume", "ticket-1", "--db", "runs.db", "--graph", "langgraph_multiverse.demo:graph"
    done = multiverse(*command, "--json")
    assert (done.code, done.json["status"], len(demo.refunds)) == (0, "completed", refunds)
    assert "nothing to resume" in multiverse(*command).out
