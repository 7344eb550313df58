"""Every release reads the databases and exports of those before it."""

import json
import shutil
import sqlite3
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import pytest
from langgraph_multiverse.adapters.regression import check

from langgraph_multiverse import CheckpointResume, Multiverse, MultiverseSaver, Reader
from tests.released import desk
from tests.released.shop import LIVE, Order, shop
from tests.released.write import CONFIG, contents
from tests.support.providers import Provider

RELEASES = {path.parent.name: path.parent for path in Path(__file__).parent.glob("*/contents.json")}


def test_this_version_has_left_its_files():
    assert version("langgraph-multiverse") in RELEASES, "python -m tests.released.write"


@pytest.mark.parametrize("kind", ["database", "export"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_released_file_opens_whole_verifies_and_replays(release, kind, tmp_path):
    folder, path = RELEASES[release], tmp_path / "runs.db"
    expected = json.loads((folder / "contents.json").read_text(encoding="utf-8"))
    if kind == "database":
        shutil.copy(folder / "runs.sqlite", path)
    reader = Reader.open(path, create=kind == "export")
    with reader.saver:
        if kind == "export":
            reader.load(folder / "export.json")
        assert contents(reader) == expected
        assert reader.saver.store.verify().problems == []
        assert [entry["action"] for entry in reader.audit()] == (["load"] if kind == "export" else ["fork", "replay"])
    with MultiverseSaver(path) as saver:
        mv = shop(saver)
        LIVE.clear()
        for thread_id, recorded in expected["runs"].items():
            assert mv.run(thread_id).model_dump_json()
            assert mv.replay(thread_id).root_hash == recorded["root_hash"]
        assert LIVE == []
        *later, first = mv.graph.get_state_history(CONFIG)
        assert first.values == {"messages": []} and {type(state.values["order"]) for state in later} == {Order}
        assert mv.fork("order-1", CheckpointResume(snapshot="before the price")).step == 2
        assert mv.replay(mv.branch("cheap")).values["messages"][-1].text == "Refunded 5 €."


def test_an_export_of_calls_that_are_now_hashed_otherwise_keeps_its_hash_and_passes():
    desk.LIVE.clear()
    with Provider() as provider:
        replay = check(desk.desk(provider), desk.EXPORT)
    assert replay.root_hash == "8afff1e8a044b9bce3d9fbf1e3dadebb"
    assert replay.trust.faithful
    assert replay.trust.served_nodes == ("complete",)
    assert (desk.LIVE, provider.live_calls) == ([], 0)


def test_a_released_thread_that_goes_on_is_replayed_turn_by_turn_under_each_turns_rules(tmp_path):
    with Provider() as provider, MultiverseSaver(tmp_path / "runs.db") as saver:
        mv = Multiverse(desk.desk(provider).compile(checkpointer=saver))
        old = mv.load(desk.EXPORT, trusted=True)
        mv.graph.invoke({"log": []}, {"configurable": {"thread_id": old.thread_id}})
        run = mv.run(old.thread_id)
        assert [call.kind for call in run.calls[len(old.calls) :]] == ["model", "model", "effect", "model", "embedding"]
        assert run.steps[len(old.steps) - 1].hash == old.steps[-1].hash
        assert mv.replay(run).trust.faithful


@pytest.mark.parametrize("write", ["replay", "load"])
def test_a_database_of_format_1_becomes_2_with_its_first_new_entry_and_not_by_being_read(write, tmp_path):
    def stored_format():
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("SELECT value FROM multiverse_meta WHERE name = 'format'").fetchone()[0]

    path = shutil.copy(RELEASES["0.1.0"] / "runs.sqlite", tmp_path)
    with MultiverseSaver(path) as saver:
        mv = shop(saver)
        assert mv.runs(text="kettle") and stored_format() == b"1"
        mv.replay("order-1") if write == "replay" else mv.load(desk.EXPORT, trusted=True)
        assert stored_format() == b"2" and saver.store.verify().ok
