"""An exception's attributes as JSON, and back.

An object is kept as its fields and comes back as a `RecordedObject`, so stored data never chooses a class to build.
"""

import dataclasses
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from pydantic import BaseModel

from langgraph_multiverse.values.secret_names import URL_PASSWORD, names_a_secret

MAX_ATTRIBUTE = 20_000
"""Characters of JSON. A larger attribute of an exception is not kept."""

CREDENTIAL = re.compile(r"(?i:(?<=bearer )|(?<=api_key=)|(?<=[?&]key=))[\w.~+/-]{8,}|\bsk-[\w-]{16,}")

_COMPUTED = ("status_code", "code", "errno", "strerror", "filename", "retry_after", "request", "headers")
_MASK = "***"
# Any header may hold a credential, so only those that say what went wrong, and when to try again, keep their values.
_HARMLESS_HEADER = re.compile(
    r"retry|rate.?limit|quota|(request|correlation|trace).?id|error|reason|status|version"
    r"|^(content-(type|length|language)|accept|allow|date|etag|host|server)$",
    re.IGNORECASE,
)
# A query's values, and a part of a path that is long enough for a key, as a webhook's is.
_KEY_IN_URL = re.compile(r"(?<==)[^&#]+|(?<=[^/]/)[^/?#]{20,}")


class RecordedObject(SimpleNamespace):
    """The fields of an object that an error carried, such as a request or a completion."""

    def model_dump(self, **_: Any) -> Any:
        """As a pydantic model's."""
        return json.loads(json.dumps(vars(self), default=vars))


class RecordedResponse(RecordedObject):
    """What is kept of an HTTP response."""

    def json(self) -> Any:
        """Its text, parsed."""
        return json.loads(self.text)


def attributes_of(error: BaseException, message: str) -> Iterator[tuple[str, str]]:
    """What an `except` clause may look at, as far as that is small and no secret."""
    found = _public(vars(error))
    for name in _COMPUTED:
        with suppress(Exception):  # httpx raises where an error has no request.
            if (value := getattr(error, name, None)) is not None:
                found[name] = value
    if len(error.args) != 1 or type(error.args[0]) is not str or error.args[0] != message:
        found["args"] = error.args
    for name, value in found.items():
        if text := encode(name, value, message):
            yield name, text


def encode(name: str, value: object, message: str = "") -> str | None:
    """One attribute as JSON, without its secrets.

    None if it cannot be kept. `message` is the error's, which is on record already.
    """
    with suppress(Exception):
        fields = _Encoder(message).fields({name: value})
        if len(text := json.dumps(fields[name])) <= MAX_ATTRIBUTE:
            return CREDENTIAL.sub(_MASK, text)
    return None


def restore(error: BaseException, attributes: Mapping[str, str]) -> None:
    """Give a rebuilt error the attributes that `attributes_of` kept."""
    import httpx  # Late: it takes a tenth of a second, and few runs hold an error.

    for name, text in _public(attributes).items():
        value = json.loads(text, object_hook=_decode)
        if name == "response" and isinstance(value, dict) and value.keys() == {"status_code", "text"}:
            value = RecordedResponse(**value, headers=httpx.Headers())  # As release 0.1.0 stored it.
        if name in ("args", "errno", "strerror", "filename"):
            setattr(error, name, value)
        else:
            vars(error)[name] = value
    if "request" in attributes:
        vars(error)["_request"] = vars(error)["request"]  # Where httpx's property reads it.


def _public(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not name.startswith("_")}


def _decode(fields: dict[str, Any]) -> Any:
    """The object for which a JSON object stands, if `_Encoder` marked it as one."""
    import httpx

    match fields:
        case {"$object": dict(inner)}:
            return RecordedObject(**_public(inner))
        case {"$response": dict(inner)}:
            return RecordedResponse(**_public(inner), content=inner["text"].encode())
        case {"$headers": dict(inner)}:
            return httpx.Headers(inner, encoding="utf-8")
        case {"$url": str(url)}:
            return httpx.URL(url)
    return fields


class _Encoder:
    """Makes one attribute plain. It raises `TypeError` for what has no plain form."""

    def __init__(self, message: str) -> None:
        self._message = message
        self._values = 0

    def fields(self, fields: Mapping[Any, Any]) -> dict[Any, Any]:
        """Those fields that have a plain form and are no secret."""
        kept = {}
        for name, value in fields.items():
            if name == "headers" and hasattr(value, "items"):
                kept[name] = {"$headers": {str(key): _header(str(key), str(text)) for key, text in value.items()}}
            elif not names_a_secret(name):
                with suppress(TypeError):
                    kept[name] = self._value(value)
        return kept

    def _value(self, value: object) -> Any:
        self._values += 1
        if self._values > MAX_ATTRIBUTE:
            raise ValueError("too large")
        if value is None or isinstance(value, int | float):
            return value
        if isinstance(value, str):
            return URL_PASSWORD.sub("", value)
        if isinstance(value, Mapping):
            return self.fields(value)
        if isinstance(value, BaseException):
            raise TypeError
        if isinstance(getattr(value, "status_code", None), int) and not isinstance(value, BaseModel):
            # Not `.text`, which would read a stream to its end.
            body = value.content if isinstance(value, RecordedResponse) else getattr(value, "_content", None) or b""
            text = body[: MAX_ATTRIBUTE // 6].decode(errors="replace")
            return {"$response": {**self._http(value, "status_code", "reason", "reason_phrase"), "text": text}}
        if hasattr(value, "method") and hasattr(value, "url"):
            return {"$object": self._http(value, "method")}
        if isinstance(value, list | tuple):
            return list(map(self._value, value))
        if isinstance(value, BaseModel | RecordedObject) or dataclasses.is_dataclass(value):
            return {"$object": self.fields(_public(dict(value) if isinstance(value, BaseModel) else vars(value)))}
        raise TypeError

    def _http(self, value: Any, *names: str) -> dict[str, Any]:
        """The named fields, the headers and the URL of a request or a response. A request's body is never kept."""
        kept = self.fields({"headers": {}} | {n: getattr(value, n) for n in (*names, "headers") if hasattr(value, n)})
        with suppress(AttributeError, RuntimeError):
            url = URL_PASSWORD.sub("", str(value.url))
            url = url if url in self._message else _KEY_IN_URL.sub(_MASK, url)
            kept["url"] = url if isinstance(value.url, str | None) else {"$url": url}
        return kept


def _header(name: str, value: str) -> str:
    return value if _HARMLESS_HEADER.search(name) and not names_a_secret(name) else _MASK
