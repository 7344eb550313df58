import json
import os
from pathlib import Path

import httpx
from langsmith import tracing_context

from langgraph_multiverse import MultiverseSaver, demo
from tests.support.waiting import PATIENCE, interrupt, interruptible

CHEAPER = json.dumps({"kind": "tool_result_substitution", "tool": "get_order", "value": "paid $7"})


def test_an_export_loads_into_a_new_database_and_replays_there(multiverse, tickets):
    written = multiverse("export", "ticket-3", "--json").json
    assert written["bytes"] == Path("ticket-3.json").stat().st_size
    loaded = multiverse("load", written["path"], "--db", "other.db", "--json").json
    assert multiverse("replay", "ticket-3", "--db", "other.db", "--json").json["root_hash"] == loaded["root_hash"]


def test_a_file_that_is_no_export_leaves_no_database_behind(multiverse):
    Path("notes.json").write_text("{}")
    done = multiverse("load", "notes.json", "--db", "new.db")
    assert (done.code, os.listdir()) == (2, ["notes.json"])
    assert "notes.json" in done.err


def test_a_report_is_one_page_with_the_runs_branches(multiverse, tickets):
    multiverse("fork", "ticket-3", CHEAPER, "--name", "a cheaper chair")
    assert multiverse("report", "ticket-3", "-o", "out/page.html").out.startswith("Wrote out/page.html")
    assert "a cheaper chair" in Path("out/page.html").read_text(encoding="utf-8")


def test_serve_gives_its_url_answers_only_with_the_token_and_stops_cleanly(tickets):
    with interruptible("from langgraph_multiverse.cli import main; main()", "serve", "--port", "0") as server:
        url = server.stdout.readline().split()[-1]
        runs = url.partition("?")[0] + "api/runs"
        with httpx.Client(trust_env=False, timeout=PATIENCE) as client:
            assert client.get(runs).status_code == 401
            assert "ticket-3" in client.get(url).text
            assert client.get(runs).json()["total"] == 3
        assert interrupt(server) == (0, "Press Ctrl-C to stop it.\n")


def test_publish_sends_a_run_and_its_replayed_branches_with_scores(multiverse, tickets, langsmith):
    multiverse("fork", "ticket-2", CHEAPER, "--name", "cheaper")
    multiverse("replay", "cheaper")
    command = "publish", "ticket-2", "--verifier", "langgraph_multiverse.demo:verifier"
    published = multiverse(*command, "--json").json
    assert [each["scores"] for each in published["experiments"]] == [[1.0], [0.0]]
    assert multiverse(*command).out.endswith(f"{published['url']}\n")
    assert (langsmith.counts()["comparisons"], langsmith.problems) == (1, [])


def test_publish_without_a_key_sends_nothing(multiverse, tickets, langsmith):
    del os.environ["LANGSMITH_API_KEY"]
    done = multiverse("publish", "ticket-2", "ticket-3")
    assert (done.code, langsmith.requests) == (2, [])
    assert "LANGSMITH_API_KEY" in done.err


def test_a_trace_id_names_its_run_and_a_step_links_back(multiverse, langsmith):
    client = langsmith.client()
    with MultiverseSaver("runs.db") as saver, tracing_context(enabled=True, client=client, project_name="shop"):
        run = next(demo.handle_tickets(demo.graph(saver)))
    step = run.steps[5]
    assert multiverse("show", step.trace_id, "--db", "runs.db", "--json").json["thread_id"] == "ticket-1"
    assert step.trace_run_id in multiverse("show", "ticket-1", "--db", "runs.db", "--step", 5, "--trace-url").out
