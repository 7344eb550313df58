"""Importing a thread from its checkpoints alone."""

import asyncio
from contextlib import ExitStack

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph

from langgraph_multiverse import DivergenceError, Multiverse, MultiverseSaver, NotFoundError, UsageError
from langgraph_multiverse.migrate import migrate
from tests.support.postgres import new_database
from tests.support.shapes import HELLO, World, assert_reproduces, chain, play, record_shape
from tests.support.transcripts import Player, conversations

WHOLE_IN_MESSAGES = [
    "agent",
    "parallel_and_identical_tool_calls",
    "reused_tool_call_ids",
    "structured_output",
    "static_interrupts_and_an_edit",
    "transcript_channel",
    "images_and_other_blocks",
]


@pytest.fixture(params=["sqlite", "postgres"])
def stock(request, tmp_path):
    with ExitStack() as stack:
        kind, location = (
            (SqliteSaver, str(tmp_path / "old.db")) if request.param == "sqlite" else (PostgresSaver, new_database())
        )
        saver = stack.enter_context(kind.from_conn_string(location))
        saver.setup()
        yield saver, location


@pytest.mark.parametrize("way", ["saver", "location", "migrated"])
def test_a_real_conversation_in_a_stock_saver_gives_the_run_that_a_recording_gives(stock, way, tmp_path):
    conversation, (saver, location) = min(conversations(), key=lambda each: len(each["messages"])), stock
    Player(conversation, saver).play()
    if way == "migrated":
        migrate(location, tmp_path / "runs.db")
    with MultiverseSaver(tmp_path / "runs.db") as ours:
        player = Player(conversation, ours)
        mv, given = Multiverse(player.graph), {"saver": saver, "location": location}.get(way)
        run = mv.import_run(player.thread_id, given)
        assert (run.thread_id == player.thread_id) == (way != "migrated")
        assert_reproduces(mv.replay(run.thread_id), run)
        assert (run.differences, player.model_calls, player.tool_calls) == ((), 0, 0)
        assert asyncio.run(mv.aimport_run(player.thread_id, given)) == run
        player.play("native", graph=mv.graph)
        assert mv.run("native").root_hash == run.root_hash


@pytest.mark.parametrize("name", WHOLE_IN_MESSAGES)
def test_a_shape_whose_calls_all_left_messages_imports_as_recorded(name):
    world, mv, native = record_shape(name)
    world.live.clear()
    run = mv.import_run("t", world.saver)
    assert (run.root_hash, run.differences, world.live) == (native.root_hash, (), [])


def test_parallel_nodes_of_a_subgraph_each_get_their_own_answer():
    world = World()
    model, builder = world.model(), StateGraph(MessagesState)
    for name in "abc":
        builder.add_node(name, lambda state, name=name: {"messages": [model.invoke(name)]}).add_edge(START, name)
    mv, native = world.record(world.chain(("inner", builder.compile()), state=MessagesState), HELLO)
    assert mv.import_run("t", world.saver).root_hash == native.root_hash


def test_a_thread_that_failed_imports_as_a_failure():
    world, mv, native = record_shape("ended_by_a_tool_error")
    run = mv.import_run("t", world.saver)
    assert (run.status, run.error, [each.kind for each in run.differences]) == ("failed", native.error, ["lacking"])
    assert_reproduces(mv.replay(run), run)


def test_a_call_that_left_no_message_is_named():
    world, mv, _ = record_shape("summarising_middleware")
    with pytest.raises(DivergenceError, match=r"SummarizationMiddleware.before_model' made a model call"):
        mv.import_run("t", world.saver)


def test_a_thread_with_only_its_last_checkpoints_is_imported_from_its_messages():
    world, old = World(), InMemorySaver()
    model = world.model()
    node = ("chat", lambda state: {"messages": [model.invoke(state["messages"])]})
    play(chain(node, state=MessagesState, checkpointer=old), [HELLO, HELLO], "durability exit")
    run = Multiverse(world.chain(node, state=MessagesState)).import_run("t", old)
    assert (len(run.calls), "only its final messages" in run.differences[0].summary) == (2, True)


def test_what_is_no_foreign_thread_is_refused():
    _, mv, _ = record_shape("agent")
    with pytest.raises(NotFoundError, match="no thread 'absent'"):
        mv.import_run("absent", InMemorySaver())
    with pytest.raises(NotFoundError, match="is no file, and no thread"):
        mv.import_run("absent")
    with pytest.raises(UsageError, match="is a run already"):
        mv.import_run("t")
