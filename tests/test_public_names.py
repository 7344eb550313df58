import importlib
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
