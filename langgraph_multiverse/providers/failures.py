"""Which of a provider's errors pass with time, and how long it asks a client to wait."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504, 529)
"""A timeout, a rate limit, a server's or a gateway's trouble, and Anthropic's "overloaded"."""
_PASSING_TYPES = ("overloaded_error", "rate_limit_error", "api_error", "timeout_error")
"""Anthropic's. Once a stream has begun, its errors come with the status 200."""
_PASSING_NAMES = ("RateLimit", "ResourceExhausted", "Throttling")
"""In the class names of clients that have no status."""
_RETRY_DELAY = re.compile(r"""retry_?delay\W+(?:seconds\W+)?(\d+(?:\.\d+)?)""", re.IGNORECASE)
"""Gemini's `RetryInfo`, as JSON or as a protocol buffer. It is in the error's text, and in no header."""


def is_transient(error: BaseException) -> bool:
    """Whether the same request may succeed later."""
    causes = list(_causes(error))
    # OpenAI also answers 429 when an account has no credit left, which no waiting mends.
    if any(getattr(each, "code", None) == "insufficient_quota" for each in causes):
        return False
    if any(_headers(each).get("x-should-retry") == "false" for each in causes):
        return False
    return any(map(_passes, causes))


def asked_delay(error: BaseException) -> float | None:
    """The seconds that the provider asked for before another attempt, if it did."""
    for each in _causes(error):
        headers = _headers(each)
        for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
            with suppress(KeyError, ValueError):
                return max(0.0, float(headers[name]) * unit)
        with suppress(KeyError, ValueError):
            return max(0.0, parsedate_to_datetime(str(headers["retry-after"])).timestamp() - time.time())
        if found := _RETRY_DELAY.search(str(each)):
            return float(found[1])
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error and those behind it. LangChain's integrations raise errors of their own from the SDK's."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _headers(error: BaseException) -> Any:
    return getattr(getattr(error, "response", None), "headers", None) or {}


def _passes(error: BaseException) -> bool:
    status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    body = getattr(error, "body", None)
    detail = body.get("error") if isinstance(body, dict) else None
    return (
        getattr(error, "is_retryable", False) is True  # langchain-core's `ModelError`
        or status in _PASSING_STATUSES
        or (isinstance(detail, dict) and detail.get("type") in _PASSING_TYPES)
        or any(name in kind.__name__ for kind in type(error).__mro__ for name in _PASSING_NAMES)
    )
