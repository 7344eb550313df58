"""What is kept back wherever a run leaves its database: secrets always, and personal data on request.

A `Withholder` first reads everything, then rewrites it. So a key that one tool was given by name is also taken out of
the message that quotes it, and has the same stand-in in both.
"""

import copy
import difflib
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any, TypeAlias
from urllib.parse import quote, unquote

from pydantic import BaseModel, SecretBytes, SecretStr

from langgraph_multiverse.errors import UsageError
from langgraph_multiverse.values.hashing import STAND_IN

Rule: TypeAlias = str | re.Pattern[str] | Callable[[str], str | Iterable[str] | None]
Redact: TypeAlias = bool | Rule | Iterable[Rule] | None
"""True for emails, phone and card numbers; or further patterns and functions, which are applied beside those."""

Span = tuple[int, int]


class _Name(IntEnum):
    """What a field's name says of its value."""

    ORDINARY = 0
    SUGGESTIVE = 1  # `token` may be "USDC", and `authorization` "approved". The value's looks decide.
    SECRET = 2


_SECRET_NAME = re.compile(
    r"((api|secret|private|access)_?key|passw(or)?d|passphrase|(client|app|api|webhook|signing)_?secret"
    r"|(access|refresh|auth|api|bearer|session|bot)_?token)$"
)
_SUGGESTIVE_NAME = re.compile(r"(_key|token|secret|credential|authorization|cookie|bearer|jwt|(^|_)(auth|pwd|pat))s?$")
_ORDINARY_NAME = re.compile(
    r"(^|_)((page|next|continuation|pagination|cursor|sync|idempotency|eos|bos|pad)_?token"
    r"|(cache|sort|partition|primary|foreign|idempotency|public|object|s3|file|row|issue|project|routing|lookup"
    r"|dedup|input|output|state|memory|messages?|thread|group|item|record|ticket)_key)s?$"
)
_PART = r"[!#-%(*+\--:=?-Z^-z|~]"  # Printable ASCII, less the quotes, brackets and separators that end a value.
_ASSIGNMENT = re.compile(
    r"(?i:key|token|secret|passw(?:or)?d|passphrase|pwd|sig|signature|auth|authorization|credential|cookie)"
    r"""(?P<sign>\\?["']? ?[=:] ?)(?:\\?(?P<quote>["'])(?P<quoted>[^"'\\\n]{1,4096})\\?(?P=quote)|"""
    rf"(?P<bare>{_PART}+(?<![.:])))"
)
_NAME_BEFORE = re.compile(r"([?&]?)([\w-]*)\Z")
_URL_PASSWORD = re.compile(r"""://[^/@\s:"']{0,256}:([^/\s"'\\]{1,1024})@""")
_SCHEME = re.compile(r"(?:[Bb]earer|Basic) ([\w.~+/-]{8,}=*)")
_KNOWN_FORMS = re.compile(
    r"(?<![\w+/-])(?:sk-[\w-]{16,}|[sr]k_(?:live|test)_\w{10,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|glpat-[\w-]{16,}"
    r"|xox[abeprs]-[\w-]{10,}|A[KS]IA[0-9A-Z]{16}\b|AIza[\w-]{35}|lsv2_\w{20,}|hf_[A-Za-z0-9]{30,}|tvly-[\w-]{16,}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]+(?:-----END [A-Z ]*PRIVATE KEY-----)?",
    re.ASCII,
)
"""Keys that their issuers give a prefix, JSON web tokens, and private keys in PEM."""
_STAND_INS = re.compile(rf"{STAND_IN}[0-9a-f]+(?:@example\.com)?")
_EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+-]{1,64}@(?:[\w-]+\.)+[^\W\d_]{2,}")
_PHONE = re.compile(
    r"(?<![\w.+-])(?:\+\d(?:[ ().-]{0,2}\d){7,14}|(?:1[ .-])?(?:\(\d{3}\) ?|\d{3}[ .-])\d{3}[ .-]\d{4}"
    r"|0\d{2,4} \d{3,4} ?\d{3,4})(?![\w-])"
)
_CARD = re.compile(r"(?<![\w.-])[2-6]\d{3}(?:([ -]?)\d{4}\1\d{4}\1\d{4}|[ -]?\d{6}[ -]?\d{4,5})(?![\w-])")
_IDENTIFIER = re.compile(r"[0-9a-f]{32}|[\w:-]*[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(-\d+)?")

# A shorter text, or a word, is likely to mean something else in another place.
_DISTINCT, _DISTINCT_WORD = 6, 12


class Withholder:
    """Replaces secrets by stand-ins, each always by the same one.

    `tag` makes the end of a stand-in from its secret; by default they are numbered. Texts in `kept`, such as the names
    of nodes, are left as they are.
    """

    def __init__(self, redact: Redact = None, *, tag: Callable[[str], str] | None = None) -> None:
        self.kept: set[str] = set()
        self.redacts = bool(redact)
        self._rules = _rules(redact)
        self._tag = tag
        self._stand_ins: dict[str, str] = {}
        self._everywhere: dict[str, str] = {}
        self._pattern: re.Pattern[str] | None = None
        self._spans: dict[str, list[Span]] = {}

    def __call__(self, data: object) -> Any:
        """Plain data without its secrets."""
        self.read(data)
        return self.rewritten(data)

    def copy(self) -> "Withholder":
        """One that knows what this one has read, and goes on by itself."""
        other = copy.copy(self)
        other.kept, other._stand_ins, other._spans = set(self.kept), dict(self._stand_ins), dict(self._spans)
        return other

    @property
    def found_any(self) -> bool:
        """Whether it has met anything to withhold."""
        return bool(self._stand_ins)

    def read(self, data: object) -> None:
        """Learn the secrets in a value."""
        waiting, seen = [(data, _Name.ORDINARY)], {}
        while waiting:
            value, name = waiting.pop()
            if isinstance(value, str):  # First, since a long run has a hundred thousand.
                if name and self._is_secret(value, name):
                    self._learn(value)
                if value not in self._spans:
                    self._spans_in(value)
            elif isinstance(value, (SecretStr, SecretBytes)):
                waiting.append((value.get_secret_value(), _Name.SECRET))
            elif isinstance(value, bytes):
                waiting.append((value.decode("latin-1"), name))
            elif isinstance(value, (dict, list, tuple, Mapping, BaseModel)) and (id(value), name) not in seen:
                seen[id(value), name] = value
                if isinstance(value, (list, tuple)):
                    waiting += [(item, name) for item in reversed(value)]
                    continue
                for key, item in reversed(list(value.items() if isinstance(value, Mapping) else value)):
                    waiting += (item, _name_within(name, key)), (key, _Name.ORDINARY)

    def rewritten(self, data: object, name: _Name = _Name.ORDINARY) -> Any:
        """Plain data without the secrets that have been read. Objects of other types are passed on."""
        if isinstance(data, str):
            return self._learn(data) if self._is_secret(data, name) else self._text(data)
        if type(data) is bytes:
            return self._bytes(data)
        if type(data) is dict:
            pairs = data.items()
            return {self.rewritten(key): self.rewritten(item, _name_within(name, key)) for key, item in pairs}
        if type(data) is list or type(data) is tuple:
            return type(data)(self.rewritten(item, name) for item in data)
        return data

    def stand_in(self, text: str) -> str:
        """The stand-in of a secret that has been read, however short. Any other text is given back."""
        return self._stand_ins.get(text, text)

    def restored(self, text: str, *, as_json: bool) -> str:
        """A text with the secrets in the place of their stand-ins."""
        secrets = {
            stand_in: json.dumps(secret)[1:-1] if as_json else secret for secret, stand_in in self._stand_ins.items()
        }
        return _STAND_INS.sub(lambda found: secrets.get(found[0], found[0]), text)

    def _is_secret(self, text: str, name: _Name) -> bool:
        if not name or not text.strip("* ") or text in self.kept or STAND_IN in text:
            return False
        return name is _Name.SECRET or _looks_secret(text)

    def _learn(self, secret: str) -> str:
        """A secret's stand-in. One that is distinct enough is from now on replaced in every text."""
        if (stand_in := self._stand_ins.get(secret)) is None:
            tag = self._tag(secret) if self._tag else str(len(self._stand_ins) + 1)
            stand_in = STAND_IN + tag + ("@example.com" if _EMAIL.fullmatch(secret) else "")
            self._stand_ins[secret] = stand_in
            if len(secret) >= (_DISTINCT_WORD if secret.isalpha() else _DISTINCT) and not self._is_personal(secret):
                spellings = (secret, unquote(secret), quote(secret, "", errors="replace"), json.dumps(secret)[1:-1])
                self._everywhere = {**dict.fromkeys(spellings, stand_in), **self._everywhere}
                self._pattern = None
        return stand_in

    def _is_personal(self, text: str) -> bool:
        """Whether a pattern finds this text everywhere, which is quicker than a search for each of thousands."""
        return self.redacts and (0, len(text)) in _personal(text)

    def _spans_in(self, text: str) -> list[Span]:
        """Where a text has secrets or personal data by their own looks, which are learned."""
        if (spans := self._spans.get(text)) is None:
            spans = [] if text in self.kept else list(_secrets(text))
            if self.redacts and text not in self.kept and not _IDENTIFIER.fullmatch(text):
                spans += [span for rule in self._rules for span in rule(text)]
            own = [found.span() for found in _STAND_INS.finditer(text)] if spans else []
            spans = [(a, b) for a, b in spans if a < b and not any(a < end and start < b for start, end in own)]
            for start, end in spans:
                self._learn(text[start:end])
            self._spans[text] = spans
        return spans

    def _repeats_in(self, text: str) -> Iterator[Span]:
        """Where a text quotes a secret that was learned elsewhere."""
        if self._everywhere:
            pattern = self._pattern = self._pattern or re.compile(
                "|".join(
                    re.escape(secret) if len(secret) >= _DISTINCT_WORD else rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])"
                    for secret in sorted(self._everywhere, key=len, reverse=True)
                )
            )
            yield from (found.span() for found in pattern.finditer(text))

    def _text(self, text: str, *, same_length: bool = False) -> str:
        if text in self.kept or not (self._spans_in(text) or self._everywhere):
            return text
        pieces: list[str] = []
        done = 0
        for start, end in sorted([*self._spans_in(text), *self._repeats_in(text)], key=lambda s: (s[0], -s[1])):
            if end > done:
                stand_in = self._everywhere.get(text[start:end]) or self._stand_ins[text[start:end]]
                size = end - max(start, done)
                pieces += text[done:start], stand_in.ljust(size, "0")[:size] if same_length else stand_in
                done = end
        return "".join([*pieces, text[done:]]) if pieces else text

    def _bytes(self, data: bytes) -> bytes:
        """Bytes with stand-ins of the same length, since their format may count them, as a pickle does."""
        return self._text(data.decode("latin-1"), same_length=True).encode("latin-1")


def _name_within(outer: _Name, key: object) -> _Name:
    """What a key says of its value, given what the keys around it said.

    Whatever is inside `credentials` is suspect, but a schema's `{"api_key": {"type": "string"}}` holds no secret.
    """
    own = _name(key) if isinstance(key, str) else _Name.ORDINARY
    return max(own, min(outer, _Name.SUGGESTIVE)) if outer else own


@lru_cache(4096)
def _name(key: str) -> _Name:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[-. ]", "_", key[-80:]).lower()
    if _SECRET_NAME.search(words):
        return _Name.SECRET
    return _Name.SUGGESTIVE if _SUGGESTIVE_NAME.search(words) and not _ORDINARY_NAME.search(words) else _Name.ORDINARY


def _looks_secret(text: str) -> bool:
    """Whether a text is one long run of characters, rather than a word, a phrase, a number or an address."""
    if (
        not re.fullmatch(rf"{_PART}{{8,}}(; ?{_PART}+)*", text)
        or "://" in text
        or re.fullmatch(r"[\d.:TZ+-]{,32}", text)
    ):
        return False
    is_name = re.fullmatch(r"[a-z]{1,15}([_.][a-z]{1,15})*|[A-Za-z]{1,15}", text)
    return any(map(str.isdigit, text)) or (len(text) >= _DISTINCT_WORD and not is_name)


def _secrets(text: str) -> Iterator[Span]:
    """Where a text has a key of a known form, a URL's password, or a value after a secret's name."""
    if len(text) < _DISTINCT:
        return
    yield from (found.span() for found in _KNOWN_FORMS.finditer(text))
    yield from (found.span(1) for found in _URL_PASSWORD.finditer(text) if found[1].strip("*"))
    yield from (found.span(1) for found in _SCHEME.finditer(text) if _looks_secret(found[1]))
    for found in _ASSIGNMENT.finditer(text) if "=" in text or ":" in text else ():
        before = _NAME_BEFORE.search(text[max(found.start() - 60, 0) : found.start("sign")])
        assert before is not None
        name, part = _name(before[2]), "quoted" if found["quote"] else "bare"
        is_in_url = before[1] and (name or re.search(r"(?i)^key$|(^|[_-])sig(nature)?$", before[2]))
        is_given = name is _Name.SECRET and (found["quote"] or found["sign"] == "=") and found[part] != "None"
        if found[part].strip("*") and (is_in_url or is_given or (name and _looks_secret(found[part]))):
            yield found.span(part)


def _personal(text: str) -> Iterator[Span]:
    """Where a text has an email address, a phone number or a card number."""
    yield from (found.span() for found in (_EMAIL.finditer(text) if "@" in text else ()))
    yield from (found.span() for found in _PHONE.finditer(text))
    yield from (found.span() for found in _CARD.finditer(text) if _passes_luhn(found[0]))


def _passes_luhn(number: str) -> bool:
    digits = [int(digit) for digit in reversed(number) if digit.isdigit()]
    return (sum(digits[::2]) + sum(sum(divmod(2 * digit, 10)) for digit in digits[1::2])) % 10 == 0


def _rules(redact: Redact) -> list[Callable[[str], Iterable[Span]]]:
    if not redact:
        return []
    given: Iterable[Any] = redact if isinstance(redact, Iterable) and not isinstance(redact, str) else [redact]
    return [_personal, *(_rule(each) for each in given if each is not True)]


def _rule(given: object) -> Callable[[str], Iterable[Span]]:
    """One of the user's patterns or functions, as a function from a text to the spans to withhold."""
    if callable(given):
        return lambda text: _chosen(text, given(text))
    if not isinstance(given, str | re.Pattern):
        raise UsageError(f"What to redact is True, regular expressions or functions of a text, not {given!r:.80}.")
    try:
        pattern = re.compile(given)
    except re.error as error:
        raise UsageError(f"Cannot redact {given!r:.80}: it is not a regular expression ({error}).") from None
    return lambda text: (found.span() for found in pattern.finditer(text))


def _chosen(text: str, answer: str | Iterable[str] | None) -> Iterator[Span]:
    """The spans that a user's function chose. It gives the parts to withhold, or the text without them."""
    if not isinstance(answer, str):
        yield from (found.span() for part in answer or () for found in re.finditer(re.escape(part), text))
    elif answer != text:
        words, others = (list(re.finditer(r"\w+|\W", each)) for each in (text, answer))
        matcher = difflib.SequenceMatcher(str.isspace, [word[0] for word in words], [word[0] for word in others])
        for change, first, end, _, _ in matcher.get_opcodes():
            if change in ("replace", "delete"):
                yield words[first].start(), words[end - 1].end()
