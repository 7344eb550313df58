"""Differences between two texts, as pieces that can be kept or left out one by one."""

import re
from collections.abc import Collection, Iterator
from difflib import SequenceMatcher
from itertools import pairwise
from typing import NamedTuple

from rapidfuzz.distance import Indel

from langgraph_multiverse.records.targets import clauses

SAME_SENTENCE = 0.6
"""Two sentences that are at least this alike are one that was reworded."""


class Piece(NamedTuple):
    """A stretch of text before and after an edit."""

    old: str
    new: str


def sentences(text: str) -> list[str]:
    """A text's sentences, each with the white space after it, so that they add up to the text."""
    starts, position = [], 0
    for clause in clauses(text):
        starts.append(position := text.index(clause, position))
        position += len(clause)
    return [text[start:end] for start, end in pairwise([0, *starts[1:], len(text)]) if end > start]


def words(text: str) -> list[str]:
    """A text's words, each with the white space after it."""
    return re.findall(r"\S+\s*|\s+", text)


def by_sentence(before: str, after: str) -> list[Piece]:
    """The two texts as pieces of a sentence each. A sentence that was reworded is paired with its new form."""
    pieces = []
    for old, new in _blocks(sentences(before), sentences(after)):
        for sentence in old:
            twin = next((i for i, other in enumerate(new[:8]) if _alike(sentence, other)), None)
            if twin is not None:
                pieces += [Piece("", added) for added in new[:twin]]
            pieces.append(Piece(sentence, "" if twin is None else new[twin]))
            new = new if twin is None else new[twin + 1 :]
        pieces += [Piece("", added) for added in new]
    return pieces


def by_word(before: str, after: str) -> list[Piece]:
    """The two texts as the smallest pieces that make sense alone.

    Added words are pieces of their own. What is removed stays whole: half a clause reads worse than none.
    """
    pieces = []
    for piece in by_sentence(before, after):
        for old, new in _blocks(words(piece.old), words(piece.new)) if differs(piece) else ():
            pieces += [Piece("".join(old), "".join(new))] if old else _added(new)
        pieces += [] if differs(piece) else [piece]
    return pieces


def differs(piece: Piece) -> bool:
    """Whether a piece changes more than white space."""
    return piece.old.strip() != piece.new.strip()


def assemble(pieces: list[Piece], kept: Collection[int]) -> str:
    """The text with only these of the differences."""
    parts = [piece.new if i in kept or not differs(piece) else piece.old for i, piece in enumerate(pieces)]
    # What ended a text has no space after it, and something may follow it now.
    text = "".join(f"{part} " if part[-1:].strip() and part[-1].isascii() else part for part in parts)
    return text if "".join(piece.new for piece in pieces)[-1:].isspace() else text.rstrip()


def distance(before: str, after: str) -> int:
    """The characters of the words that were removed or added."""
    return sum(len(piece.old.strip()) + len(piece.new.strip()) for piece in by_word(before, after) if differs(piece))


def replacements(before: str, after: str) -> tuple[dict[str, str], ...]:
    """`replace_text` operations that make one text the other, each on as few sentences as say where."""
    pieces, operations, text = by_sentence(before, after), [], before
    changed = [i for i, piece in enumerate(pieces) if differs(piece)]
    for last in (i for i in changed if i + 1 not in changed):
        goal = "".join(piece.new if i <= last else piece.old for i, piece in enumerate(pieces))
        old, new = _anchored(text, text := after if last == changed[-1] else goal)
        operations.append({"op": "replace_text", "old": old, "new": new})
    return tuple(operations)


def diff_lines(before: str, after: str) -> Iterator[str]:
    """The sentences that differ, with one on each side for context."""
    pieces = by_sentence(before, after)
    for position, piece in enumerate(pieces):
        if differs(piece):
            yield from (f"{sign} {text.strip()}" for sign, text in zip("-+", piece, strict=True) if text.strip())
        elif any(map(differs, pieces[max(position - 1, 0) : position + 2])):
            yield f"  {piece.old.strip()}"


def _blocks(old: list[str], new: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Two lists of tokens side by side: each equal token by itself, and each stretch that differs whole."""
    matcher = SequenceMatcher(None, [token.strip() for token in old], [token.strip() for token in new])
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag == "equal":
            yield from (([a], [b]) for a, b in zip(old[start:end], new[new_start:new_end], strict=True))
        else:
            yield old[start:end], new[new_start:new_end]


def _added(tokens: list[str]) -> list[Piece]:
    return [Piece("", token) for token in tokens]


def _alike(one: str, other: str) -> bool:
    return Indel.normalized_similarity(one.split(), other.split()) >= SAME_SENTENCE


def _anchored(before: str, after: str) -> Piece:
    """The difference of two texts, widened by whole sentences until its old side occurs only once in `before`."""
    parts = sentences(before)
    first, last, head, tail = 0, len(parts), 0, 0
    while first < last and after.startswith(parts[first], head):
        head, first = head + len(parts[first]), first + 1
    while first < last and after.endswith(parts[last - 1], head, len(after) - tail):
        tail, last = tail + len(parts[last - 1]), last - 1
    while (first == last or before.count("".join(parts[first:last])) > 1) and last - first < len(parts):
        if first:
            head, first = head - len(parts[first - 1]), first - 1
        else:
            tail, last = tail - len(parts[last]), last + 1
    old, new = "".join(parts[first:last]), after[head : len(after) - tail]
    rest = old.removeprefix(new)
    # A last sentence that goes takes the space before it, and need not name the one before that.
    return Piece(rest, "") if rest != old and rest.strip() and before.count(rest) == 1 else Piece(old, new)
