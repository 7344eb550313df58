import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from langgraph_multiverse import MultiverseSaver

APP = """
import contextlib, dataclasses, typing
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import StateGraph
from langgraph_multiverse import *

class State(typing.TypedDict):
    total: int

builder = StateGraph(State).add_node("double", lambda state: {"total": 2 * state["total"]}).set_entry_point("double")
bare = builder.compile()
in_memory = builder.compile(InMemorySaver())
elsewhere = MultiverseSaver(":memory:")
mv = Multiverse(builder.compile(elsewhere))
with_handler = builder.compile(elsewhere).with_config(callbacks=[MultiverseCallbackHandler(elsewhere)])

def factory(): return builder
def configured(config): return bare
async def awaited(): return bare
def demanding(tenant): return bare
def failing(): return 1 / 0

@contextlib.contextmanager
def managed(): yield bare

@contextlib.asynccontextmanager
async def amanaged(config): yield bare

def record(saver):
    Multiverse(builder.compile(saver)).graph.invoke({"total": 2}, {"configurable": {"thread_id": "t"}})
"""


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")


def record(source, **options):
    exec(source, names := {"__name__": __name__})
    with MultiverseSaver("runs.db", **options) as saver:
        names["record"](saver)


@pytest.fixture
def replay(multiverse):
    write("app.py", APP)
    record(APP)
    return lambda *flags: multiverse("replay", "t", "--db", "runs.db", *flags)


FORMS = "builder bare in_memory mv mv.graph with_handler factory configured awaited managed amanaged"


@pytest.mark.parametrize("name", FORMS.split())
def test_any_form_of_graph_is_put_on_the_given_database(replay, multiverse, name):
    done = replay("--graph", f"app:{name}", "--json")
    assert (done.code, done.err, done.json["values"]) == (0, "", {"total": 4})
    stored = multiverse("show", done.json["thread_id"], "--db", "runs.db", "--json")
    assert stored.json["root_hash"] == done.json["root_hash"]
    assert sys.modules["app"].elsewhere.store.count_threads() == 0


@pytest.mark.parametrize("path", ["app.py", "./deep/er/agent.py", "my-agent.v2.py", "clash/json.py"])
def test_a_graph_may_be_named_by_its_file(replay, path):
    write(path, APP)
    assert replay("--graph", f"{path}:bare").code == 0


def test_a_file_in_a_package_may_import_its_neighbours(replay):
    write("src/shop/__init__.py", "")
    write("src/shop/parts.py", APP)
    write("src/shop/graph.py", "from .parts import bare\nfrom shop import parts")
    assert replay("--graph", "src/shop/graph.py:bare").code == 0


def test_a_project_file_gives_the_graph_its_paths_and_its_settings(replay):
    write("project/lib/parts.py", APP)
    write("project/agent.py", "import os\nfrom parts import bare\nassert os.environ['SHOP_KEY'] == 'k'")
    write("project/.env", "\ufeffSHOP_KEY=k\r\n")
    graphs = {"agent": {"path": "./agent.py:bare"}}
    write("project/langgraph.json", {"dependencies": ["./lib", "langchain"], "graphs": graphs, "env": ".env"})
    for given in ("project/langgraph.json", "project", "project/langgraph.json:agent"):
        assert replay("--graph", given).code == 0


def test_a_projects_settings_may_name_the_database(replay, multiverse):
    write("langgraph.json", {"graphs": {"one": "./app.py:bare"}, "env": {"MULTIVERSE_DB": "runs.db"}})
    assert multiverse("replay", "t").code == 0


def test_the_project_file_of_this_folder_is_the_default_and_several_graphs_need_a_name(replay):
    write("langgraph.json", {"graphs": {"one": "./app.py:bare"}})
    assert replay().code == 0
    write("langgraph.json", {"graphs": {"one": "./app.py:bare", "two": "./app.py:failing"}})
    assert "several graphs: one, two" in replay().err
    assert "Did you mean 'one'" in replay("--graph", "onw").err
    assert replay("--graph", "one").code == 0


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("", "Name it with --graph"),
        ("app", "module:attribute"),
        ("ap:bare", "no module 'ap'"),
        ("absent.py:bare", "no file"),
        ("app:bear", "Did you mean 'bare'"),
        ("app:elsewhere", "MultiverseSaver, which is no graph"),
        ("app:demanding", "needs tenant"),
        ("app:failing", "ZeroDivisionError at"),
        ("broken:graph", "broken.py:1: No module named 'absent_library'"),
        ("empty.json", "lists no graphs"),
    ],
)
def test_a_graph_that_cannot_be_had_is_a_short_error(replay, given, advice):
    write("broken.py", "import absent_library")
    write("empty.json", {})
    done = replay("--graph", given)
    assert done.code == 2
    assert advice in done.err
    assert "Traceback" not in done.err


def test_without_db_a_graph_on_our_saver_keeps_its_database(replay, multiverse):
    write("own.py", "from app import *\ngraph = builder.compile(MultiverseSaver('runs.db'))")
    assert multiverse("replay", "t", "--graph", "own:graph").code == 0
    assert "--db" in multiverse("replay", "t", "--graph", "app:bare").err


SECRET = """
from langgraph.checkpoint.serde.encrypted import EncryptedSerializer
serde = EncryptedSerializer.from_pycryptodome_aes(key=b"0123456789abcdef")
secret = builder.compile(MultiverseSaver(":memory:", serde=serde))
"""


def test_an_encrypted_database_opens_with_the_graphs_serializer_or_the_key_setting(multiverse):
    write("app.py", APP + SECRET)
    exec(APP + SECRET, names := {"__name__": __name__})
    record(APP, serde=names["serde"])
    os.environ["MULTIVERSE_DB"] = "runs.db"
    assert multiverse("replay", "t", "--graph", "app:secret").code == 0
    assert "LANGGRAPH_AES_KEY" in multiverse("show", "t").err
    os.environ["LANGGRAPH_AES_KEY"] = "short"
    assert multiverse("show", "t").code == 2
    os.environ["LANGGRAPH_AES_KEY"] = "0123456789abcdef"
    assert multiverse("show", "t", "--json").json["values"] == {"total": 4}
    assert multiverse("replay", "t", "--graph", "app:bare").code == 0


WITH_CONTEXT = """
import typing
from langgraph.graph import StateGraph
from langgraph_multiverse import *

def scale(state, runtime): return {"total": runtime.context["factor"] * state["total"]}
builder = StateGraph(typing.TypedDict("State", {"total": int})).add_node(scale).set_entry_point("scale")
def mv(saver): return Multiverse(builder.compile(saver or MultiverseSaver(":memory:")), context={"factor": 3})
def record(saver): mv(saver).graph.invoke({"total": 2}, {"configurable": {"thread_id": "t"}})
"""


def test_the_context_is_that_of_a_multiverse_unless_a_flag_gives_another(multiverse):
    write("app.py", WITH_CONTEXT)
    record(WITH_CONTEXT)
    command = "replay", "t", "--db", "runs.db", "--graph", "app:mv", "--json"
    assert multiverse(*command).code == 0
    other = multiverse(*command, "--context", '{"factor": 5}')
    assert (other.code, other.json["values"]) == (1, {"total": 10})


SCRIPT = """
import dataclasses, typing
from langgraph.graph import StateGraph
from langgraph_multiverse import *

@dataclasses.dataclass
class Cart:
    total: int

builder = StateGraph(typing.TypedDict("State", {"cart": Cart}))
builder.add_node("add", lambda state: {"cart": Cart(state["cart"].total + 1)}).set_entry_point("add")
if __name__ == "__main__":
    mv = Multiverse(builder.compile(MultiverseSaver("runs.db")))
    mv.graph.invoke({"cart": Cart(1)}, {"configurable": {"thread_id": "t"}})
"""


def test_a_run_recorded_by_a_script_gets_its_classes_back(multiverse):
    write("script.py", SCRIPT)
    subprocess.run([sys.executable, "script.py"], check=True)
    done = multiverse("replay", "t", "--db", "runs.db", "--graph", "script.py:builder", "--json")
    assert (done.code, done.json["values"]) == (0, {"cart": {"total": 2}})
