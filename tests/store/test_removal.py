"""Deleting, pruning and expiring."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import TypedDict

import pytest
from langgraph.graph import START, StateGraph

from langgraph_multiverse.errors import NotFoundError, UsageError
from langgraph_multiverse.saver import MultiverseSaver
from tests.support.savers import (
    CHANNELS,
    chat,
    everything_in,
    noise,
    put,
    say,
    sql,
    stored_bytes,
    texts,
    thread,
    values_at,
)


def age(location, name, days):
    then = int((time.time() - days * 86_400) * 1e6)
    sql(location, "UPDATE multiverse_threads SET updated = ? WHERE name = ?", (then, name.encode()))


def test_deleting_a_thread_takes_all_that_belongs_to_it(saver, location):
    store = saver.store
    for name in ("t", "replay", "replay of replay"):
        say(chat(saver), noise(3000).hex(), name, metadata={"run_id": "r"})
        store.append(name, [store.freeze(noise(3000))])
        store.put_document("branch", name, name, {"a": 1})
    store.adopt("replay", "t")
    store.adopt("replay of replay", "replay")
    store.audit("fork", "t", {})
    saver.delete_thread("t")
    store.flush_all()
    assert (store.threads(), store.documents("branch"), store.journal("t")) == ([], [], [])
    assert stored_bytes(location) == 0
    assert len(store.audit_trail("t")) == 1
    assert store.verify().ok


def test_a_deleted_threads_text_is_gone_from_the_files_and_shared_text_is_not(unmasked, saver, location):
    shared, names = noise(5000), [f"ada{number}@example.com" for number in range(12)]
    secrets = {name: [noise(30 * n + 60, f"{name}{n}") for n in range(0, 40, 2)] for name in names}
    configs = {name: thread(name) for name in names}
    for turn in range(20):
        for name in names:
            configs[name] = put(saver, configs[name], {"own": secrets[name][turn], "shared": shared})
    for name in names[1::2] + names[2::2]:
        assert any(secret[8:40] in everything_in(location) for secret in secrets[name])
        saver.delete_thread(name)
        left = everything_in(location)
        assert not any(secret[8:40] in left for secret in secrets[name])
        assert name.encode() not in left
    assert values_at(location, thread(names[0]))["shared"] == shared
    saver.delete_thread(names[0])
    assert shared[100:140] not in everything_in(location)


def test_stray_copies_of_a_deleted_threads_rows_have_lost_their_key(saver, location):
    put(saver, thread(), {"tiny": noise(20), "small": noise(200, 1), "large": noise(2000, 2)})
    saver.store.put_document("branch", "b", "t", noise(200, 3))
    assert not any(noise(20, seed)[:16] in everything_in(location) for seed in range(4))
    keys = sql(location, "SELECT mask FROM multiverse_threads UNION SELECT address FROM multiverse_holds")
    assert [key in everything_in(location) for (key,) in keys] == [True, True]
    saver.delete_thread("t")
    assert [key in everything_in(location) for (key,) in keys] == [False, False]


def test_a_run_whose_thread_is_deleted_under_it_does_not_bring_it_back(saver, location):
    class State(TypedDict):
        text: bytes

    def delete(state):
        with MultiverseSaver(location) as other:
            other.delete_thread("t")
        saver.store.append("t", ["late"])
        return {"text": noise(100)}

    builder = StateGraph(State).add_sequence([("delete", delete), ("after", lambda state: state)])
    builder.add_edge(START, "delete").compile(checkpointer=saver).invoke({"text": b""}, thread(), durability="sync")
    saver.store.flush("t")
    with pytest.raises(NotFoundError, match="deleted"):
        saver.store.put_document("branch", "b", "t", {})
    assert (saver.get(thread()), saver.store.threads(), stored_bytes(location)) == (None, [], 0)


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("durability", ["async", "exit"])
def test_a_deleted_threads_id_can_be_used_again(saver, channel, durability):
    graph = chat(saver, channel)
    say(graph, "old")
    old = graph.get_state(thread()).config
    saver.delete_thread("t")
    for text in ("new", "newer"):
        graph.invoke({"messages": [("user", text)]}, thread(), durability=durability)
    saver.put_writes(old, [("messages", "late")], "task")
    put(saver, put(saver, old, {"messages": ["late"]}), {"messages": ["later"]})
    assert texts(graph) == ["new", "re: new", "newer", "re: newer"]


def test_a_write_that_is_ahead_of_its_checkpoint_is_kept_on_a_reused_id(saver):
    checkpoint = saver.get(first := put(saver, thread(), {}))
    saver.delete_thread("t")
    saver.put_writes(first, [("x", 1)], "task")
    saver.put(thread(), checkpoint, {}, {})
    assert saver.get_tuple(first).pending_writes == [("task", "x", 1)]


@pytest.mark.parametrize("channel", CHANNELS)
def test_pruning_keeps_the_state_and_the_thread_goes_on(saver, location, channel):
    graph = chat(saver, channel)
    for turn in range(7):
        say(graph, str(turn))
    saver.store.append("t", ["a call"])
    before, size = texts(graph), stored_bytes(location)
    with MultiverseSaver(location) as other:
        other.prune(["t"])
        assert stored_bytes(location) < size
    saver.prune(["t"])
    assert len(list(saver.list(thread()))) <= (8 if channel == "delta" else 1)
    assert saver.store.journal("t") == []
    say(graph, "more")
    with MultiverseSaver(location) as reader:
        assert texts(chat(reader, channel)) == [*before, "more", "re: more"]
        assert reader.store.verify().ok


def test_pruning_removes_values_that_only_old_checkpoints_held(unmasked, saver, location):
    put(saver, put(saver, thread(), {"a": noise(100), "b": noise(9000, 1)}), {"b": noise(9000, 2)})
    saver.prune(["t"])
    assert not any(old[20:60] in everything_in(location) for old in (noise(100), noise(9000, 1)))
    assert values_at(location, thread()) == {"b": noise(9000, 2)}


def test_pruning_a_thread_keeps_what_its_branches_stand_on(saver):
    for name in ("forked", "replayed"):
        say(chat(saver), "hi", name)
        saver.store.append(name, ["a call"])
    saver.store.put_document("branch", "b", "forked", {})
    saver.store.adopt("replay", "replayed")
    saver.prune(["forked", "replayed"])
    for name in ("forked", "replayed"):
        assert (len(saver.store.lineage(name)), saver.store.journal(name)) == (3, [["a call"]])


@pytest.mark.parametrize("channel", CHANNELS)
def test_deleting_the_last_run_rolls_the_thread_back(saver, location, channel):
    graph = chat(saver, channel)
    for run in ("first", "second"):
        saver.store.append("t", [run], run_id=run)
        say(graph, run, metadata={"run_id": run})
    saver.delete_for_runs(["second"])
    assert saver.store.journal("t") == [["first"]]
    say(graph, "third")
    assert texts(graph) == ["first", "re: first", "third", "re: third"]
    assert saver.store.verify().ok


def test_a_run_that_later_state_is_rebuilt_from_is_not_deleted(saver):
    graph = chat(saver, "delta")
    for run in ("first", "second"):
        say(graph, run, metadata={"run_id": run})
    with pytest.raises(UsageError, match="DeltaChannel"):
        saver.delete_for_runs(["first"])
    assert len(texts(graph)) == 4


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_copy_goes_its_own_way_and_outlives_the_original(saver, channel):
    graph = chat(saver, channel)
    say(graph, "hi")
    saver.store.append("t", [saver.store.freeze("a call")])
    for _ in range(2):
        saver.copy_thread("t", "copy")
    saver.delete_thread("t")
    say(graph, "again", "copy")
    assert texts(graph, "copy") == ["hi", "re: hi", "again", "re: again"]
    assert [entry[0].thaw() for entry in saver.store.journal("copy")] == ["a call"]


def test_expiry_takes_old_threads_unless_something_they_own_is_in_use(saver, location):
    for name in ("old", "old replay", "studied", "fresh replay", "fresh"):
        put(saver, thread(name), {})
    saver.store.adopt("old replay", "old")
    saver.store.adopt("fresh replay", "studied")
    for name in ("old", "old replay", "studied"):
        age(location, name, days=40)
    for dry_run in (True, False):
        assert sorted(saver.store.expire(timedelta(days=30), dry_run=dry_run)) == ["old", "old replay"]
    assert {found.thread_id for found in saver.store.threads()} == {"studied", "fresh replay", "fresh"}


def test_expiry_gives_the_space_back(tmp_path):
    with MultiverseSaver(file := Path(tmp_path, "runs.db")) as saver:
        for number in range(20):
            put(saver, thread(number), {"file": noise(100_000, number)})
        assert len(everything_in(file)) > 2_000_000
        saver.store.expire(timedelta(0))
        assert len(everything_in(file)) < 100_000


def test_writers_lose_nothing_while_threads_with_the_same_content_are_deleted(saver, location):
    def write(worker):
        for number in range(15):
            put(saver, thread(f"{worker}-{number}"), {"file": noise(2000, number)})

    with MultiverseSaver(location) as other, ThreadPoolExecutor() as pool:
        writers = pool.map(write, range(3))
        for number in range(15):
            put(other, thread(f"doomed-{number}"), {"file": noise(2000, number)})
            other.delete_thread(f"doomed-{number}")
        list(writers)
        assert (other.store.verify().problems, other.store.count_threads()) == ([], 45)
