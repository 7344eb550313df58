"""Leases on a SQLite database: locks on bytes of an empty file beside it.

Each key has a range of bytes. A process marks a key by locking its own byte in the range, and a resume locks the
first. The database's own file will not do: closing any descriptor of a file drops all of a process's locks on it.
"""

import ctypes
import errno
import io
import os
import secrets
import stat
import sys
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from langgraph_multiverse.errors import StorageError
from langgraph_multiverse.os_fork import module_lock
from langgraph_multiverse.store.db.leases import Leases, NoLocks

if sys.platform != "win32":
    import fcntl

_RANGE = 2**22  # What is left of a 63-bit offset after a key, with a bit to spare.
_TAKEN = (errno.EACCES, errno.EAGAIN)

_REGISTRY = module_lock()
_by_file: WeakValueDictionary[Path, Leases] = WeakValueDictionary()


class _Flock(ctypes.Structure):
    """C's `struct flock`, whose fields Linux orders differently from macOS and the BSDs."""

    _kind = (("type", ctypes.c_short), ("whence", ctypes.c_short))
    _span = (("start", ctypes.c_int64), ("length", ctypes.c_int64), ("pid", ctypes.c_int))
    _fields_ = (*_kind, *_span) if sys.platform == "linux" else (*_span, *_kind, ("system", ctypes.c_int))


def leases_of(database: Path) -> Leases:
    """The leases on a SQLite file.

    They are the same for all savers on it, since these locks belong to the process. Windows has none like them.
    """
    with _REGISTRY:
        return _by_file.setdefault(database, Leases(NoLocks() if sys.platform == "win32" else FileLocks(database)))


class FileLocks:
    """The `Locks` of a SQLite file."""

    def __init__(self, database: Path) -> None:
        self._database = database
        self._path = Path(f"{database}-leases")
        self._file: io.FileIO | None = None
        self.forget()

    def __del__(self) -> None:
        self.close()

    def lock(self, key: int) -> None:
        # It fails only if another process has drawn the same byte, and then the key is marked already.
        self._try(fcntl.LOCK_EX, key * _RANGE + self._byte, 1)

    def lock_alone(self, key: int) -> bool:
        if not self._try(fcntl.LOCK_EX, key * _RANGE, 1):
            return False
        if is_shared := self.is_locked_elsewhere(key):
            self.unlock(key)
        return not is_shared

    def unlock(self, key: int) -> None:
        self._try(fcntl.LOCK_UN, key * _RANGE, _RANGE)

    def is_locked_elsewhere(self, key: int) -> bool:
        if self._file is None and not self._path.exists():
            return False
        # It only asks, so a descriptor that a reader could not open for writing will do.
        answer = fcntl.fcntl(
            self._opened(), fcntl.F_GETLK, bytes(_Flock(type=fcntl.F_WRLCK, start=key * _RANGE, length=_RANGE))
        )
        return bool(_Flock.from_buffer_copy(answer).type != fcntl.F_UNLCK)

    def wait_for_lapse(self, key: int) -> None:
        """The system drops a process's locks as it dies."""

    def forget(self) -> None:
        self._byte = 1 + secrets.randbelow(_RANGE - 1)

    def close(self) -> None:
        if file := self._file:
            self._file = None
            file.close()

    def _try(self, operation: int, start: int, length: int) -> bool:
        """Lock or unlock some bytes without waiting. False if another process has them."""
        try:
            fcntl.lockf(self._opened(), operation | (0 if operation == fcntl.LOCK_UN else fcntl.LOCK_NB), length, start)
        except OSError as error:
            if error.errno in _TAKEN:
                return False
            raise self._explain(error) from error
        return True

    def _opened(self) -> io.FileIO:
        if self._file is None:
            try:
                try:
                    self._file = io.FileIO(self._path, "r+", opener=self._create)
                except OSError:
                    if not self._path.exists():
                        raise
                    self._file = io.FileIO(self._path)
            except OSError as error:
                raise self._explain(error) from error
        return self._file

    def _create(self, path: str, flags: int) -> int:
        """Open the file, and give it the database's owner and mode, as SQLite does its log."""
        database = self._database.stat()
        descriptor = os.open(path, flags | os.O_CREAT, 0o600)
        with suppress(OSError):
            os.fchmod(descriptor, stat.S_IMODE(database.st_mode))
            os.fchown(descriptor, database.st_uid, database.st_gid)
        return descriptor

    def _explain(self, error: OSError) -> StorageError:
        return StorageError(f"Cannot lock {self._path}: {error.strerror}. Check the permissions of it and its folder.")
