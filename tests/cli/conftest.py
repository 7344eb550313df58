import json
import os
import shutil
import sys
from contextlib import closing
from typing import NamedTuple

import pytest
from langsmith.utils import get_env_var

from langgraph_multiverse import MultiverseSaver, demo
from langgraph_multiverse.cli import main
from tests.support.langsmith_server import KEY, LangSmith
from tests.support.providers import Provider


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Each test stands in a folder of its own, and leaves no imported module or setting behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    settings = dict(os.environ)
    for name in ("MULTIVERSE_DB", "MULTIVERSE_GRAPH", "MULTIVERSE_VERIFIER", "LANGGRAPH_AES_KEY", "FORCE_COLOR"):
        os.environ.pop(name, None)
    yield
    os.environ.clear()
    os.environ.update(settings)
    vars(sys.modules["__main__"]).pop("__getattr__", None)
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def multiverse(capsys):
    """Runs a command in this process."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Done(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def serving():
    """Starts a provider on loopback, where `openai:NAME` finds it."""

    def start(script):
        provider = Provider(script, unique=False)
        os.environ.update(dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{provider.url}/v1"))
        os.environ["OPENAI_API_KEY"] = "sk-loopback"
        return provider

    return start


@pytest.fixture
def langsmith():
    with closing(LangSmith()) as server:
        os.environ.update(LANGSMITH_ENDPOINT=server.api_url, LANGSMITH_API_KEY=KEY)
        get_env_var.cache_clear()
        yield server
    get_env_var.cache_clear()


@pytest.fixture(scope="session")
def recorded_tickets(tmp_path_factory):
    path = tmp_path_factory.mktemp("tickets") / "runs.db"
    with MultiverseSaver(path) as saver:
        list(demo.handle_tickets(demo.graph(saver, seed=demo.SEED)))
    return path


@pytest.fixture
def tickets(recorded_tickets, empty_folder):
    """runs.db holds the demo's three tickets, the last of which failed. Settings name it and its graph."""
    shutil.copy(recorded_tickets, "runs.db")
    os.environ.update(MULTIVERSE_DB="runs.db", MULTIVERSE_GRAPH="langgraph_multiverse.demo:graph")
    refunds = len(demo.refunds)
    yield
    assert len(demo.refunds) == refunds
