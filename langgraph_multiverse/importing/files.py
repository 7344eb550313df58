"""Files of messages or of LangSmith runs: JSON or JSON Lines, in any of JSON's encodings."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from langgraph_multiverse.errors import LimitError, NotFoundError, UsageError
from langgraph_multiverse.importing.messages import Messages
from langgraph_multiverse.importing.source import Source
from langgraph_multiverse.importing.spans import is_span, threads
from langgraph_multiverse.importing.traces import Traces

MAX_FILE_BYTES = 256 * 2**20
"""As for an export. A file is parsed whole, which takes several times its size in memory."""
SUFFIXES = (".json", ".jsonl", ".ndjson")
"""The files that are read in a folder."""
_SPACE = re.compile(r"[\s\ufeff]*")  # Files that were joined end to end may each have brought a byte order mark.

Named = tuple[str, Source]
"""A source, and what a list of many calls it."""


def read_items(path: Path) -> list[Any]:
    """A file's values. If it has only one, a list or a page of runs, they are that one's items."""
    try:
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise LimitError(f"{path} has {size >> 20} MiB, and the limit is {MAX_FILE_BYTES >> 20}. Split it.")
        data = path.read_bytes()
        values = list(_values(data.decode(json.detect_encoding(data))))
    except OSError as error:
        kind = NotFoundError if isinstance(error, FileNotFoundError) else UsageError
        raise kind(f"Cannot read {path}: {error.strerror}.") from None
    except RecursionError:
        raise LimitError(f"{path} is nested too deeply to be read.") from None
    except ValueError as error:
        raise UsageError(f"{path} is not JSON or JSON Lines in UTF-8 or UTF-16: {error}.") from None
    only = values[0] if len(values) == 1 else None
    if isinstance(only, dict) and only.get("format") == "langgraph-multiverse-export":
        raise UsageError(f"{path} is an export of a run, and needs no import. Load it instead.")
    if isinstance(only, dict):
        only = next((only[key] for key in ("runs", "items") if isinstance(only.get(key), list)), None)
    return only if isinstance(only, list) else values


def _values(text: str) -> Iterator[object]:
    """The JSON values in a text, one after another, however they are spread over lines."""
    decoder, position = json.JSONDecoder(), 0
    while (position := _SPACE.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        value, position = decoder.raw_decode(text, position)
        yield value


def sources_in(items: list[Any], name: str) -> list[Named]:
    """A source for each conversation or thread among a file's items, or a caller's."""
    if are_spans(items):
        return traced_threads(items, name)
    conversations = [_conversation(item) for item in items]
    if not items or not all(found is not None for found in conversations):
        return [(name, Messages(items, name))]
    found: list[Named] = []
    for position, (item, messages) in enumerate(zip(items, conversations, strict=True), 1):
        id = (item.get("thread_id") or item.get("id")) if isinstance(item, Mapping) else None
        label = f"conversation {id or position!r} of {name}" if len(items) > 1 else name
        found.append((label, Messages(messages or (), label, None if id is None else str(id))))
    return found


def are_spans(items: list[Any]) -> bool:
    """Whether these items are LangSmith's runs, and not messages or conversations."""
    return bool(items) and all(is_span(item) and _conversation(item) is None for item in items)


def traced_threads(rows: Iterable[Mapping[str, Any]], name: str) -> list[Named]:
    """A source for each thread among LangSmith's runs."""
    try:
        found = threads(rows)
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read the LangSmith runs in {name} ({error!r:.200}). Export them again.") from None
    if not found:
        raise UsageError(
            f"No LangSmith run in {name} is a LangGraph graph's with its nodes. "
            "Export whole traces, with their inputs, outputs and metadata."
        )
    return [(f"trace {id!r}", Traces(id, spans)) for id, spans in found.items()]


def _conversation(item: object) -> list[Any] | None:
    """The messages of a request, a state, a thread of the LangGraph server, or a list of its own."""
    if isinstance(item, list):
        return item if item and not isinstance(item[0], str) else None
    holder = item.get("values", item) if isinstance(item, Mapping) else None
    messages = holder.get("messages") if isinstance(holder, Mapping) else None
    return messages if isinstance(messages, list) else None
