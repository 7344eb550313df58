"""Async saves of many threads share a transaction, and none suffers for another's sake."""

import asyncio
import threading

import psycopg
import pytest
from langgraph.checkpoint.base import empty_checkpoint

from langgraph_multiverse import LimitError, MultiverseSaver, StorageError
from langgraph_multiverse.store.db import postgres
from tests.support.postgres import new_database
from tests.support.savers import put, sql, thread, values_at
from tests.support.waiting import PATIENCE

NAMES = [f"t{number}" for number in range(12)]


def aput(saver, name, value):
    checkpoint = {**empty_checkpoint(), "channel_values": {"value": value}, "channel_versions": {"value": 1}}
    return saver.aput(thread(name), checkpoint, {"step": 0}, {"value": 1})


async def together(saver, saves):
    """Tasks for saves that all wait before the worker takes any. It is kept busy meanwhile."""
    began, go = threading.Event(), threading.Event()

    def busy():
        began.set()
        go.wait()
        yield from ()

    first = asyncio.ensure_future(saver.store.awrite(busy()))
    await asyncio.to_thread(began.wait)
    tasks = [asyncio.ensure_future(save) for save in saves]
    await asyncio.sleep(0)
    go.set()
    await first
    return tasks


async def test_the_saves_of_many_threads_share_one_transaction():
    with MultiverseSaver(url := new_database()) as saver:
        await asyncio.gather(*await together(saver, [aput(saver, name, name) for name in NAMES]))
        assert sql(url, "SELECT count(*), count(DISTINCT xmin::text) FROM multiverse_rows") == [(len(NAMES), 1)]
        assert [values_at(url, thread(name))["value"] for name in NAMES[:2]] == NAMES[:2]


async def test_a_save_that_is_refused_or_cancelled_harms_no_other(saver):
    saves = [aput(saver, "a", 1), aput(saver, "x" * 3000, 2), aput(saver, "b", object()), aput(saver, "c", 3)]
    tasks = await together(saver, [*saves, aput(saver, "d", 4)])
    tasks.pop().cancel()
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(map(isinstance, outcomes, [dict, LimitError, TypeError, dict]))
    assert [saver.get(thread(name))["channel_values"]["value"] for name in "ac"] == [1, 3]
    assert saver.store.verify().ok


async def test_a_thread_that_another_process_has_changed_loses_nothing_and_neither_do_the_others(saver, location):
    for name in NAMES:
        put(saver, thread(name), {"value": "first " * 20})
    with MultiverseSaver(location) as other:
        put(other, thread(NAMES[3]), {"value": "elsewhere " * 20})
        await asyncio.gather(*await together(saver, [aput(saver, name, name * 50) for name in NAMES]))
        assert [other.get(thread(name))["channel_values"]["value"] for name in NAMES] == [name * 50 for name in NAMES]
        assert (len(list(other.list(None))), other.store.verify().problems) == (2 * len(NAMES) + 1, [])


async def test_a_thread_that_is_locked_holds_up_no_other():
    with MultiverseSaver(url := new_database()) as saver:
        put(saver, thread("locked"), {"value": 0})
        with psycopg.connect(url) as blocker:
            blocker.execute("SELECT 1 FROM multiverse_threads FOR UPDATE")
            locked, free = await together(saver, [aput(saver, "locked", 1), aput(saver, "free", 1)])
            await asyncio.wait_for(asyncio.gather(free, aput(saver, "later", 1)), PATIENCE)
            assert not locked.done()
        assert saver.get(await locked)["channel_values"] == {"value": 1}


async def test_entries_whose_shared_commit_lost_its_answer_are_stored_once(monkeypatch):
    send, failures = postgres._PostgresSession.send, [psycopg.OperationalError("the connection was lost")]

    def send_and_lose_the_answer(session):
        committing = session._statements[-1] == "COMMIT"
        result = send(session)
        if committing and failures:
            saver.store.append("a", ["meanwhile"])
            raise failures.pop()
        return result

    with MultiverseSaver(new_database()) as saver:
        monkeypatch.setattr(postgres._PostgresSession, "send", send_and_lose_the_answer)
        for name in "ab":
            saver.store.append(name, ["once"])
        await asyncio.gather(*await together(saver, [saver.store.aflush("a"), aput(saver, "b", 1)]))
        assert failures == []
        assert [saver.store.journal(name) for name in "ab"] == [[["once"], ["meanwhile"]], [["once"]]]
        assert (len(list(saver.list(None))), saver.store.verify().problems) == (1, [])


def test_several_event_loops_share_one_saver(saver):
    async def talk(prefix):
        await asyncio.gather(*(aput(saver, prefix + name, name) for name in NAMES))

    loops = [threading.Thread(target=lambda prefix=prefix: asyncio.run(talk(prefix))) for prefix in "abc"]
    for each in loops:
        each.start()
    for each in loops:
        each.join()
    assert saver.store.verify().checkpoints == 3 * len(NAMES)


async def test_a_closed_saver_says_so():
    (saver := MultiverseSaver(":memory:")).close()
    with pytest.raises(StorageError, match="is closed"):
        await aput(saver, "t", 1)
