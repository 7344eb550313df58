"""Writes to SQLite databases. A query that only reads passes, as reading a file does.

SQLite itself says which is which: `EXPLAIN` compiles a statement without running it, and shows the databases on
which it would start a write transaction. An authorizer could too, but would replace one that the user has set.
"""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from langgraph_multiverse.replay.guard import files
from langgraph_multiverse.replay.guard.gates import Describe, Function, Patches, gate
from langgraph_multiverse.replay.guard.resources import Handle, Resource, file_at
from langgraph_multiverse.replay.guard.scope import Action, is_isolated
from langgraph_multiverse.replay.guard.scratch import is_scratch

_Parameters = Sequence[object] | Mapping[str, object]
"""The values that a statement is given, by position or by name."""

_START = re.compile(r"(?:\s|;|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
_READS = frozenset({"", "select", "values", "explain", "begin", "commit", "end", "rollback", "savepoint", "release"})
# The pragmas that change the file. The others read, or set an option of the connection.
_WRITING_PRAGMA = re.compile(
    r"\b(user_version|application_id|schema_version|auto_vacuum)\W*[=(]|\b(incremental_vacuum|optimize)\b", re.I
)
_JOURNAL_MODE = re.compile(r"\bjournal_mode\s*[=(]\W*(\w+)", re.I)
_OTHER_FILE = re.compile(r"\b(?:attach(?:\s+database)?|into)\b\s*(?:'([^']*)'(?!\s*['|])|(\?))?", re.I)
_TEMP = 1  # The number of a connection's database of temporary tables.

_opened_in_replay: set[int] = set()
"""The ids of connections that guarded code opened. A database in the memory of one is a replay's own."""


def _note_connection(connection: sqlite3.Connection) -> None:
    # A connection takes no weak reference. But each new one comes by here, so an id that is used again is put right.
    (_opened_in_replay.add if is_isolated() else _opened_in_replay.discard)(id(connection))


def _rows(connection: sqlite3.Connection, sql: str, parameters: _Parameters = ()) -> list[Any]:
    # A plain cursor has neither the row factory nor a subclass's methods.
    with closing(sqlite3.Cursor(connection)) as cursor:
        return cursor.execute(sql, parameters).fetchall()


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


def databases(connection: sqlite3.Connection) -> dict[int, Resource]:
    """A connection's main and attached databases, by their numbers."""
    return {
        number: file_at(file) if file else Handle(id(connection))
        for number, _, file in _rows(connection, "PRAGMA database_list")
        if number != _TEMP
    }


def _file_named(name: object) -> Path | None:
    """The file that SQLite might create for a name or a URI. None if it is in memory, or has to exist already."""
    text = _text(name) if isinstance(name, bytes) else str(name)
    if text.startswith("file:"):
        text = "" if re.search(r"mode=(memory|ro|rw)\b", text) else unquote(urlsplit(text).path)
    return None if text in ("", ":memory:") else file_at(text)


def _written(connection: sqlite3.Connection, sql: str, parameters: _Parameters) -> list[Resource | None]:
    """The databases that one statement would change. None stands for a file whose name cannot be told."""
    start = _START.match(sql)
    assert start is not None
    verb, sql = start[1].lower(), sql[start.start(1) :]
    if verb in _READS:
        return []
    known = databases(connection)
    if verb in ("attach", "vacuum") and (other := _OTHER_FILE.search(sql)):
        name = parameters[0] if other[2] and isinstance(parameters, tuple | list) and parameters else other[1]
        return [None] if name is None else list(filter(None, [_file_named(name)]))
    if verb == "pragma":
        # Not compiled: many a pragma acts while it is.
        mode = _JOURNAL_MODE.search(sql)
        switches = mode and (mode[1].lower() == "wal") != (
            _text(_rows(connection, "PRAGMA journal_mode")[0][0]) == "wal"
        )
        return list(known.values()) if switches or _WRITING_PRAGMA.search(sql) else []
    try:
        program = [(_text(row[1]), row[2], row[3]) for row in _rows(connection, f"EXPLAIN {sql}", parameters)]
    except sqlite3.Error:
        # Such as creating a table that the recorded run has created.
        return list(known.values())
    changed = {number for code, number, writes in program if code == "Vacuum" or (code == "Transaction" and writes)}
    return [database for number, database in known.items() if number in changed]


def _write(written: list[Resource | None]) -> Action | None:
    """The action of writing to these databases, unless they are all the replay's own."""
    if None in written:
        return Action("a write to a SQLite database")
    real = tuple(
        each
        for each in written
        if (isinstance(each, Path) and not is_scratch(each))
        or (isinstance(each, Handle) and each.id not in _opened_in_replay)
    )
    if not real:
        return None
    return Action(
        f"a write to the SQLite database {real[0] if isinstance(real[0], Path) else 'in memory'}", resources=real
    )


def _connection_of(owner: sqlite3.Connection | sqlite3.Cursor) -> sqlite3.Connection:
    return owner.connection if isinstance(owner, sqlite3.Cursor) else owner


def _execute(owner: sqlite3.Connection | sqlite3.Cursor, sql: str, parameters: _Parameters = ()) -> Action | None:
    return _write(_written(_connection_of(owner), sql, parameters))


def _execute_many(owner: sqlite3.Connection | sqlite3.Cursor, sql: str, rows: Iterable[_Parameters]) -> Action | None:
    # An iterator's first row cannot be looked at without using it up.
    return _execute(owner, sql, rows[0] if isinstance(rows, list | tuple) and rows else ())


def _statements(script: str) -> Iterator[str]:
    """The statements of a script. A semicolon within a string or a trigger ends none."""
    statement = ""
    for piece in script.split(";"):
        statement += f"{piece};"
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    yield statement


def _execute_script(owner: sqlite3.Connection | sqlite3.Cursor, script: str) -> Action | None:
    return _write([each for sql in _statements(script) for each in _written(_connection_of(owner), sql, ())])


def _overwrite(connection: sqlite3.Connection, *_: object, readonly: bool = False, **__: object) -> Action | None:
    """The action of a backup, a blob or `deserialize`, which change a database without a statement."""
    return None if readonly else _write(list(databases(connection).values()))


def _connect(name: object) -> Action | None:
    path = _file_named(name)
    return files.change("a new SQLite database at", path) if path and not path.exists() else None


EVENTS: dict[str, Describe] = {"sqlite3.connect": _connect}
LISTENERS: dict[str, Function] = {"sqlite3.connect/handle": _note_connection}
_STATEMENTS: dict[str, Describe] = {"execute": _execute, "executemany": _execute_many, "executescript": _execute_script}
PATCHES: Patches = {
    "sqlite3": {
        **{f"{owner}.{name}": gate(how) for owner in ("Connection", "Cursor") for name, how in _STATEMENTS.items()},
        "Connection.backup": gate(lambda source, target, **_: _overwrite(target)),
        "Connection.blobopen": gate(_overwrite),
        "Connection.deserialize": gate(_overwrite),
    }
}
