"""Telling from its name that a setting or a field holds a secret."""

import re

_SECRET = re.compile(
    r"api.?key|secret|passw|credential|authorization|cookie|headers$|private.?key|access.?key|bearer"
    r"|(^|[_-])(token|auth|jwt|dsn)$|(?-i:[a-z]Token$)|^langgraph_auth_",
    re.IGNORECASE,
)
_CURSOR = re.compile(r"(page|next|continuation|pagination|cursor|sync|idempotency|eos|bos|pad).?token$", re.IGNORECASE)
"""Tokens that are no secret: a position in a list, or a tokenizer's own."""
URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")
"""The user and password in a URL."""


def names_a_secret(key: object) -> bool:
    """Whether a key, such as `api_key` or `Authorization`, says that its value must not be stored."""
    return bool(_SECRET.search(_CURSOR.sub("", str(key))))
