"""The export file: a JSON header around compressed, checksummed content. `docs/exports.md` has the format."""

import base64
import codecs
import hashlib
import io
from collections.abc import Mapping
from typing import Any, Literal

import zstandard
from pydantic import Field, ValidationError

from langgraph_multiverse.errors import CorruptionError, FormatVersionError, LimitError, UsageError
from langgraph_multiverse.exports.expansion import check_items
from langgraph_multiverse.records.base import Record, explain
from langgraph_multiverse.store.codec.nodes import pack, unpack

FORMAT_VERSION = 2
"""The version that is written. Version 1 had no aliases and shorter journal entries, and still loads."""
MAX_FILE_BYTES = 256 * 2**20
MAX_CONTENT_BYTES = 512 * 2**20

_LINE = 4096


class _Stamp(Record):
    format: Literal["langgraph-multiverse-export"]
    version: int


class _File(_Stamp):
    about: dict[str, Any] = Field(default_factory=dict)
    """For people. Nothing is read from it."""
    size: int = Field(ge=0)
    sha256: str
    content: list[str] = Field(fail_fast=True)


def encode(content: Mapping[str, object], about: dict[str, Any]) -> bytes:
    """The bytes of a file with this content, and with `about` in its header for people to read."""
    data = pack(content)
    _check_size("its content", len(data), MAX_CONTENT_BYTES)
    text = base64.b64encode(zstandard.ZstdCompressor(level=6).compress(data)).decode()
    file = _File(
        format="langgraph-multiverse-export",
        version=FORMAT_VERSION,
        about=about,
        size=len(data),
        sha256=hashlib.sha256(data).hexdigest(),
        content=[text[start : start + _LINE] for start in range(0, len(text), _LINE)],
    )
    encoded = file.model_dump_json(indent=1, ensure_ascii=True).encode() + b"\n"
    check_file_size(len(encoded))
    return encoded


def decode(encoded: bytes, *, trusted: bool = False) -> Any:
    """A file's content, once its size and hash are checked. Errors speak of "it": the caller names the file."""
    check_file_size(len(encoded))
    file = _parse(encoded.removeprefix(codecs.BOM_UTF8))
    _check_size("its content", file.size, MAX_CONTENT_BYTES)
    try:
        compressed = io.BytesIO(base64.b64decode("".join(file.content), validate=True))
        data = zstandard.ZstdDecompressor().stream_reader(compressed).read(file.size + 1)
    except (ValueError, zstandard.ZstdError):
        data = b""
    if len(data) != file.size or hashlib.sha256(data).hexdigest() != file.sha256.lower():
        raise CorruptionError("its content does not match its hash. Export the run again")
    if not trusted:
        check_items(data, compressed.getbuffer().nbytes)
    return unpack(data)


def _parse(encoded: bytes) -> _File:
    try:
        stamp = _Stamp.model_validate_json(encoded)
    except ValidationError as error:
        if b"langgraph-multiverse-export" in encoded[:200]:
            raise CorruptionError(f"it is damaged or cut short ({explain(error)}). Export the run again") from None
        raise UsageError("it is not an export. `mv.export(run, path)` and `multiverse export` write one") from None
    if stamp.version > FORMAT_VERSION:
        raise FormatVersionError(
            f"it is in export format {stamp.version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade it: pip install --upgrade langgraph-multiverse"
        )
    return _File.model_validate_json(encoded)


def check_file_size(size: int) -> None:
    """Refuse a file of more than `MAX_FILE_BYTES`."""
    _check_size("the file", size, MAX_FILE_BYTES)


def _check_size(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise LimitError(
            f"{what} takes more than the limit of {limit >> 20} MiB. Copy a run of this size with its database"
        )
