"""Names, ids and times in their compact stored forms."""

import re
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

from langgraph_multiverse.errors import LimitError

MAX_NAME_BYTES = 2000
"""PostgreSQL indexes no key of more than about 2,700 bytes."""

_REPLAY_SUFFIX = re.compile(rb"~[0-9a-f]{10}\Z")  # Not counted, so that whatever records can be replayed.
_UUID = re.compile(r"[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UUID_EPOCH = 12_219_292_800 * 10**6  # From 1582 to 1970.
_MICROSECOND = timedelta(microseconds=1)


def pack_name(name: object) -> bytes:
    """A thread id or namespace as bytes, which both databases take whole, NUL included."""
    packed = str(name).encode(errors="surrogatepass")
    if len(packed) > MAX_NAME_BYTES and len(_REPLAY_SUFFIX.sub(b"", packed)) > MAX_NAME_BYTES:
        raise LimitError(
            f"A thread id or namespace may be {MAX_NAME_BYTES:,} bytes long, and {str(name)[:40]!r}... "
            f"is {len(packed):,}. Use a shorter one."
        )
    return packed


def unpack_name(packed: bytes) -> str:
    """The inverse of `pack_name`."""
    return packed.decode(errors="surrogatepass")


def pack_id(text: str | None) -> Any:
    """An id that holds a UUID with 16 bytes in its place; any other id as it is."""
    if text is None or not (found := _UUID.search(text)):
        return text
    raw = bytes.fromhex(found[0].replace("-", ""))
    return raw if len(text) == 36 else [text[: found.start()], raw, text[found.end() :]]


def unpack_id(packed: object) -> Any:
    """The inverse of `pack_id`."""
    if type(packed) is bytes:
        return _spell(packed)
    if type(packed) is list:
        return packed[0] + _spell(packed[1]) + packed[2]
    return packed


@lru_cache(1024)
def sort_key(checkpoint_id: str) -> bytes:
    """Bytes that sort as the ids do: a UUID's own 16, else those of the UUID just below, then the text."""
    if _UUID.fullmatch(checkpoint_id):
        return bytes.fromhex(checkpoint_id.replace("-", ""))
    below = 0
    for bit in reversed(range(128)):
        if _spell((below | 1 << bit).to_bytes(16)) < checkpoint_id:
            below |= 1 << bit
    return below.to_bytes(16) + b"." + pack_name(checkpoint_id)


def id_of(key: bytes) -> str:
    """The inverse of `sort_key`."""
    return _spell(key) if len(key) == 16 else unpack_name(key[17:])


def pack_time(text: str, key: bytes) -> int | str:
    """Microseconds since the time in a checkpoint's id, if the same text can be had back from them."""
    try:
        time = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return text
    exact = time.tzinfo is UTC and time.isoformat() == text
    return (time - _EPOCH) // _MICROSECOND - _clock(key) if exact else text


def unpack_time(packed: int | str, key: bytes) -> str:
    """The inverse of `pack_time`."""
    return moment(packed + _clock(key)).isoformat() if isinstance(packed, int) else packed


def _clock(key: bytes) -> int:
    """The Unix time, in microseconds, that these bytes hold if they are a version 6 UUID."""
    high = int.from_bytes(key[:8])
    return (high >> 16 << 12 | high & 0xFFF) // 10 - _UUID_EPOCH


def moment(microseconds: int) -> datetime:
    """The time that is so many microseconds after 1970."""
    return _EPOCH + timedelta(microseconds=microseconds)


def _spell(raw: bytes) -> str:
    """A UUID's bytes as its text."""
    digits = raw.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"
