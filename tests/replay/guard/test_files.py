"""A node's change to a file is served or blocked, while reads, logs and temporary files pass."""

import asyncio
import csv
import logging
import logging.handlers
import os
import shutil
import socket
import tempfile
from pathlib import Path

import pytest
import yaml
from langchain_core.callbacks import BaseCallbackHandler

from langgraph_multiverse import BlockedCallError, InputPatch, ReplayPolicy
from tests.support.guarding import record_action
from tests.support.shapes import World, assert_reproduces
from tests.support.waiting import PATIENCE

OTHER_TOPIC = InputPatch(turn=0, pointer="/topic", value="other")


def contents(folder):
    return {path: (path.is_file() and path.read_bytes(), path.lstat().st_mode) for path in folder.rglob("*")}


def fill(folder):
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "empty").mkdir(parents=True)
    (folder / "ticket").write_text("deny")


def write_atomically(folder):
    with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
        draft.write(b"refund")
    os.replace(draft.name, folder / "ticket")


def move_a_temporary_file_in(folder):
    with tempfile.TemporaryDirectory() as drafts:
        Path(drafts, "draft").write_text("refund")
        shutil.move(Path(drafts, "draft"), folder / "ticket")


def write_through_a_temporary_link(folder):
    with tempfile.TemporaryDirectory() as drafts:
        Path(drafts, "link").symlink_to(folder)
        Path(drafts, "link", "ticket").write_text("refund")


CHANGES = {
    "write": lambda folder: (folder / "ticket").write_text("refund"),
    "os.open": lambda folder: os.close(os.open(folder / "ticket", os.O_WRONLY | os.O_TRUNC)),
    "truncate": lambda folder: os.truncate(folder / "ticket", 0),
    "touch": lambda folder: (folder / "new").touch(),
    "delete": lambda folder: (folder / "ticket").unlink(),
    "rmdir": lambda folder: (folder / "empty").rmdir(),
    "rmtree": shutil.rmtree,
    "mkdir": lambda folder: os.makedirs(folder / "a/b", exist_ok=True),
    "move": lambda folder: shutil.move(folder / "ticket", folder / "done"),
    "copy": lambda folder: shutil.copy(folder / "ticket", folder / "copy"),
    "chmod": lambda folder: (folder / "ticket").chmod(0o400),
    "symlink": lambda folder: (folder / "link").symlink_to("ticket"),
    "atomic write": write_atomically,
    "from a temporary file": move_a_temporary_file_in,
    "through a temporary link": write_through_a_temporary_link,
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_nodes_change_to_a_file_is_served_or_blocked_unless_allowed(name, tmp_path):
    fill(folder := tmp_path / "data")
    mv, run = record_action(lambda: CHANGES[name](folder))
    fill(folder)
    before = contents(tmp_path)

    replay = mv.replay(run)
    assert_reproduces(replay, run)
    assert replay.trust.served_nodes == ("act",)
    with pytest.raises(BlockedCallError, match=str(folder)):
        mv.replay(mv.fork(run, OTHER_TOPIC))
    assert contents(tmp_path) == before

    mv.replay(mv.fork(run, OTHER_TOPIC), policy=ReplayPolicy(live_nodes=["act"]))
    assert contents(tmp_path) != before


OPEN_FILES = {
    "write": ("a", lambda file: lambda: file.write("x")),
    "print": ("a", lambda file: lambda: print("x", file=file, flush=True)),
    "writelines": ("a", lambda file: lambda: file.writelines(["x"])),
    "csv": ("a", lambda file: lambda writer=csv.writer(file): writer.writerow("x")),  # noqa: B008
    "binary": ("ab", lambda file: lambda: file.write(b"x")),
    "read and write": ("a+b", lambda file: lambda: file.write(b"x")),
    "os.write": ("ab", lambda file: lambda: os.write(file.fileno(), b"x")),
}


@pytest.mark.parametrize("name", OPEN_FILES)
def test_a_file_opened_earlier_gets_no_more_and_loses_nothing(name, tmp_path):
    mode, writer = OPEN_FILES[name]
    with (tmp_path / "ledger").open(mode) as file:
        write = writer(file)
        mv, run = record_action(lambda: (file.flush(), write()))
        assert mv.replay(run).trust.served_nodes == ("act",)
        write()
    assert (tmp_path / "ledger").read_text().count("x") == 2


def use_temporary_files(folder):
    with tempfile.TemporaryDirectory() as own, tempfile.TemporaryDirectory(dir=folder):
        os.makedirs(f"{own}/a/b")
        Path(own, "a/b/c").write_text("x")
        shutil.copytree(f"{own}/a", f"{own}/d")
        shutil.move(f"{own}/a/b/c", f"{own}/e")
    for make in (tempfile.TemporaryFile, tempfile.NamedTemporaryFile):
        with make("w") as usual, make(dir=folder) as beside:
            usual.write("x")
            beside.write(b"x")
    descriptor, name = tempfile.mkstemp()
    os.write(descriptor, b"x")
    os.close(descriptor)
    os.remove(name)


def log_and_rotate(folder):
    handler = logging.handlers.RotatingFileHandler(folder / "log", maxBytes=1, backupCount=1, delay=True)
    for _ in range(2):
        handler.handle(logging.makeLogRecord({"msg": "x"}))
    handler.close()


def fill_a_librarys_cache(folder):
    with_cache = {"__name__": "library", "__file__": yaml.__file__, "path": folder / "cache/index"}
    exec("path.parent.mkdir(exist_ok=True); path.write_text('x')", with_cache)


HARMLESS = {
    "read": lambda folder: Path(__file__).read_text(),
    "print": lambda folder: print("x", flush=True),
    "devnull": lambda folder: Path(os.devnull).write_text("x"),
    "a folder that is there": lambda folder: (folder.mkdir(exist_ok=True), os.makedirs(folder, exist_ok=True)),
    "temporary files": use_temporary_files,
    "logging": log_and_rotate,
    "a library's cache": fill_a_librarys_cache,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_no_side_effect_passes(name, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    mv, run = record_action(lambda: HARMLESS[name](tmp_path))
    assert mv.replay(run).trust.served_nodes == ()
    assert mv.replay(mv.fork(run, OTHER_TOPIC)).status == "completed"


def test_a_callback_handlers_write_is_dropped_and_the_replay_goes_on(tmp_path):
    class Saving(BaseCallbackHandler):
        def on_llm_end(self, response, **kwargs):
            (tmp_path / "answer").write_text(response.generations[0][0].text)

    world = World()
    model = world.model().with_config(callbacks=[Saving()])
    graph = world.chain(("ask", lambda state: {"log": [model.invoke(state["topic"]).text]}))
    mv, run = world.record(graph, {"topic": "first"})
    assert mv.replay(mv.fork(run, OTHER_TOPIC)).status == "completed"
    assert [(tmp_path / "answer").read_text()] == run.values["log"]


def _fallback_socketpair(*_):
    """What Python does on Windows, which has no socket pairs."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = socket.socket()
        client.connect(listener.getsockname())
        return listener.accept()[0], client


def test_an_event_loop_can_wake_itself_through_a_loopback_connection(monkeypatch):
    monkeypatch.setattr(socket, "socketpair", _fallback_socketpair)
    mv, run = record_action(lambda: asyncio.run(asyncio.wait_for(asyncio.to_thread(int), PATIENCE)))
    assert mv.replay(run).trust.served_nodes == ()
