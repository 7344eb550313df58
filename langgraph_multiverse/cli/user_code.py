"""The user's own objects, named as `module:attribute` or `path/to/file.py:attribute`."""

import importlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from langgraph_multiverse.errors import MultiverseError, UsageError
from langgraph_multiverse.records.base import nearest

REFERENCE = re.compile(r"(?P<place>[^\W\d][\w.]*|.+\.py):(?P<attribute>[^\W\d][\w.]*)")


def imported(reference: str, flag: str) -> Any:
    """The object that a reference names. `flag` is for the error."""
    return module_and_object(reference, flag)[1]


def is_users_own(reference: str) -> bool:
    """Whether the text names an object in the user's own code.

    False for `openai:gpt4`, although a module of that name is installed.
    """
    if not (found := REFERENCE.fullmatch(reference)):
        return False
    if "." in (place := found["place"]):
        return True
    search_in(Path.cwd())
    spec = importlib.util.find_spec(place)
    return bool(spec and spec.origin and not _is_library(spec.origin))


def import_path(reference: str, folder: Path | None = None) -> str:
    """A reference of either form as `module:attribute`."""
    return f"{module_and_object(reference, 'A reference', folder)[0].__name__}:{reference.rpartition(':')[2].strip()}"


def module_and_object(reference: str, flag: str, folder: Path | None = None) -> tuple[ModuleType, Any]:
    """Import what a reference names, looking first in `folder` or the current one."""
    if not (found := REFERENCE.fullmatch(reference.strip())):
        raise UsageError(f"{flag} takes module:attribute or path/to/file.py:attribute, not {reference!r}.")
    place, attribute, folder = found["place"], found["attribute"], folder or Path.cwd()
    search_in(folder)
    with users_code(f"Importing {place}"):
        module = _from_file(folder / Path(place).expanduser()) if place.endswith(".py") else _by_name(place)
        try:
            return module, reduce(getattr, attribute.split("."), module)
        except AttributeError:
            public = [name for name in vars(module) if not name.startswith("_")]
            raise UsageError(f"{place} has no attribute {attribute!r}. {nearest(attribute, public)}") from None


def search_in(folder: Path) -> None:
    """Put a folder first on the import path."""
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Run a block of the user's code.

    An exception inside is the user's to mend, so it is told in a line that says where.
    """
    try:
        yield
    except (MultiverseError, BrokenPipeError):
        raise
    except (Exception, SystemExit) as error:
        raise users_error(doing, error) from error


def users_error(doing: str, error: BaseException) -> UsageError:
    """An exception of the user's code as one line: what was being done, and where it was raised."""
    where = f" at {line}" if (line := users_line(error)) else ""
    return UsageError(
        f"{doing} raised {type(error).__name__}{where}: {error}\nSet MULTIVERSE_DEBUG=1 to see the traceback."
    )


def users_line(error: BaseException) -> str | None:
    """The last line of the user's own code that an exception went through."""
    frames = reversed(traceback.extract_tb(error.__traceback__))
    return next((f"{frame.filename}:{frame.lineno}" for frame in frames if not _is_library(frame.filename)), None)


def _is_library(file: str) -> bool:
    ours, standard = Path(__file__).parents[1], Path(traceback.__file__).parent
    path = Path(file)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or file.startswith("<") or path.is_relative_to(ours) or path.is_relative_to(standard)


def _by_name(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"There is no module {name!r} in {Path.cwd()} or among the installed packages. "
            "Run the command from your project's folder, or give path/to/file.py:attribute."
        ) from None


def _from_file(path: Path) -> ModuleType:
    """Import a file.

    Under the name that its own project knows it by, because checkpoints name their classes by module.
    """
    if not (path := path.resolve()).is_file():
        raise UsageError(f"There is no file {path}.")
    root = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
    search_in(root)
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if "." not in path.stem:
        module = importlib.import_module(name)
        if Path(getattr(module, "__file__", None) or "").resolve() == path:
            return module
    # Another module has that name.
    if (name := re.sub(r"\W", "_", str(path))) in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
