"""Between bytes in memory and bytes on disk: compression, encryption and keyed hashes."""

import hashlib
from collections import deque
from functools import cache

import zstandard
from langgraph.checkpoint.serde.base import CipherProtocol

from langgraph_multiverse.errors import CorruptionError
from langgraph_multiverse.store.dictionary import DICTIONARY
from langgraph_multiverse.store.nodes import ADDRESS_BYTES, MAX_VALUE_BYTES

_RAW, _COMPRESSED = b"\0", b"\1"
_FORMAT = zstandard.FORMAT_ZSTD1_MAGICLESS
_LARGE = 128 * 2**10

# A zstd context serves one thread at a time, and LangGraph's threads are too short-lived to own one.
_compressors: deque[zstandard.ZstdCompressor] = deque(maxlen=8)
_decompressors: deque[zstandard.ZstdDecompressor] = deque(maxlen=8)


class Sealer:
    """Holds one database's secret. Every hash is keyed with it, so none can be forged or guessed at."""

    def __init__(self, secret: bytes, cipher: CipherProtocol | None) -> None:
        self._keyed = hashlib.sha256(secret.ljust(64, b"\0"))
        self._cipher = cipher

    def digest(self, data: bytes, size: int = ADDRESS_BYTES) -> bytes:
        keyed = self._keyed.copy()
        keyed.update(data)
        return keyed.digest()[:size]

    def seal(self, data: bytes, *, compress: bool = True) -> bytes:
        smaller = _compress(data) if compress else data
        body = _COMPRESSED + smaller if len(smaller) < len(data) else _RAW + data
        if self._cipher is None:
            return body
        name, ciphertext = self._cipher.encrypt(body)
        return name.encode() + b"\0" + ciphertext

    def unseal(self, stored: bytes, what: str) -> bytes:
        try:
            if self._cipher is not None:
                name, _, ciphertext = stored.partition(b"\0")
                stored = self._cipher.decrypt(name.decode(), ciphertext)
            if stored[:1] not in (_RAW, _COMPRESSED):
                raise ValueError("neither raw nor compressed")
            return stored[1:] if stored[:1] == _RAW else _decompress(stored[1:])
        except Exception as error:  # A cipher may raise anything.
            raise damaged(what) from error


def damaged(what: str, how: str = "does not match its hash") -> CorruptionError:
    return CorruptionError(
        f"{what} {how}.\nRun `multiverse verify` to list all that is damaged, then restore a backup "
        "or delete the threads that it names."
    )


@cache
def _dictionary() -> zstandard.ZstdCompressionDict:
    return zstandard.ZstdCompressionDict(DICTIONARY, dict_type=zstandard.DICT_TYPE_RAWCONTENT)


def _compress(data: bytes) -> bytes:
    if len(data) > _LARGE:
        parameters = zstandard.ZstdCompressionParameters.from_level(
            3, source_size=len(data), format=_FORMAT, write_content_size=True
        )
        return zstandard.ZstdCompressor(compression_params=parameters).compress(data)
    try:
        compressor = _compressors.pop()
    except IndexError:
        parameters = zstandard.ZstdCompressionParameters.from_level(
            6, source_size=4096, format=_FORMAT, write_content_size=True, window_log=17, min_match=4
        )
        compressor = zstandard.ZstdCompressor(dict_data=_dictionary(), compression_params=parameters)
    smaller = compressor.compress(data)
    _compressors.append(compressor)
    return smaller


def _decompress(data: bytes) -> bytes:
    if zstandard.get_frame_parameters(data, format=_FORMAT).content_size > MAX_VALUE_BYTES:
        raise ValueError("larger than any blob that we write")
    try:
        decompressor = _decompressors.pop()
    except IndexError:
        decompressor = zstandard.ZstdDecompressor(dict_data=_dictionary(), format=_FORMAT)
    whole = decompressor.decompress(data)
    _decompressors.append(decompressor)
    return whole
