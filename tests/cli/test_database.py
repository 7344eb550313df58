import io
import os
import sqlite3
import sys
from contextlib import closing
from datetime import timedelta

import pytest
from langchain.agents import create_agent
from langgraph.checkpoint.sqlite import SqliteSaver

from langgraph_multiverse import MultiverseSaver, UsageError, demo
from langgraph_multiverse.cli.parsing import age
from tests.support.models import ScriptedModel
from tests.support.postgres import new_database


def test_migrate_is_what_the_error_advises_and_can_be_run_again(multiverse):
    with SqliteSaver.from_conn_string("stock.db") as saver:
        graph = create_agent(ScriptedModel(lambda request: "hello"), checkpointer=saver)
        graph.invoke({"messages": "hi"}, {"configurable": {"thread_id": "t"}})
    assert "3 checkpoints" in multiverse("migrate", "stock.db", "--db", "copy.db").out
    advised = multiverse("runs", "--db", "stock.db").err.splitlines()[-1].split()[1:]
    first, second = (multiverse(*advised, "--json").json for _ in range(2))
    assert (first["checkpoints"], second["checkpoints"], second["already_there"]) == (3, 0, 3)
    [listed] = multiverse("runs", "--db", "stock.db", "--json").json
    assert (listed["thread_id"], listed["status"]) == ("t", "unrecorded")


def test_verify_names_the_damaged_thread(multiverse, tickets):
    assert multiverse("verify").out.endswith("No damage.\n")
    with closing(sqlite3.connect("runs.db")) as connection, connection:
        connection.execute("DELETE FROM multiverse_rows WHERE thread = 2 AND kind = 0")
    done = multiverse("verify", "--json")
    assert (done.code, done.json["ok"], done.json["damaged_threads"]) == (1, False, ["ticket-2"])
    assert "ticket-2" in multiverse("verify").out


def test_prune_deletes_only_what_is_old_enough_and_a_dry_run_nothing(multiverse, tickets):
    assert multiverse("prune", "--older-than", "1h", "--json").json["threads"] == []
    assert "Would delete 3 threads." in multiverse("prune", "--older-than", "0s", "--dry-run").out
    assert len(multiverse("runs", "--json").json) == 3
    assert multiverse("prune", "--older-than", "0s").out == "Deleted 3 threads.\n"
    assert multiverse("runs", "--json").json == []


@pytest.mark.parametrize(("answer", "code", "left"), [("n\n", 1, 3), ("", 130, 3), ("y\n", 0, 0)])
def test_prune_asks_a_terminal_first(multiverse, tickets, monkeypatch, answer, code, left):
    keyboard = io.StringIO(answer)
    keyboard.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", keyboard)
    assert multiverse("prune", "--older-than", "0s").code == code
    assert len(multiverse("runs", "--json").json) == left


@pytest.mark.parametrize(
    ("text", "hours"), [("30d", 720), ("1.5H", 1.5), ("90 min", 1.5), ("2 weeks", 336), ("1day", 24)]
)
def test_an_age_has_a_unit(text, hours):
    assert age(text) == timedelta(hours=hours)


@pytest.mark.parametrize("text", ["30", "6m", "-1d", "d", "1e9w", "9" * 30 + "w"])
def test_an_age_that_could_be_misread_is_refused(text):
    with pytest.raises(UsageError, match="such as 30d"):
        age(text)


def test_the_commands_work_on_postgresql(multiverse):
    os.environ["MULTIVERSE_DB"] = url = new_database()
    with MultiverseSaver(url) as saver:
        next(demo.handle_tickets(demo.graph(saver)))
    assert multiverse("replay", "ticket-1", "--graph", "langgraph_multiverse.demo:graph").code == 0
    assert len(multiverse("runs", "--replays", "--json").json) == 2
    assert multiverse("verify").code == 0
