"""Secrets stay in the database, whichever way a run leaves it."""

import base64
import json
import re
import shutil
from contextlib import closing
from pathlib import Path
from typing import Any

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import AgentState, create_agent
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from langgraph_multiverse.adapters.langsmith import add_example, publish_comparison
from langgraph_multiverse.adapters.regression import Regression, check
from langsmith.anonymizer import create_anonymizer
from pydantic import SecretStr
from typing_extensions import TypedDict

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader, ToolResultSubstitution, UsageError, console
from langgraph_multiverse.cli.main import main
from langgraph_multiverse.values import hashing
from langgraph_multiverse.values.withholding import Withholder
from tests.released.shop import shop
from tests.support.console import running
from tests.support.langsmith_server import LangSmith
from tests.support.models import ScriptedModel, call
from tests.support.shapes import SHAPES, World, record_shape

KEY, TOKEN, PASSWORD, SETTING, VAULT = SECRETS = (
    "k3yAAAA1111",
    "t0kBBBB2222",
    "pwCCCC3333",
    "s3tDDDD4444",
    "v4ultEEEE",
)
PERSONAL = ("ada@lovelace.org", "+44 20 7946 0958", "4242 4242 4242 4242", "CUST-77123")


class State(AgentState):
    vault: SecretStr


def script(request):
    if not request.results:
        return call("lookup", city="Paris", api_key=KEY, who=request.last.text)
    return call("charge") if len(request.results) == 1 else f"Done: {request.results[0]}"


def agent(prompt="Be brief."):
    @tool
    def lookup(city: str, api_key: str, who: str):
        """Look a city up."""
        return f"{city} is open to {api_key} for {who}"

    @tool
    def charge():
        """Charge the card."""
        raise ConnectionError(
            f"401 for 'https://pay.test/v1?access_token={TOKEN}' and postgresql://app:{PASSWORD}@db/x"
        )

    return create_agent(ScriptedModel(script), [lookup, charge], system_prompt=prompt, state_schema=State)


def recorded(location, text="Hello", thread_id="t"):
    mv = Multiverse(agent().copy({"checkpointer": MultiverseSaver(location)}))
    config = {"thread_id": thread_id, "openai_key": SETTING, "database_url": f"postgresql://app:{PASSWORD}@db/x"}
    with pytest.raises(ConnectionError):
        mv.graph.invoke({"messages": [HumanMessage(text)], "vault": SecretStr(VAULT)}, {"configurable": config})
    fixed = mv.replay(mv.fork(thread_id, ToolResultSubstitution(tool="charge", value="paid"), name="paid"))
    assert fixed.status == "completed", fixed.error
    return mv, mv.run(thread_id), fixed


@pytest.fixture(scope="module")
def leaky(tmp_path_factory):
    mv, run, fixed = recorded(tmp_path_factory.mktemp("leaky") / "runs.db")
    with mv.saver:
        yield mv, run, fixed


@pytest.fixture(autouse=True)
def no_aliases_yet(monkeypatch):
    monkeypatch.setattr(hashing, "_aliases", {})


def leaked(text, secrets=SECRETS):
    return [secret for secret in secrets if secret in text or secret[2:] in text]


def unpacked(path):
    content = base64.b64decode("".join(json.loads(path.read_text())["content"]))
    return path.read_text() + zstandard.decompress(content).decode("latin-1")


def test_an_export_holds_no_secret_and_replays_to_the_same_root_hash(leaky, tmp_path):
    mv, run, fixed = leaky
    path = mv.export(run, tmp_path / "run.json")
    assert leaked(unpacked(path)) == [] and "Paris is open to withheld-" in unpacked(path)
    assert check(agent, path).root_hash == run.root_hash
    assert check(agent, path, branch="paid").root_hash == fixed.root_hash
    with pytest.raises(Regression, match="Be long"):
        check(agent("Be long."), path)
    assert mv.run("t").calls[1].request["api_key"] == KEY
    assert mv.replay(mv.load(path)).root_hash == run.root_hash
    assert mv.export(run, tmp_path / "again.json").read_bytes().count(b'"version": 2') == 1
    hashing._aliases.clear()
    check(agent, tmp_path / "again.json")


def test_a_file_from_the_command_line_replays_after_a_reopening_and_a_second_export(leaky, tmp_path):
    source = Reader.open(leaky[0].saver.store.location)
    target = Reader.open(tmp_path / "other.db", create=True)
    with source.saver, target.saver:
        target.export(target.load(source.export("t", tmp_path / "run.json")), tmp_path / "again.json")
    hashing._aliases.clear()
    check(agent, tmp_path / "again.json", branch="paid")
    hashing._aliases.clear()
    with MultiverseSaver(tmp_path / "other.db") as saver:
        assert Multiverse(agent().copy({"checkpointer": saver})).replay("t").trust.faithful


class Notes(TypedDict, total=False):
    password: str
    note: Any
    answer: str


def notes():
    @tool
    def login(api_key: str):
        """Log in."""
        return "in"

    builder = StateGraph(Notes)
    builder.add_node("own_key", lambda state: {"note": login.invoke({"api_key": KEY})})
    builder.add_node(
        "setting", lambda state, config: {"note": login.invoke({"api_key": config["configurable"]["x_key"]})}
    )
    builder.add_node("ask", lambda state: {"answer": interrupt({"password": state["password"]})})
    builder.add_edge(START, "own_key").add_edge("own_key", "setting")
    return builder.add_conditional_edges("setting", lambda state: [Send("ask", state)])


@pytest.mark.parametrize("password", ["tulip", "long " * 300 + "1"], ids=["short", "long"])
def test_secrets_from_code_settings_sends_questions_and_edits_all_replay(password, tmp_path):
    mv = Multiverse(notes().compile(checkpointer=MultiverseSaver(":memory:")))
    config = {"configurable": {"thread_id": "t", "x_key": SETTING}}
    mv.graph.invoke({"password": password}, config)
    mv.graph.invoke(Command(resume=f"Bearer {TOKEN}"), config)
    mv.graph.update_state(config, {"note": {"client_secret": VAULT}})
    path = mv.export("t", tmp_path / "run.json")
    assert leaked(unpacked(path), [*SECRETS, password]) == []
    assert check(notes, path).root_hash == mv.run("t").root_hash


def test_a_withheld_setting_can_be_given_again(tmp_path):
    seen = []
    builder = StateGraph(Notes).add_node("a", lambda _, config: seen.append(config["configurable"]["openai_key"]))
    graph = builder.add_edge(START, "a").compile(checkpointer=MultiverseSaver(":memory:"))
    (mv := Multiverse(graph)).graph.invoke({}, {"configurable": {"thread_id": "t", "openai_key": SETTING}})
    path = mv.export("t", tmp_path / "run.json")
    check(graph, path)
    check(graph.with_config(configurable={"openai_key": "mine"}), path)
    assert [key.partition("-")[0] for key in seen] == [SETTING, "withheld", "mine"]


def test_a_released_run_keeps_its_root_hash_in_a_redacted_export(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "released" / "0.1.0" / "runs.sqlite", tmp_path / "runs.db")
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        run = (mv := shop(saver)).run("order-1")
        path = mv.export(run, tmp_path / "run.json", redact=re.escape(run.values["messages"][0].text))
    assert '"version": 2' in path.read_text()
    assert check(shop(MultiverseSaver(":memory:")), path).root_hash == run.root_hash


@pytest.mark.parametrize("name", SHAPES)
def test_a_graph_of_any_shape_replays_once_redacted(name, tmp_path):
    _, mv, run = record_shape(name)
    path = mv.export(run, tmp_path / "run.json", redact=r"Oslo|Paris|Rome|\d+ USD")
    assert "Oslo" not in unpacked(path)
    other = Multiverse(SHAPES[name](World())[0], context=mv.engine.context)
    assert other.replay(other.load(path, trusted=True)).root_hash == run.root_hash


def test_a_pickled_secret_is_withheld_too(tmp_path):
    saver = MultiverseSaver(":memory:", serde=JsonPlusSerializer(pickle_fallback=True))
    mv = Multiverse(StateGraph(Notes).add_node("a", lambda _: None).add_edge(START, "a").compile(checkpointer=saver))
    mv.graph.invoke({"note": {"api_key": KEY, "odd": 1j}}, {"configurable": {"thread_id": "t"}})
    path = mv.export("t", tmp_path / "run.json")
    assert leaked(unpacked(path)) == []
    assert check(mv, path, trusted=True).values["note"]["odd"] == 1j


def test_no_page_holds_a_secret(leaky):
    mv, run, fixed = leaky
    for page in (console.report(mv, run), run.to_html(), run._repr_html_(), mv.diff(run, fixed).to_html()):
        assert leaked(page) == [] and "withheld-" in page


@pytest.mark.parametrize("form", ["", "--json"])
@pytest.mark.parametrize(
    "command", ["show t", "show t --step 2", "show t --step 3 --full", "diff paid", "targets t", "runs"]
)
def test_no_command_prints_a_secret(leaky, command, form, capsys):
    with pytest.raises(SystemExit) as ended:
        main([*command.split(), *form.split(), "--db", leaky[0].saver.store.location])
    printed = capsys.readouterr().out
    assert (ended.value.code, leaked(printed)) == (0, []) and printed


def test_the_console_shows_no_secret_and_an_edit_keeps_the_real_one():
    mv, run, _ = recorded(":memory:")
    place = {"id": "t", "step": 2, "part": "request"}
    with running(mv) as served:
        views = ["/", "/api/runs", "/compare?a=t", "/branches?id=t", *(f"/run?id=t&step={n}" for n in range(5))]
        assert leaked("".join(served.client.get(view).raise_for_status().text for view in views)) == []
        text = served.client.post("/api/editor", json={"place": place}).json()["text"]
        assert leaked(text) == []
        served.client.post("/api/fork", json={"place": place, "text": text.replace("Paris", "Rome")})
    assert mv.branches(run)[-1].interventions[0].value == {"city": "Rome", "api_key": KEY, "who": "Hello"}


def test_langsmith_is_sent_no_secret(leaky):
    mv, run, fixed = leaky
    with closing(LangSmith()) as smith:
        publish_comparison(mv, run, client=smith.client(), reference_outputs={"key": KEY})
        add_example(mv, fixed, "fixed", smith.client())
        sent = json.dumps([smith.runs, smith.examples], default=str)
        assert leaked(sent) == [] and "access_token=withheld-" in sent


@pytest.mark.parametrize("option", ["hide_inputs", "hide_outputs", "anonymizer"])
def test_the_clients_masking_covers_errors_and_a_given_reference(leaky, option):
    mv, run, fixed = leaky
    anonymizer = create_anonymizer([{"pattern": r"pay\.test", "replace": "<host>"}])
    with closing(LangSmith()) as smith:
        client = smith.client(**{option: anonymizer if option == "anonymizer" else True})
        publish_comparison(mv, run, client=client)
        errors = [span["error"] for span in smith.runs.values() if span.get("error")]
        assert errors and all(error.startswith("ConnectionError") and "pay.test" not in error for error in errors)
        example = smith.examples[str(add_example(mv, fixed, "fixed", client, reference_outputs={"at": "pay.test"}))]
        assert ("pay.test" in json.dumps(example)) == (option == "hide_inputs")


@pytest.mark.parametrize(
    "rule", [r"CUST-\d+", lambda text: ["CUST-77123"], lambda text: text.replace("CUST-77123", "someone")]
)
def test_a_redacted_export_and_report_hold_no_personal_data_and_the_file_replays(rule, tmp_path):
    mv, run, fixed = recorded(":memory:", "I am {}, on {}, with {}, as {}.".format(*PERSONAL), PERSONAL[0])
    assert leaked(unpacked(mv.export(run, tmp_path / "plain.json")), PERSONAL) == list(PERSONAL)
    path = mv.export(run, tmp_path / "run.json", redact=rule)
    assert leaked(unpacked(path) + console.report(mv, run, redact=[rule]), PERSONAL + SECRETS) == []
    assert check(agent, path).root_hash == run.root_hash
    assert check(agent, path, branch="paid").root_hash == fixed.root_hash


@pytest.mark.parametrize("command", ["export", "report"])
def test_the_command_line_redacts(command, leaky, tmp_path):
    path = tmp_path / ("run.json" if command == "export" else "run.html")
    with pytest.raises(SystemExit, match="0"):
        main([command, "t", "--db", leaky[0].saver.store.location, "-o", str(path), "--redact-pattern", "Par.s"])
    assert "Paris" not in (unpacked(path) if command == "export" else path.read_text())


@pytest.mark.parametrize("rule", ["(", 5, "complet.*|live|input|model|content"])
def test_a_rule_that_cannot_work_is_refused(leaky, rule, tmp_path):
    with pytest.raises(UsageError, match="redact"):
        leaky[0].export("t", tmp_path / "run.json", redact=rule)


@pytest.mark.parametrize(
    "data",
    [
        {"authorization": "approved", "token": "USDC", "max_tokens": "4096", "next_page_token": "a1b2c3d4e5"},
        {"sort_key": "created_2024", "key": "user-12345", "auth": "not_authenticated"},
        {"properties": {"api_key": {"type": "string", "description": "The API key"}}},
        "Reset your password: go to http://host:8080/a?page=2, then ask me@example.org. The key: patience.",
    ],
)
def test_what_only_sounds_like_a_secret_is_left(data):
    assert Withholder()(data) == data


@pytest.mark.parametrize(
    "form",
    [
        *("https://x.test/a?b=1&api_key={}&c=2", "redis://:{}@host", "Authorization: Bearer {}", "host=db password={}"),
        *('{{"client_secret": "{}"}}', "{{'X-Api-Key': '{}'}}", "export GITHUB_TOKEN={}", "/blob?sv=1&sig={}"),
    ],
)
@given(secret=st.from_regex(r"[A-Za-z]{6,30}[0-9]{2}", fullmatch=True))
def test_a_secret_in_a_text_is_withheld_wherever_it_is_repeated_and_can_be_restored(form, secret):
    withholder, texts = Withholder(), [f"I saw {secret}.", form.format(secret)]
    withheld = withholder(texts)
    assert withheld == ["I saw withheld-1.", form.format("withheld-1")] == Withholder()(withheld)
    assert [withholder.restored(text, as_json=False) for text in withheld] == texts
