"""Between bytes in memory and bytes on disk: compression, encryption and keyed hashes."""

import hashlib
from collections.abc import Callable

from langgraph.checkpoint.serde.base import CipherProtocol

from langgraph_multiverse.errors import CorruptionError
from langgraph_multiverse.store.codec.compression import compress, decompress
from langgraph_multiverse.store.codec.nodes import ADDRESS_BYTES, pack

_CHECK_BYTES = 6
"""Damage goes unnoticed once in 2^48 times."""
_MASKED_BYTES = 4096
"""More than the part of a row that stays in its SQLite page."""


class Sealer:
    """Holds one database's secret. Every hash is keyed with it, so none can be forged or guessed at."""

    def __init__(self, secret: bytes, cipher: CipherProtocol | None) -> None:
        self._keyed = hashlib.sha256(secret.ljust(64, b"\0"))
        self._cipher = cipher

    def digest(self, data: bytes, size: int = ADDRESS_BYTES) -> bytes:
        """A keyed hash, by default as long as an address."""
        keyed = self._keyed.copy()
        keyed.update(data)
        return keyed.digest()[:size]

    def sign(self, place: object, sealed: bytes, key: bytes) -> tuple[bytes, int]:
        """The bytes masked with a thread's key, then a checksum that covers their place too; and that sum."""
        check = self.digest(pack((place, sealed)), _CHECK_BYTES)
        return mask(sealed, key + check) + check, int.from_bytes(check)

    def check(self, place: object, stored: object, key: object) -> tuple[bytes, int] | None:
        """The bytes that were signed, and their checksum. None if they or their place have changed."""
        if type(stored) is not bytes or type(key) is not bytes:
            return None
        check = stored[-_CHECK_BYTES:]
        sealed = mask(stored[:-_CHECK_BYTES], key + check)
        sound = self.digest(pack((place, sealed)), _CHECK_BYTES) == check
        return (sealed, int.from_bytes(check)) if sound else None

    def seal(self, data: bytes) -> bytes:
        """The bytes compressed, and then encrypted."""
        return self.encrypt(compress(data))

    def encrypt(self, data: bytes) -> bytes:
        """The bytes encrypted, if the database has a cipher."""
        if self._cipher is None:
            return data
        name, ciphertext = self._cipher.encrypt(data)
        return name.encode() + b"\0" + ciphertext

    def unseal(self, stored: bytes, what: str, expand: Callable[[bytes], bytes] = decompress) -> bytes:
        """Decrypt and then `expand` stored bytes. `what` names them in the error if that fails."""
        try:
            if self._cipher is not None:
                name, _, ciphertext = stored.partition(b"\0")
                stored = self._cipher.decrypt(name.decode(), ciphertext)
            return expand(stored)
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
    """The error for something that is damaged on the disk."""
    return CorruptionError(
        f"{what} {how}.\nRun `multiverse verify` to list all that is damaged, then restore a backup "
        "or delete the threads that it names."
    )
