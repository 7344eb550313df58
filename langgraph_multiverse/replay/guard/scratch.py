"""The files that a replay may write freely: logs, libraries' caches, and temporary files of its own."""

import os
import tempfile
from pathlib import Path

from langgraph_multiverse.compat.stack import called_by_library, library_locals, runs_within
from langgraph_multiverse.replay.guard.gates import call_in
from langgraph_multiverse.replay.guard.resources import file_at
from langgraph_multiverse.replay.guard.scope import is_isolated

_LOGGERS = ("logging.", "loguru.", "structlog.", "warnings.", "coverage.", "pdb.")
_CACHES = (
    "tiktoken.load.",
    "huggingface_hub.",
    "joblib.memory.",
    "numba.core.caching.",
    "jinja2.bccache.",
    "filelock.",
)
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "HF_HOME", "TORCH_HOME", "MPLCONFIGDIR", "TIKTOKEN_CACHE_DIR")
_CACHE_FOLDERS = ("~/.cache", "~/Library/Caches")
# The search for a usable temporary folder, and finalizers, which run in whichever thread collects garbage.
_HOUSEKEEPING = ("_get_default_tempdir", "TemporaryDirectory._cleanup", "_TemporaryFileCloser.__del__")
_FEW = 1024  # Any number would do: it only spaces out the sweeps for temporary files that are gone.

_temporary: set[Path] = set()
"""The files and folders that `tempfile` has made for guarded code."""
_next_sweep = _FEW


def note_temporary(name: str | bytes) -> None:
    """Take note of what `tempfile` is about to make.

    One that stays behind in a folder of the user's is not noted, so it is stopped: that is how an atomic write starts.
    """
    global _next_sweep
    if not is_isolated():
        return
    path = file_at(name)
    if path.parent == file_at(call_in(None, tempfile.gettempdir)) or _deletes_itself():
        if len(_temporary) >= _next_sweep:
            _temporary.difference_update([old for old in _swept if not os.path.lexists(old)])
            _swept[:] = _temporary
            _next_sweep = len(_temporary) + _FEW
        _temporary.add(path)


_swept: list[Path] = []
"""What `_temporary` held at the last sweep. Only these are old enough to be forgotten if they are not there."""


def _deletes_itself() -> bool:
    """Whether `tempfile` is making something that it will remove again."""
    named = library_locals("tempfile", "NamedTemporaryFile")
    if named is not None:
        return bool(named["delete"])
    return _in_tempfile("TemporaryFile", "TemporaryDirectory.__init__")


def _in_tempfile(*functions: str) -> bool:
    return any(library_locals("tempfile", function) is not None for function in functions)


def is_scratch(path: Path) -> bool:
    """Whether the running code may change this file without asking."""
    return (
        not _temporary.isdisjoint((path, *path.parents))
        or "__pycache__" in path.parts
        or runs_within(_LOGGERS + _CACHES)
        or (_is_in_cache_folder(path) and called_by_library())
        or _in_tempfile(*_HOUSEKEEPING)
    )


def _is_in_cache_folder(path: Path) -> bool:
    names = [*map(os.path.expanduser, _CACHE_FOLDERS), *filter(None, map(os.environ.get, _CACHE_VARIABLES))]
    # A project that is itself checked out in such a folder keeps its own files there.
    return any(path.is_relative_to(folder) and not Path.cwd().is_relative_to(folder) for folder in map(file_at, names))
