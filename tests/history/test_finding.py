"""Finding runs through the index, which never falls behind."""

import shutil
import sqlite3
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader, UsageError
from langgraph_multiverse.history.runs import History
from tests.support.models import ScriptedModel, call
from tests.support.postgres import new_database


@tool
def lookup(code: str) -> str:
    """Look a booking up."""
    return f"Flight HAT{len(code)}77 to Zürich"


def answer(request):
    if "crash" in request.last.text:
        raise TimeoutError("the provider hung up")
    return call("lookup", code=request.last.text[-6:]) if "booking" in request.last.text else "Anything else?"


def desk(saver):
    return Multiverse(create_agent(ScriptedModel(answer), [lookup], checkpointer=saver))


def say(mv, thread_id, *texts, **config):
    for text in texts:
        with suppress(TimeoutError):
            mv.graph.invoke({"messages": [("user", text)]}, {"configurable": {"thread_id": thread_id}, **config})


def found(reader, **filters):
    return [run.thread_id for run in reader.runs(**filters)]


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return new_database() if request.param == "postgres" else tmp_path / "runs.db"


@pytest.fixture
def mv(location):
    with MultiverseSaver(location) as saver:
        mv = desk(saver)
        say(mv, "a", "Hello", "My booking is ZFA04Y", metadata={"tenant": "acme", "seats": 2})
        say(mv, "b", "Please crash", "Hello again, 予約をキャンセル")
        say(mv, "c", "Please crash")
        yield mv


FILTERS = [
    ({}, ["c", "b", "a"]),
    ({"text": "zfa04y"}, ["a"]),
    ({"text": "ZÜRICH  hat677"}, ["a"]),
    ({"text": "hello"}, ["b", "a"]),
    ({"text": "キャンセル"}, ["b"]),
    ({"text": "hello nowhere"}, []),
    ({"text": "100%_"}, []),
    ({"status": "Failed"}, ["c"]),
    ({"error": "timeouterror"}, ["c", "b"]),
    ({"error": True, "status": "completed"}, ["b"]),
    ({"error": False}, ["a"]),
    ({"tool": "lookup"}, ["a"]),
    ({"metadata": {"tenant": "acme", "seats": "2"}}, ["a"]),
    ({"metadata": {"tenant": "globex"}}, []),
    ({"since": timedelta(hours=1), "limit": 2}, ["c", "b"]),
    ({"since": datetime(2999, 1, 1, tzinfo=UTC)}, []),
    ({"since": timedelta(0)}, []),
]


def test_every_filter_finds_its_runs_and_reads_none(mv, monkeypatch):
    monkeypatch.setattr(History, "run", lambda *_: pytest.fail("The index had fallen behind."))
    assert [found(mv, **filters) for filters, _ in FILTERS] == [wanted for _, wanted in FILTERS]


def test_another_process_finds_what_is_not_indexed_yet(mv, location):
    reader = Reader.open(location)
    with reader.saver:
        assert [found(reader, **filters) for filters, _ in FILTERS] == [wanted for _, wanted in FILTERS]
        say(mv, "a", "One more: Oslo")
        assert found(reader, text="oslo zfa04y") == found(mv, text="oslo zfa04y") == ["a"]
        assert reader.runs() == mv.runs()


def test_two_writers_of_one_thread_lose_no_word(mv, location):
    with MultiverseSaver(location) as other:
        say(desk(other), "a", "Riga")
    say(mv, "a", "Bern")
    mv.graph.update_state({"configurable": {"thread_id": "b"}}, {"messages": [("user", "Lima")]})
    assert (found(mv, text="riga bern zfa04y"), found(mv, text="lima hello")) == (["a"], ["b"])


def test_a_label_is_kept_found_and_moves_no_run(mv):
    mv.label("a", True)
    mv.label(mv.runs(text="zfa04y")[0], False, note="It should have cancelled.")
    assert (found(mv, label="failed"), found(mv, label=True), found(mv)) == (["a"], [], ["c", "b", "a"])
    assert mv.runs(label=False)[0].label.note == "It should have cancelled."


def test_replays_are_left_out_and_a_deleted_thread_leaves_nothing(mv):
    mv.replay("a")
    assert found(mv, text="zfa04y") == ["a"]
    say(mv, "a", "Still waiting to be indexed: Oslo")
    mv.saver.delete_thread("a")
    say(mv, "a", "Hello")
    assert found(mv, text="zfa04y") == found(mv, text="oslo") == []
    assert mv.saver.store.verify().ok


def test_an_encrypted_database_holds_no_word_in_clear_and_none_of_a_deleted_thread(tmp_path):
    serde = EncryptedSerializer.from_pycryptodome_aes(key=b"0123456789abcdef")
    with MultiverseSaver(tmp_path / "runs.db", serde=serde) as saver:
        say(mv := desk(saver), "a", "My booking is ZFA04Y")
        assert found(mv, text="zfa04y") == ["a"]
        assert not any(b"zfa04y" in file.read_bytes().lower() for file in tmp_path.iterdir())
        saver.delete_thread("a")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as connection:
        assert connection.execute("SELECT count(*) FROM multiverse_documents").fetchone() == (0,)


def test_a_released_database_is_indexed_by_its_first_search(tmp_path):
    path = shutil.copy(Path(__file__).parents[1] / "released" / "storage-1.db", tmp_path)
    reader = Reader.open(path)
    with reader.saver:
        before = reader.saver.store.threads(limit=None)
        assert reader.runs() == reader.runs() != []
        assert reader.saver.store.threads(limit=None) == before


@given(st.lists(st.text(min_size=1, max_size=20), min_size=1, max_size=3), st.data())
def test_any_part_of_any_message_finds_its_run(texts, data):
    with MultiverseSaver(":memory:") as saver:
        say(mv := desk(saver), "t", *texts)
        text = data.draw(st.sampled_from(texts))
        start = data.draw(st.integers(0, len(text) - 1))
        assert found(mv, text=text[start:]) == ["t"]


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"status": "faild"}, "failed"),
        ({"label": "bad"}, "label takes"),
        ({"since": 7}, "since"),
        ({"limit": -1}, "limit"),
    ],
)
def test_a_filter_that_makes_no_sense_is_refused(filters, message):
    with MultiverseSaver(":memory:") as saver, pytest.raises(UsageError, match=message):
        desk(saver).runs(**filters)
