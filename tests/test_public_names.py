import ast
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import langgraph_multiverse
from langgraph_multiverse.records.interventions import KINDS

ROOT = Path(__file__).parents[1]
ADAPTERS = ["dask", "langsmith", "middleware", "pytest_plugin", "regression", "server"]


def public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    own = {name: value for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__}
    return [name for name, value in own.items() if callable(value) and not name.startswith("_")]


@pytest.mark.parametrize("name", ["", *(f".adapters.{adapter}" for adapter in ADAPTERS)])
def test_the_docs_show_every_public_name(name):
    pages = "\n".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")])
    shown = {word for code in re.findall(r"```.*?```|`[^`\n]+`", pages, re.DOTALL) for word in re.findall(r"\w+", code)}
    shown |= {kind.__name__ for spelled, kind in KINDS.items() if spelled in shown}
    names = public_names(importlib.import_module(f"langgraph_multiverse{name}"))
    assert names and set(names) - shown == set()


def test_every_public_name_is_in_the_reference_with_a_docstring():
    listed = re.findall(
        r"^::: langgraph_multiverse\S*\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted(listed) == sorted(langgraph_multiverse.__all__)
    assert [name for name in listed if not getattr(langgraph_multiverse, name).__doc__] == []


def test_every_kind_of_intervention_has_a_public_class():
    assert {kind.__name__ for kind in KINDS.values()} <= set(langgraph_multiverse.__all__)


def test_a_record_s_signature_lists_its_fields_before_one_has_been_made():
    code = "import inspect, langgraph_multiverse as mv\n"
    code += "for kind in (mv.ReplayPolicy, mv.Target, mv.Case, mv.Backtest): print(*inspect.signature(kind).parameters)"
    listed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert {"live_tools", "occurrence", "reference_outputs", "mended"} <= set(listed)


def undocumented_members(kind):
    """A member that overrides another, or backs a lazy property, needs no docstring of its own."""
    body = ast.parse(inspect.getsource(kind)).body[0].body
    inherited = {name for base in kind.__mro__[1:] for name in (*vars(base), *getattr(base, "__annotations__", ()))}
    for node, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            name, is_documented = node.name, ast.get_docstring(node)
        elif isinstance(node, ast.AnnAssign):
            name, is_documented = node.target.id, isinstance(following, ast.Expr)
        else:
            continue
        if not (is_documented or name in inherited or name.startswith(("_", "lazy_"))):
            yield f"{kind.__name__}.{name}"


def test_every_method_and_field_of_a_public_class_has_a_docstring():
    modules = [
        langgraph_multiverse,
        *(importlib.import_module(f"langgraph_multiverse.adapters.{each}") for each in ADAPTERS),
    ]
    public = (getattr(module, name) for module in modules for name in public_names(module))
    assert [name for kind in public if isinstance(kind, type) for name in undocumented_members(kind)] == []
