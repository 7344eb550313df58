"""A backtest as Markdown for a pull request."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from langgraph_multiverse.render.digests import shorten
from langgraph_multiverse.render.formats import count, money, visible
from langgraph_multiverse.values.withholding import Withholder

MOST_ROWS = 20
"""Of each table. A comment on GitHub may have 65,536 characters."""
MOST_CHARACTERS = 300


def backtest_markdown(data: Mapping[str, Any]) -> str:
    """A backtest's plain data as Markdown, with stand-ins for secrets."""
    found = Withholder()(data)
    lines = [f"## Backtest: {found['verdict'].replace('_', ' ')}", "", _escaped(found["summary"])]
    changes = [(count(len(each["thread_ids"]), "run"), _code(each["summary"])) for each in found["changes"]]
    lines += _table("Changes", ("Reached by", "Change"), changes)
    for name in ("broken", "mended"):
        rows = [(_code(run["thread_id"]), _passed(run["baseline"]), _passed(run["today"])) for run in found[name]]
        lines += _table(name.title(), ("Run", "Baseline passed", "Today passed"), rows)
    decisions = [
        (_code(each["thread_id"]), str(each["step"]), _code(each["baseline"]), _code(each["today"]))
        for each in found["decisions"]
    ]
    lines += _table("Decisions that change", ("Run", "Step", "Baseline", "Today"), decisions)
    lines += _table("Needs", ("What is in the way",), [(_code(need),) for need in found["needs"]])
    calls, dollars = count(found["cost"]["model_calls"], "live model call"), found["cost"]["dollars"]
    return "\n".join([*lines, "", f"It took {calls}{f' and {money(dollars)}' if dollars else ''}.", ""])


def _table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    if rows:
        yield from ("", f"### {title}", "")
        yield from (f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows[:MOST_ROWS]))
        yield from ("", f"And {len(rows) - MOST_ROWS:,} more.") if rows[MOST_ROWS:] else ()


def _passed(counts: Mapping[str, int]) -> str:
    return f"{counts['passes']} of {sum(counts.values())}"


def _code(text: str) -> str:
    """Recorded text for a table's cell. In a code span nothing is a link, a mention or HTML."""
    text = visible(shorten(text, MOST_CHARACTERS)).replace("\n", " ").replace("\\|", "\\ |").replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_<>\[\]!#|&~])", r"\\\1", " ".join(visible(text).split())).replace("@", "@&#8203;")
