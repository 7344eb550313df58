"""Commands over many runs: find them, label them, group their failures, and try a change on them."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from langgraph_multiverse.cli.options import AnalysisFlags, Db, FilterFlags, RunName, RunNames, argument, option

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal


def runs(
    terminal: "Terminal",
    filters: FilterFlags,
    db: Db = None,
    limit: Annotated[int, option("--limit -n", "N", "The most runs to list; 0 lists all.", min=0)] = 100,
    offset: Annotated[int, option("--offset", "N", "Skip so many first.", min=0, show_default=False)] = 0,
    replays: Annotated[bool, option("--replays", None, "List replays too.")] = False,
) -> None:
    """List or search the runs, the latest first.

    \b
    Example:
      multiverse runs --db runs.db --search refund --since 7d
    """
    from langgraph_multiverse import listing
    from langgraph_multiverse.cli import parsing, resolve
    from langgraph_multiverse.cli.views import list_views

    reader = resolve.open_reader(terminal, db)
    page = listing.list_runs(reader, parsing.query(filters), limit=limit or None, offset=offset, replays=replays)
    terminal.document(page.runs)
    list_views.runs(terminal, page)


def label(
    terminal: "Terminal",
    run: RunName,
    verdict: Annotated[str, argument("VERDICT", "passed or failed.")],
    note: Annotated[str | None, option("--note", "TEXT", "What should have happened.")] = None,
    db: Db = None,
) -> None:
    """Keep your own verdict on a run.

    \b
    Example:
      multiverse label ticket-3 failed --note "It should have refunded $180." --db runs.db
    """
    from langgraph_multiverse.cli import parsing, resolve

    word, reader = parsing.one_of(verdict, ("passed", "failed"), "VERDICT"), resolve.open_reader(terminal, db)
    kept = reader.label(resolve.find_run(reader, run), word == "passed", note)
    terminal.document(kept)
    terminal.text(f"Labelled {kept.thread_id} as {word}.")


def triage(terminal: "Terminal", filters: FilterFlags, flags: AnalysisFlags, runs: RunNames = None) -> None:
    """Judge many runs, and group those that failed.

    It takes the runs that are named, or else all that match the filters.

    \b
    Example:
      multiverse triage --db runs.db --graph agent:graph --verifier checks:passed --since 7d
    """
    from langgraph_multiverse.cli.analysis_command import AnalysisCommand
    from langgraph_multiverse.cli.views import list_views

    command = AnalysisCommand(terminal, flags)
    found = command.run("triage", command.mv.triage, command.find_runs(runs, filters), command.optional_verifier)
    list_views.triage(terminal, found)


def backtest(
    terminal: "Terminal",
    filters: FilterFlags,
    flags: AnalysisFlags,
    runs: RunNames = None,
    baseline: Annotated[str | None, option("--baseline", "GIT_REF", "The commit to compare with.")] = None,
    margin: Annotated[float | None, option("--margin", "SHARE", "What no_worse allows: 0.15 unless given.")] = None,
    markdown: Annotated[Path | None, option("--markdown", "PATH", "Write a report for a pull request.")] = None,
) -> int:
    """Say whether your working tree does better or worse on recorded runs.

    Without --verifier it says which decisions change. Exits with 1 for worse or changed, and 3 for inconclusive.

    \b
    Example:
      multiverse backtest --baseline main --db runs.db --graph agent:graph \\
        --verifier checks:passed --markdown backtest.md
    """
    from langgraph_multiverse.cli import exits, resolve
    from langgraph_multiverse.cli.analysis_command import AnalysisCommand
    from langgraph_multiverse.cli.views import backtest_views
    from langgraph_multiverse.records.files import write_bytes

    command = AnalysisCommand(terminal, flags)
    chosen, verifier = command.find_runs(runs, filters), command.optional_verifier
    earlier = resolve.open_multiverse(terminal, flags.program, commit=baseline) if baseline else None
    found = command.run("backtest", command.mv.backtest, chosen, verifier, earlier, margin=margin)
    if markdown:
        write_bytes(markdown.expanduser(), found.to_markdown().encode())
    backtest_views.backtest(terminal, found)
    return exits.of_verdict(found.verdict)
