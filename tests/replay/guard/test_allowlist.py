"""Each way of naming a folder, a server or a database allows that one, and nothing beside it."""

import asyncio
import socket
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import dataclass
from types import SimpleNamespace

import aiohttp
import aiosqlite
import asyncpg
import duckdb
import httpx
import psycopg
import psycopg2.pool
import psycopg_pool
import pytest
import requests
import sqlalchemy
import uvloop
from hypothesis import given
from hypothesis import strategies as st
from psycopg.conninfo import make_conninfo
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import sessionmaker

from langgraph_multiverse import UsageError
from langgraph_multiverse.replay.guard.allowlist import Allowlist
from langgraph_multiverse.replay.guard.resources import Endpoint, parse_address
from langgraph_multiverse.replay.guard.scope import Stopped
from tests.support import postgres
from tests.support.guarding import allowing
from tests.support.providers import LoopbackServer


@dataclass(slots=True)
class Wrapper:
    held: object


def test_a_folder_allows_what_is_in_it_and_no_way_out(tmp_path):
    inside, outside = tmp_path / "box", tmp_path / "box2"
    inside.mkdir()
    outside.write_text("kept")
    (inside / "link").symlink_to(outside)
    for entry in (inside, str(inside), Wrapper(str(inside)), Wrapper([inside])):
        with allowing(entry):
            (inside / "a").write_text("new")
            (inside / "a").rename(inside / "b")
            for escape in (
                lambda: (inside / "link").write_text("lost"),
                lambda: (inside / ".." / "box2").unlink(),
                lambda: (inside / "b").replace(outside),
                lambda: outside.replace(inside / "c"),
                lambda: (inside / "hard").hardlink_to(outside),
                lambda: subprocess.run(["true"]),
            ):
                with pytest.raises(Stopped):
                    escape()
    with allowing(inside):
        (inside / "link").unlink()
    assert outside.read_text() == "kept"


@pytest.fixture(scope="module")
def servers():
    with LoopbackServer() as allowed, LoopbackServer() as other:
        yield allowed, other


ADDRESSES = {
    "host:port": lambda port: f"localhost:{port}",
    "pair": lambda port: ("127.0.0.1", port),
    "URL": lambda port: f"http://user:secret@LOCALHOST:{port}/v1",
    "client": lambda port: httpx.Client(base_url=f"http://127.0.0.1:{port}", verify=False),
    "socket": lambda port: socket.create_connection(("127.0.0.1", port)),
    "wrapper": lambda port: Wrapper(SimpleNamespace(url=f"http://127.0.0.1:{port}")),
}


@pytest.mark.parametrize("kind", ADDRESSES)
async def test_an_address_allows_its_port_only(kind, servers):
    allowed, other = servers
    entry = ADDRESSES[kind](allowed.port)
    with allowing(entry):
        assert requests.get(allowed.url).ok and httpx.get(f"http://localhost:{allowed.port}", verify=False).is_success
        socket.create_connection(("localhost", allowed.port)).close()
        async with aiohttp.ClientSession(f"http://127.0.0.1:{allowed.port}") as session, session.get("/") as response:
            assert response.ok
        for reach in (lambda: requests.get(other.url), lambda: socket.create_connection(("localhost", other.port))):
            with pytest.raises(Stopped):
                reach()
    getattr(entry, "close", int)()
    assert other.connections == 0


@pytest.fixture(scope="module")
def databases():
    return postgres.new_database(), postgres.new_database()


POSTGRES = {
    "URL": lambda url: url.replace("127.0.0.1", "localhost"),
    "DSN": lambda url: make_conninfo(url, password="a b"),
    "psycopg": psycopg.connect,
    "psycopg, async": psycopg.AsyncConnection.connect,
    "psycopg pool": lambda url: psycopg_pool.ConnectionPool(url, open=False),
    "psycopg2": psycopg2.connect,
    "psycopg2 pool": lambda url: psycopg2.pool.SimpleConnectionPool(0, 1, url),
    "asyncpg": asyncpg.connect,
    "asyncpg pool": lambda url: asyncpg.create_pool(url, min_size=0),
    "engine": sqlalchemy.create_engine,
    "async engine": lambda url: create_async_engine(url.replace("://", "+asyncpg://")),
    "sessionmaker": lambda url: sessionmaker(sqlalchemy.create_engine(url)),
}


async def settled(value):
    return await value if hasattr(value, "__await__") else value


@pytest.mark.parametrize("kind", POSTGRES)
async def test_a_postgres_database_allows_no_other_on_its_server(kind, databases):
    allowed, other = databases
    entry = await settled(POSTGRES[kind](allowed))
    with allowing(Wrapper(entry)):
        with (
            psycopg.connect(allowed.replace("127.0.0.1", "localhost")) as three,
            closing(psycopg2.connect(allowed)) as two,
        ):
            assert three.execute("SELECT 1").fetchone() == (1,)
            two.cursor().execute("SELECT 1")
        async with asyncpg.create_pool(allowed, min_size=1) as pool:
            assert await pool.fetchval("SELECT 1") == 1
        for connect in (psycopg.connect, psycopg2.connect, asyncpg.connect, psycopg.AsyncConnection.connect):
            with pytest.raises(Stopped):
                await settled(connect(other))
    await settled(getattr(entry, "close", int)())


def through_engine(name):
    engine = sqlalchemy.create_engine(f"sqlite:///{name}")

    def execute(sql):
        with engine.begin() as connection:
            connection.exec_driver_sql(sql)

    return engine, execute


def through(connect):
    async def opened(name):
        connection = await settled(connect(name))

        async def execute(sql):
            await settled((await settled(connection.cursor())).execute(sql))

        return connection, execute

    return opened


@pytest.mark.parametrize("in_memory", [False, True])
@pytest.mark.parametrize(
    "opened", [through(sqlite3.connect), through(aiosqlite.connect), through(duckdb.connect), through_engine]
)
async def test_a_local_databases_connection_allows_that_database_only(opened, in_memory, tmp_path):
    with allowing():
        pass  # A first replay.
    names = [":memory:" if in_memory else str(tmp_path / name) for name in "ab"]
    (allowed, execute), (other, execute_other) = [await settled(opened(name)) for name in names]
    try:
        await settled(execute_other("SELECT 1"))
        with allowing(Wrapper(allowed)):
            await settled(execute("CREATE TABLE t (n INT)"))
            for run, sql in ((execute_other, "CREATE TABLE t (n INT)"), (execute, f"ATTACH '{tmp_path}/c' AS c")):
                with pytest.raises(Stopped):
                    await settled(run(sql))
    finally:
        for each in (allowed, other):
            await settled(getattr(each, "close", int)())


def test_an_object_in_memory_is_accepted_and_its_data_allows_nothing(tmp_path, servers):
    world = SimpleNamespace(
        separator="/", here=".", bookings={"hook": servers[1].url, "file": str(tmp_path)}, module=socket
    )
    world.itself = world
    with allowing(world, object(), {"K1": {"status": "booked"}}, None):
        for reach in (lambda: requests.get(servers[1].url), lambda: (tmp_path / "a").touch()):
            with pytest.raises(Stopped):
                reach()


@pytest.mark.parametrize("entry", ["", "localhost", "10.0.0.1", "unknown://user:hunter2@host"])
def test_text_that_names_no_place_is_refused(entry):
    with pytest.raises(UsageError, match="host:port") as refused:
        Allowlist([entry])
    assert "hunter2" not in str(refused.value)


@given(
    st.sampled_from(["", "postgresql://", "http://", "sqlite:///", "host="]), st.text(":/@[],?=' %0²ab", max_size=12)
)
def test_any_text_can_be_parsed_as_an_address(start, rest):
    assert isinstance(parse_address(start + rest), tuple)


@given(st.text("ab '\\=/%", min_size=1), st.integers(1, 65535))
def test_a_dsn_is_read_as_libpq_writes_it(database, port):
    assert parse_address(make_conninfo(host="db", port=port, dbname=database)) == (Endpoint("db", port, database),)


def test_a_transport_of_uvloop_that_was_opened_earlier_is_stopped_unless_allowed(servers):
    async def main():
        transport, _ = await asyncio.get_running_loop().create_connection(asyncio.Protocol, *address)
        with allowing(), pytest.raises(Stopped):
            transport.write(b"GET")
        with allowing(address):
            transport.write(b"")
        transport.close()

    address = ("127.0.0.1", servers[0].port)
    uvloop.run(main())
