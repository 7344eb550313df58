"""A hash of what an object holds, for objects that have no plain form. Their `str` may leave out most of it.

An object is taken apart as `pickle` would, but nothing depends on identity, on the order of a set, or on the process.
"""

import copyreg
import hashlib
import inspect
import sys
from collections.abc import Iterator
from datetime import date, time, timedelta, tzinfo
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from pathlib import PurePath
from types import ModuleType
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel, SecretBytes, SecretStr

from langgraph_multiverse.values.secret_names import URL_PASSWORD, names_a_secret

_SAID_IN_FULL = (int, float, complex, date, time, timedelta, tzinfo, Decimal, Fraction, UUID, PurePath, AnyUrl, range)
_PICKLE_PROTOCOL = 4  # From 5 on, objects may hand out their buffers instead of bytes.


def contents_hash(value: object) -> str | None:
    """A hash of all that an object holds. None if its text says it all, or if it holds a lock, a socket or the like."""
    if isinstance(value, _SAID_IN_FULL) or inspect.isroutine(value):
        return None
    try:
        return _hash(value, {}).hex()
    except Exception:  # Whatever a class raises to say that it cannot be taken apart.
        return None


def _hash(value: object, seen: dict[int, tuple[Any, bytes]]) -> bytes:
    """The hash of one object. `seen` holds each beside its hash, so that no other gets its `id`."""
    if (data := _leaf(value)) is not None:
        return hashlib.sha256(data).digest()[:16]
    if id(value) not in seen:
        seen[id(value)] = value, b"itself"  # What a cycle finds.
        hashes = [_hash(part, seen) for part in _parts(value)]
        if isinstance(value, set | frozenset):
            hashes.sort()
        seen[id(value)] = value, hashlib.sha256(b"".join([type(value).__qualname__.encode(), *hashes])).digest()[:16]
    return seen[id(value)][1]


def _leaf(value: object) -> bytes | None:
    """The bytes that stand for a value which is not taken apart. None for any other."""
    if isinstance(value, bytes | bytearray):
        return b"bytes " + value
    if isinstance(value, str):
        return b"str " + (URL_PASSWORD.sub("", value) if "@" in value else value).encode(errors="surrogatepass")
    if value is None or isinstance(value, (*_SAID_IN_FULL, Enum, SecretStr, SecretBytes)):
        return f"{type(value).__name__} {value}".encode()
    if inspect.isclass(value) or inspect.isroutine(value):
        return f"code {getattr(value, '__qualname__', '')}".encode()
    return None


def _parts(value: Any) -> Iterator[Any]:
    """What an object is made of, less the entries whose names say that they are secret."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if type(value) in (list, tuple, set, frozenset):
        yield from value
    elif type(value) is dict:
        # An export holds this hash, and a weak password could be guessed from it.
        keys = [key for key in value if not (isinstance(key, str) and names_a_secret(key))]
        yield from ((key, value[key]) for key in (sorted(keys) if all(type(k) is str for k in keys) else keys))
    elif isinstance(value, BaseModel):
        yield dict(value)
    elif pandas and isinstance(value, pandas.DataFrame | pandas.Series | pandas.Index):
        yield from _table(value, pandas)
    elif numpy and type(value) is numpy.ndarray:
        yield from (value.shape, str(value.dtype), value.tolist() if value.dtype.hasobject else value.tobytes())
    else:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(_PICKLE_PROTOCOL)
        # After the function that builds it: its arguments, its state, and iterators over its items.
        for part in [reduced] if isinstance(reduced, str) else reduced[1:5]:
            yield list(part) if isinstance(part, Iterator) else part


def _table(table: Any, pandas: ModuleType) -> Iterator[Any]:
    """The parts of a pandas table. Equal ones pickle differently, by how their columns lie in memory."""
    yield [str(name) for name in getattr(table, "columns", ())]
    try:
        yield pandas.util.hash_pandas_object(table).to_numpy()
    except TypeError:  # A cell holds a list or a dict.
        yield from (list(getattr(table, "index", ())), table.to_numpy().tolist())
