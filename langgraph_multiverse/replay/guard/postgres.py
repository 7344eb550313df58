"""Connections and queries to PostgreSQL, through psycopg 2 and 3 and asyncpg.

Every query counts, as every HTTP request does: a `SELECT` may call a function that writes. Each is stopped before
the driver has sent or noted anything, and rolling back or returning a connection always passes.
"""

from typing import Any

from langgraph_multiverse.compat import drivers
from langgraph_multiverse.replay.guard.gates import Patches, gate, methods, unguarded
from langgraph_multiverse.replay.guard.resources import Endpoint, postgres_databases
from langgraph_multiverse.replay.guard.scope import Action


def psycopg_database(connection: Any) -> tuple[Endpoint, ...]:
    """Where a connection of psycopg 2 or 3 leads."""
    if connection.closed:
        return ()
    info = connection.info
    return postgres_databases("", {"host": info.host, "port": info.port, "dbname": info.dbname})


def psycopg_pool_database(pool: object) -> tuple[Endpoint, ...]:
    """Where a psycopg 3 pool leads, if that can be told."""
    settings = drivers.psycopg_pool_settings(pool)
    return postgres_databases(*settings) if settings else ()


def asyncpg_database(owner: object) -> tuple[Endpoint, ...]:
    """Where an asyncpg connection leads, or one of its statements, cursors or transactions."""
    return postgres_databases("", drivers.asyncpg_settings(owner))


def asyncpg_pool_database(pool: object) -> tuple[Endpoint, ...]:
    """Where an asyncpg pool leads."""
    return postgres_databases(*drivers.asyncpg_pool_settings(pool))


def _action(what: str, databases: tuple[Endpoint, ...]) -> Action:
    return Action(f"{what} to PostgreSQL" + (f" at {databases[0]}" if databases else ""), resources=databases)


def _connect(dsn: str = "", **settings: Any) -> Action:
    return _action("a connection", postgres_databases(dsn, settings))


def _asyncpg_connect(*, addr: Any, params: Any, **_: object) -> Action:
    return _connect(**drivers.asyncpg_server(addr, params))


_CURSOR = gate(lambda cursor, /, *_, **__: _action("a query", psycopg_database(cursor.connection)))
_CONNECTION = gate(lambda connection, /, *_, **__: _action("a query", psycopg_database(connection)))
_CONNECT = gate(lambda cls, conninfo, **settings: _connect(conninfo, **settings))
_POOL = gate(lambda pool, /, *_, **__: _action("a connection", psycopg_pool_database(pool)))
_ASYNCPG = gate(lambda owner, /, *_, **__: _action("a query", asyncpg_database(owner)))
_FETCHES = "fetch fetchval fetchrow fetchmany executemany"
PATCHES: Patches = {
    "psycopg": {
        # `psycopg.connect` was bound on import, so it is the first thing it calls that is wrapped.
        "Connection._get_connection_params": _CONNECT,
        "AsyncConnection._get_connection_params": _CONNECT,
        **methods("Connection", "tpc_commit tpc_rollback", _CONNECTION),
        **methods("AsyncConnection", "tpc_commit tpc_rollback", _CONNECTION),
        **methods("Cursor", "execute executemany stream copy", _CURSOR),
        **methods("AsyncCursor", "execute executemany stream copy", _CURSOR),
        "ServerCursor.execute": _CURSOR,
        "AsyncServerCursor.execute": _CURSOR,
    },
    "psycopg_pool": {
        **methods("ConnectionPool", "open getconn", _POOL),
        **methods("AsyncConnectionPool", "open getconn", _POOL),
        **methods("ConnectionPool", "putconn close", unguarded),
        **methods("AsyncConnectionPool", "putconn close", unguarded),
    },
    "psycopg2": {"_connect": gate(lambda dsn, **_: _connect(dsn))},
    "psycopg2.extensions": {
        **methods("cursor", "execute executemany callproc copy_from copy_to copy_expert", _CURSOR),
        **methods("connection", "lobject tpc_commit tpc_rollback", _CONNECTION),
    },
    "asyncpg.connect_utils": {"_connect_addr": gate(_asyncpg_connect)},
    "asyncpg.connection": {
        **methods("Connection", f"{_FETCHES} execute prepare add_listener set_type_codec", _ASYNCPG),
        **methods("Connection", "copy_from_table copy_from_query copy_to_table copy_records_to_table", _ASYNCPG),
        "Connection.set_builtin_type_codec": _ASYNCPG,
        **methods("Connection", "close reset remove_listener _cancel", unguarded),
    },
    "asyncpg.prepared_stmt": methods("PreparedStatement", f"{_FETCHES} explain", _ASYNCPG),
    "asyncpg.cursor": {
        **methods("Cursor", "_init fetch fetchrow forward", _ASYNCPG),
        "CursorIterator.__anext__": _ASYNCPG,
    },
    "asyncpg.transaction": {
        "Transaction.start": _ASYNCPG,
        **methods("Transaction", "__aexit__ commit rollback", unguarded),
    },
    "asyncpg.pool": {
        **methods(
            "Pool",
            "_async__init__ _acquire",
            gate(lambda pool, /, *_, **__: _action("a connection", asyncpg_pool_database(pool))),
        ),
        **methods("Pool", "release close", unguarded),
    },
}
