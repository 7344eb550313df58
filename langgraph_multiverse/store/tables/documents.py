"""Documents: small records that belong to a thread, found by kind and id."""

from collections.abc import Sequence
from typing import Any

from langgraph_multiverse.store.codec.ids import pack_name
from langgraph_multiverse.store.codec.nodes import unpack
from langgraph_multiverse.store.codec.sealing import Sealer, damaged
from langgraph_multiverse.store.db.database import Session
from langgraph_multiverse.store.tables.log import ThreadLog


def name_of(sealer: Sealer, document_id: str) -> bytes:
    """The name under which a document is stored: a keyed hash, since its id can be a digest of content."""
    return sealer.digest(document_id.encode(errors="surrogatepass"), 16)


def put(log: ThreadLog, kind: str, document_id: str, data: bytes) -> None:
    """Store a document of the log's thread, in the place of any with that kind and id."""
    put_in(log.session, log.codec.sealer, (log.id, log.mask), kind, document_id, data)


def put_in(
    session: Session, sealer: Sealer, thread: tuple[int, bytes], kind: str, document_id: str, data: bytes
) -> None:
    """`put`, for a thread of which only its row's id and its mask are at hand."""
    key = (pack_name(kind), name_of(sealer, document_id), thread[0])
    session.run(
        "INSERT INTO multiverse_documents (kind, name, thread, data) VALUES (?, ?, ?, ?)"
        " ON CONFLICT (kind, name) DO UPDATE SET thread = excluded.thread, data = excluded.data",
        (*key, sealer.sign(key, sealer.seal(data), thread[1])[0]),
    )


def select(session: Session, sealer: Sealer, where: str, parameters: Sequence[Any]) -> list[Any]:
    """The data of the documents that meet a condition, each checked, oldest first."""
    documents = []
    for *key, stored, thread, mask in session.query(
        "SELECT kind, name, thread, data, (SELECT name FROM multiverse_threads WHERE id = d.thread),"
        " (SELECT mask FROM multiverse_threads WHERE id = d.thread)"
        f" FROM multiverse_documents AS d WHERE {where} ORDER BY id",
        parameters,
    ):
        if (signed := sealer.check(key, stored, mask)) is None:
            kind, owner = (bytes(name or b"").decode(errors="replace") for name in (key[0], thread))
            raise damaged(f"A {kind} document of thread {owner!r}")
        documents.append(unpack(sealer.unseal(signed[0], "A document")))
    return documents
