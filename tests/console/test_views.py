import contextlib
import html
import re

import pytest
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_multiverse import Multiverse, MultiverseSaver, NotRecordedError, Reader, demo
from langgraph_multiverse.console import report, workspace
from langgraph_multiverse.listing import list_runs, results
from langgraph_multiverse.values.hashing import noted
from tests.support.shapes import record_shape
from tests.support.transcripts import Player, joined


def text_of(answer, status=200):
    assert answer.status_code == status, answer.text[-600:]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", answer.text)).split())


def loaded_later(answer):
    return [html.unescape(url) for url in re.findall(r'data-(?:load|more)="([^"]+)"', answer.text)]


@pytest.fixture
def many():
    builder = StateGraph(MessagesState).add_node("echo", lambda state: None).add_edge(START, "echo")
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    for number in range(30):
        mv.graph.invoke({"messages": f"task {number}"}, {"configurable": {"thread_id": f"Run-{number:02}"}})
    return mv


def test_runs_are_paged_and_searched_newest_first(serve, many):
    client = serve(many).client
    first, second, found = (text_of(client.get(path)) for path in ("/", "/?page=2", "/?q=run-1"))
    assert re.findall(r"Run-(\d+)", first + second) == [f"{number:02}" for number in reversed(range(30))]
    assert re.findall(r"task (\d+)", found) == [str(number) for number in reversed(range(10, 20))]
    assert "No run matches “%_”" in text_of(client.get("/", params={"q": "%_"}))
    assert "past the last run" in text_of(client.get("/?page=9"))


def test_a_slow_list_is_shown_at_once_and_filled_in(serve, many, monkeypatch):
    client = serve(many).client
    with monkeypatch.context() as patch:
        patch.setattr(workspace, "LIST_SECONDS", -1)
        hurried = client.get("/")
    assert "data-unfinished" in hurried.text and "Run-29" in hurried.text and "task 29" not in hurried.text
    assert "task 29" in client.get("/").text


def test_a_thread_without_a_record_is_listed_and_explained(serve, many):
    many.engine.graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": "bare"}})
    assert [(run.thread_id, run.status) for run in list_runs(many, limit=2).runs] == [
        ("bare", "unrecorded"),
        ("Run-29", "completed"),
    ]
    assert "MultiverseCallbackHandler" in text_of(serve(many).client.get("/run?id=bare"), 404)


def test_an_empty_store_says_how_to_record(serve):
    assert "No runs yet" in text_of(serve(Reader.open(":memory:", create=True)).client.get("/"))


def test_an_open_run_follows_its_thread(serve, many):
    client = serve(many).client
    assert "2 steps" in text_of(client.get("/run?id=Run-00"))
    many.graph.invoke({"messages": "more"}, {"configurable": {"thread_id": "Run-00"}})
    assert "4 steps" in text_of(client.get("/run?id=Run-00"))
    many.saver.delete_thread("Run-00")
    assert "There is no thread" in text_of(client.get("/run?id=Run-00"), 404)


def test_a_wrong_url_gets_a_page_that_says_what_is_wrong(serve, shop):
    client = serve(shop).client
    for path, status, words in [
        ("/run?id=tickt-3", 404, "Did you mean 'ticket-3'"),
        ("/run?id=ticket-3&step=99", 404, "steps 0 to 7"),
        ("/run?id=ticket-3&step=x", 400, "valid integer"),
        ("/run", 400, "id"),
        ("/?page=0", 400, "greater than 0"),
        ("/state?id=ticket-3&step=1&pointer=/nope", 404, "nothing at '/nope'"),
        ("/messages?id=ticket-3&step=2&call=0&end=1", 404, "no model call"),
        ("/compare?a=ticket-3&b=other", 404, "no thread 'other'"),
        ("/result?id=0", 404, "no stored result"),
        ("/job?id=0", 404, "no longer known"),
        ("/nowhere", 404, "no such page"),
    ]:
        assert words in text_of(client.get(path), status)


@pytest.mark.parametrize(
    "name",
    [
        "direct_calls_in_nodes_and_routers",
        "store_in_nodes_and_tools",
        "sub_agents_two_deep",
        "fan_out_with_identical_requests",
        "functional_api",
        "node_retry",
        "static_interrupts_and_an_edit",
        "parallel_interrupts_answered_by_id",
        "delta_channel",
        "images_and_other_blocks",
        "pydantic_state",
        "effects",
        "ended_by_a_tool_error",
    ],
)
def test_every_step_of_each_shape_of_graph_is_drawn(serve, name):
    _, mv, run = record_shape(name)
    console = serve(mv)
    client = console.client
    page = client.get("/run", params={"id": run.thread_id})
    assert re.findall(r'class="row" data-step="(\d+)"', page.text) == [str(step.index) for step in run.steps]
    for step in run.steps:
        shown = text_of(client.get("/step", params={"id": run.thread_id, "step": step.index}))
        assert all(digest in shown for digest in (step.hash, *(call.response_hash for call in step.calls)))
        with contextlib.suppress(NotRecordedError):
            assert noted(mv.state(run, step, after=True)) == console.workspace.shown_state(run, step.index, True)
    assert report(mv, run).count('<details class="step"') == len(run.steps)


def test_a_long_conversation_is_shown_from_its_end_and_all_of_it_can_be_reached(serve):
    player = Player(joined(100), MultiverseSaver(":memory:"))
    mv = Multiverse(player.graph)
    player.play(graph=mv.graph)
    step = mv.run(player.thread_id).steps[-1]
    client = serve(mv).client
    answers = [client.get("/step", params={"id": player.thread_id, "step": step.index})]
    for answer in answers:
        answers += [client.get(url) for url in loaded_later(answer) if "/messages?" in url or "skip=" in url]
    everything = "".join(answer.text for answer in answers)
    sent = len(step.calls[0].request["messages"])
    assert sorted(map(int, re.findall(r'"position": (\d+)', everything))) == list(range(sent))
    assert sorted(map(int, re.findall(r'"pointer": "/messages/(\d+)"', everything))) == list(range(sent - 1))
    assert len(re.findall(r'"position"', answers[0].text)) < 10


def test_stored_results_are_shown_without_the_graph_and_nothing_can_be_run(serve, shop):
    shop.attribute("ticket-3", demo.verifier, concurrency=1)
    fix = shop.repair("ticket-3", demo.verifier, concurrency=1)
    reader = Reader.open(shop.saver.store.location)
    assert [found.id for found in results(reader, "ticket-3", "repair")] == [fix.id]
    client = serve(reader).client
    opened = client.get("/run?id=ticket-3")
    assert "Step 5 model culprit" in text_of(opened) and "data-edit" not in opened.text
    assert fix.summary in text_of(client.get("/analysis?id=ticket-3"))
    assert "fix found" in text_of(client.get("/"))
    assert fix.branch.name in text_of(client.get("/branches?id=ticket-3"))
    assert "repair" in text_of(client.get("/audit"))
    refused = client.post("/api/redo", json={"id": "ticket-3", "step": 5})
    assert refused.status_code == 400 and "--graph" in refused.json()["error"]


def test_looking_runs_no_verifier_and_writes_nothing(serve, shop):
    judged = []
    client = serve(shop, verifier=judged.append).client
    before = shop.saver.store.threads()
    for view in ("run", "branches", "analysis", "audit", "report"):
        assert client.get(f"/{view}?id=ticket-3").status_code == 200
    assert "first differ at step 0" in text_of(client.get("/compare?a=ticket-3&b=ticket-1"))
    assert (judged, shop.audit(), shop.saver.store.threads()) == ([], [], before)


def test_a_verdict_lapses_when_the_thread_goes_on(serve, shop):
    client = serve(shop).client
    shop.attribute("ticket-3", demo.verifier, concurrency=1)
    assert "fails the verifier" in text_of(client.get("/analysis?id=ticket-3"))
    shop.graph.invoke({"messages": "Thank you."}, {"configurable": {"thread_id": "ticket-3"}})
    shown = text_of(client.get("/analysis?id=ticket-3"))
    assert "fails the verifier" not in shown and "has gone on since this attribution" in shown
