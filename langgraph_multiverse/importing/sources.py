"""Telling which kind of source a caller has given."""

from collections.abc import Iterable, Mapping
from typing import Any

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.importing.messages import Messages
from langgraph_multiverse.importing.source import Source


def source_of(given: Any) -> Source:
    if isinstance(given, Mapping) and "messages" in given:
        return Messages(given["messages"])
    if isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping):
        return Messages(given)
    raise UsageError(f"Expected a list of messages, and got {type(given).__name__}.")
