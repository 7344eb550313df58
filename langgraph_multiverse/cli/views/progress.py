"""Progress on standard error: a bar in a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column

from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.records import analysis
from langgraph_multiverse.render.formats import count, money, visible

LOG_SECONDS = 10


@contextmanager
def bar(terminal: Terminal, task: str) -> Iterator[Callable[[str, int, int | None], None]]:
    """Yields `advance(text, done, total)`."""
    text = TextColumn("{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True))
    columns = SpinnerColumn(), BarColumn(12), TimeElapsedColumn(), text
    live = terminal.messages.is_interactive
    logged = time.monotonic()
    shown = Progress(*columns, console=terminal.messages, transient=True, expand=True, disable=not live)
    with shown if live else nullcontext():
        handle = shown.add_task(task, total=None)

        def advance(text: str, done: int, total: int | None) -> None:
            nonlocal logged
            shown.update(handle, description=visible(text), completed=done, total=total)
            if not live and time.monotonic() - logged >= LOG_SECONDS:
                logged = time.monotonic()
                terminal.note(f"{task}: {text}")

        yield advance


@contextmanager
def spending(terminal: Terminal, task: str) -> Iterator[Callable[[analysis.Progress], None]]:
    """Yields what an analysis takes as `progress=`. The bar is the share of the budget that is spent."""
    terminal.if_interrupted = "The finished rollouts are stored: the same command goes on from them."
    with bar(terminal, task) as advance:

        def report(now: analysis.Progress) -> None:
            spent, most = now.cost.model_calls, now.budget.calls
            calls = count(spent, "live call") if most is None else f"{spent:,} of {count(most, 'live call')}"
            if now.cost.dollars:
                calls += f", {money(now.cost.dollars)}" + (f" of {money(cap)}" if (cap := now.budget.dollars) else "")
            advance(f"{calls}, {count(now.cost.rollouts, 'rollout')}: {now.phase}", spent, most)

        yield report
