"""Which tables and files a saver uses, and under which names."""

import getpass
import os
import stat

import pytest

from langgraph_multiverse import LimitError, Multiverse, MultiverseSaver
from tests.support.postgres import new_database
from tests.support.savers import chat, say, sql, texts


def test_a_schema_earlier_on_the_search_path_has_its_own_threads():
    sql(url := new_database(), "CREATE SCHEMA staging")
    with MultiverseSaver(url) as production:
        say(chat(production), "real")
        with MultiverseSaver(f"{url}?options=-csearch_path%3Dstaging,public") as staging:
            assert texts(chat(staging)) == []
            say(chat(staging), "trial")
            staging.delete_thread("t")
        assert texts(chat(production)) == ["real", "re: real"]


def test_a_new_database_and_its_log_are_for_their_owner_alone_and_an_old_one_keeps_its_mode(tmp_path):
    def modes():
        with MultiverseSaver(tmp_path / "runs.db") as saver:
            say(chat(saver), "hi")
            return [stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()]

    assert modes() == [0o600] * 3
    (tmp_path / "runs.db").chmod(0o660)
    assert modes() == [0o660] * 3


@pytest.mark.parametrize("name", ["", 0, "x" * 1999, "é" * 1000], ids=["empty", "zero", "long", "longest"])
def test_any_thread_id_that_runs_is_recorded_replayed_and_exported(saver, name, tmp_path):
    mv = Multiverse(chat(saver))
    say(mv.graph, "one", name)
    say(mv.graph, "two", name)
    run = mv.run(str(name))
    assert len(run.steps) == 4
    assert mv.replay(mv.replay(run)).root_hash == run.root_hash
    elsewhere = Multiverse(chat(MultiverseSaver(":memory:")))
    assert elsewhere.replay(elsewhere.load(mv.export(run, tmp_path / "run.json"))).root_hash == run.root_hash
    saver.delete_thread(name)
    assert saver.store.threads() == []


def test_a_longer_thread_id_is_refused(saver):
    with pytest.raises(LimitError, match="2,000 bytes"):
        say(chat(saver), "hi", "x" * 2001)


@pytest.mark.parametrize("error", [OSError, ModuleNotFoundError])
def test_the_audit_trail_needs_neither_a_user_name_nor_a_uid(monkeypatch, error):
    def nameless():
        raise error

    monkeypatch.setattr(getpass, "getuser", nameless)
    monkeypatch.delattr(os, "getuid")
    with MultiverseSaver(":memory:") as saver:
        saver.store.audit("fork", "t", {})
        assert [entry["user"] for entry in saver.store.audit_trail()] == ["unknown"]
