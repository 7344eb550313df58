"""Migration from LangGraph's own savers."""

import sqlite3
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg
import pytest
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.checkpoint.sqlite import SqliteSaver
from psycopg.rows import dict_row

from langgraph_multiverse.errors import NotFoundError, StorageError, UsageError
from langgraph_multiverse.migrate import migrate
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store.tables import checkpoints
from tests.support.savers import chat, encrypted, everything_in, noise, put, say, texts, thread, values_at


@dataclass
class Ticket:
    number: int


@contextmanager
def stock(location, serde=None):
    if "://" in location:
        connection, kind = psycopg.connect(location, autocommit=True, row_factory=dict_row), PostgresSaver
    else:
        connection, kind = sqlite3.connect(location, check_same_thread=False), SqliteSaver
    with closing(connection):
        (saver := kind(connection, serde=serde)).setup()
        yield saver


@pytest.fixture
def target(tmp_path):
    return tmp_path / "new.db"


def test_every_thread_is_copied_as_it_was_and_goes_on(location, target):
    with stock(location) as old:
        for channel in ("plain", "delta"):
            for turn in range(7):
                say(chat(old, channel), str(turn), channel)
        odd = {"tickets": [Ticket(1), {2}], "m": [HumanMessage("hi", extra=1)], "s": "text", "b": noise(2000)}
        config = put(old, thread("odd", checkpoint_ns="sub:1"), odd)
        old.put_writes(config, [("x", Ticket(2)), ("__error__", "failed"), ("x", b"3")], "a", "~2")
        old.put_writes(config, [("x", None)], "b", "~1")
        expected = list(old.list(None))
    seen = []
    result = migrate(location, target, progress=lambda *counts: seen.append(counts))
    assert (result.threads, result.checkpoints, seen[-1]) == (3, len(expected), (3, 3))
    with MultiverseSaver(target) as new:
        assert list(new.list(None)) == expected
        for channel in ("plain", "delta"):
            say(graph := chat(new, channel), "more", channel)
            assert texts(graph, channel)[::2] == [*"0123456", "more"]


def test_the_source_file_is_left_alone(tmp_path, target):
    with stock(source := str(tmp_path / "old.db")) as old:
        say(chat(old), "hi")
    before = Path(source).read_bytes()
    migrate(source, target)
    with pytest.raises(StorageError, match="multiverse migrate"):
        MultiverseSaver(source)
    assert Path(source).read_bytes() == before


def test_a_database_is_refused_until_it_is_migrated_in_place(location):
    with stock(location) as old:
        say(chat(old), "hi")
    with pytest.raises(StorageError, match="multiverse migrate"):
        MultiverseSaver(location)
    migrate(location, location)
    with MultiverseSaver(location) as new, stock(location) as old:
        assert texts(chat(new)) == texts(chat(old)) == ["hi", "re: hi"]


def test_a_second_run_copies_only_what_is_new_and_revives_nothing(location, target):
    with stock(location) as old:
        for name in ("t", "deleted"):
            say(chat(old, "delta"), "one", name)
        migrate(location, target)
        with MultiverseSaver(target) as new:
            new.delete_thread("deleted")
        say(chat(old, "delta"), "two")
    assert [migrate(location, target).checkpoints for _ in range(2)] == [3, 0]
    with MultiverseSaver(target) as new:
        assert (texts(chat(new, "delta"))[::2], new.store.count_threads()) == (["one", "two"], 1)


def test_objects_are_copied_without_their_classes(location, target):
    stranger = dataclass(type("Gone", (), {"__module__": "not_installed", "__annotations__": {"x": int}}))
    with stock(location) as old:
        put(old, thread(), {"value": [stranger(1), float("nan")]})
    migrate(location, target)
    serde = JsonPlusSerializer(__unpack_ext_hook__=lambda code, payload: payload)
    assert b"not_installed" in values_at(target, thread(), serde=serde)["value"][0]


def test_an_encrypted_source_needs_its_key_and_gives_an_encrypted_copy(unmasked, location, target):
    with stock(location, encrypted()) as old:
        put(old, thread(), {"value": noise(100)})
    with pytest.raises(StorageError, match="LANGGRAPH_AES_KEY"):
        migrate(location, target)
    migrate(location, target, serde=encrypted())
    assert values_at(target, thread(), serde=encrypted()) == {"value": noise(100)}
    assert noise(100)[:16] not in everything_in(target)


def test_two_threads_of_one_name_are_not_mixed(location, target):
    with stock(location) as old, MultiverseSaver(target) as new:
        say(chat(old), "theirs")
        say(chat(new), "ours")
        with pytest.raises(UsageError, match="already has a thread 't'"):
            migrate(location, target)
        assert texts(chat(new)) == ["ours", "re: ours"]


def test_a_copy_that_differs_is_reported_every_time(location, target, monkeypatch):
    with stock(location) as old:
        say(chat(old), "hi")
    monkeypatch.setattr(checkpoints, "pack_time", lambda *_: "wrong")
    for _ in range(2):
        with pytest.raises(StorageError, match="differs"):
            migrate(location, target)


def test_a_source_without_stock_tables_is_an_error(saver, location, target):
    with pytest.raises(NotFoundError, match="nothing to migrate"):
        migrate(location, target)
    assert not target.exists()
