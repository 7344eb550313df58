"""Finding, judging, testing an edit and leaving with a fix, as far as they need no script."""

import html
import io
import re
import zipfile

import pytest
from langchain.agents import create_agent
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader, demo, listing
from tests.console.test_actions import finished, fork
from tests.console.test_views import text_of
from tests.support.console import MARKUP
from tests.support.tickets import SENTENCE, with_assistant

PROMPT = {"id": "ticket-3", "step": 1, "part": "message", "position": 0}
GUILTY = "When in doubt, give the customer the higher amount. "
KEY = "sk-proj-" + "a1B2c3D4" * 6


def link(answer, text):
    return html.unescape(re.search(rf'href="([^"]+)"[^>]*>{re.escape(text)}', answer.text)[1])


def start(console, **fields):
    job = finished(console, console.client.post("/api/analyse", json={"id": "ticket-3", "budget": 2000, **fields}))
    assert job.error is None
    return console.client.get(job.destination)


@pytest.fixture
def desk():
    def reply(state):
        if "crash" in state["messages"][-1].text:
            raise TimeoutError("the fares service is down")

    builder = StateGraph(MessagesState).add_node("reply", reply).add_edge(START, "reply")
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    for thread_id, turns in {"fine": ["Book ZFA04Y"], "broken": ["A crash for K1"], "mended": ["crash", "hi"]}.items():
        for said in turns:
            config = {"configurable": {"thread_id": thread_id}, "metadata": {"tenant": thread_id[0]}}
            mv.graph.batch([{"messages": said}], config, return_exceptions=True)
    return mv


def test_the_list_is_filtered_and_a_row_keeps_its_message_beside_its_exception(serve, desk):
    client = serve(desk).client
    client.post("/api/label", json={"id": "fine", "verdict": "failed", "note": "Wrong day"})
    for filters, expected in [
        ({"q": "zfa04y"}, ["fine"]),
        ({"status": "failed"}, ["broken"]),
        ({"error": "*", "since": "day"}, ["mended", "broken"]),
        ({"error": "KeyError"}, []),
        ({"tool": "refund"}, []),
        ({"label": "failed", "status": ""}, ["fine"]),
        ({"metadata": "tenant=m"}, ["mended"]),
    ]:
        assert re.findall(r'class="name"[^>]*>(\w+)', client.get("/", params=filters).text) == expected
        assert [run["thread_id"] for run in client.get("/api/runs", params=filters).json()["runs"]] == expected
    listed = text_of(client.get("/"))
    assert re.search(r"A crash for K1\s+TimeoutError", listed) and "Note: Wrong day" in listed
    assert listed.count("Raised, and went on: TimeoutError") == 1
    for bad, said in [("status=faild", "no status"), ("metadata=x", "key=value"), ("since=3", "week"), ("z=1", "z")]:
        assert said in text_of(client.get(f"/?{bad}"), 400)


def test_a_note_and_a_sentence_stay_text_and_keep_their_secrets(serve, shop):
    console = serve(with_assistant(shop, lambda request: "VERDICT: FAIL"))
    typed = f"{MARKUP} with {KEY}"
    console.client.post("/api/label", json={"id": "ticket-3", "verdict": "failed", "note": typed})
    asked = {"filters": {"label": "failed"}, "budget": 5, "sentence": typed}
    groups = finished(console, console.client.post("/api/triage", json=asked)).destination
    for path in ("/", "/run?id=ticket-3", "/start?id=ticket-3&task=repair", groups, f"/triage?q={MARKUP[:40]}"):
        page = console.client.get(path).text
        assert "&lt;script&gt;" in page and "<script>window" not in page and KEY not in page
    assert KEY not in console.client.get("/api/runs").text
    shown = console.workspace.label("ticket-3").note
    console.client.post("/api/label", json={"id": "ticket-3", "verdict": "passed", "note": shown})
    assert shop.runs(label="passed")[0].label.note == typed


def test_a_triage_s_group_leads_into_its_repair(serve, shop):
    console = serve(with_assistant(shop))
    assert "Triage 3 runs" in text_of(console.client.get("/triage"))
    started = console.client.post("/api/triage", json={"filters": {}, "budget": 6, "sentence": SENTENCE})
    groups = console.client.get(finished(console, started).destination)
    assert "1 of 3 runs failed" in text_of(groups) and "refunds the list price" in text_of(groups)
    assert "Triage" in text_of(console.client.get(started.json()["url"]))
    form = console.client.get(link(groups, "Repair this group"))
    assert f">{SENTENCE}</textarea>" in form.text
    guards = re.search(r'name="guard" value="([^"]+)"', form.text)[1]
    (triage,) = console.workspace.triages
    result = text_of(start(console, task="repair", triage=triage, sentence=SENTENCE, guard=guards))
    assert "ticket-2 with the fix" in result and "Take the fix with you" in result


def test_only_the_guilty_edit_is_said_to_help_and_verdicts_outlast_the_console(serve, shop):
    console = serve(shop, verifier=demo.verifier)
    for removed, verdict in [
        ("Issue one refund, then confirm it in one sentence.", "inconclusive"),
        (GUILTY, "better"),
    ]:
        compared = fork(console, PROMPT, removed, "").destination
        assert "does not show whether the edit helped" in text_of(console.client.get(compared))
        assert "Rollouts on each side" in console.client.get(link(console.client.get(compared), "Did the edit")).text
        asked = {"task": "experiment", "branch": shop.branches("ticket-3")[-1].id, "repetitions": 20}
        price = console.client.post("/api/preflight", json={"id": "ticket-3", "budget": 2000, **asked})
        start(console, **asked)
        found = listing.results(shop, "ticket-3", "experiment")[-1].data
        assert found["verdict"] == verdict
        assert "about 160 live calls" in price.text  # 20 rollouts on each side, of four calls.
        assert found["cost"]["model_calls"] + 4 * found["reused"] == 160
    with (reader := Reader.open(shop.saver.store.location)).saver:
        again = serve(reader).client.get(compared)
        assert re.search(r"20 of 20\s*passed with it,\s*\d+ of 20\s*without", text_of(again))
        assert 'class="pill good">passes' in again.text


def test_what_is_missing_is_said_in_the_console_s_terms(serve, shop):
    bare = Multiverse(shop.engine.graph)
    assert "--assistant or --verifier" in re.sub(r"\s+", " ", text_of(serve(bare).client.get("/analysis?id=ticket-3")))
    asked = {"id": "ticket-3", "task": "attribute", "budget": 100}
    said = text_of(serve(bare).client.post("/api/preflight", json={**asked, "sentence": SENTENCE}))
    assert (
        "multiverse serve --assistant" in said and "multiverse serve --sandbox" in said and "ReplayPolicy" not in said
    )
    client = serve(with_assistant(shop)).client
    for fields, problem in [
        ({}, "Say what should have happened"),
        ({"step": 5}, "Only a repair takes one step"),
        ({"task": "experiment", "sentence": SENTENCE}, "Choose a branch"),
        ({"task": "repair", "sentence": SENTENCE, "triage": "gone"}, "no longer known"),
    ]:
        assert problem in client.post("/api/analyse", json={**asked, **fields}).json()["error"]


def test_the_open_step_is_repaired_by_a_sentence(serve, shop):
    def decide(request):
        return (
            f"VERDICT: {'PASS' if 'refund is $210' in request.text else 'FAIL'}" if "VERDICT" in request.system else ""
        )

    console = serve(with_assistant(shop, decide))
    assert "Repair this step" not in console.client.get("/run?id=ticket-3&step=2").text
    form = console.client.get(link(console.client.get("/run?id=ticket-3&step=5"), "Repair this step"))
    assert "Repair step 5" in text_of(form)
    start(console, task="repair", step=5, sentence="It should refund $210.")
    found = listing.results(shop, "ticket-3", "repair")[-1].data
    assert (found["verdict"], found["step"]) == ("fixed", 5)


def test_a_console_without_the_graph_gives_the_files_of_a_stored_fix(serve, shop, tmp_path):
    fix = shop.repair("ticket-3", demo.verifier, concurrency=1)
    unfixed = shop.repair("ticket-3", lambda outputs: False, budget=3)
    with (reader := Reader.open(shop.saver.store.location)).saver:
        client = serve(reader, import_paths={"graph": "shop:graph"}).client
        assert 'value="shop:graph"' in client.get(f"/result?id={fix.id}").text
        assert client.get(f"/fix?id={fix.id}").content == shop.save_fix(fix, tmp_path / "fix.yaml").read_bytes()
        names = {"graph": "shop:graph", "verifier": "shop:passed"}
        archive = zipfile.ZipFile(io.BytesIO(client.get("/fix/test", params={"id": fix.id, **names}).content))
        source, record = archive.namelist()
        assert archive.read(source) == shop.export_test(fix, tmp_path / source, **names).read_bytes()
        with (other := Reader.open(tmp_path / "other.db", create=True)).saver:
            assert other.load(archive.extract(record, tmp_path / "unpacked")).thread_id == "ticket-3"
        assert "Take the fix" not in client.get(f"/result?id={unfixed.id}").text
        assert "no fix to ship" in client.get(f"/fix?id={unfixed.id}").text
        assert "no repair" in client.get(f"/fix?id={shop.drift('ticket-3', demo.verifier, budget=1).id}").text
        assert client.get("/fix/test", params={"id": fix.id, "graph": "os:x; import y"}).status_code == 400


def test_a_fix_that_holds_a_secret_is_not_given_out(serve, shop):
    candidate = {"kind": "prompt_patch", "target": {"text": GUILTY}, "value": f"Sign with {KEY} always. "}
    fix = shop.repair("ticket-3", demo.verifier, candidates=[candidate], concurrency=1)
    stored = shop.saver.store.document("repair", fix.id) | {"interventions": [candidate]}
    shop.saver.store.put_document("repair", fix.id, "ticket-3", stored)  # Shrinking would have taken the key away.
    answer = serve(shop).client.get(f"/fix?id={fix.id}")
    assert answer.status_code == 400 and "export-fix" in answer.text and KEY not in answer.text


def test_a_changed_graph_s_backtest_is_shown_and_its_runs_can_be_rebased(serve, shop):
    tools = [demo.get_order, demo.get_policy, demo.issue_refund]
    agent = create_agent(demo.ScriptedModel(), tools, system_prompt="Be brief.", checkpointer=shop.saver)
    today = Multiverse(agent, policy=demo.policy)
    client = serve(today).client
    assert "No backtests yet" in client.get("/backtests").text
    found = today.backtest(None)
    assert f"/result?id={found.id}" in client.get("/backtests").text
    assert "Be brief." in client.get(f"/result?id={found.id}").text
    rebased = client.post("/api/rebase", json={"id": "ticket-3"}).json()["url"]
    assert "Be brief." in client.get(f"{rebased}&step=1").text
    assert "needs no rebase" in serve(shop).client.post("/api/rebase", json={"id": "ticket-3"}).text


@pytest.mark.parametrize(
    ("candidate", "made"),
    [
        ({"kind": "prompt_clause_mask", "target": {"text": GUILTY.strip()}}, "middleware"),
        ({"kind": "tool_result_substitution", "target": {"tool": "get_order"}, "value": "chair, paid $210"}, "fixed"),
    ],
)
def test_the_snippet_runs_beside_the_downloaded_file(serve, shop, tmp_path, monkeypatch, candidate, made):
    fix = shop.repair("ticket-3", demo.verifier, candidates=[candidate], concurrency=1)
    stored = shop.saver.store.document("repair", fix.id) | {"verdict": "improved", "interventions": [candidate]}
    shop.saver.store.put_document("repair", fix.id, "ticket-3", stored)  # The search prefers a fix of the agent.
    client, names = serve(shop).client, {"mv": shop}
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fix.yaml").write_bytes(client.get(f"/fix?id={fix.id}").content)
    exec(html.unescape(re.search(r'id="snippet">(.*?)</pre>', client.get(f"/result?id={fix.id}").text, re.S)[1]), names)
    assert demo.verifier(names["fixed"].values) if made == "fixed" else len(names["middleware"]) == 1
