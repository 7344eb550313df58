"""Commands that make a run on today's code: `import` from another tool's record, and `rebase` from our own."""

from typing import TYPE_CHECKING, Annotated, Any

from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.options import GraphFlags, RunName, argument, option
from langgraph_multiverse.render.formats import count

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal


def import_(
    terminal: "Terminal",
    program: GraphFlags,
    sources: Annotated[
        list[str] | None,
        argument("[SOURCE]...", "A file, a folder, a stock saver's database, or a LangSmith trace's URL or id."),
    ] = None,
    project: Annotated[
        str | None, option("--project", "NAME", "A LangSmith project. With no SOURCE, all of it is imported.")
    ] = None,
    threads: Annotated[
        list[str] | None, option("--thread", "ID", "Only this thread of the database or project.")
    ] = None,
) -> int:
    """Make runs of messages, checkpoints or LangSmith traces.

    Your graph runs on each source's inputs, and is served its answers. Nothing is live. Run it again to import what is
    new. Exits with 1 if a source could not be imported; the others still are.

    \b
    Examples:
      multiverse import chats/ --db runs.db --graph agent:graph
      multiverse import checkpoints.sqlite --db runs.db --graph agent:graph
      multiverse import --project support --db runs.db --graph agent:graph
    """
    from langgraph_multiverse.advice import worded
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import progress
    from langgraph_multiverse.errors import MultiverseError, UsageError
    from langgraph_multiverse.importing.detection import all_sources
    from langgraph_multiverse.importing.importer import import_once
    from langgraph_multiverse.records.origin import in_short
    from langgraph_multiverse.sync_async import run_sync
    from langgraph_multiverse.values.withholding import Withholder

    if not sources and not project:
        raise UsageError("Name what to import: a file, a folder, a database, a trace, or --project NAME.")
    mv = resolve.open_multiverse(terminal, program, create=True)
    found = all_sources(mv.history, sources or (), project, threads or ())
    terminal.if_interrupted = "The runs that were imported are kept: the same command imports the rest."
    done: list[dict[str, Any]] = []
    with progress.bar(terminal, "importing") as advance:
        for name, source in found:
            advance(f"{len(done):,} of {count(len(found), 'run')}: {name}", len(done), len(found))
            try:
                run, is_new = run_sync(import_once(mv.engine, source))
            except MultiverseError as error:
                done.append({"source": name, "result": "failed", "error": worded(error.advice, "cli")})
            else:
                facts = {"thread_id": run.thread_id, "status": run.status, "differences": run.differences}
                done.append({"source": name, "result": "imported" if is_new else "already_there", **facts})
    totals = {kind: sum(each["result"] == kind for each in done) for kind in ("imported", "already_there", "failed")}
    terminal.document({**totals, "runs": done})
    withhold = Withholder()
    for each in done:
        if each["result"] == "failed":
            terminal.text((f"{each['source']}: ", "red"), withhold(each["error"]))
        elif each["result"] == "imported" or len(done) == 1:
            told = withhold(in_short(each["differences"]))
            terminal.text((each["thread_id"], "bold"), f": {each['status']}. {told}")
    terminal.text(
        f"Imported {count(totals['imported'], 'run')}. {totals['already_there']:,} had been imported before, "
        f"and {totals['failed']:,} could not be."
    )
    return exits.NO if totals["failed"] else exits.DONE


def rebase(terminal: "Terminal", run: RunName, program: GraphFlags) -> None:
    """Remake a run on today's code, from its recorded answers.

    Nothing is live, and the original stays. Analyses do this by themselves when a run no longer replays.

    \b
    Example:
      multiverse rebase ticket-3 --db runs.db --graph agent:graph
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.records.withheld import withheld_run

    mv = resolve.open_multiverse(terminal, program)
    original = resolve.find_run(mv, run)
    rebased = mv.rebase(original)
    terminal.document(rebased)
    if rebased == original:
        terminal.text("Run ", (original.thread_id, "bold"), " replays with today's code as it is.")
        return
    terminal.text(f"Rebased {original.thread_id} as ", (rebased.thread_id, "bold"), ".")
    for difference in withheld_run(rebased).differences:
        terminal.line()
        terminal.text(str(difference))
    terminal.suggest("Look at it", "show", rebased.thread_id)
