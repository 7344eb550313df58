"""Throw-away copies of a SQLite file, a folder or a PostgreSQL database, for a sandbox to work on."""

import os
import re
import secrets
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from langgraph_multiverse.errors import NotFoundError, StorageError, UsageError

_CONNECT_SECONDS = 10  # As for the saver. libpq's own default is to wait for minutes.


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    # Windows cannot delete a file that is still open, which must not hide a rollout's result.
    with tempfile.TemporaryDirectory(prefix="multiverse-copy-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


@contextmanager
def sqlite_copy(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A copy of a SQLite database, which is deleted on leaving the block.

    It holds all that had been committed at one moment, the write-ahead log included, even while others are writing.
    """
    original = Path(path).resolve()
    if not original.is_file():
        raise NotFoundError(f"There is no SQLite database at {original} to copy.")
    # A writable connection would fold an existing log into the original. A read-only one would leave a new log behind.
    mode = "ro" if Path(f"{original}-wal").exists() else "rw"
    with _temporary_folder() as folder:
        copy = folder / original.name
        try:
            with (
                closing(sqlite3.connect(f"{original.as_uri()}?mode={mode}", uri=True)) as source,
                closing(sqlite3.connect(copy)) as target,
            ):
                # `backup` alone would wait for a lock for ever.
                source.execute("BEGIN").execute("SELECT count(*) FROM sqlite_master").fetchall()
                source.backup(target)
        except sqlite3.Error as error:
            raise StorageError(f"The SQLite database {original} cannot be copied: {error}.") from error
        yield copy


@contextmanager
def folder_copy(path: str | os.PathLike[str]) -> Iterator[Path]:
    """A copy of a folder, which is deleted on leaving the block.

    No symbolic link leads out of it. One to a place in the folder points into the copy, and one to a place outside
    becomes a copy of what is there. Sockets, pipes, devices and links to nothing outside are left out.
    """
    original = Path(path).resolve()
    if not original.is_dir():
        raise NotFoundError(f"There is no folder at {original} to copy.")
    with _temporary_folder() as folder:
        copy = folder / (original.name or "root")
        try:
            _copy(original, copy, {original: copy})
        except OSError as error:
            raise StorageError(f"The folder {original} cannot be copied: {error}.") from error
        yield copy


def _copy(source: Path, target: Path, copies: dict[Path, Path]) -> None:
    """Copy a file, link or folder. `copies` maps each file or folder that is being copied whole to its copy."""
    if source.is_symlink():
        real = Path(os.path.realpath(source))
        if root := next((each for each in (real, *real.parents) if each in copies), None):
            target.symlink_to(os.path.relpath(copies[root] / real.relative_to(root), target.parent), real.is_dir())
        elif next(iter(copies)).is_relative_to(real):
            raise UsageError(f"The link {source} leads to {real}, around the folder to copy. Copy {real} instead.")
        elif real.exists():
            copies[real] = target
            _copy(real, target, copies)
    elif source.is_dir():
        if target.is_relative_to(source):
            raise UsageError(f"{source} holds the folder for temporary files, so it would be copied into itself.")
        target.mkdir()
        for child in source.iterdir():
            _copy(child, target / child.name, copies)
        shutil.copystat(source, target)
    elif source.is_file():
        shutil.copy2(source, target)


@contextmanager
def postgres_copy(url_of_template: str) -> Iterator[str]:
    """A new PostgreSQL database made from the one at this URL. It yields the new one's URL, and drops it on leaving.

    PostgreSQL copies only a database that nobody is connected to, so keep one for that. The role needs `CREATEDB`.
    """
    try:
        import psycopg
        from psycopg.conninfo import conninfo_to_dict, make_conninfo
        from psycopg.sql import SQL, Identifier
    except ImportError as error:
        raise UsageError('postgres_copy needs psycopg: pip install "langgraph-multiverse[postgres]"') from error

    dsn = re.sub(r"^(\w+)\+\w+://", r"\1://", url_of_template)  # SQLAlchemy's URLs also name a driver.
    try:
        settings = conninfo_to_dict(dsn)
    except psycopg.Error:
        settings = {}  # The error would quote the text, and so its password.
    if not (template := settings.get("dbname")):
        raise UsageError('postgres_copy needs a URL that names a database, such as "postgresql://host/template".')
    name = f"multiverse_copy_{secrets.token_hex(8)}"
    server = make_conninfo(
        dsn,
        dbname="template1" if template == "postgres" else "postgres",
        connect_timeout=settings.get("connect_timeout", _CONNECT_SECONDS),
    )

    def connect() -> psycopg.Connection[tuple[object, ...]]:
        try:
            return psycopg.connect(server, autocommit=True)
        except psycopg.Error as error:
            raise StorageError(
                f'The server of "{template}" cannot be reached to make or drop {name}: {error}'
            ) from error

    connection = connect()
    try:
        try:
            with connection:
                connection.execute(
                    SQL("CREATE DATABASE {} TEMPLATE {}").format(Identifier(name), Identifier(str(template)))
                )
        except psycopg.errors.ObjectInUse as error:
            raise StorageError(
                f'The database "{template}" is in use, and PostgreSQL copies only one that nobody is connected to. '
                "Close its connections and pools, or restore a dump into a database that serves only as the template."
            ) from error
        except psycopg.errors.InvalidCatalogName as error:
            raise NotFoundError(f'There is no PostgreSQL database "{template}" to copy.') from error
        except psycopg.Error as error:
            raise StorageError(f'The database "{template}" cannot be copied: {error}') from error
        yield _with_database(url_of_template, name) if "://" in dsn else make_conninfo(dsn, dbname=name)
    finally:
        with connect() as connection:
            connection.execute(SQL("DROP DATABASE IF EXISTS {} WITH (FORCE)").format(Identifier(name)))


def _with_database(url: str, name: str) -> str:
    """The URL, with another database in place of its own."""
    scheme, _, rest = url.partition("://")
    location, _, query = rest.partition("?")
    kept = "&".join(pair for pair in query.split("&") if not pair.startswith("dbname="))
    return f"{scheme}://{location.partition('/')[0]}/{name}" + (f"?{kept}" if kept else "")
