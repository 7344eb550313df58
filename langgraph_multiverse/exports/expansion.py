"""How much a file may unfold into. Compression and shared parts let a few bytes stand for millions of objects.

The allowance grows with the file, so that the work of loading does too. An ordinary export uses a small part of it.
"""

from langgraph_multiverse.advice import way_out
from langgraph_multiverse.errors import LimitError

ITEMS, ITEMS_A_BYTE = 100_000, 10
"""Items that are decoded. The dearest, a blob or a row, takes some 10 microseconds."""
OBJECTS = 500_000
"""Lists, dicts and messages that are built. A journal may repeat a growing list, so the square of the size is added."""

# By the first byte of a MessagePack item: its size, where that is all that it takes to skip it.
_FIXED = {
    **dict.fromkeys([*range(0x80), *range(0xE0, 0x100), 0xC0, 0xC2, 0xC3], 1),
    **{0xA0 + length: 1 + length for length in range(32)},
    **dict(zip(range(0xCA, 0xD4), (5, 9, 2, 3, 5, 9, 2, 3, 5, 9), strict=True)),
}
# Else the bytes that hold its length, and what that counts.
_COUNTED = {
    **{0xC4 + n: (1 << n, "bytes") for n in range(3)},
    **{0xC7 + n: (1 << n, "extension") for n in range(3)},
    **{0xD9 + n: (1 << n, "text") for n in range(3)},
    **{0xDC + n: (2 << n, "list") for n in range(2)},
    **{0xDE + n: (2 << n, "map") for n in range(2)},
}
_SHORT = {
    **{0x80 + length: (length, "map") for length in range(16)},
    **{0x90 + length: (length, "list") for length in range(16)},
    **{0xD4 + n: (1 << n, "extension") for n in range(5)},
}


class Allowance:
    """The objects that checking one file may build."""

    def __init__(self, file_size: int) -> None:
        self._left = OBJECTS + file_size**2 // 100

    def spend(self, objects: int) -> None:
        """Count objects that are about to be built, and raise past the allowance."""
        self._left -= objects
        if self._left < 0:
            raise _too_dense()


def check_items(content: bytes, file_size: int) -> None:
    """Refuse content with more MessagePack items than its file's size allows. They are counted, and not built."""
    left = ITEMS + ITEMS_A_BYTE * file_size
    waiting = [(0, len(content))] if len(content) > left else []  # An item takes a byte at least.
    while waiting:
        at, end = waiting.pop()
        expected = 1
        while expected and at < end:
            first, expected = content[at], expected - 1
            if first in _FIXED:
                at += _FIXED[first]
                continue
            width, kind = _COUNTED.get(first) or (0, "")
            length, kind = (
                (int.from_bytes(content[at + 1 : at + 1 + width]), kind) if kind else _SHORT.get(first, (end, ""))
            )
            at += 1 + width + (kind == "extension")
            if length > end - at:
                break  # These bytes are the user's own, or a decoder refuses them here too.
            if kind in ("list", "map"):
                expected += (count := length * (1 + (kind == "map")))
                left -= count
            else:
                if kind != "text":
                    waiting.append((at, at + length))
                    left -= 1
                at += length
            if left < 0:
                raise _too_dense()


def _too_dense() -> LimitError:
    return LimitError(
        "it unfolds into far more items than a file of its size may. "
        "If you trust whoever made the file, load it with " + way_out("trusted")
    )
