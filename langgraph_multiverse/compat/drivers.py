"""Where other libraries' connections keep the address that they lead to."""

import gc
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def psycopg_pool_settings(pool: Any) -> tuple[str, dict[str, Any]] | None:
    """A pool's connection string and keywords. Where they are functions, those of an idle connection, if any."""
    if not callable(pool.conninfo) and not callable(pool.kwargs):
        return pool.conninfo or "", pool.kwargs or {}
    return next(((idle.info.dsn, {}) for idle in list(pool._pool)), None)


def asyncpg_pool_settings(pool: Any) -> tuple[str, dict[str, Any]]:
    """An asyncpg pool's connection string and keywords."""
    return next(iter(pool._connect_args), None) or "", pool._connect_kwargs


def asyncpg_server(address: str | tuple[str, int], parameters: Any) -> dict[str, Any]:
    """An asyncpg connection's server, as libpq's keywords. A Unix socket's address is "folder/.s.PGSQL.port"."""
    host, port = address.rsplit("/.s.PGSQL.", 1) if isinstance(address, str) else address[:2]
    return {"host": host, "port": port, "dbname": parameters.database}


def asyncpg_settings(owner: Any) -> dict[str, Any]:
    """The server of an asyncpg connection, or of the one that a statement, cursor or transaction belongs to."""
    connection = getattr(owner, "_connection", owner)
    return asyncpg_server(connection._addr, connection._params)


def grpc_core_channel(owner: object) -> object:
    """The native channel under a channel, an intercepted channel or one of their methods."""
    while hasattr(owner, "_channel"):
        owner = owner._channel
    return owner


def grpc_target(owner: object) -> str | None:
    """The target of a channel or of one of its methods. The asyncio ones do not keep it."""
    while owner is not None and not hasattr(owner, "_target"):
        owner = getattr(owner, "_channel", None)
    target = getattr(owner, "_target", None)
    return target.decode() if isinstance(target, bytes) else target


def aiohttp_url(session: Any, url: Any) -> Any:
    """A request's whole URL, with its session's base URL applied."""
    return session._build_url(url)


def in_aiosqlite_thread(connection: Any, function: Callable[[Any], T]) -> T:
    """Call a function with the `sqlite3` connection inside, in the only thread that may use it, and wait."""
    inner, done = connection._conn, Future[T]()

    def run() -> None:
        try:
            done.set_result(function(inner))
        except Exception as error:
            done.set_exception(error)

    connection._tx.put_nowait((None, run))
    return done.result()


def psycopg2_pool_settings(pool: Any) -> tuple[str, dict[str, Any]]:
    """A psycopg 2 pool's connection string and keywords."""
    return next(iter(pool._args), None) or pool._kwargs.get("dsn", ""), pool._kwargs


def csv_file(writer: object) -> Any:
    """The file of a `csv.writer`, which keeps only that file's bound `write`."""
    return next((held.__self__ for held in gc.get_referents(writer) if hasattr(held, "__self__")), None)


def duckdb_connection(relation: object) -> Any:
    """A relation's connection. Before DuckDB 2 there is no way to it."""
    return vars(relation).get("_con") if hasattr(relation, "__dict__") else getattr(relation, "_con", None)
