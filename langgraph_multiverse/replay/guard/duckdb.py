"""Writes to DuckDB databases, and the files that DuckDB writes. A query that only reads passes."""

import re
import sys
from contextlib import closing
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from langgraph_multiverse.compat.drivers import duckdb_connection
from langgraph_multiverse.replay.guard import files
from langgraph_multiverse.replay.guard.gates import Describe, Function, Patches, Wrapper, ask, gate, methods
from langgraph_multiverse.replay.guard.resources import Handle, Resource, file_at
from langgraph_multiverse.replay.guard.scope import Action, is_isolated
from langgraph_multiverse.replay.guard.scratch import is_scratch

_READS = frozenset({"SELECT", "TRANSACTION", "SET", "VARIABLE_SET", "PRAGMA", "LOAD", "PREPARE"})
_TEMPORARY = re.compile(r"\s*create\s+(or\s+replace\s+)?temp(orary)?\s", re.I)
_OTHER_FILE = re.compile(r"(?:\bto|^\s*(?:attach|export)(?:\s+(?:database|if|not|exists))*)\b\s*(?:'([^']*)')?", re.I)
_DATABASES = "SELECT path FROM duckdb_databases() WHERE NOT internal AND NOT readonly"

_memories: WeakKeyDictionary[Any, Handle | None] = WeakKeyDictionary()
"""For a connection, what stands for its database in memory, which its cursors share. None if a replay made that."""


def _memory_of(connection: object) -> Handle | None:
    return _memories.get(connection, Handle(id(connection)))


def databases(connection: Any) -> list[Resource]:
    """The databases that a connection can write to."""
    # On the connection itself, a query would throw away a result that is still being read.
    with closing(connection.cursor()) as cursor:
        paths = [path for (path,) in cursor.execute(_DATABASES).fetchall()]
    return list(filter(None, (_file_named(path) if path else _memory_of(connection) for path in paths)))


def _file_named(name: str) -> Resource:
    # Such as "s3://..." or "md:...", which no allowlist can name.
    return Handle(0) if re.match(r"\w\w+:", name) else file_at(name)


def _write(written: list[Resource]) -> Action | None:
    """The action of writing to these, unless they are all scratch files."""
    real = tuple(each for each in written if not (isinstance(each, Path) and is_scratch(each)))
    if not real:
        return None
    return Action("a write by DuckDB" + (f" to {real[0]}" if isinstance(real[0], Path) else ""), resources=real)


def _written(connection: object, kind: str, sql: str) -> list[Resource]:
    """The databases and files that one statement would change."""
    if kind in _READS or _TEMPORARY.match(sql) or (kind == "EXPLAIN" and not re.search(r"\banaly[sz]e\b", sql, re.I)):
        return []
    if kind in ("COPY", "EXPORT", "ATTACH") and (others := _OTHER_FILE.findall(sql)):
        return [_file_named(name) if name else Handle(0) for name in others]
    return databases(connection)


def _execute(connection: Any, query: Any, *_: object, **__: object) -> Action | None:
    try:
        statements = connection.extract_statements(query) if isinstance(query, str) else [query]
        kinds = [(statement.type.name, statement.query) for statement in statements]
    except (sys.modules["duckdb"].Error, AttributeError):
        kinds = [("INVALID", "")]
    return _write([each for kind, sql in kinds for each in _written(connection, kind, sql)])


def _change(connection: object, *_: object, **__: object) -> Action | None:
    return _write(databases(connection) if connection else [Handle(0)])


def _export(owner: object, file_name: object, *_: object, **__: object) -> Action | None:
    return _write([_file_named(str(file_name))])


def _on_default(describe: Describe) -> Wrapper:
    """Gate one of the module's functions, which use its default connection unless they are given one."""

    def described(*args: Any, connection: object = None, **kwargs: Any) -> Action | None:
        return describe(connection or sys.modules["duckdb"].default_connection(), *args, **kwargs)

    return gate(described)


def _new_file(database: object) -> Action | None:
    if not str(database) or str(database).startswith(":"):
        return None
    where = _file_named(str(database))
    if not isinstance(where, Path):
        return Action("a connection by DuckDB")
    return None if where.exists() else files.change("a new DuckDB database at", where)


def _note_connection(connect: Function) -> Function:
    """Wrap `connect`, to ask before it makes a file, and to know a database in memory that a replay made."""

    @wraps(connect)
    def noted(database: object = ":memory:", *args: Any, **kwargs: Any) -> Any:
        ask(_new_file, database)
        connection = connect(database, *args, **kwargs)
        if is_isolated() and database in ("", ":memory:"):
            _memories[connection] = None
        return connection

    return noted


def _note_cursor(cursor: Function) -> Function:
    """Wrap `cursor`, whose result is another connection to the same database."""

    @wraps(cursor)
    def noted(connection: object, *args: Any, **kwargs: Any) -> Any:
        twin = cursor(connection, *args, **kwargs)
        _memories[twin] = _memory_of(connection)
        return twin

    return noted


_QUERIES, _APPENDS = "execute executemany sql query from_query", "append appender query_appender"
PATCHES: Patches = {
    "duckdb": {
        "connect": _note_connection,
        **dict.fromkeys(_QUERIES.split(), _on_default(_execute)),
        **dict.fromkeys(_APPENDS.split(), _on_default(_change)),
        "write_csv": gate(lambda df, filename, **_: _export(df, filename)),
        **methods("DuckDBPyConnection", _QUERIES, gate(_execute)),
        **methods("DuckDBPyConnection", _APPENDS, gate(_change)),
        **methods("DuckDBPyConnection", "cursor duplicate", _note_cursor),
        **methods(
            "DuckDBPyRelation",
            "create to_table insert_into insert update create_view to_view",
            gate(lambda relation, /, *_, **__: _change(duckdb_connection(relation))),
        ),
        **methods("DuckDBPyRelation", "write_csv to_csv write_parquet to_parquet", gate(_export)),
        "DuckDBPyRelation.query": gate(
            lambda relation, virtual_table_name, sql_query: _execute(
                duckdb_connection(relation) or sys.modules["duckdb"].default_connection(), sql_query
            )
        ),
    }
}
