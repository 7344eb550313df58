"""Small pieces of English."""

import shlex
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from langgraph_multiverse.advice import worded
from langgraph_multiverse.render.formats import count, money

if TYPE_CHECKING:
    from langgraph_multiverse.records.analysis import Tally
    from langgraph_multiverse.records.run import Cost

_TONES = {
    "green": "unchanged no_worse completed passed passing fixed improved faithful held better mended",
    "red": "failed unreadable culprit systematic no_fix unfaithful lost never_likely breaks_guard worse broken",
    "yellow": "changed interrupted stopped unrecorded inconclusive undecided diffuse patched stub simulated",
}


def local_time(moment: datetime) -> str:
    """A moment in this machine's time zone, to the minute."""
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def ago(moment: datetime) -> str:
    """Such as "3 h ago"."""
    seconds = (datetime.now(UTC) - moment).total_seconds()
    units = {"d": 86_400, "h": 3_600, "min": 60}
    return next((f"{seconds // size:.0f} {unit} ago" for unit, size in units.items() if seconds >= size), "just now")


def command_line(*words: object) -> str:
    """A `multiverse` command, quoted for a shell."""
    return shlex.join(["multiverse", *map(str, words)])


def toned(word: str) -> tuple[str, str]:
    """A status, verdict or source, with its colour."""
    return word.replace("_", " "), next((tone for tone, words in _TONES.items() if word in words.split()), "")


def spent(cost: "Cost") -> str:
    """A cost in one line: calls, tokens, dollars and seconds."""
    rollouts = f" in {count(cost.rollouts, 'rollout')}" if cost.rollouts else ""
    tokens = f", {count(cost.tokens, 'token')}" if cost.tokens else ""
    cached = f" ({cost.cached_tokens:,} cached)" if cost.cached_tokens else ""
    dollars = f", {money(cost.dollars)}" if cost.dollars else ""
    return f"{count(cost.model_calls, 'model call')}{rollouts}{tokens}{cached}{dollars}, {cost.seconds:.1f} s"


def passes(tally: "Tally") -> str:
    """Such as "3 of 8 (1 undecided)"."""
    return f"{tally.passes} of {tally.total}" + (f" ({tally.undecided} undecided)" if tally.undecided else "")


def need_rows(needs: Iterable[str], summary: str = "") -> list[tuple[str, tuple[str, str]]]:
    """Rows for `Terminal.facts`, one for each need that the summary has not told already."""
    return [("needs", (worded(need, "cli"), "yellow")) for need in needs if need not in summary]
