"""zstd, against the built-in dictionary. The first byte of what is stored says how to read the rest."""

from typing import Any

from zstandard import (
    COMPRESSOBJ_FLUSH_BLOCK,
    DICT_TYPE_RAWCONTENT,
    FORMAT_ZSTD1_MAGICLESS,
    ZstdCompressionDict,
    ZstdCompressionParameters,
    ZstdCompressor,
    ZstdDecompressor,
    get_frame_parameters,
)

from langgraph_multiverse.store.codec.dictionary import DICTIONARY
from langgraph_multiverse.store.codec.nodes import MAX_VALUE_BYTES

_RAW, _WHOLE, _OPENS, _CONTINUES = b"\0", b"\1", b"\2", b"\3"
STREAM_BYTES = 2**19  # About what an open stream takes in memory.

_WORTH_A_STREAM = 100
"""Bytes. Less is stored raw, unless a frame is open already."""
_SMALL_BYTES = 2**15
"""Up to this size, that of a segment, bytes are compressed against the built-in dictionary."""
_FRAME: dict[str, Any] = {"format": FORMAT_ZSTD1_MAGICLESS, "write_content_size": True}
# Small tables, because setting them up costs more than compressing a message does.
_SMALL = ZstdCompressionParameters.from_level(
    5, source_size=2 * _SMALL_BYTES, hash_log=13, chain_log=13, min_match=4, **_FRAME
)


def compress(data: bytes) -> bytes:
    """Bytes on their own, compressed if that makes them smaller."""
    if len(data) <= _SMALL_BYTES:
        smaller = _compressor(b"").compress(data)
    else:
        parameters = ZstdCompressionParameters.from_level(3, source_size=len(data), **_FRAME)
        smaller = ZstdCompressor(compression_params=parameters).compress(data)
    return _WHOLE + smaller if len(smaller) < len(data) else _RAW + data


def decompress(stored: bytes) -> bytes:
    """The inverse of `compress`."""
    form, data = stored[:1], stored[1:]
    if form == _RAW:
        return data
    if form != _WHOLE:
        raise ValueError("neither raw nor compressed")
    if get_frame_parameters(data, format=FORMAT_ZSTD1_MAGICLESS).content_size > 2 * MAX_VALUE_BYTES:
        raise ValueError("larger than anything that we write")
    return _decompressor(b"").decompress(data)


class Stream:
    """Pieces that are stored one by one, each compressed against all before it.

    A frame stays open from piece to piece, since opening one costs several times more than a piece does. Any
    process can open the next frame from the `text` so far.
    """

    __slots__ = ("_reader", "_writer", "text")

    def __init__(self, text: bytes = b"") -> None:
        self.text = text
        self._writer: Any = None
        self._reader: Any = None

    def restart(self) -> None:
        """Forget the pieces so far, so that the next can be read without them."""
        self.text, self._writer = b"", None

    def write(self, data: bytes) -> bytes:
        """The next piece, as it is to be stored."""
        form, earlier = _CONTINUES, self.text
        self.text += data
        if self._writer is None:
            if len(data) < _WORTH_A_STREAM:
                return _RAW + data
            form, self._writer = _OPENS, _compressor(earlier).compressobj()
        return b"".join((form, self._writer.compress(data), self._writer.flush(COMPRESSOBJ_FLUSH_BLOCK)))

    def read(self, stored: bytes) -> bytes:
        """The next stored piece, as it was written."""
        form, data = stored[:1], stored[1:]
        if form == _OPENS:
            self._reader = _decompressor(self.text).decompressobj()
        if form != _RAW:
            data = self._reader.decompress(data)
        self.text += data
        return data


def _dictionary(text: bytes) -> ZstdCompressionDict:
    return ZstdCompressionDict(DICTIONARY + text, dict_type=DICT_TYPE_RAWCONTENT)


def _compressor(text: bytes) -> ZstdCompressor:
    return ZstdCompressor(dict_data=_dictionary(text), compression_params=_SMALL)


def _decompressor(text: bytes) -> ZstdDecompressor:
    return ZstdDecompressor(dict_data=_dictionary(text), format=FORMAT_ZSTD1_MAGICLESS)
