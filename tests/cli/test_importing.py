import json
from pathlib import Path

import pytest
from langgraph.checkpoint.sqlite import SqliteSaver
from langsmith import tracing_context

AGENT = """
from langchain.agents import create_agent
from tests.support.models import ScriptedModel

def build(prompt="Be kind.", checkpointer=None):
    return create_agent(ScriptedModel(lambda request: "live"), [], system_prompt=prompt, checkpointer=checkpointer)

graph, brief = build(), build("Be brief.")
"""
FLAGS = ("--db", "runs.db", "--graph", "agent:graph")


def chat(text):
    return [{"role": "user", "content": text}, {"role": "assistant", "content": "Hello."}]


def totals(done):
    return done.code, done.json["imported"], done.json["already_there"], done.json["failed"]


@pytest.fixture
def build():
    Path("agent.py").write_text(AGENT, encoding="utf-8")
    exec(AGENT, names := {})
    return names["build"]


def test_a_folder_is_imported_past_a_bad_file_and_only_once(multiverse, build):
    Path("chats").mkdir()
    Path("chats/bad.json").write_text("{", encoding="utf-8")
    Path("chats/one.json").write_text(json.dumps(chat("one")), encoding="utf-16")
    lines = (json.dumps({"id": name, "messages": chat(name)}) for name in ("a", "b"))
    Path("chats/many.jsonl").write_text("\n".join(lines), encoding="utf-8")
    first = multiverse("import", "chats", *FLAGS)
    assert (first.code, "Imported 3 runs" in first.out, "bad.json is not JSON" in first.out) == (1, True, True)
    assert totals(multiverse("import", "chats", *FLAGS, "--json")) == (1, 0, 3, 1)
    assert multiverse("replay", "b", *FLAGS).code == 0


@pytest.mark.parametrize("source", ["old.db", "runs.db"])
def test_a_whole_saver_is_imported_in_place_or_once_migrated(multiverse, build, source):
    with SqliteSaver.from_conn_string("old.db") as saver:
        for name in "ab":
            build(checkpointer=saver).invoke({"messages": name}, {"configurable": {"thread_id": name}})
    before = Path("old.db").read_bytes()
    if source == "runs.db":
        multiverse("migrate", "old.db", "runs.db")
    assert totals(multiverse("import", source, "--thread", "a", *FLAGS, "--json")) == (0, 1, 0, 0)
    assert totals(multiverse("import", source, *FLAGS, "--json")) == (0, 1, 1, 0)
    assert Path("old.db").read_bytes() == before


def test_a_langsmith_project_is_imported(multiverse, build, langsmith):
    with tracing_context(enabled=True, client=langsmith.client(), project_name="shop"):
        build().invoke({"messages": "no thread"})
        build().invoke({"messages": "hi"}, {"configurable": {"thread_id": "a"}})
    assert totals(multiverse("import", "--project", "shop", *FLAGS, "--json")) == (0, 2, 0, 0)


def test_rebase_says_what_differs(multiverse, build):
    Path("a.json").write_text(json.dumps({"id": "a", "messages": chat("hi")}), encoding="utf-8")
    multiverse("import", "a.json", *FLAGS)
    assert "as it is" in multiverse("rebase", "a", *FLAGS).out
    changed = ("rebase", "a", "--db", "runs.db", "--graph", "agent:brief")
    assert "+system: Be brief." in multiverse(*changed).out
    rebased = multiverse(*changed, "--json").json
    assert rebased["rebased_from"] == "a"
    assert "Be brief." in multiverse("show", rebased["thread_id"], "--db", "runs.db").out
