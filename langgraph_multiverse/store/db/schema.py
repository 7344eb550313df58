"""The tables, and the checks made when a database is opened."""

import os
from typing import NamedTuple

from langgraph.checkpoint.serde.base import CipherProtocol

from langgraph_multiverse.errors import CorruptionError, FormatVersionError, NotFoundError, StorageError
from langgraph_multiverse.store.codec.sealing import Sealer, damaged
from langgraph_multiverse.store.db.database import Database, Session

FORMAT_VERSION = 2
"""Format 1 has journal entries with fewer fields, and one more column in `threads`, which is left empty."""

_TABLES = """
CREATE TABLE multiverse_meta (name TEXT PRIMARY KEY, value {bytes} NOT NULL) {clustered};
CREATE TABLE multiverse_threads (
    id {serial}, name {bytes} NOT NULL UNIQUE, owner {bytes},
    created BIGINT NOT NULL, updated BIGINT NOT NULL, mask {bytes} NOT NULL, head {bytes}, horizon {bytes},
    counter {count}, state_sum {count}, journal_sum {count}, blob_count {count}, blob_sum {count});
CREATE INDEX multiverse_threads_owner ON multiverse_threads (owner) WHERE owner IS NOT NULL;
CREATE TABLE multiverse_rows (
    thread BIGINT, space {bytes}, item {bytes}, seq BIGINT, kind SMALLINT NOT NULL, data {bytes} NOT NULL,
    PRIMARY KEY (thread, space, item, seq)) {clustered};
CREATE TABLE multiverse_segments (id {integer} PRIMARY KEY, data {bytes} NOT NULL);
CREATE TABLE multiverse_blobs (id {integer} PRIMARY KEY, data {bytes} NOT NULL);
CREATE TABLE multiverse_holds (
    address {bytes}, thread BIGINT, blob BIGINT NOT NULL, PRIMARY KEY (address, thread)) {clustered};
CREATE INDEX multiverse_holds_thread ON multiverse_holds (thread);
CREATE TABLE multiverse_runs (run {bytes}, thread BIGINT, PRIMARY KEY (thread, run)) {clustered};
CREATE INDEX multiverse_runs_run ON multiverse_runs (run);
CREATE TABLE multiverse_graves (
    name {bytes} PRIMARY KEY, horizon {bytes} NOT NULL, deleted BIGINT NOT NULL) {clustered};
CREATE TABLE multiverse_documents (
    id {serial}, kind {bytes} NOT NULL, name {bytes} NOT NULL, thread BIGINT NOT NULL, data {bytes} NOT NULL,
    UNIQUE (kind, name));
CREATE INDEX multiverse_documents_thread ON multiverse_documents (thread, kind);
CREATE TABLE multiverse_audit (seq {integer} PRIMARY KEY, thread {bytes} NOT NULL, data {bytes} NOT NULL)
"""


class _Found(NamedTuple):
    meta: dict[str, bytes]
    stock_checkpoints: bool


def open_schema(database: Database, cipher: CipherProtocol | None, *, create: bool, migrating: bool) -> Sealer:
    """Check the database, set it up if it is new, and return the sealer with its secret."""
    meta, stock_checkpoints = database.read(_inspect)
    if stock_checkpoints and not migrating and "migrated" not in meta:
        raise StorageError(
            f"{database.location} holds checkpoints of LangGraph's own saver, which were never migrated. "
            f"Copy them first; the old tables stay as they are:\n"
            f"  multiverse migrate {database.location} {database.location}"
        )
    if not meta and not create:
        raise NotFoundError(
            f"{database.location} is not a multiverse database. Name the one that MultiverseSaver writes to."
        )
    if not meta:
        database.prepare()
        meta = database.write(lambda session: _create(session, cipher), exclusive=True)
    return _sealer(meta, cipher, database.location)


def set_meta(session: Session, name: str, value: bytes) -> None:
    """Set one of the database's own values, such as its format."""
    session.run(
        "INSERT INTO multiverse_meta VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET value = excluded.value",
        (name, value),
    )


def mark_format(session: Session) -> None:
    """Mark the database as being in today's format, which is all that the migration from format 1 takes.

    It goes with the first entry that format 1 cannot hold.
    """
    session.run(
        "UPDATE multiverse_meta SET value = ? WHERE name = 'format' AND value = ?", (b"%d" % FORMAT_VERSION, b"1")
    )


def _inspect(session: Session) -> _Found:
    """What a database holds already, of ours and of a stock saver's."""
    stock = "checkpoint_ns" in session.columns("checkpoints")
    return _Found(_meta(session), stock and bool(session.query("SELECT 1 FROM checkpoints LIMIT 1")))


def _meta(session: Session) -> dict[str, bytes]:
    if not session.columns("multiverse_meta"):
        return {}
    return dict(session.query("SELECT name, value FROM multiverse_meta"))


def _create(session: Session, cipher: CipherProtocol | None) -> dict[str, bytes]:
    """Create the tables and the secret, unless another process has just done so."""
    if meta := _meta(session):
        return meta
    for statement in _TABLES.format(**session.dialect, count="BIGINT NOT NULL DEFAULT 0").split(";"):
        session.run(statement)
    secret = os.urandom(32)
    sealer = Sealer(secret, cipher)
    meta = {
        "format": b"%d" % FORMAT_VERSION,
        "encrypted" if cipher else "secret": sealer.seal(secret + sealer.digest(b"")),
        "audit": b"",
    }
    for name, value in meta.items():
        set_meta(session, name, value)
    return meta


def _sealer(meta: dict[str, bytes], cipher: CipherProtocol | None, location: str) -> Sealer:
    """The sealer with the database's secret, once the format and the key are found to fit."""
    version = meta.get("format", b"")
    if not version.isdigit() or not meta.keys() & {"encrypted", "secret"}:
        raise damaged(f"The header of {location}", "is incomplete")
    if int(version) > FORMAT_VERSION:
        raise FormatVersionError(
            f"{location} is in storage format {int(version)}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade it: pip install --upgrade langgraph-multiverse"
        )
    if cipher is None and "encrypted" in meta:
        raise StorageError(
            f"{location} is encrypted. Open it with the serde=EncryptedSerializer(...) that wrote it; "
            "on the command line, set LANGGRAPH_AES_KEY."
        )
    if cipher is not None and "encrypted" not in meta:
        raise StorageError(
            f"{location} was created without encryption, and one database cannot hold both kinds of data. "
            "Open it without EncryptedSerializer, or name a new database."
        )
    header = f"The header of {location}"
    try:
        stored = Sealer(b"", cipher).unseal(meta["encrypted" if cipher else "secret"], header)
        sealer = Sealer(stored[:32], cipher)
        if sealer.digest(b"") != stored[32:]:
            raise damaged(header)
    except CorruptionError as error:
        if cipher is None:
            raise
        raise StorageError(f"This key does not open {location}. Use the key that wrote it.") from error
    return sealer
