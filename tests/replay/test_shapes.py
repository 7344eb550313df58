"""Graphs of every shape, recorded in every mode, replay with equal hashes and nothing live."""

import asyncio
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import requests
from langchain.agents.middleware import wrap_model_call, wrap_tool_call
from langchain_core.callbacks import CallbackManager
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import NodeTimeoutError
from langgraph.func import entrypoint, task
from langgraph.graph import MessagesState, StateGraph
from langgraph.store.memory import InMemoryStore
from langgraph.types import RetryPolicy

from langgraph_multiverse import (
    DivergenceError,
    InputPatch,
    Multiverse,
    MultiverseCallbackHandler,
    MultiverseSaver,
    NotRecordedError,
    ToolResultSubstitution,
    UsageError,
    effect,
    uuid4,
)
from langgraph_multiverse.values.hashing import canonical
from tests.support.models import call
from tests.support.providers import Provider
from tests.support.shapes import (
    FARE,
    HELLO,
    RECORDINGS,
    SHAPES,
    STREAM_MODES,
    Log,
    Turn,
    World,
    assert_reproduces,
    chain,
    play,
    record_shape,
)


@pytest.mark.parametrize("mode", ["invoke", "astream messages"])
@pytest.mark.parametrize("name", SHAPES)
async def test_every_shape_replays_with_equal_hashes_and_nothing_live(name, mode):
    world, mv, run = record_shape(name, mode)
    assert world.live and not run.gaps
    world.live.clear()
    assert_reproduces(await mv.areplay(run) if mode == "invoke" else mv.replay(run), run)
    assert world.live == []
    assert mv.run("t") == run


@pytest.mark.parametrize("mode", RECORDINGS)
@pytest.mark.parametrize("name", ["sub_agent_in_a_tool", "direct_calls_in_nodes_and_routers"])
async def test_a_run_recorded_in_any_mode_replays_in_the_others(name, mode):
    world, mv, run = record_shape(name, mode)
    world.live.clear()
    assert_reproduces(mv.replay(run), run)
    final = [chunk async for chunk in mv.astream_replay(run, stream_mode=["messages", "values"])][-1]
    assert canonical(final) == canonical(("values", run.values))
    assert world.live == []


@pytest.mark.parametrize("stream_mode", STREAM_MODES)
def test_a_replay_streams_in_every_mode(stream_mode):
    world, mv, run = record_shape("loop_by_command" if stream_mode == "custom" else "agent")
    world.live.clear()
    assert list(mv.stream_replay(run, stream_mode=stream_mode))
    assert world.live == []


def test_a_streamed_replay_gives_the_recorded_text_and_updates():
    _, mv, run = record_shape("agent")
    chunks = [message for message, _ in mv.stream_replay(run, stream_mode="messages")]
    assert "".join(chunk.text for chunk in chunks) == "".join(m.text for m in run.values["messages"][1:])
    nodes = [node for update in mv.stream_replay(run, stream_mode="updates") for node in update]
    assert nodes == ["model", "tools", "model", "tools", "model"]


def test_code_that_consumes_a_streamed_replay_is_outside_it():
    world, mv, run = record_shape("agent")
    fare = world.tool()
    world.live.clear()
    results = [fare.invoke("Oslo") for _ in mv.stream_replay(run, stream_mode="updates")]
    assert len(set(results)) == len(world.live) == 5


# The handler alone sees neither the store nor the node cache.
@pytest.mark.parametrize("name", [name for name in SHAPES if "store" not in name and name != "cached_node"])
def test_a_run_recorded_by_the_handler_alone_replays_from_a_file_and_so_does_its_replay(name, tmp_path):
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        graph, *turns = SHAPES[name](World(saver))
        play(graph.with_config(callbacks=[MultiverseCallbackHandler(saver)]), turns)
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        world = World(saver)
        mv = Multiverse(SHAPES[name](world)[0])
        assert_reproduces(replay := mv.replay(mv.run("t")), mv.run("t"))
        assert_reproduces(mv.replay(mv.run(replay.thread_id)), mv.run("t"))
        assert world.live == []


async def test_async_nodes_tools_and_effects_replay():
    world = World()
    model, retriever = world.model(), world.retriever()

    @tool
    async def lookup(city: str) -> str:
        """Look a city up."""
        return world.touch("lookup")

    @effect
    async def charge(amount):
        return world.touch("charge")

    async def work(state, *, store):
        await store.aput(("a",), "b", {"c": await charge(1)})
        answers = await asyncio.gather(model.ainvoke("same"), model.ainvoke("same"), model.ainvoke("other"))
        streamed = [chunk.text async for chunk in model.astream("stream")]
        found = (
            await retriever.ainvoke("q"),
            await lookup.ainvoke("Oslo"),
            (await store.aget(("a",), "b")).value,
        )
        return {"log": [sorted(answer.text for answer in answers), "".join(streamed), *found]}

    mv, run = world.record(world.chain(work, store=InMemoryStore()), mode="ainvoke")
    world.live.clear()
    assert_reproduces(await mv.areplay(run), run)
    assert_reproduces(mv.replay(run), run)
    assert world.live == []


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
async def test_middleware_with_one_form_replays_in_the_other(mode):
    def sync_only(request, handler):
        return handler(request)

    async def async_only(request, handler):
        return await handler(request)

    world, function = World(), sync_only if mode == "invoke" else async_only
    stack = [wrap_model_call(function, name="models"), wrap_tool_call(function, name="tools")]
    mv, run = world.record(world.agent(world.model(FARE), [world.tool()], middleware=stack), HELLO, mode=mode)
    assert_reproduces(await mv.areplay(run), run)
    assert_reproduces(mv.replay(mv.replay(run)), run)


async def test_identical_concurrent_requests_each_get_their_own_answer_back():
    world = World()
    model = world.model()

    async def vote(state):
        return {"log": [answer.text for answer in await asyncio.gather(*(model.ainvoke("same") for _ in range(8)))]}

    def poll(state):
        return {"log": [answer.text for answer in model.batch(["same"] * 8)]}

    mv, run = world.record(world.chain(vote, poll), mode="ainvoke")
    for _ in range(5):
        assert (await mv.areplay(run)).values == run.values


def test_the_runtime_context_must_be_given_again():
    world = World()
    model = world.model()
    graph = world.chain(("ask", lambda state, runtime: {"log": [model.invoke(runtime.context["user"]).text]}))
    mv, run = world.record(graph, Turn({"log": []}, options={"context": {"user": "a"}}))
    with pytest.raises(UsageError, match="context="):
        mv.replay(run)
    assert_reproduces(Multiverse(graph, context={"user": "a"}).replay(run), run)
    with pytest.raises(DivergenceError):
        Multiverse(graph, context={"user": "b"}).replay(run)


def test_a_node_sees_the_turns_metadata_and_thread_id_again():
    def look(state, config):
        return {"log": [config["metadata"]["user"], config["configurable"]["thread_id"]]}

    mv = Multiverse(World().chain(look))
    mv.graph.invoke({"log": []}, {"configurable": {"thread_id": "t"}, "metadata": {"user": "ada"}})
    assert mv.replay(mv.run("t")).values == {"log": ["ada", "t"]}


def test_a_run_whose_stream_was_closed_early_replays_as_far_as_it_got():
    world = World()
    mv = Multiverse(world.agent(world.model(FARE), [world.tool()]))
    with closing(mv.graph.stream(HELLO, {"configurable": {"thread_id": "t"}})) as updates:
        next(updates)
    assert mv.run("t").status == "stopped"
    assert_reproduces(mv.replay(mv.run("t")), mv.run("t"))
    assert world.live == ["model"]


async def test_a_run_that_was_cancelled_replays_as_far_as_it_got():
    world, asked = World(), asyncio.Event()
    model = world.model()

    async def stall(state):
        await model.ainvoke("q")
        asked.set()
        await asyncio.Event().wait()

    mv = Multiverse(world.chain(stall))
    running = asyncio.create_task(mv.graph.ainvoke({"log": []}, {"configurable": {"thread_id": "t"}}))
    await asked.wait()
    running.cancel()
    await asyncio.wait([running])
    assert_reproduces(await mv.areplay(mv.run("t")), mv.run("t"))
    assert world.live == ["model"]


@pytest.mark.parametrize("timeout", ["retried", "fatal", "wait_for"])
def test_a_call_that_timed_out_times_out_again_without_running(timeout):
    world = World()

    @tool
    async def slow() -> str:
        """Hangs the first time."""
        text = world.touch("slow")
        await asyncio.sleep(60 if len(world.live) == 1 else 0)
        return text

    async def ask(state):
        try:
            return {"log": [await asyncio.wait_for(slow.ainvoke({}), 1 if timeout == "wait_for" else None)]}
        except TimeoutError:
            return {"log": ["too late"]}

    retry = RetryPolicy(initial_interval=0, jitter=False, retry_on=NodeTimeoutError) if timeout == "retried" else None
    builder = StateGraph(Log).add_node(ask, timeout=None if timeout == "wait_for" else 1, retry_policy=retry)
    turn = Turn({"log": []}, raises=NodeTimeoutError if timeout == "fatal" else ())
    mv, run = world.record(builder.set_entry_point("ask").compile(world.saver), turn, mode="ainvoke")
    made = len(world.live)
    assert_reproduces(mv.replay(run), run)
    assert_reproduces(mv.replay(mv.fork(run)), run)
    assert len(world.live) == made


def test_a_served_error_keeps_its_arguments_attributes_and_response():
    class Declined(Exception):
        def __init__(self, reason, balance):
            super().__init__(reason)
            self.balance, self.api_key = balance, "hunter2"

    @effect
    def fail(how):
        if how == "http":
            requests.get(provider.url).raise_for_status()
        raise KeyError("Oslo") if how == "key" else Declined("too little", {"EUR": 5})

    def catch(how):
        with pytest.raises((OSError, KeyError, Declined)) as caught:
            fail(how)
        return caught.value

    def work(state):
        response, seen[:] = catch("http").response, [vars(catch("declined"))]
        return {"log": [response.status_code, response.json(), catch("key").args[0]]}

    world, seen = World(), []
    with Provider() as provider:
        provider.failures.append(404)
        mv, run = world.record(world.chain(work))
        assert_reproduces(mv.replay(run), run)
    assert (seen, provider.live_calls) == ([{"balance": {"EUR": 5}}], 1)


def test_runs_and_replays_in_threads_never_mix():
    world = World()
    mv = Multiverse(world.agent(world.model(FARE), [world.tool()]))

    def record_and_replay(number):
        play(mv.graph, [HELLO], thread=f"t{number}")
        run = mv.run(f"t{number}")
        for _ in range(2):
            assert_reproduces(mv.replay(run), run)
        return run.root_hash

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(record_and_replay, range(12)))) == 12
    assert len(world.live) == 12 * 3


async def test_runs_and_branches_on_one_event_loop_never_mix():
    world = World()
    mv, run = world.record(world.agent(world.model(FARE), [world.tool()]), HELLO)
    branches = [mv.fork(run, ToolResultSubstitution(tool="get_fare", value=str(n))) for n in range(6)]
    live = [mv.graph.ainvoke(HELLO, {"configurable": {"thread_id": f"live{n}"}}) for n in range(6)]
    results = await asyncio.gather(*map(mv.areplay, branches), *live)
    assert [each.values["messages"][2].text for each in results[:6]] == list("012345")
    assert all(each["messages"][2].text.startswith("get_fare") for each in results[6:])
    assert world.live.count("get_fare(Oslo)") == 1 + 6


class Handle:
    """No serializer can store this."""

    def __init__(self, text):
        self.text = text


def test_a_result_that_cannot_be_stored_leaves_the_run_unchanged_and_marked_incomplete(caplog):
    world = World()

    @effect
    def connect():
        return Handle(world.touch("connect"))

    with caplog.at_level(logging.WARNING):
        _, run = world.record(world.chain(("work", lambda state: {"log": [connect().text]})))
    assert run.status == "completed" and run.values["log"][0].startswith("connect")
    assert run.incomplete and caplog.records


def test_a_tool_with_arguments_that_cannot_be_stored_still_runs():
    world = World()

    @tool
    def use(handle: object) -> str:
        """Use a handle."""
        return world.touch(handle.text)

    _, run = world.record(world.chain(("work", lambda state: {"log": [use.invoke({"handle": Handle("use")})]})))
    assert run.status == "completed" and world.live == ["use"]


@pytest.mark.parametrize("failing", ["freeze", "append", "flush"])
def test_a_journal_that_fails_once_does_not_break_the_run(failing, monkeypatch, caplog):
    world = World()
    model = world.model()

    def fail(*args, **kwargs):
        raise OSError("No space left on device")

    def ask(state):
        with monkeypatch.context() as patch:
            patch.setattr(type(world.saver.store), failing, fail)
            return {"log": [model.invoke("q").text, str(uuid4())]}

    mv, run = world.record(world.chain(ask), Turn({"log": []}, options={"durability": "exit"}))
    assert run.status == "completed" and len(run.values["log"]) == 2
    assert run.incomplete and "No space left" in caplog.text
    with pytest.raises(NotRecordedError, match="incomplete"):
        mv.replay(run)


def test_a_replay_leaves_a_sub_agents_own_thread_and_store_as_they_are():
    world, saver, store = World(), InMemorySaver(), InMemoryStore()
    model = world.model()

    def answer(state, *, store):
        store.put(("seen",), state["messages"][-1].text, {})
        return {"messages": [model.invoke(state["messages"])]}

    inner = chain(answer, state=MessagesState, checkpointer=saver, store=store)
    own = {"configurable": {"thread_id": "specialist"}}
    inner.invoke({"messages": "earlier"}, own)
    graph = world.chain(("consult", lambda s: {"log": [len(inner.invoke({"messages": s["topic"]}, own)["messages"])]}))
    mv, run = world.record(graph, {"topic": "a"}, {"topic": "b"})
    before = inner.get_state(own)
    assert_reproduces(mv.replay(run), run)
    assert mv.replay(mv.fork(run, InputPatch(turn=1, pointer="/topic", value="c"))).values["log"] == [4, 6]
    assert inner.get_state(own) == before
    assert {item.key for item in store.search(("seen",))} == {"earlier", "a", "b"}


def test_recording_adds_nothing_to_the_users_state_or_requests():
    def observe(wrap):
        world = World()
        model = world.model(script=lambda request: "done" if request.results else call("ping"))
        graph = world.chain(("ask", lambda state: {"messages": [model.invoke(state["messages"])]}), state=MessagesState)
        values = wrap(graph).invoke(HELLO, {"configurable": {"thread_id": "t"}})
        dumped = [message.model_dump(exclude={"id", "tool_calls"}) for message in values["messages"]]
        return list(values), dumped, model.requests[0].params

    assert observe(lambda graph: Multiverse(graph).graph) == observe(lambda graph: graph)


def test_tasks_that_start_at_the_same_moment_are_told_apart(monkeypatch):
    world, both, add_metadata = World(), threading.Barrier(2), CallbackManager.add_metadata
    model = world.model()

    def add_together(manager, metadata, inherit=True):
        add_metadata(manager, metadata, inherit)
        if metadata.get("langgraph_node") in ("left", "right") and sys._getframe(2).f_code.co_name == "_start":
            both.wait(60)

    @task
    def left(word):
        return model.invoke(word).text

    @task
    def right(word):
        return model.invoke(word).text

    @entrypoint(checkpointer=world.saver)
    def plan(word):
        return [future.result() for future in [left(word), right(word.upper())]]

    monkeypatch.setattr(CallbackManager, "add_metadata", add_together)
    mv, run = world.record(plan, "a")
    asked = [(step.node, call.request["messages"][0]["content"]) for step in run.steps for call in step.calls]
    assert asked == [("left", "a"), ("right", "A")]
    assert_reproduces(mv.replay(run), run)


def test_a_retriever_that_is_given_none_as_its_run_id_is_served():
    world = World()
    retriever = world.retriever()
    graph = world.chain(("find", lambda state: {"log": [retriever.invoke("fares", run_id=None)[0].page_content]}))
    mv, run = world.record(graph, Turn({"log": []}))
    assert_reproduces(mv.replay(run), run)
