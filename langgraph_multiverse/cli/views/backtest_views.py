"""A backtest as text."""

from langgraph_multiverse.advice import worded
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.views.wording import need_rows, passes, spent, toned
from langgraph_multiverse.records.backtest import Backtest
from langgraph_multiverse.values.withholding import Withholder

MOST_ROWS = 20


def backtest(terminal: Terminal, found: Backtest) -> None:
    """Print the verdict, the changes, and the runs or decisions that they affect."""
    terminal.line("Backtest: ", toned(found.verdict))
    terminal.text(worded(found.summary, "cli"), indent=2)
    terminal.facts([("spent", spent(found.cost)), *need_rows(found.needs, found.summary)])
    runs = ["run", ">baseline", ">today"]
    tables: dict[str, tuple[list[str], list[tuple[str, ...]]]] = {
        "Changes": ([">runs", "change"], [(str(len(each.thread_ids)), each.summary) for each in found.changes]),
        "Broken": (runs, [(run.thread_id, passes(run.baseline), passes(run.today)) for run in found.broken]),
        "Mended": (runs, [(run.thread_id, passes(run.baseline), passes(run.today)) for run in found.mended]),
        "Decisions that change": (
            ["run", ">step", "baseline", "today"],
            [(each.thread_id, str(each.step), each.baseline, each.today) for each in found.decisions],
        ),
    }
    for title, (header, rows) in tables.items():
        if rows:
            terminal.heading(title)
            terminal.table(header, Withholder()([list(row) for row in rows[:MOST_ROWS]]), indent=2)
