"""Between bytes in memory and bytes on disk: compression, encryption and keyed hashes."""

import hashlib
from typing import Any

from langgraph.checkpoint.serde.base import CipherProtocol
from zstandard import (
    DICT_TYPE_RAWCONTENT,
    FORMAT_ZSTD1_MAGICLESS,
    ZstdCompressionDict,
    ZstdCompressionParameters,
    ZstdCompressor,
    ZstdDecompressor,
    get_frame_parameters,
)

from langgraph_multiverse.errors import CorruptionError
from langgraph_multiverse.store.dictionary import DICTIONARY
from langgraph_multiverse.store.nodes import ADDRESS_BYTES, MAX_VALUE_BYTES, pack

_RAW, _COMPRESSED = b"\0", b"\1"
_CHECK_BYTES = 6
_MASKED_BYTES = 4096
_FRAME: dict[str, Any] = {"format": FORMAT_ZSTD1_MAGICLESS, "write_content_size": True}
_SMALL_BYTES = 2**15
# Small tables, because setting them up costs more than compressing a message does.
_SMALL = ZstdCompressionParameters.from_level(
    5, source_size=2 * _SMALL_BYTES, hash_log=13, chain_log=13, min_match=4, **_FRAME
)


class Sealer:
    """Holds one database's secret. Every hash is keyed with it, so none can be forged or guessed at."""

    def __init__(self, secret: bytes, cipher: CipherProtocol | None) -> None:
        self._keyed = hashlib.sha256(secret.ljust(64, b"\0"))
        self._cipher = cipher

    def digest(self, data: bytes, size: int = ADDRESS_BYTES) -> bytes:
        keyed = self._keyed.copy()
        keyed.update(data)
        return keyed.digest()[:size]

    def sign(self, place: Any, sealed: bytes, key: bytes) -> tuple[bytes, int]:
        """The bytes masked with a thread's key, then a checksum that covers their place too; and that sum."""
        check = self.digest(pack((place, sealed)), _CHECK_BYTES)
        return mask(sealed, key + check) + check, int.from_bytes(check)

    def check(self, place: Any, stored: object, key: object) -> tuple[bytes, int] | None:
        """The bytes that were signed, and their checksum. None if they or their place have changed."""
        if type(stored) is not bytes or type(key) is not bytes:
            return None
        check = stored[-_CHECK_BYTES:]
        sealed = mask(stored[:-_CHECK_BYTES], key + check)
        sound = self.digest(pack((place, sealed)), _CHECK_BYTES) == check
        return (sealed, int.from_bytes(check)) if sound else None

    def seal(self, data: bytes, context: bytes = b"", *, compress: bool = True) -> bytes:
        """Compress, against a context that the reader will have too, and encrypt."""
        smaller = _compress(data, context) if compress else data
        body = _COMPRESSED + smaller if len(smaller) < len(data) else _RAW + data
        if self._cipher is None:
            return body
        name, ciphertext = self._cipher.encrypt(body)
        return name.encode() + b"\0" + ciphertext

    def unseal(self, stored: bytes, what: str, context: bytes = b"") -> bytes:
        try:
            if self._cipher is not None:
                name, _, ciphertext = stored.partition(b"\0")
                stored = self._cipher.decrypt(name.decode(), ciphertext)
            if stored[:1] not in (_RAW, _COMPRESSED):
                raise ValueError("neither raw nor compressed")
            return stored[1:] if stored[:1] == _RAW else _decompress(stored[1:], context)
        except Exception as error:  # A cipher may raise anything.
            raise damaged(what) from error


def mask(data: bytes, key: bytes) -> bytes:
    """XOR with a stream drawn from the key. Doing it again undoes it.

    SQLite zeroes what is deleted, but not the copies that it left earlier when it moved rows between pages.
    The key is deleted with the data, which makes those copies noise. Only the start of a row can be moved.
    """
    size = min(len(data), _MASKED_BYTES)
    stream = hashlib.shake_128(key).digest(size)
    return (int.from_bytes(data[:size]) ^ int.from_bytes(stream)).to_bytes(size) + data[size:]


def damaged(what: str, how: str = "does not match its hash") -> CorruptionError:
    return CorruptionError(
        f"{what} {how}.\nRun `multiverse verify` to list all that is damaged, then restore a backup "
        "or delete the threads that it names."
    )


def _dictionary(context: bytes) -> ZstdCompressionDict:
    return ZstdCompressionDict(DICTIONARY + context, dict_type=DICT_TYPE_RAWCONTENT)


def _compress(data: bytes, context: bytes) -> bytes:
    if len(data) <= _SMALL_BYTES:
        return ZstdCompressor(dict_data=_dictionary(context), compression_params=_SMALL).compress(data)
    parameters = ZstdCompressionParameters.from_level(3, source_size=len(data), **_FRAME)
    return ZstdCompressor(compression_params=parameters).compress(data)


def _decompress(data: bytes, context: bytes) -> bytes:
    if get_frame_parameters(data, format=FORMAT_ZSTD1_MAGICLESS).content_size > 2 * MAX_VALUE_BYTES:
        raise ValueError("larger than anything that we write")
    return ZstdDecompressor(dict_data=_dictionary(context), format=FORMAT_ZSTD1_MAGICLESS).decompress(data)
