"""Fixtures that run a test on both databases, and small graphs and checkpoints for testing the saver."""

import multiprocessing
import operator
import random
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Annotated, TypedDict

import psycopg
import pytest
from langchain_core.messages import AIMessage
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
from langgraph.graph import START, StateGraph, add_messages
from langgraph.graph.message import _messages_delta_reducer

from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store.codec import sealing
from langgraph_multiverse.store.db.database import is_postgres
from langgraph_multiverse.store.tables import blobs
from tests.support.postgres import new_database
from tests.support.versions import TranscriptChannel

CHANNELS = {
    "plain": Annotated[list, add_messages],
    "delta": Annotated[list, DeltaChannel(_messages_delta_reducer, snapshot_frequency=5)],
    "transcript": Annotated[list, TranscriptChannel],
}

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([__name__])


@pytest.fixture(params=["sqlite", "postgres"])
def location(request, tmp_path):
    return str(tmp_path / "runs.db") if request.param == "sqlite" else new_database()


@pytest.fixture
def saver(location):
    with MultiverseSaver(location) as saver:
        yield saver


@pytest.fixture
def unmasked(monkeypatch):
    """Without the masks, which would hide from a search of the files even what is still readable."""
    for module in (sealing, blobs):
        monkeypatch.setattr(module, "mask", lambda data, key: data)


def thread(name="t", **more):
    return {"configurable": {"thread_id": name, "checkpoint_ns": "", **more}}


def put(saver, config, values, **metadata):
    """Save these channel values as a child of the config's checkpoint. Returns the new one's config."""
    versions = dict.fromkeys(values, random.randrange(2**40))
    checkpoint = {**empty_checkpoint(), "channel_values": values, "channel_versions": versions}
    return saver.put(config, checkpoint, {"source": "loop", "step": 0, **metadata}, versions)


def values_at(location, config, **options):
    """Read through a new saver, so that no cache can answer."""
    with MultiverseSaver(location, **options) as saver:
        return saver.get_tuple(config).checkpoint["channel_values"]


def chat(saver, channel="plain"):
    """A graph that echoes the last message."""
    fields = {"messages": CHANNELS[channel], "turns": Annotated[int, operator.add]}
    builder = StateGraph(TypedDict("State", fields))
    builder.add_node("echo", lambda state: {"messages": [AIMessage(f"re: {state['messages'][-1].text}")]})
    return builder.add_edge(START, "echo").compile(checkpointer=saver)


def say(graph, text, name="t", **config):
    return graph.invoke({"messages": [("user", text)]}, {**thread(name), **config})


def texts(graph, name="t"):
    return [message.text for message in graph.get_state(thread(name)).values.get("messages", [])]


def encrypted(key=b"k" * 16, **options):
    return EncryptedSerializer.from_pycryptodome_aes(key=key, **options)


def noise(size, seed=0):
    """Bytes that do not compress, and so can be looked for in a file."""
    return random.Random(seed).randbytes(size)


def sql(location, statement, parameters=()):
    """Reach into the database behind the saver's back."""
    if is_postgres(location):
        with psycopg.connect(location) as connection:
            cursor = connection.execute(statement.replace("?", "%s"), parameters)
            return cursor.fetchall() if cursor.description else []
    with closing(sqlite3.connect(location)) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def stored_bytes(location):
    """The size of all checkpoints, writes, journals and blobs."""
    tables = ("rows", "segments", "blobs")
    return sum(sql(location, f"SELECT sum(length(data)) FROM multiverse_{name}")[0][0] or 0 for name in tables)


def everything_in(location):
    """SQLite's files, or the live rows of PostgreSQL."""
    if not is_postgres(location):
        return b"".join(file.read_bytes() for file in Path(location).parent.glob(f"{Path(location).name}*"))
    tables = sql(location, "SELECT relname FROM pg_stat_user_tables")
    rows = [row for (table,) in tables for row in sql(location, f"SELECT * FROM {table}")]
    return b"".join(value for row in rows for value in row if isinstance(value, bytes))
