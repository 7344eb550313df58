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

    def sign(self, key: Any, sealed: bytes) -> tuple[bytes, int]:
        """The bytes with a checksum that also covers where they are stored, and that checksum."""
        check = self.digest(pack((key, sealed)), _CHECK_BYTES)
        return sealed + check, int.from_bytes(check)

    def check(self, key: Any, stored: object) -> tuple[bytes, int] | None:
        """The bytes that were signed, and their checksum. None if they or their key have changed."""
        if type(stored) is not bytes:
            return None
        signed, check = self.sign(key, sealed := stored[:-_CHECK_BYTES])
        return (sealed, check) if signed == stored else None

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
