"""On a version that lacks a private name, the saver works, and a replay says which part is unsupported."""

import ast
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

from langgraph_multiverse import Multiverse, UnsupportedError
from langgraph_multiverse.compat.requirements import LOOP_ATTRIBUTES, REQUIRED, require_supported
from tests.support.bookings import build_graph

ROOT = Path(__file__).parents[2]
PATHS = [path for paths in REQUIRED.values() for path in paths]
SOURCES = [*(ROOT / "langgraph_multiverse").rglob("*.py"), *(ROOT / "adapters").rglob("*.py")]


@pytest.fixture(scope="module")
def mv():
    mv = Multiverse(build_graph())
    mv.graph.invoke({"messages": "Hello"}, {"configurable": {"thread_id": "t"}})
    return mv


@pytest.mark.parametrize("path", PATHS)
def test_a_replay_names_what_is_missing_before_it_starts(mv, monkeypatch, request, path):
    *owner, name = re.split(r"([:.])(?=\w+$)", path)
    monkeypatch.setattr(pkgutil.resolve_name(owner[0]), name, None)
    require_supported.cache_clear()
    request.addfinalizer(require_supported.cache_clear)
    with pytest.raises(UnsupportedError, match=rf"{re.escape(path)}.*Your graph is not at fault"):
        mv.replay("t")
    assert mv.saver.store.count_threads() == 1


def test_the_saver_records_with_every_private_name_hidden_from_it_and_a_replay_patches_nothing():
    code = """
import pkgutil, re
from langchain_core.language_models import BaseChatModel
resolve, before = pkgutil.resolve_name, BaseChatModel.generate
pkgutil.resolve_name = lambda path: resolve(path + "_gone" if re.search("[.:]_|Transcript", path) else path)
from langgraph_multiverse import Multiverse, UnsupportedError
from tests.support.bookings import build_graph
mv, config = Multiverse(build_graph()), {"configurable": {"thread_id": "t"}}
for text in ("Hello", "Anyone?"):
    mv.graph.invoke({"messages": text}, config)
print(len(mv.graph.get_state(config).values["messages"]), len(mv.run("t").calls))
try:
    mv.replay("t")
except UnsupportedError:
    print(BaseChatModel.generate is before)
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["4", "2", "True"], "")


def test_private_names_are_reached_only_in_compat():
    names = {name for path in PATHS if (name := re.split("[:.]", path)[-1]).startswith("_")}
    # Our own relay is a chat model, and implements these.
    names -= {"_generate", "_agenerate", "_stream", "_astream", "_run"}
    outside = [
        f"{path.name}: {node.attr}"
        for path in SOURCES
        if path.parent.name != "compat"
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr in names and ast.unparse(node.value) != "self"
    ]
    assert outside == []


def test_every_attribute_of_a_loop_that_compat_uses_is_checked():
    source = (ROOT / "langgraph_multiverse" / "compat" / "loops.py").read_text(encoding="utf-8")
    used = set(re.findall(r"\b_?loop\.(\w+)", source)) - {"_delta_channels_forced_snapshot"}  # It has a substitute.
    assert used <= {*LOOP_ATTRIBUTES, *(path.rpartition(".")[2] for path in PATHS)}
