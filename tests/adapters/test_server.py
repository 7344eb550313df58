"""The example app under the real `langgraph dev`, on loopback and with no key."""

import json
import os
import runpy
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.base import GetOp, ListNamespacesOp, SearchOp
from langgraph_multiverse.adapters.server import local, recorded
from langgraph_sdk import get_sync_client
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from langgraph_multiverse import (
    BlockedCallError,
    HumanDecisionSubstitution,
    MemoryMask,
    Multiverse,
    MultiverseSaver,
    NotFoundError,
    ToolResultSubstitution,
    UsageError,
    demo,
)
from tests.support import server_graphs
from tests.support.waiting import PATIENCE

EXAMPLE = Path(__file__).parents[2] / "examples" / "server"
TICKET = {"messages": [{"role": "user", "content": "Order A-1042 arrived broken."}]}

pytestmark = pytest.mark.xdist_group("server")


@pytest.fixture(scope="module")
def port():
    """Bound but not listening: the server may bind it too, and the system gives it to nobody else meanwhile."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        number = held.getsockname()[1]
        if sys.platform != "linux":
            held.close()
        yield number


@pytest.fixture(scope="module")
def server(tmp_path_factory, port):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(EXAMPLE / "app.py", folder)
    shutil.copy(server_graphs.__file__, folder)
    project = json.loads((EXAMPLE / "langgraph.json").read_text())
    project["graphs"]["notes"] = "./server_graphs.py:notes"
    (folder / "langgraph.json").write_text(json.dumps(project))
    quiet = {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true", "LANGSMITH_TRACING": "false"}
    command = [Path(sys.executable).with_name("langgraph"), "dev", "--no-browser", "--no-reload"]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            cwd=folder,
            env={**os.environ, **quiet, "HOME": str(folder), "MULTIVERSE_DB": str(folder / "served.db")},
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        url = f"http://127.0.0.1:{port}"
        for attempt in Retrying(
            retry=retry_if_exception_type(httpx.HTTPError), stop=stop_after_delay(PATIENCE), wait=wait_fixed(0.2)
        ):
            with attempt:
                assert process.poll() is None, (folder / "server.log").read_text()
                httpx.get(f"{url}/ok").raise_for_status()
        with (
            MultiverseSaver(folder / "served.db", create=False) as saver,
            # The server and the client both drop a connection after five idle seconds, and either may be first.
            get_sync_client(url=url, api_key=None, headers={"connection": "close"}) as client,
        ):
            graph = runpy.run_path(str(folder / "app.py"))["graph"]
            yield SimpleNamespace(url=url, client=client, saver=saver, graph=graph, folder=folder)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def ticket(server):
    server.client.store.put_item(["shops", "outlet"], "rule", {"text": "Be brief."})
    thread_id = server.client.threads.create()["thread_id"]
    server.client.runs.wait(thread_id, "refunds", input=TICKET, context={"shop": "outlet"})
    more = {"messages": [{"role": "user", "content": "Thanks."}]}
    options = {"context": {"shop": "outlet"}, "stream_mode": ["messages-tuple", "events"]}
    assert "error" not in {
        part.event for part in server.client.runs.stream(thread_id, "refunds", input=more, **options)
    }
    return thread_id


def test_a_thread_that_the_server_made_replays_with_nothing_live(server, ticket):
    mv = Multiverse(local(server.graph, server.saver))
    run, paid = mv.run(ticket), list(demo.refunds)
    assert (run.status, run.gaps, run.steps[-1].turn) == ("completed", (), 1)
    assert [call.kind for call in run.calls[:3]] == ["store", "model", "tool"]
    assert run.calls[1].request["messages"][0]["content"].endswith("Be brief.")
    same = mv.replay(run)
    assert (same.root_hash, same.cost.model_calls, demo.refunds) == (run.root_hash, 0, paid)


def test_it_forks_and_the_servers_own_thread_stays_as_it_was(server, ticket):
    mv = Multiverse(local(server.graph, server.saver), policy=demo.policy)
    before = server.client.threads.get_state(ticket)
    other = mv.replay(mv.fork(ticket, ToolResultSubstitution(tool="get_order", value="paid $77")))
    assert "Refunded $77" in other.values["messages"][-1].text
    forgetful = mv.replay(mv.fork(ticket, MemoryMask(key="rule")))
    assert "Be brief." not in forgetful.calls[1].request["messages"][0]["content"]
    assert server.client.threads.get_state(ticket) == before


def test_a_read_that_is_not_on_record_goes_to_the_server_or_is_blocked(server, ticket):
    server.client.store.put_item(["shops", "harbour"], "rule", {"text": "Apologise."})
    elsewhere = {"context": {"shop": "harbour"}, "policy": demo.policy}
    blind = Multiverse(local(server.graph, server.saver), **elsewhere)
    with pytest.raises(BlockedCallError, match="not on record"):
        blind.replay(blind.fork(ticket))
    graph = local(server.graph, server.saver, store=server.url)
    mv = Multiverse(graph, **elsewhere)
    assert mv.replay(mv.fork(ticket)).calls[1].request["messages"][0]["content"].endswith("Apologise.")
    absent, found, spaces = graph.store.batch(
        [GetOp(("shops",), "none"), SearchOp(("shops", "harbour")), ListNamespacesOp()]
    )
    assert (absent, [item.value for item in found]) == (None, [{"text": "Apologise."}])
    assert ("shops", "harbour") in spaces


def test_a_factorys_graph_with_a_question_and_a_transcript_is_recorded(server):
    client = server.client
    thread_id = client.threads.create()["thread_id"]
    for said in ("tea", "milk"):
        client.runs.wait(thread_id, "notes", input={"messages": [{"role": "user", "content": said}]})
        state = client.runs.wait(thread_id, "notes", command={"resume": "yes"})
    assert state["messages"][-1]["content"] == "yes after 3"
    assert len(client.threads.get_state(thread_id)["values"]["messages"]) == 4
    mv = Multiverse(local(server_graphs.notes({}), server.saver))
    assert mv.replay(thread_id).trust.faithful
    other = mv.replay(mv.fork(thread_id, HumanDecisionSubstitution(node="approve", value="no")))
    assert other.values["messages"][-1].text == "no after 3"
    assert client.store.get_item(["notes"], "last")["value"] == {"answer": "yes"}


def test_concurrent_stateless_and_deleted_threads(server):
    client, mv = server.client, Multiverse(local(server.graph, server.saver))
    threads = [client.threads.create()["thread_id"] for _ in range(3)]
    for thread_id, run in [(each, client.runs.create(each, "refunds", input=TICKET)) for each in threads]:
        client.runs.join(thread_id, run["run_id"])
    assert [(len(mv.run(each).calls), mv.replay(each).trust.faithful) for each in threads] == [(11, True)] * 3
    assert "Refunded $120" in client.runs.wait(None, "refunds", input=TICKET)["messages"][-1]["content"]
    client.threads.delete(threads[0])
    with pytest.raises(NotFoundError):
        mv.run(threads[0])
    log = (server.folder / "server.log").read_text()
    assert "Could not record" not in log and "Blocking call" not in log


def test_the_command_line_replays_from_langgraph_json(server, ticket):
    command = [
        sys.executable,
        "-m",
        "langgraph_multiverse",
        "replay",
        ticket,
        "--db",
        "served.db",
        "--graph",
        "refunds",
    ]
    done = subprocess.run([*command, "--json"], cwd=server.folder, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["trust"]["faithful"]


def test_outside_a_server_the_graph_runs_as_it_is_and_opens_no_database(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    builder = StateGraph(MessagesState).add_node("echo", lambda state: {"messages": "again"}).add_edge(START, "echo")
    state = recorded(builder).invoke({"messages": "hello"}, {"configurable": {"thread_id": "t"}})
    assert (len(state["messages"]), list(tmp_path.iterdir())) == (2, [])
    with pytest.raises(UsageError, match="without"):
        recorded(builder.compile(checkpointer=InMemorySaver()))
    with pytest.raises(UsageError, match="factory"):
        recorded(server_graphs.notes)
