"""Finding the graph that `--graph` names."""

import inspect
import os
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from anyio.from_thread import start_blocking_portal
from dotenv import load_dotenv
from langchain_core.runnables import RunnableConfig
from langgraph.graph import StateGraph
from langgraph.pregel import Pregel

from langgraph_multiverse.cli.earlier_code import checked_out
from langgraph_multiverse.cli.user_code import REFERENCE, import_path, module_and_object, search_in, users_code
from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.multiverse import Multiverse
from langgraph_multiverse.records.base import nearest
from langgraph_multiverse.records.spec_file import read_spec

PROJECT_FILE = "langgraph.json"


class NamedGraph:
    """What `--graph` names: a graph, a `Multiverse`, or a factory of either."""

    def __init__(self, given: str | None, cleanup: ExitStack, commit: str | None = None) -> None:
        """A factory that is a context manager stays open until `cleanup` closes."""
        self._reference, folder = located(given)
        module, self._found = module_and_object(self._reference, "--graph", folder)
        _stand_in_for_script(module)
        if commit:
            with users_code(f"Importing {self._reference} as of {commit}"):
                earlier = cleanup.enter_context(checked_out(commit)).module(module.__name__)
                self._found = attrgetter(self._reference.rpartition(":")[2].strip())(earlier)
        self._cleanup = cleanup
        self.is_served = folder is not None
        """Whether it is the LangGraph server's."""
        self._is_factory = callable(self._found) and not isinstance(self._found, Pregel)
        self._parameters = _factory_parameters(self._found, self._reference) if self._is_factory else []

    @property
    def takes_config(self) -> bool:
        """Whether it is a factory that builds each run's graph from that run's config."""
        return "config" in self._parameters

    def build(self, config: RunnableConfig) -> Any:
        """The `Multiverse` or compiled graph that it gives for this config."""
        found = self._found
        with users_code(f"Building {self._reference}"):
            if self._is_factory:
                arguments = {name: config if name == "config" else None for name in self._parameters}
                found = _built(found(**arguments), self._cleanup)
            if isinstance(found, StateGraph):
                found = found.compile()
        if not isinstance(found, Pregel | Multiverse):
            raise UsageError(
                f"{self._reference} gives {type(found).__name__}, which is no graph. "
                "Name a compiled graph, a StateGraph, a Multiverse, or a function that returns one."
            )
        return found


def located(given: str | None) -> tuple[str, Path | None]:
    """The graph's reference, and the folder of the project file that gave it, if one did."""
    given = (given or "").strip()
    file, _, name = given.rpartition(":") if ".json:" in given.lower() else (given, "", "")
    path = Path(file).expanduser()
    if path.suffix.lower() == ".json":
        return _in_project(path, name)
    if (path / PROJECT_FILE).is_file():
        return _in_project(path / PROJECT_FILE, "")
    if ":" not in given and path.suffix != ".py" and Path(PROJECT_FILE).is_file():
        return _in_project(Path(PROJECT_FILE), given)
    if not given:
        raise UsageError(
            "This command runs your graph. Name it with --graph module:attribute, --graph path/to/file.py:attribute "
            f"or MULTIVERSE_GRAPH, or run it in a folder that has a {PROJECT_FILE}."
        )
    return given, None


def import_paths(graph: str | None, verifier: str | None) -> dict[str, str]:
    """Where an exported test imports them from. A sentence is left out, since such a test makes no live call."""
    paths = {"graph": import_path(*located(graph))}
    return paths | ({"verifier": import_path(verifier)} if verifier and REFERENCE.fullmatch(verifier.strip()) else {})


def _in_project(path: Path, name: str) -> tuple[str, Path]:
    """The reference of a graph in a `langgraph.json`, and that file's folder. It applies the file's paths and env."""
    spec, folder = read_spec(path), path.resolve().parent
    graphs = spec.data.get("graphs") if isinstance(spec.data, dict) else None
    if not isinstance(graphs, dict) or not graphs:
        raise UsageError(f'{path} lists no graphs. It needs "graphs": {{"agent": "./agent.py:graph"}}.')
    if not name and len(graphs) > 1:
        raise UsageError(f"{path} has several graphs: {', '.join(graphs)}. Choose one with --graph {path}:NAME.")
    if (entry := graphs.get(name or next(iter(graphs)))) is None:
        raise UsageError(f"{path} has no graph {name!r}. {nearest(name, graphs)}")
    for dependency in spec.data.get("dependencies") or ():
        for root in (folder / str(dependency), folder / str(dependency) / "src"):
            if str(dependency).startswith(".") and root.is_dir():
                search_in(root.resolve())
    if isinstance(settings := spec.data.get("env"), dict):
        os.environ.update({key: str(value) for key, value in settings.items() if key not in os.environ})
    elif isinstance(settings, str):
        load_dotenv(folder / settings, encoding="utf-8-sig")
    return str(entry.get("path") if isinstance(entry, dict) else entry), folder


def _stand_in_for_script(module: ModuleType) -> None:
    """Let the module's classes be found in `__main__`.

    A run recorded by `python agent.py` has its classes stored as those of `__main__`, which is now this command.
    """

    def find(name: str) -> type:
        if not isinstance(found := vars(module).get(name), type):
            raise AttributeError(name)
        return found

    vars(sys.modules["__main__"])["__getattr__"] = find


def _factory_parameters(factory: Callable[..., object], reference: str) -> list[str]:
    """The names of a factory's parameters that are filled: `config`, and any that have no default."""
    needed = [
        each.name
        for each in inspect.signature(factory).parameters.values()
        if (each.default is each.empty or each.name == "config")
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    if unknown := [name for name in needed if name not in ("config", "checkpointer", "saver")]:
        raise UsageError(
            f"{reference} needs {', '.join(unknown)}, and a factory is given only config or checkpointer. "
            "Name a function that supplies the rest."
        )
    return needed


def _built(made: object, cleanup: ExitStack) -> Any:
    """What a factory gave, entered if it is a context manager and awaited if it is a coroutine."""
    if isinstance(made, AbstractContextManager):
        return cleanup.enter_context(made)
    if isinstance(made, AbstractAsyncContextManager):
        return cleanup.enter_context(cleanup.enter_context(start_blocking_portal()).wrap_async_context_manager(made))
    if inspect.isawaitable(made):
        return cleanup.enter_context(start_blocking_portal()).call(partial(_awaited, made))
    return made


async def _awaited(made: Awaitable[object]) -> object:
    return await made
