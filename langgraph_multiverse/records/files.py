"""Writing a file that the user has named."""

import secrets
from pathlib import Path

from langgraph_multiverse.errors import UsageError


def write_bytes(path: Path, data: bytes) -> Path:
    """Write the whole file or none of it, and never in the place of a database."""
    partial = path.parent / f".{secrets.token_hex(8)}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _refuse_to_overwrite_a_database(path)
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Name a file in a folder you can write to.") from None
    return path


def _refuse_to_overwrite_a_database(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(15) == b"SQLite format 3":
                raise UsageError(f"{path} is a database, and this would replace it. Name another file.")
