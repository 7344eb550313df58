"""Kills, contention, full disks and lost connections."""

import itertools
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest
from langchain_core.messages import HumanMessage

from langgraph_multiverse.errors import StorageError
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store.db import postgres
from tests.support.postgres import new_database, server
from tests.support.savers import chat, noise, processes, put, say, sql, texts, thread, values_at


def write_until_killed(location, name, pipe):
    saver, config, messages = MultiverseSaver(location), thread(name), []
    for number in itertools.count():
        messages.append(HumanMessage(noise(40 * (number % 30), number).hex()))
        config = put(saver, config, {"messages": messages})
        saver.store.append(name, [number])
        saver.store.flush(name)
        pipe.send(number)


@pytest.mark.parametrize("writes", [1, 45])
def test_every_write_that_returned_survives_a_kill(location, writes):
    reader, writer = processes.Pipe(duplex=False)
    child = processes.Process(target=write_until_killed, args=(location, "t", writer))
    child.start()
    writer.close()
    returned = [reader.recv() for _ in range(writes)]
    child.kill()
    child.join()
    with pytest.raises(EOFError):
        while True:
            returned.append(reader.recv())
    with MultiverseSaver(location) as saver:
        assert len(saver.get(thread())["channel_values"]["messages"]) >= len(returned)
        assert saver.store.journal("t")[: len(returned)] == [[number] for number in returned]
        assert saver.store.verify().problems == []


def open_and_write(locations, barrier, worker):
    for location in locations:
        barrier.wait(60)
        with MultiverseSaver(location) as saver:
            for number in range(3):
                config = put(saver, thread("common"), {"file": noise(3000), "by": f"{worker} {number}" * 20})
                saver.put_writes(config, [("x", number)], "task")
            saver.store.audit("wrote", "common", {"worker": worker})


def test_processes_that_first_open_a_database_together_all_get_in(location):
    locations = [location] if "://" in location else [f"{location}{number}" for number in range(8)]
    barrier = processes.Barrier(5)
    children = [processes.Process(target=open_and_write, args=(locations, barrier, n)) for n in range(5)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * 5
    for each in locations:
        with MultiverseSaver(each) as saver:
            assert len({found.checkpoint["channel_values"]["by"] for found in saver.list(None)}) == 15
            assert (len(saver.store.audit_trail()), saver.store.verify().problems) == (5, [])


def test_many_threads_share_one_saver(saver, location):
    graph = chat(saver)

    def talk(name):
        for turn in range(4):
            saver.store.append("common", [name, turn])
            say(graph, f"{name} {turn}", name)
            saver.store.flush("common")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(talk, "abcdefgh"))
    with MultiverseSaver(location) as reader:
        journal = reader.store.journal("common")
        for name in "abcdefgh":
            assert texts(chat(reader), name)[::2] == [f"{name} {turn}" for turn in range(4)]
            assert [turn for who, turn in journal if who == name] == [0, 1, 2, 3]


def in_a_process(function, *arguments):
    with processes.Pool(1) as pool:
        pool.apply(function, arguments)


def fill_the_disk(location):
    with MultiverseSaver(location) as saver:
        first = put(saver, thread(), {"n": 1})
        _, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, hard))
        large = {"file": noise(500_000), "note": "x" * 100}
        with pytest.raises(StorageError, match="disk"):
            put(saver, first, large)
        assert saver.get(thread())["channel_values"] == {"n": 1}

        saver.store.append("t", [saver.store.freeze(noise(500_000, 1))])
        second = put(saver, first, {"n": 2, "note": "y" * 100})
        with pytest.raises(StorageError, match="disk"):
            saver.store.flush("t")

        resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
        put(saver, second, large)
        assert values_at(location, thread()) == large
        assert [entry[0].thaw() for entry in saver.store.journal("t")] == [noise(500_000, 1)]
        assert saver.store.verify().problems == []


def test_a_full_disk_is_a_loud_error_and_the_same_saver_carries_on(tmp_path):
    in_a_process(fill_the_disk, tmp_path / "runs.db")


def test_a_full_disk_on_postgres_is_a_loud_error_and_the_same_saver_carries_on():
    with MultiverseSaver(url := new_database()) as saver:
        first = put(saver, thread(), {"n": 1})
        sql(
            url,
            "CREATE FUNCTION refuse() RETURNS trigger AS 'BEGIN RAISE disk_full; END' LANGUAGE plpgsql;"
            "CREATE TRIGGER full_disk BEFORE INSERT ON multiverse_rows EXECUTE FUNCTION refuse()",
        )
        with pytest.raises(StorageError, match="Free some disk space"):
            put(saver, first, {"note": "x" * 100})
        sql(url, "DROP FUNCTION refuse CASCADE")
        put(saver, first, {"note": "x" * 100})
        assert values_at(url, thread()) == {"note": "x" * 100}


def test_the_saver_carries_on_after_the_server_restarts():
    with MultiverseSaver(new_database()) as saver:
        graph = chat(saver)
        say(graph, "before")
        server().control("restart")
        say(graph, "after")
        assert texts(graph)[::2] == ["before", "after"]


def test_a_commit_whose_answer_is_lost_is_not_written_twice(monkeypatch):
    send = postgres._PostgresSession.send
    failures = [psycopg.OperationalError("the connection was lost")]

    def send_and_lose_the_answer(session):
        committing = session._statements[-1] == "COMMIT"
        result = send(session)
        if committing and failures:
            raise failures.pop()
        return result

    with MultiverseSaver(new_database()) as saver:
        monkeypatch.setattr(postgres._PostgresSession, "send", send_and_lose_the_answer)
        saver.store.append("t", ["once"])
        put(saver, thread(), {"n": 1})
        assert (failures, saver.store.journal("t"), len(list(saver.list(None)))) == ([], [["once"]], 1)
        failures.append(psycopg.OperationalError("the connection was lost"))
        saver.store.audit("fork", "t", {})
        assert (failures, len(saver.store.audit_trail())) == ([], 1)


def test_a_write_to_a_thread_that_another_process_changed_is_not_lost(saver, location):
    with MultiverseSaver(location) as other:
        config = thread()
        for number in range(6):
            config = put((saver, other)[number % 2], config, {"text": f"{number} " * 50})
        assert [found.checkpoint["channel_values"]["text"][0] for found in saver.list(None)] == list("543210")
        assert other.store.verify().ok


@pytest.mark.parametrize("timeout", ["lock_timeout", "statement_timeout"])
def test_a_lock_that_times_out_is_waited_for_again(timeout):
    url = new_database()
    with MultiverseSaver(f"{url}?options=-c{timeout}%3D100") as saver, ThreadPoolExecutor() as pool:
        config = put(saver, thread(), {"n": 1})
        with psycopg.connect(url) as blocker:
            blocker.execute("LOCK multiverse_threads")
            waiting = pool.submit(put, saver, config, {"n": 2})
            with pytest.raises(TimeoutError):
                waiting.result(0.5)
        assert saver.get(waiting.result())["channel_values"] == {"n": 2}


def test_it_works_behind_a_transaction_pooler():
    with server().pooled(new_database()) as url, MultiverseSaver(url) as saver, ThreadPoolExecutor(6) as pool:
        graph = chat(saver)
        list(pool.map(lambda name: [say(graph, str(turn), name) for turn in range(4)], "abcdef"))
        saver.prune(["a"])
        saver.delete_thread("b")
        assert [len(texts(graph, name)) for name in "abc"] == [8, 0, 8]
        assert saver.store.verify().ok


def test_a_program_that_never_closes_its_saver_exits_quietly():
    code = f"import langgraph_multiverse as m; s = m.MultiverseSaver({new_database()!r}); s.store.threads()"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""


def test_a_wrong_url_fails_at_once_and_its_password_is_not_shown():
    url = server().url("missing").replace("postgres@", "postgres:hunter2@")
    with pytest.raises(StorageError, match="does not exist") as raised:
        MultiverseSaver(url)
    assert "hunter2" not in str(raised.value)
