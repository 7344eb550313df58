"""What a run can be found by, gathered while it is recorded or afterwards from its journal."""

from collections.abc import Mapping
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage
from langgraph.types import Command
from pydantic import BaseModel

from langgraph_multiverse.journal import failures
from langgraph_multiverse.journal.entries import CallEntry, Entry, Kept, StepEnd, TurnEnd, TurnStart
from langgraph_multiverse.journal.merkle import thaw
from langgraph_multiverse.journal.tree import RunTree
from langgraph_multiverse.render.digests import gist
from langgraph_multiverse.store.tables.index import MAX_WORDS, IndexEntry
from langgraph_multiverse.values.hashing import plain

SEARCHED_CALLS = ("model", "tool", "effect", "retriever")
MAX_WORD = 300
"""A longer run of ASCII with no space in it is encoded data, and no word."""
MAX_ERROR = 300
"""Characters of an error's text: its class and its first sentences."""
MAX_ITEMS = 200_000
"""Of one value. It also ends the walk through one that holds itself."""


class SearchTerms:
    """The texts, tools, errors and metadata of some turns."""

    def __init__(self) -> None:
        self._texts: dict[str, None] = {}
        self._tools: dict[str, None] = {}
        self._errors: dict[str, None] = {}
        self._metadata: dict[str, Any] = {}
        self._task = ""
        self.has_first_turn = False

    def add_turn(self, fed: object, settings: Mapping[str, Any], *, is_first: bool) -> None:
        """Take a turn's input and settings. The input of a thread's first turn is also its task."""
        self.add(fed)
        self._metadata |= plain({**settings.get("configurable", {}), **settings.get("metadata", {})})
        if is_first:
            self._task, self.has_first_turn = gist(plain(fed)), True

    def add_entry(self, entry: Entry) -> None:
        """Take the name of an entry's tool, and its error."""
        if isinstance(entry, CallEntry) and entry.kind in ("tool", "effect"):
            self._tools[entry.name] = None
        if isinstance(entry, CallEntry | StepEnd | TurnEnd) and (error := failures.summary(entry.error)):
            self._errors[error[:MAX_ERROR]] = None

    def add(self, value: object) -> None:
        """Take every text and number inside a value."""
        waiting, texts = [value], self._texts
        for _ in range(MAX_ITEMS):
            if not waiting:
                return
            value = waiting.pop()
            if isinstance(value, str | int | float):
                texts[str(value)] = None
            elif isinstance(value, dict):
                waiting += value.values()
            elif isinstance(value, list | tuple):
                waiting += value
            elif isinstance(value, BaseMessage):
                waiting.append(value.content)
                waiting += [(call["name"], call["args"]) for call in vars(value).get("tool_calls", ())]
            elif isinstance(value, Command):
                waiting += (value.update, value.resume)
            elif isinstance(value, Document):
                waiting.append(value.page_content)
            elif isinstance(value, BaseModel):
                waiting += vars(value).values()

    def entry(self, status: str) -> IndexEntry:
        """All that was taken, as the index holds it."""
        words = dict.fromkeys(words_of(" ".join([*self._texts, *self._errors])))
        kept = " ".join(word for word in words if len(word) <= MAX_WORD or not word.isascii())[:MAX_WORDS]
        return IndexEntry(kept, [*self._tools], [*self._errors], status, self._metadata, self._task)


def words_of(text: str) -> list[str]:
    """A text's words as the index holds them, in lower case."""
    return text.encode(errors="replace").decode().casefold().split()


def terms_of(tree: RunTree, *, with_words: bool = True) -> SearchTerms:
    """The terms of a whole run. Without `with_words` its values are not read, which is far quicker."""
    terms = SearchTerms()
    for entry in tree.entries:
        terms.add_entry(entry)
        if isinstance(entry, TurnStart):
            fed = thaw(entry.input) if with_words else None
            terms.add_turn(fed, thaw(entry.settings) or {}, is_first=entry is tree.turns[0].start)
        if with_words:
            terms.add([thaw(kept) for kept in _values_in(entry)])
    return terms


def _values_in(entry: Entry) -> list[Kept | None]:
    """An entry's values whose text is searched."""
    if isinstance(entry, CallEntry) and entry.kind in SEARCHED_CALLS:
        return [entry.response, None if entry.kind == "model" else entry.request[0]]
    if isinstance(entry, TurnStart):
        return [answer[1] for answer in entry.answers]
    return [entry.update] if isinstance(entry, StepEnd) else []
