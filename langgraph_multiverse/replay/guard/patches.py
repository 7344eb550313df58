"""Installs the guard, at a process's first replay. A process that only records is never patched.

Python's audit events announce most system calls. The rest, and the libraries that must be stopped before they touch
a pool, are wrapped. It is classes that are wrapped, never objects, so connections opened earlier are covered too.
"""

import sys
from functools import partial
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from langgraph_multiverse.compat.patching import wrap_attribute
from langgraph_multiverse.os_fork import module_lock
from langgraph_multiverse.replay.guard import (
    duckdb,
    files,
    grpc,
    network,
    postgres,
    processes,
    sqlalchemy,
    sqlite,
    threads,
)
from langgraph_multiverse.replay.guard.gates import Function, Wrapper, ask

_PATCHES = [each.PATCHES for each in (duckdb, files, grpc, network, postgres, processes, sqlalchemy, sqlite, threads)]
_ACTIONS = files.EVENTS | network.EVENTS | processes.EVENTS | sqlite.EVENTS
_LISTENERS: dict[str, Function] = {
    **{event: partial(ask, describe) for event, describe in _ACTIONS.items()},
    **files.LISTENERS,
    **sqlite.LISTENERS,
}
_lock = module_lock()
_installed = False


def install() -> None:
    """Add the audit hook, and patch each library now or when it is imported. It cannot be undone."""
    global _installed
    with _lock:
        if _installed:
            return
        sys.addaudithook(_audit)
        for patches in _PATCHES:
            for module, wrappers in patches.items():
                register_post_import_hook(partial(_wrap, wrappers), module)
        _installed = True


def _wrap(wrappers: dict[str, Wrapper], module: ModuleType) -> None:
    for path, wrapper in wrappers.items():
        wrap_attribute(module, path, wrapper)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if event in _LISTENERS:
        _LISTENERS[event](*args)
