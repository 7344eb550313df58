"""The user's project as it was at a git commit, importable beside today's.

Its modules get a prefix, and their own `import` statements find one another under it, also those inside a function.
"""

import builtins
import importlib.machinery
import io
import secrets
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from langgraph_multiverse.errors import UsageError

_Names = Mapping[str, object] | None


class EarlierCode:
    """A folder with the files of one commit, and a finder of its modules."""

    def __init__(self, repository: Path, copy: Path) -> None:
        self._repository, self._copy = repository, copy
        self._prefix = f"baseline_{secrets.token_hex(4)}"
        self._builtins = {**vars(builtins), "__import__": self._import}
        places = (Path(place).resolve() for place in sys.path)
        roots = [str(self.place_of(place)) for place in places if place.is_relative_to(repository)]
        self._package = ModuleType(self._prefix)
        self._package.__path__ = [root for root in dict.fromkeys(roots) if Path(root).is_dir()]

    def place_of(self, path: Path) -> Path:
        """Where a path of the repository lies in the copy."""
        return self._copy / path.resolve().relative_to(self._repository)

    def module(self, name: str) -> ModuleType:
        """The earlier form of one of today's modules."""
        if not self._has(name):
            raise UsageError(
                f"The baseline has no module {name!r}. Choose a commit that has the graph where it is now."
            )
        folder = self.place_of(Path.cwd())
        with chdir(folder if folder.is_dir() else self._copy):  # It may read its prompt from a relative path.
            return importlib.import_module(f"{self._prefix}.{name}")

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Make the earlier modules importable inside the block, and forget them after it."""
        sys.modules[self._prefix] = self._package
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            for name in [name for name in sys.modules if name.partition(".")[0] == self._prefix]:
                del sys.modules[name]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        """Python's import hook: finds a module under the prefix, with a loader that redirects its imports."""
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith(f"{self._prefix}.") else None
        if spec and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _EarlierLoader(name, spec.loader.path, self._builtins)
        return spec

    def _has(self, name: str) -> bool:
        """Whether the earlier code has this module.

        A folder of data is no package, if an installed one has its name.
        """
        top = name.partition(".")[0]
        spec = importlib.machinery.PathFinder.find_spec(top, self._package.__path__)
        today = getattr(sys.modules.get(top), "__file__", None)
        is_installed = today is not None and "site-packages" in Path(today).parts
        return spec is not None and top != __name__.partition(".")[0] and not (spec.origin is None and is_installed)

    def _import(
        self, name: str, globals: _Names = None, locals: _Names = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> object:
        if level or not self._has(name):
            return __import__(name, globals, locals, fromlist, level)
        found = __import__(f"{self._prefix}.{name}", globals, locals, fromlist)
        return found if fromlist else getattr(found, name.partition(".")[0])


class _EarlierLoader(importlib.machinery.SourceFileLoader):
    """Runs a module with an `__import__` that prefers the earlier code."""

    def __init__(self, name: str, path: str, own_builtins: dict[str, Any]) -> None:
        super().__init__(name, path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)


@contextmanager
def checked_out(ref: str) -> Iterator[EarlierCode]:
    """The project at a git reference, in a temporary folder. The working tree and git's state stay as they are.

    Today's graph must have been imported, which puts the project's folders on the path.
    """
    repository = Path(_git("rev-parse", "--show-toplevel").decode().strip()).resolve()
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{ref.strip()}^{{commit}}").decode().strip()
    with tempfile.TemporaryDirectory(prefix="multiverse-baseline-") as folder:
        with tarfile.open(fileobj=io.BytesIO(_git("-C", str(repository), "archive", commit))) as archive:
            archive.extractall(folder, filter="tar")
        code = EarlierCode(repository, Path(folder).resolve())
        with code.installed():
            yield code


def _git(*arguments: str) -> bytes:
    try:
        return subprocess.run(["git", *arguments], capture_output=True, check=True).stdout
    except FileNotFoundError:
        raise UsageError("A baseline needs git, which is not installed.") from None
    except subprocess.CalledProcessError as error:
        raise UsageError(
            f"git cannot give the baseline: {error.stderr.decode(errors='replace').strip()}\n"
            "Run this in your repository, and name a branch, tag or commit that has been fetched."
        ) from None
