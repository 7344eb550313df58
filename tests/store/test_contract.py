"""The saver as a drop-in: LangGraph's contract, on real graphs."""

import asyncio
import gc
import sqlite3
import subprocess
import sys
import threading
import time
import uuid
from dataclasses import dataclass
from typing import TypedDict

import pytest
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

from langgraph_multiverse.compat.checkpoints import (
    TranscriptConflictError,
    TranscriptEntry,
    TranscriptRef,
    TranscriptWrite,
)
from langgraph_multiverse.errors import LimitError, NotFoundError, StorageError, UsageError
from langgraph_multiverse.saver import MultiverseSaver
from tests.support.savers import CHANNELS, chat, encrypted, put, say, texts, thread
from tests.support.transcripts import Player, conversations
from tests.support.waiting import PATIENCE


@pytest.mark.parametrize("serde", [None, encrypted()], ids=["clear", "encrypted"])
async def test_all_81_conformance_cases_pass(location, serde):
    @checkpointer_test(name="multiverse")
    async def opened():
        async with MultiverseSaver(location, serde=serde) as saver:
            yield saver
            assert saver.store.verify().problems == []

    results = (await validate(opened)).results.values()
    assert [failure for result in results for failure in result.failures] == []
    assert sum(result.tests_passed for result in results) == 81


def history(graph):
    return [
        ([message.text for message in state.values.get("messages", [])], state.next, state.metadata["step"])
        for state in graph.get_state_history(thread())
    ]


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_conversation_with_time_travel_has_the_history_it_has_in_memory(location, channel, durability):
    def talk(saver):
        graph = chat(saver, channel)
        for turn in range(8):
            graph.invoke({"messages": [("user", f"turn {turn}")]}, thread(), durability=durability)
        earlier = [state for state in graph.get_state_history(thread()) if not state.next][3]
        graph.invoke({"messages": [("user", "another way")]}, earlier.config, durability=durability)
        graph.update_state(thread(), {"messages": [("user", "an edit")]})
        return graph

    with MultiverseSaver(location) as writer, MultiverseSaver(location) as reader:
        talk(writer)
        assert history(chat(reader, channel)) == history(talk(InMemorySaver()))


async def test_one_saver_serves_sync_and_async_turns_of_one_thread(saver):
    graph = chat(saver, "delta")
    await asyncio.to_thread(say, graph, "one")
    await graph.ainvoke({"messages": [("user", "two")]}, thread())
    assert texts(graph) == ["one", "re: one", "two", "re: two"]
    assert len([state async for state in graph.aget_state_history(thread())]) == 6


def test_two_savers_take_turns_on_one_thread(location):
    with MultiverseSaver(location) as first, MultiverseSaver(location) as second:
        graphs = [chat(first), chat(second)]
        for turn in range(40):
            say(graphs[turn % 2], str(turn))
        assert texts(graphs[0]) == [text for turn in range(40) for text in (str(turn), f"re: {turn}")]
        assert first.store.verify().ok


def test_real_conversations_come_back_whole_in_a_new_saver(location):
    with MultiverseSaver(location) as writer, MultiverseSaver(location) as reader:
        for conversation in conversations()[:3]:
            final = (player := Player(conversation, writer)).play()
            assert reader.get_tuple(player.config()).checkpoint["channel_values"]["messages"] == final["messages"]
            assert [m.content for m in final["messages"]] == [m["content"] or "" for m in player.messages]


def test_an_interrupt_inside_a_subgraph_resumes_in_a_new_saver(location):
    class State(TypedDict):
        answer: str

    def build(saver):
        inner = StateGraph(State).add_node("ask", lambda _: {"answer": interrupt("sure?")})
        outer = StateGraph(State).add_node("inner", inner.add_edge(START, "ask").compile())
        return outer.add_edge(START, "inner").compile(checkpointer=saver)

    with MultiverseSaver(location) as saver:
        assert build(saver).invoke({"answer": ""}, thread())["__interrupt__"][0].value == "sure?"
    with MultiverseSaver(location) as saver:
        assert build(saver).invoke(Command(resume="yes"), thread()) == {"answer": "yes"}


@dataclass
class Ticket:
    number: int


def test_an_allow_list_clone_shares_the_data_but_not_the_rules(location):
    with MultiverseSaver(location, serde=JsonPlusSerializer(allowed_msgpack_modules=None)) as strict:
        clone = strict.with_allowlist([(__name__, "Ticket")])
        put(clone, thread(), {"tickets": [Ticket(1)] * 40})
        for saver, expected in [(clone, Ticket(1)), (strict, {"number": 1}), (clone, Ticket(1))]:
            assert saver.get(thread())["channel_values"]["tickets"] == [expected] * 40
        assert clone.store.shared is strict.store.shared


def test_a_filter_matches_any_text_and_any_order_of_keys(saver):
    put(saver, thread(), {}, tags=["naïve", "日本"], user={"a": 1, "b": 2})
    put(saver, thread(), {}, tags=["other"])
    for wanted in ({"tags": ["naïve", "日本"]}, {"user": {"b": 2, "a": 1}}, {"user.a": 1}):
        assert len(list(saver.list(None, filter=wanted))) == 1


@pytest.mark.parametrize("name", ["", "a\0b", "100%?'", "日本\ud800", 7, uuid.UUID(int=1)])
def test_any_thread_id_works(saver, name):
    put(saver, thread(name, checkpoint_ns="n\0s"), {"text": "a\0b"})
    assert saver.get(thread(name, checkpoint_ns="n\0s"))["channel_values"] == {"text": "a\0b"}
    assert saver.store.thread(name).thread_id == str(name)
    assert saver.store.verify().ok


def test_a_half_read_listing_blocks_no_write_and_no_deletion(saver):
    config = thread()
    for number in range(20):
        config = put(saver, config, {"n": number})
    listing = saver.list(thread())
    assert next(listing).checkpoint["channel_values"] == {"n": 19}
    assert gc.isenabled()
    put(saver, thread("other"), {"n": 0})
    saver.delete_thread("other")
    assert [found.checkpoint["channel_values"]["n"] for found in listing] == list(range(18, -1, -1))


async def test_a_write_that_waits_for_a_lock_leaves_the_loop_free(tmp_path):
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        blocker = sqlite3.connect(tmp_path / "runs.db", isolation_level=None)
        blocker.execute("BEGIN IMMEDIATE")
        waiting = asyncio.create_task(saver.aput(thread(), empty_checkpoint(), {}, {}))
        await asyncio.sleep(0.05)
        assert await saver.aget_tuple(thread()) is None
        assert not waiting.done()
        blocker.close()
        assert (await saver.aget_tuple(await waiting)) is not None


def transcript(saver, config, write):
    return put(saver, config, {"log": write})


def test_a_transcript_refuses_an_entry_in_a_place_that_is_taken(saver):
    first = transcript(saver, thread(), TranscriptWrite("a", 0, 1, [TranscriptEntry(1, "m1", "one")]))
    transcript(saver, first, TranscriptWrite("a", 1, 2, [TranscriptEntry(2, "m2", "two")]))
    with pytest.raises(TranscriptConflictError):
        transcript(saver, first, TranscriptWrite("a", 1, 2, [TranscriptEntry(2, "m3", "three")]))
    assert len(list(saver.list(thread()))) == 2
    assert saver.get_transcript(config=first, ref=TranscriptRef("a", 1)).has_later_entries


def test_a_missing_database_is_not_created_when_it_must_exist(tmp_path):
    with pytest.raises(NotFoundError, match="no database"):
        MultiverseSaver(tmp_path / "folder" / "runs.db", create=False)
    assert list(tmp_path.iterdir()) == []


def test_mistakes_get_errors_that_say_what_to_do(tmp_path):
    (tmp_path / "notes.txt").write_text("not a database, but long enough to be taken for one" * 10)
    with pytest.raises(StorageError, match="Name a SQLite database"):
        MultiverseSaver(tmp_path / "notes.txt")
    with pytest.raises(StorageError, match="Check the path"):
        MultiverseSaver(tmp_path)
    for unknown in ("", "mysql://user:hunter2@db/runs"):
        with pytest.raises(UsageError, match="postgresql://"):
            MultiverseSaver(unknown)
    with pytest.raises(StorageError, match="Check the URL") as refused:
        MultiverseSaver(f"host={tmp_path} dbname=runs password=hunter2")
    assert "hunter2" not in str(refused.value)
    with pytest.raises(UsageError, match="or a psycopg pool"):
        MultiverseSaver(object())
    with MultiverseSaver(":memory:") as saver:
        with pytest.raises(UsageError, match="list of ids"):
            saver.prune("thread")
        with pytest.raises(UsageError, match="keep_latest"):
            saver.prune(["t"], strategy="newest")
        with pytest.raises(LimitError, match="2,000 bytes"):
            put(saver, thread("x" * 2001), {})
    with pytest.raises(StorageError, match="closed"):
        saver.get(thread())


async def test_closing_leaves_no_thread_behind(location):
    before = set(threading.enumerate())
    async with MultiverseSaver(location) as saver:
        await saver.aget_tuple(thread())
    deadline = time.monotonic() + PATIENCE
    for left in set(threading.enumerate()) - before:
        left.join(deadline - time.monotonic())
        assert not left.is_alive()


def test_importing_the_saver_loads_no_heavy_library():
    heavy = "{'psycopg', 'scipy', 'numpy', 'typer', 'starlette', 'langgraph_multiverse.analysis'}"
    code = f"import sys, langgraph_multiverse.saver; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
