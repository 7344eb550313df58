"""The saver needs only the checkpoint library."""

import dataclasses
import subprocess
import sys
from importlib.metadata import files

import langgraph.types
import pytest
from langgraph.checkpoint.base import empty_checkpoint

from langgraph_multiverse import MultiverseSaver
from tests.support.postgres import new_database

USE = """
import asyncio, sys
from datetime import timedelta
from langchain_core.messages import AIMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph_multiverse import MultiverseSaver

values = {"messages": [AIMessage("Hello", id="1")], "wait": timedelta(1)}
with MultiverseSaver(sys.argv[1]) as saver:
    thread = {"configurable": {"thread_id": "t", "checkpoint_ns": ""}}
    config = saver.put(thread, {**empty_checkpoint(), "channel_values": values}, {"step": 0}, {})
    saver.put_writes(config, [("messages", "more")], "task")
    saver.copy_thread("t", "copy")
    saver.prune(["copy"])
    saver.delete_thread("t")
    (saved,) = saver.list(None)
    assert saved == asyncio.run(saver.aget_tuple(saved.config))
    assert (saved.checkpoint["channel_values"], saved.pending_writes) == (values, [("task", "messages", "more")])
    assert saver.store.verify().ok
print(*{name.split(".")[1] for name in sys.modules if name.startswith("langgraph.")})
"""


@pytest.mark.parametrize("location", [lambda: ":memory:", new_database], ids=["sqlite", "postgres"])
def test_using_the_saver_loads_nothing_of_the_langgraph_distribution(location):
    done = subprocess.run([sys.executable, "-c", USE, location()], capture_output=True, text=True)
    assert done.stderr == ""
    its_own = {file.parts[1].removesuffix(".py") for file in files("langgraph") if file.parts[0] == "langgraph"}
    loaded = set(done.stdout.split())
    assert "types" in its_own and "checkpoint" in loaded
    assert loaded & its_own == set()


def test_a_field_that_a_later_langgraph_adds_to_its_types_is_kept(monkeypatch):
    later = dataclasses.make_dataclass("Overwrite", ["value", ("reason", str, "")])
    later.__module__ = "langgraph.types"
    monkeypatch.setattr(langgraph.types, "Overwrite", later)
    with MultiverseSaver(":memory:") as saver:
        config = saver.put({"configurable": {"thread_id": "t"}}, empty_checkpoint(), {}, {})
        saver.put_writes(config, [("log", later([], "reset"))], "task")
        assert saver.get_tuple(config).pending_writes == [("task", "log", later([], "reset"))]
