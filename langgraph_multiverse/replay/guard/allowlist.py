"""The folders, addresses and connections that a sandbox's code may touch."""

import inspect
import io
import ipaddress
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from langgraph_multiverse.compat import drivers
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.replay.guard import duckdb, grpc, network, postgres, sqlite
from langgraph_multiverse.replay.guard.gates import call_in
from langgraph_multiverse.replay.guard.resources import (
    Endpoint,
    Lookup,
    Resource,
    endpoint,
    file_at,
    host_name,
    parse_address,
    postgres_databases,
    socket_address,
)
from langgraph_multiverse.replay.guard.scope import Action

_DEPTH = 2  # A wrapper's attributes, and theirs. Further down lie the objects of the whole program.
_MEMBERS = 1000  # Far more than an object has attributes. A bigger collection is data, and is not searched through.


class Allowlist:
    """`Sandbox.allow`, in a form that actions can be checked against.

    Everything in it is turned into resources: files and folders, servers, and databases in memory. So allowing a
    connection allows what it leads to, by any driver and over new connections too.
    """

    def __init__(self, allowed: Iterable[object]) -> None:
        # Kept, since a database in memory is known by its connection's id.
        self._allowed = [allowed] if isinstance(allowed, str | os.PathLike) else list(allowed)
        self._resources: set[Resource] = call_in(None, lambda: {r for each in self._allowed for r in _named(each)})
        self._endpoints = [each for each in self._resources if isinstance(each, Endpoint)]

    def permits(self, action: Action) -> bool:
        """Whether all that the action touches is allowed. One that does not say what it touches never is."""
        return bool(action.resources) and all(map(self._covers, action.resources))

    def _covers(self, resource: Resource) -> bool:
        if isinstance(resource, Path):
            return not self._resources.isdisjoint((resource, *resource.parents))
        if isinstance(resource, Lookup):
            return any(resource.host == each.host for each in self._endpoints)
        if isinstance(resource, Endpoint):
            # Only numbers are compared by what a name resolves to: two names of one proxy are different servers.
            return any(
                (each.host, each.port) == (resource.host, resource.port) and each.database in (None, resource.database)
                for each in (self._endpoints + self._numeric if _is_numeric(resource.host) else self._endpoints)
            )
        return resource in self._resources

    @cached_property
    def _numeric(self) -> list[Endpoint]:
        """The allowed servers by their IP addresses, which is all that a socket knows of them."""
        found = []
        for each in self._endpoints:
            if each.host != "localhost" and not each.host.startswith(("/", "\0")):
                with suppress(OSError, UnicodeError):
                    answers = call_in(None, socket.getaddrinfo, each.host, None)
                    found += [Endpoint(host_name(answer[4][0]), each.port, each.database) for answer in answers]
        return found


def _is_numeric(host: str) -> bool:
    with suppress(ValueError):
        return bool(ipaddress.ip_address(host))
    return host == "localhost"


def _named(entry: object) -> Iterable[Resource]:
    """What one entry of `allow` stands for."""
    if not isinstance(entry, str):
        return _held_by(entry, _DEPTH)
    if found := parse_address(entry):
        return found
    if "://" in entry or not entry or _is_numeric(host_name(entry)):
        # The text is not repeated, as it may hold a password.
        raise UsageError(
            "An entry of `allow` names neither a file nor a server with its port. "
            'Give a path, "host:port", a URL such as "postgresql://host/database", or the connection itself.'
        )
    return [file_at(entry)]


def _held_by(value: object, depth: int) -> Iterator[Resource]:
    """What an object leads to: itself if it is a path, an address or a connection, or else those among its members."""
    if isinstance(value, os.PathLike):
        yield file_at(value)
    elif isinstance(value, tuple) and len(value) == 2 and isinstance(value[0], str) and type(value[1]) is int:
        yield endpoint(*value)
    elif reader := _reader_for(value):
        try:
            yield from reader(value)
        except Exception as error:
            # A wrapper may well hold a connection that it has finished with.
            if depth == _DEPTH:
                raise UsageError(f"A {type(value).__name__} in `allow` cannot say where it leads: {error}") from error
    elif depth and not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)):
        is_collection = isinstance(value, Mapping | list | tuple | set | frozenset) and not hasattr(value, "_fields")
        for member in islice(_members(value), _MEMBERS):
            if not isinstance(member, str):
                yield from _held_by(member, depth - 1)
            elif depth == _DEPTH or not is_collection:  # Text in a wrapper's collections is its data.
                yield from parse_address(member) or _existing_path(member)


def _members(value: object) -> Iterable[object]:
    """An object's attributes, or a collection's items."""
    if isinstance(value, Mapping):
        return value.values() if isinstance(value, dict) else ()
    if isinstance(value, list | tuple | set | frozenset):
        return value
    # Properties are not read: one might connect to something.
    slots = [
        name for cls in type(value).__mro__ for name, slot in vars(cls).items() if inspect.ismemberdescriptor(slot)
    ]
    return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]


def _existing_path(text: str) -> list[Resource]:
    """An attribute's text as a path, if it is clearly one: "/" or "data" is more likely a separator or a name."""
    if not text.strip("./\\") or "\0" in text:
        return []
    is_new_file = os.path.isabs(text) and len(Path(text).parts) > 2 and os.path.isdir(os.path.dirname(text))
    is_path = os.path.isfile(text) or (os.sep in text and os.path.isdir(text)) or is_new_file
    return [file_at(text)] if is_path else []


def _engine(engine: Any) -> Iterable[Resource]:
    """Where a SQLAlchemy engine leads."""
    url = engine.url
    if url.get_backend_name() == "postgresql":
        return postgres_databases(
            "", {"host": url.host, "port": url.port, "dbname": url.database, "user": url.username, **url.query}
        )
    if url.get_backend_name() not in ("sqlite", "duckdb") or engine.dialect.is_async:
        return parse_address(url.render_as_string())
    # Only a connection knows its database for sure: it may be in memory, or be made by a `creator`.
    with closing(engine.raw_connection()) as connection:
        return [*parse_address(url.render_as_string()), *_held_by(connection.driver_connection, 1)]


def _session(session: Any) -> Iterable[Resource]:
    return _held_by(session.bind, 1)


def _open_file(file: object) -> Iterable[Resource]:
    return [file_at(name)] if isinstance(name := getattr(file, "name", None), str) else []


_READERS: dict[tuple[str, str], Callable[[Any], Iterable[Resource]]] = {
    ("sqlite3", "Connection"): lambda connection: sqlite.databases(connection).values(),
    ("sqlite3", "Cursor"): lambda cursor: _held_by(cursor.connection, 0),
    ("aiosqlite", "Connection"): lambda connection: drivers.in_aiosqlite_thread(connection, sqlite.databases).values(),
    ("duckdb", "DuckDBPyConnection"): duckdb.databases,
    ("psycopg", "BaseConnection"): postgres.psycopg_database,
    ("psycopg2", "connection"): postgres.psycopg_database,
    ("psycopg2", "AbstractConnectionPool"): lambda pool: postgres_databases(*drivers.psycopg2_pool_settings(pool)),
    ("psycopg_pool", "BasePool"): postgres.psycopg_pool_database,
    ("asyncpg", "Connection"): postgres.asyncpg_database,
    ("asyncpg", "PoolConnectionProxy"): postgres.asyncpg_database,
    ("asyncpg", "Pool"): postgres.asyncpg_pool_database,
    ("sqlalchemy", "Engine"): _engine,
    ("sqlalchemy", "AsyncEngine"): lambda engine: _engine(engine.sync_engine),
    ("sqlalchemy", "Connection"): lambda connection: _held_by(connection.connection.driver_connection, 1),
    ("sqlalchemy", "AsyncConnection"): lambda connection: _engine(connection.sync_engine),
    ("sqlalchemy", "Session"): _session,
    ("sqlalchemy", "AsyncSession"): _session,
    ("sqlalchemy", "sessionmaker"): lambda maker: _held_by(maker.kw.get("bind"), 1),
    ("sqlalchemy", "async_sessionmaker"): lambda maker: _held_by(maker.kw.get("bind"), 1),
    ("sqlalchemy", "URL"): lambda url: parse_address(url.render_as_string()),
    ("httpx", "BaseClient"): lambda client: parse_address(str(client.base_url)),
    ("httpx2", "BaseClient"): lambda client: parse_address(str(client.base_url)),
    ("httpx", "URL"): lambda url: parse_address(str(url)),
    ("httpx2", "URL"): lambda url: parse_address(str(url)),
    ("grpc", "Channel"): lambda channel: [grpc.server_of(channel)],
    ("socket", "socket"): lambda sock: socket_address(network.peer_of(sock)),
}
"""By package and class, what a connection leads to. Names are compared so that no driver has to be imported."""


def _reader_for(value: object) -> Callable[[Any], Iterable[Resource]] | None:
    """The function that tells where this connection, client or open file leads. None for any other object."""
    if isinstance(value, io.IOBase):
        return _open_file
    names = ((str(cls.__module__).partition(".")[0].lstrip("_"), cls.__name__) for cls in type(value).__mro__)
    return next((_READERS[name] for name in names if name in _READERS), None)
