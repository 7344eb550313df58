"""A node's own requests, sockets and subprocesses, from any thread, are served or blocked and never repeated."""

import asyncio
import http.client
import multiprocessing
import multiprocessing.pool
import os
import select
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AsyncExitStack, closing, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import httpx
import httpx2
import langsmith
import pytest
import requests
import trustme
import urllib3
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tools import tool
from langchain_core.tracers import LangChainTracer
from langgraph.func import entrypoint, task
from langgraph.graph import StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from langgraph_multiverse import (
    BlockedCallError,
    DivergenceError,
    InputPatch,
    Multiverse,
    ReplayError,
    ReplayPolicy,
    ToolResultSubstitution,
)
from tests.support.providers import LoopbackServer
from tests.support.shapes import Log, Turn, World, assert_reproduces, chain, tag
from tests.support.waiting import PATIENCE

GET = b"GET / HTTP/1.1\r\nHost: loopback\r\n\r\n"
OTHER_TOPIC = InputPatch(turn=0, pointer="/topic", value="other")
START = {"log": [], "topic": "first"}
# By default, httpx gives a request five seconds, and drops a connection that has been idle for as long.
UNHURRIED = {"timeout": PATIENCE, "verify": False}
ONE_CONNECTION = {"max_connections": 1, "keepalive_expiry": None}


@pytest.fixture
def outside(tmp_path):
    """A server, a datagram socket and a file. `count()` is how often any of them has been reached."""
    file = tmp_path / "touched"
    file.write_text("")
    with LoopbackServer() as server, socket.socket(type=socket.SOCK_DGRAM) as inbox:
        inbox.bind(("127.0.0.1", 0))
        inbox.setblocking(False)
        datagrams = []

        def count():
            with suppress(BlockingIOError):
                datagrams.append(inbox.recv(99))
            return server.live_calls + len(datagrams) + len(file.read_text())

        address = ("127.0.0.1", server.port)
        yield SimpleNamespace(
            url=server.url,
            address=address,
            inbox=inbox,
            file=file,
            command=f"printf x >> '{file}'",
            count=count,
        )


def exchange(sock, write=lambda sock: sock.sendall(GET)):
    write(sock)
    with closing(http.client.HTTPResponse(sock)) as response:
        response.begin()
        response.read()


def new_socket(outside):
    with socket.socket() as sock:
        sock.connect(outside.address)
        exchange(sock)


def datagram(outside):
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.sendto(b"x", outside.inbox.getsockname())
    select.select([outside.inbox], [], [], PATIENCE)


def child_process(outside):
    child = multiprocessing.get_context("fork").Process(target=os.system, args=(outside.command,))
    child.start()
    child.join()


def process_pool(outside):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(os.system, outside.command).result()


async def async_httpx(outside, library=httpx):
    async with library.AsyncClient(**UNHURRIED) as client:
        await client.get(outside.url)


async def async_aiohttp(outside):
    async with aiohttp.ClientSession() as session, session.get(outside.url) as response:
        await response.read()


async def async_stream(outside):
    reader, writer = await asyncio.open_connection(*outside.address)
    writer.write(GET)
    await reader.readuntil(b"}")
    writer.close()


async def async_shell(outside):
    await (await asyncio.create_subprocess_shell(outside.command)).wait()


def in_a_pool(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def in_a_thread(work, **options):
    results = []
    thread = threading.Thread(target=lambda: results.append(work()), **options)
    thread.start()
    thread.join()
    return results[0] if results else None


def in_a_multiprocessing_thread_pool(work):
    with multiprocessing.pool.ThreadPool(1) as pool:
        return pool.map(lambda _: work(), [0])[0]


def in_an_executor(work):
    async def main():
        return await asyncio.get_running_loop().run_in_executor(None, work)

    return asyncio.run(main())


THREADS = {
    "thread": in_a_thread,
    "daemon thread": lambda work: in_a_thread(work, daemon=True),
    "pool": in_a_pool,
    "multiprocessing thread pool": in_a_multiprocessing_thread_pool,
    "run_in_executor": in_an_executor,
}
ACTIONS = {
    "httpx": lambda outside: httpx.get(outside.url, **UNHURRIED),
    "httpx2": lambda outside: httpx2.get(outside.url, **UNHURRIED),
    "requests": lambda outside: requests.get(outside.url),
    "urllib3": lambda outside: urllib3.request("GET", outside.url),
    "urllib": lambda outside: urllib.request.urlopen(outside.url).read(),
    "socket": new_socket,
    "datagram": datagram,
    "subprocess": lambda outside: subprocess.run(["sh", "-c", outside.command]),
    "os.system": lambda outside: os.system(outside.command),
    "os.popen": lambda outside: os.popen(outside.command).close(),
    "multiprocessing": child_process,
    "process pool": process_pool,
    "async httpx": lambda outside: asyncio.run(async_httpx(outside)),
    "async httpx2": lambda outside: asyncio.run(async_httpx(outside, httpx2)),
    "aiohttp": lambda outside: asyncio.run(async_aiohttp(outside)),
    "asyncio streams": lambda outside: asyncio.run(async_stream(outside)),
    "asyncio subprocess": lambda outside: asyncio.run(async_shell(outside)),
    "traceable": lambda outside: langsmith.traceable(requests.get)(outside.url),
    **{name: lambda outside, way=way: way(lambda: requests.get(outside.url)) for name, way in THREADS.items()},
}


def record(action, mode="invoke"):
    def notify(state):
        action()
        return {"log": [tag()]}

    async def anotify(state):
        await action()
        return {"log": [tag()]}

    world = World()
    model = world.model()
    node = notify if mode == "invoke" else anotify
    graph = world.chain(("notify", node), ("after", lambda state: {"log": [model.invoke(state["log"]).text]}))
    return world.record(graph, START, mode=mode)


@pytest.mark.parametrize("name", ACTIONS)
def test_a_nodes_own_side_effect_is_served_or_blocked_unless_allowed(name, outside):
    mv, run = record(lambda: ACTIONS[name](outside))
    assert outside.count() == 1

    replay = mv.replay(run)
    assert_reproduces(replay, run)
    assert replay.trust.served_nodes == ("notify",)
    with pytest.raises(BlockedCallError, match=r'live_nodes=\["notify"\]'):
        mv.replay(mv.fork(run, OTHER_TOPIC))
    assert outside.count() == 1

    live = mv.replay(mv.fork(run, OTHER_TOPIC), policy=ReplayPolicy(live_nodes=["notify"]))
    assert live.status == "completed" and outside.count() == 2


@pytest.fixture(params=["plain", "TLS"])
def peer(request):
    """A server, and the `tls` context with which a client trusts it, if it speaks TLS."""
    serving = trusting = None
    if request.param == "TLS":
        authority, serving = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        authority.issue_cert("127.0.0.1").configure_cert(serving)
        authority.configure_trust(trusting := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    with LoopbackServer(serving) as server:
        server.tls, server.address = trusting, ("127.0.0.1", server.port)
        yield server


def through_httpx(library, peer):
    client = library.Client(limits=library.Limits(**ONE_CONNECTION), timeout=PATIENCE, verify=peer.tls or False)
    return client, lambda: client.get(peer.url)


def through_requests(peer):
    session = requests.Session()
    session.get_adapter(peer.url).init_poolmanager(1, 1, ssl_context=peer.tls)
    return session, lambda: session.get(peer.url)


def through_http_client(peer):
    if peer.tls:
        connection = http.client.HTTPSConnection(*peer.address, context=peer.tls)
    else:
        connection = http.client.HTTPConnection(*peer.address)
    return connection, lambda: connection.request("GET", "/") or connection.getresponse().read()


def through_a_socket(write, peer):
    sock = socket.create_connection(peer.address)
    sock = peer.tls.wrap_socket(sock, server_hostname="127.0.0.1") if peer.tls else sock
    return sock, lambda: exchange(sock, write)


def write_a_file(sock):
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(GET)
        file.seek(0)
        sock.sendfile(file)


def write_a_stream(sock):
    with sock.makefile("wb", buffering=0) as stream:
        stream.write(GET)


CLIENTS = {
    "httpx": partial(through_httpx, httpx),
    "httpx2": partial(through_httpx, httpx2),
    "requests": through_requests,
    "http.client": through_http_client,
    "sendall": partial(through_a_socket, lambda sock: sock.sendall(GET)),
    "send": partial(through_a_socket, lambda sock: sock.send(GET)),
    "write": partial(through_a_socket, lambda sock: getattr(sock, "write", sock.send)(GET)),
    "makefile": partial(through_a_socket, write_a_stream),
    "sendfile": partial(through_a_socket, write_a_file),
}


@pytest.mark.parametrize("client", CLIENTS)
def test_a_kept_alive_connection_is_stopped_and_stays_usable(client, peer):
    opened, send = CLIENTS[client](peer)
    with closing(opened):
        mv, run = record(send)
        assert_reproduces(mv.replay(run), run)
        with pytest.raises(BlockedCallError, match=r"127\.0\.0\.1"):
            mv.replay(mv.fork(run, OTHER_TOPIC))
        assert peer.live_calls == 1
        send()
    assert (peer.live_calls, peer.connections) == (2, 1)


@pytest.mark.parametrize("client", ["httpx", "requests", "http.client", "send"])
def test_a_new_connection_is_stopped_before_its_handshake(client, peer):
    def connect_and_send():
        opened, send = CLIENTS[client](peer)
        with closing(opened):
            send()

    mv, run = record(connect_and_send)
    assert mv.replay(run).trust.served_nodes == ("notify",)
    assert (peer.live_calls, peer.connections) == (1, 1)


@pytest.mark.parametrize("client", ["httpx", "aiohttp", "streams", "transport", "transport, in lines"])
async def test_a_kept_alive_async_connection_is_stopped_and_stays_usable(client, peer):
    async def notify(state):
        if client == "httpx":
            return {"log": [(await session.get(peer.url)).text]}
        if client == "aiohttp":
            return {"log": [await (await session.get(peer.url)).text()]}
        sender = writer if client == "streams" else writer.transport
        sender.writelines([GET]) if "lines" in client else sender.write(GET)
        return {"log": [await reader.readuntil(b"}")]}

    async with AsyncExitStack() as stack:
        if client == "httpx":
            options = {"limits": httpx.Limits(**ONE_CONNECTION), "timeout": PATIENCE, "verify": peer.tls or False}
            session = await stack.enter_async_context(httpx.AsyncClient(**options))
        elif client == "aiohttp":
            connector = aiohttp.TCPConnector(keepalive_timeout=PATIENCE, ssl=peer.tls or False)
            session = await stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        else:
            reader, writer = await asyncio.open_connection(*peer.address, ssl=peer.tls)
            stack.callback(writer.transport.abort)
        mv = Multiverse(World().chain(notify))
        await mv.graph.ainvoke(START, {"configurable": {"thread_id": "t"}})
        assert_reproduces(await mv.areplay(mv.run("t")), mv.run("t"))
        assert peer.live_calls == 1
        await notify({})
    assert (peer.live_calls, peer.connections) == (2, 1)


@pytest.mark.parametrize("action", [async_httpx, async_stream, async_shell])
def test_the_guard_holds_on_uvloop(action, outside):
    uvloop = pytest.importorskip("uvloop")
    mv, run = record(lambda: action(outside), "ainvoke")
    assert_reproduces(uvloop.run(mv.areplay(run)), run)
    assert outside.count() == 1


@pytest.mark.parametrize("way", ["gather", "task group", "to_thread"])
async def test_a_side_effect_in_a_nodes_own_task_is_stopped(way, outside):
    async def action():
        if way == "gather":
            await asyncio.gather(async_httpx(outside), return_exceptions=True)
        elif way == "to_thread":
            await asyncio.to_thread(requests.get, outside.url)
        else:
            async with asyncio.TaskGroup() as group:
                group.create_task(async_httpx(outside))

    mv, run = record(action, "ainvoke")
    assert_reproduces(await mv.areplay(run), run)
    with pytest.raises(BlockedCallError):
        await mv.areplay(mv.fork(run, OTHER_TOPIC))
    assert outside.count() == 1


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_node_that_catches_everything_cannot_hide_the_stop(caught, outside):
    def stubborn():
        for _ in range(3):
            with suppress(caught):
                return requests.get(outside.url)
        return None

    mv, run = record(stubborn)
    assert_reproduces(mv.replay(run), run)
    with pytest.raises(BlockedCallError):
        mv.replay(mv.fork(run, OTHER_TOPIC))
    assert outside.count() == 1


def test_a_thread_that_outlives_the_replay_still_sends_nothing(outside):
    go, threads = threading.Event(), []

    def notify(state):
        threads.append(threading.Thread(target=lambda: go.wait() and requests.get(outside.url)))
        threads[-1].start()

    world = World()
    mv, run = world.record(world.chain(notify))
    mv.replay(run)
    go.set()
    for thread in threads:
        thread.join()
    assert (len(threads), outside.count()) == (2, 1)


def test_a_node_is_blocked_when_a_call_before_its_side_effect_changed(outside):
    world = World()
    fare = world.tool()
    graph = world.chain(("notify", lambda s: {"log": [requests.post(outside.url, json=fare.invoke("Oslo")).text]}))
    mv, run = world.record(graph)
    assert_reproduces(mv.replay(run), run)
    with pytest.raises(BlockedCallError) as blocked:
        mv.replay(mv.fork(run, ToolResultSubstitution(tool="get_fare", value="1 EUR")))
    assert blocked.value.run.trust.blocked == "notify" and outside.count() == 1


def test_a_served_node_keeps_its_later_calls_store_writes_and_route(outside):
    world = World()
    model = world.model()

    def notify(state, *, store):
        store.put(("notes",), "sent", {"text": requests.get(outside.url).text})
        return Command(update={"log": [model.invoke("sent").text]}, goto="read")

    builder = StateGraph(Log).add_node(notify).add_edge("__start__", "notify")
    builder.add_node("read", lambda state, store: {"log": [store.get(("notes",), "sent").value]})
    mv, run = world.record(builder.compile(world.saver, store=InMemoryStore()))
    assert_reproduces(mv.replay(run), run)
    assert (outside.count(), world.live) == (1, ["model"])


def test_a_patch_behind_a_nodes_side_effect_is_never_silently_skipped(outside):
    world = World()
    fare = world.tool()
    mv, run = world.record(
        world.chain(("notify", lambda s: {"log": [requests.get(outside.url).text, fare.invoke("a")]}))
    )
    with pytest.raises(BlockedCallError):
        mv.replay(mv.fork(run, ToolResultSubstitution(tool="get_fare", value="1 EUR")))
    assert outside.count() == 1


def test_a_routers_side_effect_is_blocked_unless_its_node_may_run_live(outside):
    world = World()
    builder = StateGraph(Log).add_node("a", lambda state: {"log": ["a"]}).add_node("b", lambda state: {"log": ["b"]})
    builder.add_edge("__start__", "a").add_conditional_edges("a", lambda state: requests.get(outside.url) and "b")
    mv, run = world.record(builder.compile(world.saver))
    with pytest.raises(BlockedCallError, match="router"):
        mv.replay(run)
    assert outside.count() == 1
    assert mv.replay(run, policy=ReplayPolicy(live_nodes=["a"])).values == run.values


def test_a_side_effect_in_a_subgraph_or_task_is_served_there(outside):
    world = World()

    @task
    def fetch():
        return requests.get(outside.url).text

    inner = chain(("notify", lambda state: {"log": [requests.get(outside.url).text]}))
    mv, run = world.record(world.chain(("inner", inner), ("outer", lambda state: {"log": [fetch().result()]})))
    replay = mv.replay(run)
    assert_reproduces(replay, run)
    assert set(replay.trust.served_nodes) == {"inner/notify", "outer/fetch"} and outside.count() == 2


def test_an_entrypoint_with_a_side_effect_is_served_what_it_returned_and_saved(outside):
    world = World()

    @entrypoint(checkpointer=world.saver)
    def notify(topic, *, previous=None):
        return entrypoint.final(value=[previous, requests.get(outside.url).text], save=topic)

    mv, run = world.record(notify, "first", "second")
    assert_reproduces(mv.replay(run), run)
    assert outside.count() == 2


def test_a_node_that_failed_after_its_side_effect_fails_again(outside):
    def notify(state):
        raise ValueError(requests.get(outside.url).text)

    world = World()
    mv, run = world.record(world.chain(notify), Turn(START, raises=ValueError))
    assert_reproduces(mv.replay(run), run)
    assert outside.count() == 1


def test_a_node_that_asks_a_question_after_its_side_effect_is_served(outside):
    world = World()
    graph = world.chain(("notify", lambda state: {"log": [requests.get(outside.url).text, interrupt("ok?")]}))
    mv, run = world.record(graph, START, Command(resume="yes"))
    assert_reproduces(mv.replay(run), run)
    assert outside.count() == 2


def test_the_error_names_the_host_but_no_credentials(outside):
    url = outside.url.replace("//", "//user:hunter2@") + "/hooks/hunter2?key=hunter2"
    mv, run = record(lambda: requests.post(url))
    with pytest.raises(BlockedCallError, match=r"POST request to 127\.0\.0\.1") as blocked:
        mv.replay(mv.fork(run, OTHER_TOPIC))
    assert "hunter2" not in str(blocked.value)


@pytest.mark.parametrize("way", THREADS)
def test_a_model_call_from_the_nodes_own_thread_is_never_passed_off_as_faithful(way):
    world = World()
    model = world.model(script=lambda request: "always the same")
    mv, run = world.record(world.chain(("ask", lambda s: {"log": [THREADS[way](lambda: model.invoke("q").text)]})))
    with pytest.raises(DivergenceError, match="thread"):
        mv.replay(run)
    assert model.live_calls == 1
    trust = mv.replay(run, policy=ReplayPolicy(models="reuse")).trust
    assert trust.escaped and not trust.faithful


@pytest.mark.parametrize("way", THREADS)
def test_a_tool_called_from_the_nodes_own_thread_does_not_run_again(way):
    world = World()
    fare = world.tool()
    mv, run = world.record(world.chain(("ask", lambda state: {"log": [THREADS[way](lambda: fare.invoke("a"))]})))
    with pytest.raises(ReplayError):
        mv.replay(run)
    assert world.live == ["get_fare(a)"]


def test_a_shared_pool_is_free_again_after_the_replay(outside):
    with ThreadPoolExecutor(1) as used, ThreadPoolExecutor(1) as fresh:
        pools = iter([used, fresh])
        mv, run = record(lambda: next(pools).submit(requests.get, outside.url).result())
        mv.replay(run)
        assert fresh.submit(requests.get, outside.url).result().ok
    assert outside.count() == 2


def test_a_live_tool_may_use_the_network_from_its_own_threads(outside):
    @tool
    def fetch(city: str) -> str:
        """Fetch a page."""
        return in_a_pool(lambda: requests.get(outside.url).text)

    world = World()
    mv, run = world.record(world.chain(("ask", lambda state: {"log": [fetch.invoke(state["topic"])]})), START)
    assert mv.replay(mv.fork(run, OTHER_TOPIC), policy=ReplayPolicy(live_tools=["fetch"])).status == "completed"
    assert outside.count() == 2


def test_a_first_import_and_a_new_event_loop_pass(tmp_path, monkeypatch, outside):
    (tmp_path / "probing_module.py").write_text(f"import os\nos.system({outside.command!r})\n")
    monkeypatch.syspath_prepend(tmp_path)

    def work(state):
        __import__("probing_module")
        del sys.modules["probing_module"]
        return {"log": [in_an_executor(lambda: "done")]}

    world = World()
    mv, run = world.record(world.chain(work))
    assert mv.replay(run).trust.served_nodes == () and outside.count() == 2


@pytest.mark.parametrize("way", ["replay", "areplay", "stream"])
async def test_a_callback_handlers_requests_are_dropped_and_the_replay_goes_on(way, outside):
    class Billing(BaseCallbackHandler):
        def on_llm_end(self, *args, **kwargs):
            requests.post(outside.url)

        on_chain_start = on_chain_end = on_llm_end

    world = World()
    model = world.model()
    graph = world.chain(("ask", lambda state: {"log": [model.invoke(state["topic"]).text]}))
    mv, run = world.record(graph.with_config(callbacks=[Billing()]), START)
    sent, branch = outside.count(), mv.fork(run, OTHER_TOPIC)
    if way == "stream":
        assert [requests.get(outside.url).ok for _ in mv.stream_replay(branch, stream_mode="updates")] == [True]
    else:
        assert (mv.replay(branch) if way == "replay" else await mv.areplay(branch)).status == "completed"
    assert outside.count() == sent + (way == "stream")


def test_the_tracer_passes(outside):
    client = langsmith.Client(api_url=outside.url, api_key="loopback", auto_batch_tracing=False)
    world = World()
    model = world.model().with_config(callbacks=[LangChainTracer(client=client)])
    mv, run = world.record(world.chain(("ask", lambda state: {"log": [model.invoke("q").text]})))
    before = outside.count()
    assert mv.replay(run).trust.served_nodes == ()
    assert outside.count() > before


SCRIPT = """
import sys, threading
from tests.support.shapes import World

def notify(state):
    if state["topic"] == "send":
        import aiohttp, asyncio
        async def send():
            async with aiohttp.ClientSession() as session, session.get(sys.argv[1]) as response:
                return await response.text()
        return {"log": [asyncio.run(send())]}

start, world = threading.Thread.start, World()
mv, run = world.record(world.chain(notify), {"topic": "quiet"})
assert threading.Thread.start is start, "recording alone patches nothing"
mv.replay(run)
assert "aiohttp" not in sys.modules
mv, run = world.record(world.chain(notify), {"topic": "send"}, thread="second")
assert mv.replay(run).trust.served_nodes == ("notify",)
"""


def test_a_library_imported_later_is_guarded_even_in_a_script_that_is_being_imported(tmp_path, outside):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(tmp_path), str(Path(__file__).parents[3])]),
    }
    subprocess.run([sys.executable, "-c", "import script", outside.url], env=environment, check=True)
    assert outside.count() == 1
