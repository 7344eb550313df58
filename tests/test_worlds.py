import os
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import psycopg
import pytest
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import tool
from psycopg.conninfo import make_conninfo

from langgraph_multiverse import (
    BlockedCallError,
    InputPatch,
    NotFoundError,
    ReplayPolicy,
    Sandbox,
    StorageError,
    UsageError,
    folder_copy,
    postgres_copy,
    sqlite_copy,
)
from langgraph_multiverse.replay.guard.scope import Stopped
from tests.support import postgres
from tests.support.guarding import allowing
from tests.support.shapes import World
from tests.support.waiting import PATIENCE


def test_a_sqlite_copy_holds_the_log_but_no_open_transaction_and_is_gone_after_ctrl_c(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a b?.db")) as shop:
        shop.executescript("PRAGMA journal_mode=WAL; CREATE TABLE t (n); INSERT INTO t VALUES (1)")
        shop.execute("INSERT INTO t VALUES (2)")
        with pytest.raises(KeyboardInterrupt), sqlite_copy(tmp_path / "a b?.db") as path, allowing(path):
            left_open = sqlite3.connect(path)
            assert left_open.execute("DELETE FROM t RETURNING n").fetchall() == [(1,)]
            with pytest.raises(Stopped):
                shop.execute("DELETE FROM t")
            raise KeyboardInterrupt
        assert not path.parent.exists() and shop.execute("SELECT count(*) FROM t").fetchone() == (2,)
        left_open.close()
    with sqlite_copy(tmp_path / "a b?.db"):
        assert os.listdir(tmp_path) == ["a b?.db"]


def test_what_cannot_be_copied_is_named(tmp_path):
    (tmp_path / "notes").write_text("no database" * 99)
    for copy in (sqlite_copy, folder_copy):
        with pytest.raises(NotFoundError, match="missing"), copy(tmp_path / "missing"):
            pass
    with pytest.raises(StorageError, match="not a database"), sqlite_copy(tmp_path / "notes"):
        pass
    (tmp_path / "up").symlink_to(tmp_path.parent)
    with pytest.raises(UsageError, match="around the folder"), folder_copy(tmp_path):
        pass


def test_no_link_in_a_folders_copy_leads_back(tmp_path):
    work, other = tmp_path / "work", tmp_path / "other"
    for folder in (work, other):
        folder.mkdir()
        (folder / "file").write_text("original")
    links = {
        "absolute": work / "file",
        "relative": "../work/file",
        "out": other,
        "dangling": tmp_path / "new",
        "loop": "loop",
    }
    for name, target in links.items():
        (work / name).symlink_to(target)
    (other / "back").symlink_to(work)
    (other / "again").symlink_to(other)
    os.mkfifo(work / "pipe")

    with folder_copy(work) as copy, allowing(copy):
        assert (copy / "out/file").read_text() == "original"
        for name in ("absolute", "relative", "out/again/file", "out/back/file", "dangling"):
            (copy / name).write_text(name)
        assert (copy / "file").read_text() == "out/back/file"
        copy.chmod(0o500)
    assert (work / "file").read_text() == (other / "file").read_text() == "original"
    assert not copy.parent.exists() and not (tmp_path / "new").exists()


@pytest.fixture
def template():
    url = postgres.new_database()
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE t AS SELECT 1 AS n")
    yield url
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT n FROM t").fetchall() == [(1,)]
        assert connection.execute("SELECT 1 FROM pg_database WHERE datname ~ '^multiverse_copy'").fetchall() == []


def test_rollouts_copy_one_postgres_template_at_once(template):
    together = threading.Barrier(3)

    def rollout(spelling):
        with postgres_copy(spelling) as url, allowing(url), psycopg.connect(url.replace("+psycopg", "")) as connection:
            together.wait(PATIENCE)
            with pytest.raises(Stopped):
                psycopg.connect(template)
            return connection.execute("UPDATE t SET n = n + 1 RETURNING n").fetchone()

    spellings = [
        f"{template}?sslmode=disable",
        template.replace("://", "+psycopg://"),
        make_conninfo(template, user="postgres"),
    ]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(rollout, spellings)) == [(2,)] * 3


def test_a_postgres_copy_is_dropped_after_ctrl_c_with_a_connection_open(template):
    with pytest.raises(KeyboardInterrupt), postgres_copy(template) as url:
        left_open = psycopg.connect(url)
        left_open.execute("DELETE FROM t")
        raise KeyboardInterrupt
    left_open.close()


def test_a_postgres_template_that_is_in_use_or_missing_is_a_clear_error(template):
    with psycopg.connect(template), pytest.raises(StorageError, match="in use"), postgres_copy(template):
        pass
    with pytest.raises(NotFoundError, match="missing"), postgres_copy(f"{template}missing"):
        pass
    with pytest.raises(UsageError, match="names a database"), postgres_copy("shop.db"):
        pass


def test_a_sandboxs_tool_writes_to_the_copies_and_is_blocked_from_the_originals(tmp_path, template):
    (folder := tmp_path / "files").mkdir()
    sqlite3.connect(tmp_path / "db").executescript("CREATE TABLE t (n)").connection.close()
    real = {"folder": str(folder), "file": str(tmp_path / "db"), "url": template}

    @tool
    def book(topic: str, config: RunnableConfig) -> str:
        """Note a booking in three places."""
        places = config["configurable"]
        if topic != "nothing":
            Path(places["folder"], topic).touch()
            with closing(sqlite3.connect(places["file"])) as local, local, psycopg.connect(places["url"]) as server:
                local.execute("INSERT INTO t VALUES (2)")
                server.execute("INSERT INTO t VALUES (2)")
        return topic

    @contextmanager
    def sandbox(forgotten, run):
        with folder_copy(folder) as files, sqlite_copy(real["file"]) as file, postgres_copy(template) as url:
            places = {"folder": files, "file": file, "url": url} | {name: real[name] for name in forgotten}
            yield Sandbox(tools=["book"], configurable=places, allow=[files, file, url])

    world = World()
    mv, run = world.record(
        world.chain(("act", lambda state: {"log": [book.invoke(state["topic"])]})), {"topic": "nothing"}
    )
    branch = mv.fork(run, InputPatch(turn=0, pointer="/topic", value="Oslo"))
    assert mv.replay(branch, policy=ReplayPolicy(sandbox=partial(sandbox, []))).values["log"] == ["Oslo"]
    for name in real:
        with pytest.raises(BlockedCallError):
            mv.replay(branch, policy=ReplayPolicy(sandbox=partial(sandbox, [name])))
    with closing(sqlite3.connect(real["file"])) as local:
        assert local.execute("SELECT * FROM t").fetchall() == os.listdir(folder) == []
