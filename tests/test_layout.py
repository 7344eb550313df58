import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import langgraph_multiverse

ROOT = Path(__file__).parent.parent
LAYERS = [
    ["advice", "os_fork"],
    ["errors", "sync_async"],
    ["compat"],
    ["values", "worlds"],
    ["render", "providers"],
    ["records"],
    ["store"],
    ["saver"],
    ["migrate", "journal"],
    ["capture"],
    ["interventions"],
    ["history"],
    ["exports"],
    ["replay"],
    ["importing"],
    ["analysis"],
    ["repair", "triage", "backtest"],
    ["reader"],
    ["multiverse", "listing"],
    ["adapters"],
    ["demo", "console"],
    ["cli"],
    ["__main__"],
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def modules():
    for path in (ROOT / "langgraph_multiverse").rglob("*.py"):
        if (part := path.relative_to(ROOT).parts[1].removesuffix(".py")) != "__init__":
            yield part, path
    for path in (ROOT / "adapters").rglob("*.py"):
        yield "adapters", path


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def test_each_layer_imports_only_from_those_above_it():
    upward = [
        f"{path.name} in {part} imports {'.'.join(name)}"
        for part, path in modules()
        for name in imports(path)
        if name[0] == "langgraph_multiverse" and name[1:2] != [part]
        # A public name may come from any layer up to the facade.
        if RANKS.get("".join(name[1:2]), RANKS["multiverse"]) >= RANKS[part]
    ]
    assert upward == []


def test_adapters_use_the_public_api_only():
    # Their errors reach the command line too, so they word their ways out from the one table.
    allowed = {*langgraph_multiverse.__all__, "adapters", "advice", "compat"}
    used = {
        name[1]
        for part, path in modules()
        if part == "adapters"
        for name in imports(path)
        if name[0] == "langgraph_multiverse" and name[1:]
    }
    assert used - allowed == set()


def test_private_langgraph_names_are_imported_only_in_compat():
    users = {
        part
        for part, path in modules()
        for name in imports(path)
        if name[0] in ("langgraph", "langchain", "langchain_core") and any(piece.startswith("_") for piece in name)
    }
    assert users == {"compat"}


def test_the_wheel_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]["packages"]
    folders = {".".join(path.parent.relative_to(ROOT).parts) for _, path in modules()}
    assert {name if name.startswith("langgraph") else f"langgraph_multiverse.{name}" for name in folders} == set(listed)


def test_every_public_name_can_be_imported():
    assert all(getattr(langgraph_multiverse, name) for name in langgraph_multiverse.__all__)


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def test_importing_the_facade_loads_no_statistics_command_line_or_web_library():
    loaded = run_python("import sys; from langgraph_multiverse import Multiverse; print(*sys.modules)").split()
    assert {"numpy", "scipy", "typer", "starlette", "uvicorn", "psycopg", "dask"}.isdisjoint(loaded)


def test_listing_runs_loads_no_graph_runtime():
    loaded = run_python("import sys, langgraph_multiverse.cli.resolve; print(*sys.modules)").split()
    assert {"langgraph.pregel", "langgraph_multiverse.replay", "langgraph_multiverse.analysis"}.isdisjoint(loaded)


def test_recording_patches_nothing_but_embeddings():
    code = """
import datetime, random, threading, time, uuid
from langchain_core.language_models import BaseChatModel, BaseLLM
from langchain_core.embeddings import Embeddings
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import BaseTool
from langgraph._internal._runnable import RunnableSeq
from langgraph.pregel._loop import PregelLoop

owners = [BaseChatModel, BaseLLM, BaseRetriever, BaseTool, RunnableSeq, PregelLoop, threading.Thread]
owners += [datetime.datetime, time, random, uuid]
before = [dict(vars(owner)) for owner in owners]
def changed():
    members = [(owner, name, value) for owner, old in zip(owners, before) for name, value in old.items()]
    return sum(vars(owner)[name] is not value for owner, name, value in members if callable(value))

from tests.support.travel import Travel
travel = Travel()
run = travel.say("Refund Paris")
print(changed(), hasattr(Embeddings.embed_query, "__wrapped__"))
travel.mv.replay(run)
print(changed() > 0)
"""
    assert run_python(code).split() == ["0", "True", "True"]


def test_each_class_has_a_name_of_its_own_and_each_public_one_a_docstring():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for _, path in modules()]
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    names = [each.name for each in classes]
    assert [name for name in names if names.count(name) > 1] == []
    assert [each.name for each in classes if not each.name.startswith("_") and not ast.get_docstring(each)] == []
