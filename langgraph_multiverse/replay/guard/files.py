"""Writing, deleting and moving files. Reading one is no side effect, and neither are the writes in `scratch.py`."""

import io
import os
import stat
import sys
from functools import partial
from pathlib import Path

from langgraph_multiverse.compat.drivers import csv_file
from langgraph_multiverse.compat.stack import library_locals
from langgraph_multiverse.replay.guard import scratch
from langgraph_multiverse.replay.guard.gates import Describe, Function, Patches, ask, gate, methods, unguarded
from langgraph_multiverse.replay.guard.resources import file_at
from langgraph_multiverse.replay.guard.scope import Action

_AnyPath = str | bytes | os.PathLike[str]
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_STANDARD_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/1", "/dev/fd/2")


def change(what: str, *paths: Path) -> Action | None:
    """The action that changes these files, unless they are all scratch files. `what` is such as "a write to"."""
    real = tuple(path for path in paths if not scratch.is_scratch(path))
    return Action(f"{what} {real[0]}", resources=real) if real else None


def _path_of(descriptor: int) -> str | None:
    """The path of an open file or folder, where the system tells it."""
    try:
        if sys.platform == "darwin":
            import fcntl

            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return None


def _entry(path: _AnyPath, folder: int | None = None) -> Path:
    """The folder entry that a path names. Deleting or moving a symbolic link leaves its target alone."""
    base = _path_of(folder) if folder is not None and folder >= 0 else None
    parent, name = os.path.split(os.path.join(base or "", os.fsdecode(path)).rstrip(os.sep))
    return file_at(os.path.join(parent, name)) if name in ("", ".", "..") else file_at(parent) / name


def _write_to_descriptor(descriptor: int, *_: object, name: object = None) -> Action | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    # Standard output and error may be sent to a file, and a file with no name left is nobody else's.
    if descriptor in (1, 2) or not stat.S_ISREG(status.st_mode) or not status.st_nlink:
        return None
    path = _path_of(descriptor) or name
    return change("a write to", file_at(path)) if isinstance(path, str) else Action("a write to an open file")


def _write_to_file(file: object, *_: object, **__: object) -> Action | None:
    if not isinstance(file, io.IOBase) or file is sys.stdout or file is sys.stderr:
        return None
    try:
        return _write_to_descriptor(file.fileno(), name=getattr(file, "name", None))
    except (OSError, ValueError, AttributeError):
        return None  # It is closed, or in memory.


def _write(path: _AnyPath, *_: object) -> Action | None:
    return _write_to_descriptor(path) if isinstance(path, int) else change("a write to", file_at(path))


def _open(path: _AnyPath) -> Action | None:
    """The action of opening a path for writing. A terminal or a standard stream is none."""
    name = os.fsdecode(path)
    # A folder is opened to make a nameless temporary file in it.
    is_device = name == os.devnull or name in _STANDARD_STREAMS or name.startswith(("/dev/tty", "/dev/pts/"))
    return None if is_device or os.path.isdir(name) else _write(name)


def _on_open(path: _AnyPath, mode: str | None, flags: int) -> None:
    if flags & _WRITING and not isinstance(path, int):
        ask(_open, path)


def _new_folder(path: _AnyPath, mode: int, folder: int) -> Action | None:
    """The action of making a folder, unless it is there and the caller only makes sure of that."""
    entry = _entry(path, folder)
    caller = library_locals("os", "makedirs") or library_locals("pathlib", "Path.mkdir") or {}
    return None if caller.get("exist_ok") and entry.is_dir() else change("a new folder at", entry)


def _deletion(path: _AnyPath, folder: int | None = None) -> Action | None:
    return change("a deletion of", _entry(path, folder))


def _pair(what: str, source: _AnyPath, target: _AnyPath, source_folder: int, target_folder: int) -> Action | None:
    return change(what, _entry(source, source_folder), _entry(target, target_folder))


EVENTS: dict[str, Describe] = {
    **dict.fromkeys(("os.remove", "os.rmdir", "shutil.rmtree"), _deletion),
    **dict.fromkeys(("os.truncate", "os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"), _write),
    "os.mkdir": _new_folder,
    "os.rename": partial(_pair, "a move involving"),
    # A write to a hard link is one to its source, and no path shows that.
    "os.link": partial(_pair, "a link involving"),
    "os.symlink": lambda source, link, folder: change("a link at", _entry(link, folder)),
    # On Windows these copy without opening a file from Python.
    "shutil.copyfile": lambda source, target: _open(target),
    "_winapi.CopyFile2": lambda source, target, flags: _open(target),
}
"""By audit event, what it is about to do."""
LISTENERS: dict[str, Function] = {
    "open": _on_open,
    "tempfile.mkstemp": scratch.note_temporary,
    "tempfile.mkdtemp": scratch.note_temporary,
}
"""Audit events that need more than a question to the scope."""
_WRITE = gate(_write_to_file)
PATCHES: Patches = {
    # For files that were opened before the replay.
    "io": {
        **methods("TextIOWrapper", "write truncate", _WRITE),
        # These hand on text that was written earlier, which a stop would lose.
        **methods("TextIOWrapper", "flush tell", unguarded),
        **methods("BufferedWriter", "write truncate", _WRITE),
        **methods("BufferedRandom", "write truncate", _WRITE),
    },
    "_csv": methods("Writer", "writerow writerows", gate(lambda writer, rows: _write_to_file(csv_file(writer)))),
    "os": dict.fromkeys(("write", "pwrite", "writev"), gate(_write_to_descriptor)),
}
