"""A backtest as text."""

from typing import Any

from langgraph_multiverse.advice import worded
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.views.wording import spent, toned
from langgraph_multiverse.records.analysis import Tally
from langgraph_multiverse.records.backtest import Backtest
from langgraph_multiverse.values.withholding import Withholder

MOST_ROWS = 20


def backtest(terminal: Terminal, found: Backtest) -> None:
    terminal.line("Backtest: ", toned(found.verdict))
    terminal.text(worded(found.summary, "cli"), indent=2)
    needs = (("needs", (worded(need, "cli"), "yellow")) for need in found.needs if need not in found.summary)
    terminal.facts([("spent", spent(found.cost)), *needs])
    runs = ["run", ">baseline", ">today"]
    tables: dict[str, tuple[list[str], list[Any]]] = {
        "Changes": ([">runs", "change"], [(str(len(each.thread_ids)), each.summary) for each in found.changes]),
        "Broken": (runs, [(run.thread_id, _passed(run.baseline), _passed(run.today)) for run in found.broken]),
        "Mended": (runs, [(run.thread_id, _passed(run.baseline), _passed(run.today)) for run in found.mended]),
        "Decisions that change": (
            ["run", ">step", "baseline", "today"],
            [(each.thread_id, str(each.step), each.baseline, each.today) for each in found.decisions],
        ),
    }
    for title, (header, rows) in tables.items():
        if rows:
            terminal.heading(title)
            terminal.table(header, Withholder()([list(row) for row in rows[:MOST_ROWS]]), indent=2)


def _passed(counts: Tally) -> str:
    return f"{counts.passes} of {counts.total}"
