"""The journal, watchers, threads, documents and the audit trail."""

import getpass
import tracemalloc
from types import SimpleNamespace

import pytest
from langchain_core.messages import AIMessage, HumanMessage

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store import shared
from tests.support.savers import chat, encrypted, noise, put, say, thread


def watcher(events):
    return SimpleNamespace(
        loaded=lambda config, found: events.append((config, found)), saved=lambda saved: events.append(saved)
    )


def test_a_frozen_value_is_a_snapshot(saver):
    message = AIMessage("before")
    frozen = saver.store.freeze({"messages": [message]})
    message.content = "after"
    assert frozen.thaw() == {"messages": [AIMessage("before")]}


async def test_entries_wait_for_a_checkpoint_a_flush_or_the_end(saver, location):
    store = saver.store
    with MultiverseSaver(location) as other:
        store.append("t", [1])
        assert other.store.journal("t") == []
        put(saver, thread(), {})
        assert other.store.journal("t") == [[1]]
        store.append("t", [2.5, None, b"\0"])
        await store.aflush("t")
        assert other.store.journal("t") == [[1], [2.5, None, b"\0"]]
        for number in range(600):
            store.append("t", [number])
        saver.close()
        assert other.store.journal("t")[2:] == [[number] for number in range(600)]


def test_a_value_read_from_a_thread_can_be_written_after_that_thread_is_gone(saver, location):
    messages = [HumanMessage(noise(20 * number, number).hex()) for number in range(70)]
    saver.store.append("t", [{"deep": [saver.store.freeze(messages)]}])
    saver.close()
    with MultiverseSaver(location) as second:
        frozen = second.store.journal("t")[0][0]["deep"][0]
        second.delete_thread("t")
        second.store.append("other", [second.store.extend(frozen, [AIMessage("more")])])
    with MultiverseSaver(location) as third:
        ((frozen,),) = third.store.journal("other")
    assert frozen.thaw() == [*messages, AIMessage("more")]


def test_a_watcher_hears_of_the_root_namespace_while_it_is_registered(saver):
    events, config = [], thread()
    saver.store.watch("t", watching := watcher(events))
    saver.get_tuple(config)
    saved = put(saver, config, {})["configurable"]["checkpoint_id"]
    saver.get_tuple(put(saver, thread(checkpoint_ns="sub"), {}))
    saver.get_tuple(config)
    saver.store.unwatch("t", watching)
    put(saver, config, {})
    assert events == [(config, None), saved, (config, saved)]
    assert events[0][0] is config


def test_a_new_run_on_a_deleted_id_keeps_the_entries_it_flushes_before_its_first_checkpoint(saver):
    put(saver, thread(), {})
    saver.delete_thread("t")
    saver.store.watch("t", watcher([]))
    saver.get_tuple(thread())
    saver.store.append("t", ["new"])
    assert saver.store.journal("t") == [["new"]]


def test_lineage_gives_all_namespaces_in_the_order_of_writing(saver):
    first = put(saver, thread(), {}, source="input", step=-1)
    put(saver, thread(checkpoint_ns="sub"), {})
    put(saver, first, {})
    root, sub, child = saver.store.lineage("t")
    assert (root.parent_id, root.source, root.step, root.ts) == (None, "input", -1, saver.get(first)["ts"])
    assert (sub.ns, child.parent_id) == ("sub", root.id)
    assert saver.store.lineage("unknown") == []


def test_threads_are_listed_newest_first_and_filtered(saver):
    store = saver.store
    for name in ("Straße", "100%", "b", "Straße"):
        put(saver, thread(name), {})
    store.adopt("replay", "b")

    def listed(**options):
        return [found.thread_id for found in store.threads(**options)]

    assert listed() == ["replay", "Straße", "b", "100%"]
    assert listed(roots_only=True, limit=1, offset=1) == ["b"]
    assert listed(owner="b") == ["replay"]
    assert (store.count_threads(), store.count_threads(roots_only=True)) == (4, 3)
    assert (store.thread("replay").owner, store.thread("unknown")) == ("b", None)


def test_documents_keep_their_order_when_they_are_replaced(saver):
    store = saver.store
    for name, owner, data in [("z", "t", 1), ("a", "u", 2), ("m", "t", 3), ("z", "t", {"new": [4]})]:
        store.put_document("branch", name, owner, data)
    store.put_document("snapshot", "z", "t", 5)
    assert (store.documents("branch"), store.documents("branch", "u")) == ([{"new": [4]}, 2, 3], [2])
    assert (store.document("snapshot", "z"), store.document("snapshot", "a")) == (5, None)


def test_the_audit_trail_is_one_chain(saver):
    saver.store.audit("fork", "a", {"branch": "b1"})
    saver.store.audit("replay", "b", {})
    first, second = saver.store.audit_trail()
    assert (first["user"], first["action"], first["details"]) == (getpass.getuser(), "fork", {"branch": "b1"})
    assert (first["previous"], second["previous"]) == (None, first["hash"])
    assert saver.store.audit_trail("b") == [second]


def test_encryption_cannot_be_switched_on_behind_the_stores_back():
    with MultiverseSaver(":memory:") as saver:
        clear, saver.serde = saver.serde, encrypted()
        with pytest.raises(UsageError, match="serde="):
            put(saver, thread(), {})
        saver.serde = clear


def test_memory_stays_flat_and_data_stays_right_when_the_caches_turn_over(tmp_path, monkeypatch):
    monkeypatch.setattr(shared, "CACHE_BYTES", 50_000)
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        graph = chat(saver)
        for turn in range(40):
            state = say(graph, noise(200, turn).hex())
        assert graph.get_state(thread()).values == state
        tracemalloc.start()
        try:
            for number in range(1500):
                saver.store.append("j", [saver.store.freeze([AIMessage(noise(400, number).hex())])])
                saver.store.flush("j")
            assert tracemalloc.get_traced_memory()[0] < 600_000  # The messages alone take 1,200,000.
        finally:
            tracemalloc.stop()
