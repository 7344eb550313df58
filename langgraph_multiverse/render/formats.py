"""How numbers, times and recorded values read, on a page and in a terminal."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime

LONGEST_TEXT = 200_000
"""Characters of one value that a page shows."""
_LONGEST_COLOURED = 30_000
_LINE = 72
_DEEPEST = 12
_CONTEXT = 140
# Control characters but for tab and newline, line separators, marks that reorder text, and lone surrogates.
_UNSEEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_JSON_PIECE = re.compile(r'"(?:[^"\\]|\\.)*+"|[^\s"]+')
_JSON_TOKEN = re.compile(
    r'(?P<key>"(?:[^"\\]|\\.)*+"(?=:))|(?P<string>"(?:[^"\\]|\\.)*+")|(?P<literal>-?\d[\d.eE+-]*|true|false|null)'
    r"|(?P<plain>[^\"\dtfn-]+|.)"
)


def visible(text: str) -> str:
    """Text with the characters that could drive a terminal or reorder a line spelled out as escapes."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def count(number: int, noun: str) -> str:
    """A number with its noun: "1 step", "2 branches"."""
    plural = re.sub(r"(?<=ch)$", "e", re.sub(r"(?<=r)y$", "ie", noun)) + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def money(dollars: float) -> str:
    """Dollars to the cent, or to two figures where cents would hide them."""
    if dollars == 0 or dollars >= 0.0995:
        return f"${dollars:,.2f}"
    return "under $0.0001" if dollars < 0.0001 else f"${dollars:.4f}".removesuffix("0").removesuffix("0")


def file_stem(thread_id: str) -> str:
    """A file's name for a run. A thread id is recorded text, so it must not choose a folder."""
    return re.sub(r"[^\w~-]+", "_", thread_id)[:60]


def duration(seconds: float) -> str:
    """Seconds in the unit that suits them."""
    if abs(seconds) < 0.9995:
        return f"{seconds * 1000:.0f} ms" if abs(seconds) >= 0.001 else "<1 ms"
    return f"{seconds:.1f} s" if abs(seconds) < 120 else f"{seconds / 60:,.0f} min"


def moment(time: datetime | str) -> str:
    """A time in this machine's zone, to the second."""
    local = (datetime.fromisoformat(time) if isinstance(time, str) else time).astimezone()
    return f"{local:%Y-%m-%d %H:%M:%S %Z}"


def percent(share: float) -> str:
    """A share as a whole percentage."""
    return f"{share:.0%}"


def as_data(value: object) -> object:
    """The data in a string of JSON, if laying it out changes only white space. Any other value as it is."""
    if isinstance(value, str) and value.startswith(("{", "[")) and len(value) <= LONGEST_TEXT:
        try:
            json.dumps(data := json.loads(value), indent=1)  # Nesting that only just loads may not dump.
        except (ValueError, RecursionError):
            return value
        given = "".join(_JSON_PIECE.findall(value))
        spellings = (json.dumps(data, separators=(",", ":"), ensure_ascii=escaped) for escaped in (False, True))
        return data if given in spellings else value
    return value


def laid_out(value: object, indent: str = "", lead: int = 0) -> str:
    """JSON in which whatever fits on a line stays on one."""
    line = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict | list) or not value or len(indent) + lead + len(line) <= _LINE:
        return line
    if len(indent) >= 2 * _DEEPEST:
        return line
    keys = (
        [f"{json.dumps(key, ensure_ascii=False)}: " for key in value] if isinstance(value, dict) else [""] * len(value)
    )
    inner, items = f"{indent}  ", value.values() if isinstance(value, dict) else value
    rows = (inner + key + laid_out(item, inner, len(key)) for key, item in zip(keys, items, strict=True))
    return f"{line[0]}\n" + ",\n".join(rows) + f"\n{indent}{line[-1]}"


def coloured(text: str) -> Iterator[tuple[str | None, str]]:
    """JSON as pieces that are a `key`, a `string`, a `literal` or `plain`."""
    if len(text) > _LONGEST_COLOURED:
        return iter([("plain", text)])
    return ((token.lastgroup, token[0]) for token in _JSON_TOKEN.finditer(text))


def in_context(words: Sequence[Sequence[str]]) -> Iterator[tuple[str, str]]:
    """A word-level diff with its long unchanged stretches cut to what stands next to a change."""
    for position, (kind, text) in enumerate(words):
        if kind == "same" and len(text) > 3 * _CONTEXT:
            head = text[:_CONTEXT] if position or len(words) == 1 else ""
            text = f"{head} … {text[-_CONTEXT:] if position + 1 < len(words) else ''}"
        yield kind, text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]} …"
