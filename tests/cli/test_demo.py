import os
import subprocess
import sys

import pytest
from langchain_core.messages import AIMessage

from langgraph_multiverse import PromptClauseMask, ToolResultSubstitution, demo
from tests.support.models import call

GRAPH = "--graph", "langgraph_multiverse.demo:graph", "--verifier", "langgraph_multiverse.demo:verifier"
CLAUSE = "When in doubt, give the customer the higher amount."


def test_the_demo_tells_its_story_and_leaves_a_database_that_other_commands_work_on(multiverse):
    done = subprocess.run([sys.executable, "-m", "langgraph_multiverse", "demo"], capture_output=True, text=True)
    assert done.returncode == 0
    assert all(" live calls, " in line for line in done.stderr.splitlines())
    for part in ("ticket-3  failed", "Attribute: culprit", "Repair: fixed", f"- {CLAUSE}", "live model calls", *GRAPH):
        assert part in done.stdout
    fixed = multiverse("replay", "fix", "--db", "multiverse-demo.db", *GRAPH, "--json")
    assert (fixed.code, fixed.json["passed"]) == (0, True)


def test_a_second_demo_keeps_the_first_ones_threads_and_repeats_no_refund(multiverse, recorded_tickets, tmp_path):
    (tmp_path / "old.db").write_bytes(recorded_tickets.read_bytes())
    os.environ["MULTIVERSE_DB"] = "production.db"
    ledger = len(demo.refunds)
    told = multiverse("demo", "--db", "old.db", "--json").json
    assert told["runs"] == ["ticket-4", "ticket-5", "ticket-6"]
    assert (told["attribution"]["verdict"], told["attribution"]["culprit"]["index"]) == ("culprit", 5)
    assert told["repair"]["interventions"] == [{"kind": "prompt_clause_mask", "target": {"text": CLAUSE}}]
    assert told["real_refunds"] == {"recording": 3, "afterwards": 0}
    assert len(demo.refunds) - ledger == 3
    assert len(multiverse("runs", "--db", "old.db", "--json").json) == 6
    assert not os.path.exists("production.db")


def test_the_scripted_model_answers_what_it_is_sent():
    mv = demo.graph(seed=demo.SEED)
    *_, failed = demo.handle_tickets(mv)
    cheaper = mv.fork(failed, ToolResultSubstitution(tool="get_order", value="paid $7"))
    assert demo.refunds_in(mv.replay(cheaper).values)[0]["amount"] == 7
    masked = mv.fork(failed, PromptClauseMask(text=CLAUSE))
    assert all(demo.verifier(mv.replay(masked).values) for _ in range(8))


def refunding(request, generous=False):
    if not request.tools:
        return "I have no suggestion."
    order_id = next(order_id for order_id in demo.ORDERS if order_id in request.text)
    order = demo.ORDERS[order_id]
    amount = order.list_price if generous and CLAUSE in request.system else order.paid
    answers = (
        call("get_order", order_id=order_id),
        call("issue_refund", order_id=order_id, amount=amount),
        AIMessage("Done."),
    )
    return answers[len(request.results)]


def test_a_real_model_that_never_fails_is_told_as_such(multiverse, serving):
    with serving(refunding) as provider:
        done = multiverse("demo", "--model", "openai:gpt-loopback")
    assert done.code == 0
    assert f"got all {provider.live_calls // 3} tickets right" in done.out
    assert "MULTIVERSE_DEMO_MODEL=openai:gpt-loopback multiverse serve" in done.out


def test_a_real_model_that_fails_is_repaired_and_every_live_call_is_counted(multiverse, serving):
    with serving(lambda request: refunding(request, generous=True)) as provider:
        told = multiverse("demo", "--model", "openai:gpt-loopback", "--json").json
    assert (told["attribution"]["verdict"], told["repair"]["verdict"]) == ("systematic", "fixed")
    assert told["cost"]["model_calls"] == provider.live_calls
    assert told["real_refunds"]["afterwards"] == 0


def test_a_provider_that_refuses_gets_a_short_message(multiverse, serving):
    with serving(refunding) as provider:
        provider.failures.append(401)
        done = multiverse("demo", "--model", "openai:gpt-loopback")
    assert done.code == 2
    assert "401" in done.err
    assert "Traceback" not in done.err


def test_an_unknown_model_creates_no_database(multiverse):
    done = multiverse("demo", "--model", "nobody")
    assert (done.code, os.listdir()) == (2, [])
    assert "nobody" in done.err


@pytest.mark.parametrize("budget", [0, 5])
def test_a_budget_that_is_too_small_ends_inconclusive(multiverse, budget):
    done = multiverse("demo", "--budget", budget)
    assert done.code == 3
    assert "--budget" in done.out
