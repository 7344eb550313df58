"""Drivers that work in native code. Each is stopped on a connection opened earlier, which stays usable."""

import asyncio
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path

import aiosqlite
import asyncpg
import duckdb
import grpc
import psycopg
import psycopg2.extras
import psycopg2.pool
import psycopg_pool
import pytest
import sqlalchemy
import uvloop
from langchain.agents.middleware import after_agent, wrap_model_call
from langgraph.graph import StateGraph
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from langgraph_multiverse import BlockedCallError, InputPatch, Multiverse, MultiverseSaver
from langgraph_multiverse.replay.guard.scope import Stopped
from tests.support import postgres
from tests.support.guarding import allowing, graph_of_action, record_action
from tests.support.shapes import HELLO, Log, World, assert_reproduces
from tests.support.waiting import PATIENCE

OTHER_TOPIC = InputPatch(turn=0, pointer="/topic", value="other")
CREATE, INSERT, COUNT = "CREATE TABLE debits (n INT)", "INSERT INTO debits VALUES (1)", "SELECT count(*) FROM debits"


def assert_stopped(debit, count):
    mv, run = record_action(debit)
    replay = mv.replay(run)
    assert_reproduces(replay, run)
    assert replay.trust.served_nodes == ("act",)
    with pytest.raises(BlockedCallError):
        mv.replay(mv.fork(run, OTHER_TOPIC))
    assert count() == 1
    debit()
    assert count() == 2


def in_transaction(db):
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.execute(INSERT)


SQLITE = {
    "execute": lambda db: db.execute(INSERT),
    "cursor": lambda db: db.cursor().execute("/* ; */ -- select\nINSERT INTO debits VALUES (:n)", {"n": 1}),
    "with": lambda db: db.execute("WITH one AS (SELECT 1) INSERT INTO debits SELECT * FROM one"),
    "executemany": lambda db: db.executemany("INSERT INTO debits VALUES (?)", iter([(1,)])),
    "executescript": lambda db: db.executescript(f"SELECT ';'; {INSERT}"),
    "transaction": in_transaction,
}


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize("way", SQLITE)
def test_a_write_to_sqlite_is_stopped(way, in_memory, tmp_path):
    with closing(sqlite3.connect(":memory:" if in_memory else tmp_path / "db", isolation_level=None)) as db:
        db.execute(CREATE)
        assert_stopped(lambda: SQLITE[way](db), lambda: db.execute(COUNT).fetchone()[0])
        assert not db.in_transaction


def test_sqlites_other_ways_of_writing_are_stopped(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db")) as db, closing(sqlite3.connect(":memory:")) as empty:
        db.executescript(f"{CREATE}; INSERT INTO debits VALUES (x'00')")
        statements = [
            CREATE,
            "VACUUM",
            f"VACUUM INTO '{tmp_path}/b'",
            "PRAGMA user_version = 2",
            "PRAGMA journal_mode=WAL",
        ]
        writes = [
            lambda: empty.backup(db),
            lambda: db.blobopen("debits", "n", 1),
            lambda: sqlite3.connect(tmp_path / "b"),
        ]
        for write in [*writes, *(lambda sql=sql: db.execute(sql) for sql in statements)]:
            with allowing(), pytest.raises(Stopped):
                write()


@pytest.mark.parametrize("driver", [sqlite3, duckdb])
def test_reading_a_local_database_and_working_in_ones_own_pass(driver, tmp_path):
    with closing(driver.connect(str(tmp_path / "db"))) as db:
        db.execute(CREATE)

    def work():
        with closing(driver.connect(str(tmp_path / "db"))) as db, closing(driver.connect(":memory:")) as own:
            db.execute(f"WITH n AS ({COUNT}) SELECT * FROM n").fetchall()
            db.execute("PRAGMA table_info('debits')").fetchall()
            db.execute("CREATE TEMP TABLE notes (n INT)")
            if driver is sqlite3:
                db.executescript("PRAGMA foreign_keys = ON; CREATE TABLE IF NOT EXISTS debits (n INT)")
            own.execute(CREATE)
            own.cursor().execute(INSERT)

    mv, run = record_action(work)
    assert mv.replay(run).trust.served_nodes == ()


DUCKDB = {
    "execute": lambda db: db.execute(f"SELECT 1; {INSERT}"),
    "sql": lambda db: db.cursor().sql(INSERT),
    "module": lambda db: duckdb.execute(INSERT, connection=db),
    "executemany": lambda db: db.executemany("INSERT INTO debits VALUES (?)", [[1]]),
    "relation": lambda db: db.sql("SELECT 1").insert_into("debits"),
}


@pytest.mark.parametrize("way", DUCKDB)
def test_a_write_to_duckdb_is_stopped(way, tmp_path):
    with duckdb.connect(tmp_path / "db") as db:
        db.execute(CREATE)
        assert_stopped(lambda: DUCKDB[way](db), lambda: db.execute(COUNT).fetchall()[0][0])


def test_duckdb_writes_no_file_even_from_a_replays_own_database(tmp_path):
    with allowing(), duckdb.connect() as own:
        for write in (
            lambda: own.execute(f"COPY (SELECT 1) TO '{tmp_path}/a.csv'"),
            lambda: own.execute(f"EXPORT DATABASE '{tmp_path}/all'"),
            lambda: own.sql("SELECT 1").write_parquet(f"{tmp_path}/a.parquet"),
            lambda: duckdb.connect(tmp_path / "new"),
        ):
            with pytest.raises(Stopped):
                write()
    assert list(tmp_path.iterdir()) == []


@pytest.fixture(scope="module")
def admin():
    url = postgres.new_database()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(CREATE)
        yield url, connection


@pytest.fixture
def ledger(admin):
    """A database's URL, and a function that counts its debits."""
    url, connection = admin
    connection.execute("DELETE FROM debits")
    return url, lambda: connection.execute(COUNT).fetchone()[0]


@contextmanager
def new_connections(connect, url):
    def debit():
        with closing(connect(url)) as connection:
            connection.cursor().execute(INSERT)
            connection.commit()

    yield debit


@contextmanager
def psycopg_connection(url, write):
    def debit():
        with connection.transaction():
            write(connection.cursor())

    with psycopg.connect(url) as connection:
        yield debit


def copy_a_row(cursor):
    with cursor.copy("COPY debits FROM STDIN") as copy:
        copy.write_row([1])


@contextmanager
def psycopg_pool_of_one(url):
    def debit():
        with pool.connection() as connection:
            connection.execute(INSERT)

    check = psycopg_pool.ConnectionPool.check_connection
    with psycopg_pool.ConnectionPool(url, min_size=1, check=check, timeout=PATIENCE) as pool:
        yield debit


@contextmanager
def psycopg2_connection(url):
    def debit():
        with connection, connection.cursor(cursor_factory=psycopg2.extras.DictCursor) as cursor:
            cursor.execute(INSERT)

    with closing(psycopg2.connect(url)) as connection:
        yield debit


@contextmanager
def orm_session(url):
    def debit():
        with Session(engine) as session, session.begin():
            session.execute(sqlalchemy.text(INSERT))

    engine = sqlalchemy.create_engine(url, pool_size=1, max_overflow=0, pool_pre_ping=True)
    yield debit
    engine.dispose()


POSTGRES = {
    "psycopg, new": lambda url: new_connections(psycopg.connect, url),
    "psycopg": lambda url: psycopg_connection(url, lambda cursor: cursor.execute(INSERT)),
    "psycopg, copy": lambda url: psycopg_connection(url, copy_a_row),
    "psycopg, pool": psycopg_pool_of_one,
    "psycopg2, new": lambda url: new_connections(psycopg2.connect, url),
    "psycopg2": psycopg2_connection,
    "SQLAlchemy": lambda url: orm_session(url.replace("://", "+psycopg://")),
    "SQLAlchemy, psycopg2": lambda url: orm_session(url.replace("://", "+psycopg2://")),
}


@pytest.mark.parametrize("driver", POSTGRES)
def test_a_query_to_postgres_is_stopped(driver, ledger):
    url, count = ledger
    with POSTGRES[driver](url) as debit:
        assert_stopped(debit, count)


def test_sqlalchemy_keeps_a_stopped_connection_and_its_database_in_memory():
    with sqlalchemy.create_engine("sqlite://").connect() as connection:
        execute = connection.exec_driver_sql
        execute(CREATE)
        assert_stopped(lambda: execute(INSERT), lambda: execute(COUNT).scalar())


@asynccontextmanager
async def asyncpg_pool(url):
    async with asyncpg.create_pool(url, min_size=1, max_size=1) as pool:
        yield lambda: pool.execute(INSERT)


@asynccontextmanager
async def asyncpg_transaction(url):
    async def debit():
        async with connection.transaction():
            await connection.execute(INSERT)

    connection = await asyncpg.connect(url)
    yield debit
    await connection.close()


@asynccontextmanager
async def asyncpg_statement(url):
    connection = await asyncpg.connect(url)
    statement = await connection.prepare(INSERT)
    yield lambda: statement.fetch()
    await connection.close()


@asynccontextmanager
async def psycopg_async_pool(url):
    async def debit():
        async with pool.connection() as connection:
            await connection.execute(INSERT)

    async with psycopg_pool.AsyncConnectionPool(url, min_size=1, open=False) as pool:
        yield debit


@asynccontextmanager
async def async_engine(url):
    async def debit():
        async with engine.begin() as connection:
            await connection.exec_driver_sql(INSERT)

    engine = create_async_engine(url.replace("://", "+asyncpg://"), pool_size=1, max_overflow=0)
    yield debit
    await engine.dispose()


async def assert_stopped_async(debit, count):
    mv = Multiverse(graph_of_action(debit, is_async=True)[1])
    async with asyncio.timeout(PATIENCE):
        await mv.graph.ainvoke({"topic": "first"}, {"configurable": {"thread_id": "t"}})
        assert (await mv.areplay("t")).trust.served_nodes == ("act",)
        with pytest.raises(BlockedCallError):
            await mv.areplay(mv.fork("t", OTHER_TOPIC))
        assert count() == 1
        await debit()
    assert count() == 2


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
@pytest.mark.parametrize(
    "driver", [asyncpg_pool, asyncpg_transaction, asyncpg_statement, psycopg_async_pool, async_engine]
)
def test_an_async_query_to_postgres_is_stopped(driver, run, ledger):
    async def main():
        async with driver(ledger[0]) as debit:
            await assert_stopped_async(debit, ledger[1])

    run(main())


async def test_a_write_through_aiosqlite_is_stopped(tmp_path):
    async with aiosqlite.connect(tmp_path / "db") as db:
        await db.execute(CREATE)
        await assert_stopped_async(lambda: db.execute(INSERT), lambda: db.total_changes)


@pytest.fixture
def grpc_server():
    """Its address, and the requests that it has had."""
    requests = []
    handlers = {"Debit": grpc.unary_unary_rpc_method_handler(lambda request, _: requests.append(request) or b"")}
    server = grpc.server(ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("Bank", handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}", requests
    server.stop(None).wait()


DIRECT = [("grpc.enable_http_proxy", 0)]


def test_a_grpc_call_is_stopped_unless_its_server_is_allowed(grpc_server):
    address, requests = grpc_server
    with grpc.insecure_channel(address, DIRECT) as channel:
        debit = channel.unary_unary("/Bank/Debit")
        assert_stopped(lambda: debit(b"1"), lambda: len(requests))
        for entry in (address, channel):
            with allowing(entry):
                debit.future(b"1").result()
    assert len(requests) == 4


async def test_an_async_grpc_call_is_stopped_unless_its_channel_is_allowed(grpc_server):
    address, requests = grpc_server
    async with grpc.aio.insecure_channel(address, DIRECT) as channel:
        debit = channel.unary_unary("/Bank/Debit")
        await assert_stopped_async(lambda: debit(b"1"), lambda: len(requests))
        with allowing(channel):
            await debit(b"1")
    assert len(requests) == 3


def test_a_routers_write_is_blocked(tmp_path):
    world = World()
    builder = StateGraph(Log).add_node("a", lambda state: {"log": ["a"]}).add_edge("__start__", "a")
    builder.add_conditional_edges("a", lambda state: (tmp_path / "routed").touch() or "__end__")
    mv, run = world.record(builder.compile(world.saver))
    (tmp_path / "routed").unlink()
    with pytest.raises(BlockedCallError, match="router"):
        mv.replay(run)
    assert not (tmp_path / "routed").exists()


def test_no_replay_or_analysis_makes_a_middlewares_debit_or_saves_its_answer(tmp_path):
    @wrap_model_call
    def billing(request, handler):
        response = handler(request)
        with db:
            db.execute(INSERT)
        return response

    @after_agent
    def save(state, runtime):
        (tmp_path / "ticket").write_text(state["messages"][-1].text)

    with closing(sqlite3.connect(tmp_path / "billing", check_same_thread=False)) as db:
        db.execute(CREATE)
        world = World(MultiverseSaver(tmp_path / "runs.db"))
        model = world.model({"name": "get_fare", "args": {"city": "Oslo"}})
        mv, run = world.record(
            world.agent(model, [world.tool()], middleware=[billing, save], system_prompt="Deny. Be brief."), HELLO
        )
        assert_reproduces(mv.replay(run), run)
        for analyse in (mv.attribute, mv.repair):
            assert analyse(run, lambda outputs: False).verdict == "inconclusive"
        assert db.execute(COUNT).fetchone() == (2,)
    assert (tmp_path / "ticket").read_text() == run.values["messages"][-1].text


FIRST_REPLAY = """
import csv, sqlite3
from tests.support.guarding import record_action

db, file = sqlite3.connect(":memory:"), open(__import__("sys").argv[1], "w")
db.execute("CREATE TABLE debits (n)")
cursor, writer = db.cursor(), csv.writer(file)
actions = [lambda: cursor.execute("INSERT INTO debits VALUES (1)")]
actions += [lambda: writer.writerow("x"), lambda: file.write("x")]
for mv, run in [record_action(action) for action in actions]:
    assert mv.replay(run).trust.served_nodes == ("act",)
assert db.total_changes == 1
"""


def test_what_was_opened_before_a_processs_first_replay_is_guarded(tmp_path):
    subprocess.run([sys.executable, "-c", FIRST_REPLAY, tmp_path / "rows"], cwd=Path(__file__).parents[3], check=True)
    assert (tmp_path / "rows").read_text() == "x\nx"
