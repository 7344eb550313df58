"""A saver that was made before `os.fork`. Each program runs in a process of its own, away from pytest's threads."""

import asyncio
import gc
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader, StorageError
from langgraph_multiverse.records.base import collector_paused
from langgraph_multiverse.store.db import sqlite
from tests.support.postgres import new_database
from tests.support.savers import chat, processes, put, say, sql, texts, thread
from tests.support.waiting import PATIENCE

forks = multiprocessing.get_context("fork")


def succeeds(program, *arguments, context=processes):
    process = context.Process(target=program, args=arguments)
    process.start()
    process.join(PATIENCE if context is processes else PATIENCE / 6)
    process.kill()
    return process.exitcode == 0


def recorded(location):
    """The number of steps of each thread, from a database that must be sound."""
    reader = Reader.open(location)
    with reader.saver as saver:
        assert saver.store.verify().problems == []
        names = [each.thread_id for each in saver.store.threads(limit=None)]
        return {name: len(reader.run(name).steps) for name in names}


def daemonise(location, pipe, parent_closes):
    saver = MultiverseSaver(location)
    graph = Multiverse(chat(saver)).graph
    say(graph, "hi", "first")
    if os.fork():
        if parent_closes:
            saver.close()
        os._exit(0)
    pipe.recv()
    for number in range(20):
        say(graph, "hi", str(number))
        if number == 0:
            pipe.send("wrote one")
            pipe.recv()
    os.kill(os.getpid(), signal.SIGTERM)


@pytest.mark.parametrize("parent_closes", [False, True])
def test_a_daemon_keeps_what_it_writes_after_another_process_has_looked(location, parent_closes):
    ours, theirs = processes.Pipe()
    parent = processes.Process(target=daemonise, args=(location, theirs, parent_closes))
    parent.start()
    theirs.close()
    parent.join()
    ours.send("go")
    ours.recv()
    assert len(recorded(location)) == 2
    ours.send("go on")
    with pytest.raises(EOFError):
        ours.recv()
    assert list(recorded(location).values()) == [2] * 21


def fork_beside_writers(location):
    saver, done = MultiverseSaver(location), threading.Event()
    graph = Multiverse(chat(saver)).graph
    asyncio.run(graph.ainvoke({"messages": ["hi"]}, thread("async")))

    def write(name):
        turns = 0
        while not done.is_set():
            say(graph, "hi", f"{name} {(turns := turns + 1)}")
        return turns

    def child(name):
        say(graph, "hi", name)
        asyncio.run(graph.ainvoke({"messages": ["hi"]}, thread(f"async {name}")))
        saver.close()
        gc.collect()

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, name) for name in "ab"]
        try:
            assert all(succeeds(child, f"child {number}", context=forks) for number in range(6))
        finally:
            done.set()
    assert list(recorded(location).values()) == [2] * (13 + sum(writer.result() for writer in writers))


def test_children_forked_while_threads_write_neither_hang_nor_repeat_nor_harm_the_parent(location):
    assert succeeds(fork_beside_writers, location)


def fork_with_a_buffer(location):
    saver = MultiverseSaver(location)
    saver.store.append("t", ["once"])
    with saver.store.shared.lock, collector_paused():
        assert succeeds(lambda: (put(saver, thread(), {"n": 1}), sys.exit(not gc.isenabled())), context=forks)
    assert saver.store.journal("t") == [["once"]]
    assert saver.get(thread())["channel_values"] == {"n": 1}


def test_a_child_inherits_no_buffered_entry_no_held_lock_and_no_paused_collector(location):
    assert succeeds(fork_with_a_buffer, location)


def fork_in_memory():
    graph = chat(MultiverseSaver(":memory:"))
    say(graph, "parent")
    assert succeeds(lambda: sys.exit(len(say(graph, "child")["messages"]) != 4), context=forks)
    assert texts(graph) == ["parent", "re: parent"]


def test_each_side_has_its_own_copy_of_a_database_in_memory():
    assert succeeds(fork_in_memory)


def fork_inside_a_transaction(location):
    saver, sqlite.PATIENCE_SECONDS = MultiverseSaver(location), 0.01

    def child():
        with pytest.raises(StorageError, match="forked in the middle of a transaction"):
            put(saver, thread(), {"n": 1})

    assert saver.store.shared.database.write(lambda session: succeeds(child, context=forks))
    put(saver, thread(), {"n": 2})


def test_a_child_that_cannot_lock_the_file_refuses_to_write(tmp_path):
    assert succeeds(fork_inside_a_transaction, str(tmp_path / "runs.db"))


def die_in_a_transaction(location, pipe):
    def job(session):
        session.query("SELECT 1")
        if os.fork() == 0:
            with suppress(EOFError):
                pipe.recv()
        os._exit(0)

    MultiverseSaver(location).store.shared.database.write(job, exclusive=True)


def test_a_child_does_not_keep_a_dead_parents_locks_on_postgres():
    url, (ours, theirs) = new_database(), processes.Pipe()
    parent = processes.Process(target=die_in_a_transaction, args=(url, theirs))
    parent.start()
    parent.join()
    with ours:
        sql(f"{url}?options=-clock_timeout%3D20s", f"SELECT pg_advisory_xact_lock({int.from_bytes(b'multivrs')})")


def application(location):
    graph = Multiverse(chat(MultiverseSaver(location))).graph
    say(graph, "warm up", "master")

    def answer(environ, start_response):
        say(graph, "hi", environ["PATH_INFO"])
        start_response("200 OK", [])
        return []

    return answer


def test_gunicorn_workers_share_a_preloaded_saver_and_are_replaced(location):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        options = f"--preload --workers 2 --max-requests 4 --bind fd://{listener.fileno()} --no-control-socket"
        command = [
            sys.executable,
            "-m",
            "gunicorn",
            *options.split(),
            f"tests.store.test_os_fork:application({location!r})",
        ]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=Path(__file__).parents[2]) as master:
            try:
                with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=PATIENCE) as client:
                    for number in range(12):
                        client.get(f"/{number}").raise_for_status()
                        if number % 4 == 0:
                            assert len(recorded(location)) == number + 2
            finally:
                master.terminate()
    assert list(recorded(location).values()) == [2] * 13
