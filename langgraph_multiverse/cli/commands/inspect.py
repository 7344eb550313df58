"""Commands that read the database. None of them imports the user's code."""

from typing import TYPE_CHECKING, Annotated

from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.options import Db, GraphFlags, PolicyFlags, RunName, argument, option

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal

StepName = Annotated[str | None, option("--step", "STEP", "A step's index (negative from the end) or its hash.")]
Full = Annotated[bool, option("--full", None, "Leave nothing out.")]


def show(
    terminal: "Terminal",
    run: RunName,
    db: Db = None,
    step: StepName = None,
    full: Full = False,
    trace_url: Annotated[bool, option("--trace-url", None, "Ask LangSmith for the link, and print only that.")] = False,
) -> None:
    """Show a run's steps, or one step's calls and state.

    \b
    Examples:
      multiverse show ticket-3 --db runs.db
      multiverse show ticket-3 --db runs.db --step 5
    """
    from langgraph_multiverse import listing
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import documents, run_views, step_views
    from langgraph_multiverse.records.withheld import read_runs, withheld_run
    from langgraph_multiverse.values.hashing import plain
    from langgraph_multiverse.values.withholding import Withholder

    reader = resolve.open_reader(terminal, db)
    found = resolve.find_run(reader, run)
    chosen = None if step is None else resolve.find_step(found, step)
    if trace_url:
        from langgraph_multiverse.adapters import langsmith

        terminal.document({"url": (url := langsmith.trace_url(found, chosen))})
        terminal.line(url)
    elif chosen is not None:
        states = {
            "state": resolve.state(reader, found, chosen),
            "state_after": resolve.state(reader, found, chosen, True),
        }
        if send := reader.history.send_to(found, chosen):
            states["sent"] = plain(send.arg)
        withholder = read_runs(Withholder(), found)
        states, found = withholder(states), withheld_run(found, withholder)
        chosen = found.steps[chosen.index]
        terminal.document({"thread_id": found.thread_id, **documents.step_document(chosen), **states})
        step_views.step(terminal, found, chosen, states, full=full)
    elif terminal.as_json:
        terminal.document(found)
    else:
        run_views.run(terminal, withheld_run(found), full=full)
        run_views.attachments(terminal, found, reader.branches(found), listing.results(reader, found))


def branches(terminal: "Terminal", run: RunName, db: Db = None) -> None:
    """List a run's branches and their replays.

    \b
    Example:
      multiverse branches ticket-3 --db runs.db
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import list_views

    reader = resolve.open_reader(terminal, db)
    base = resolve.find_run(reader, run)
    found = reader.branches(base)
    replays: dict[str | None, list[str]] = {branch.id: [] for branch in found}
    for replay in reader.history.replays(base):
        replays.get(replay.branch_id, []).append(replay.thread_id)
    terminal.document([{**branch.model_dump(mode="json"), "replays": replays[branch.id]} for branch in found])
    list_views.branches(terminal, base, found, replays)


def diff(
    terminal: "Terminal",
    first: Annotated[str, argument("A", "A run, or a branch for its latest replay.")],
    second: Annotated[str | None, argument("[B]", "Another. Without it, a replay is compared with its base.")] = None,
    db: Db = None,
    full: Full = False,
    exit_code: Annotated[bool, option("--exit-code", None, "Exit with 1 if the runs differ.")] = False,
) -> int:
    """Compare two runs, from where they first differ.

    \b
    Example:
      multiverse diff ticket-3 "fresh fare" --db runs.db
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import run_views
    from langgraph_multiverse.errors import UsageError
    from langgraph_multiverse.records.withheld import withheld_diff

    reader = resolve.open_reader(terminal, db)
    a = resolve.find_run(reader, first)
    if second is not None:
        found = reader.diff(a, resolve.find_run(reader, second))
    elif a.base_thread_id is not None:
        found = reader.diff(resolve.base_of(reader, a), a)
    else:
        raise UsageError(f"{a.thread_id!r} is no replay, so name a second run to compare it with.")
    terminal.document(found)
    run_views.diff(terminal, withheld_diff(found), full=full)
    return exits.NO if exit_code and not found.identical else exits.DONE


def targets(
    terminal: "Terminal",
    run: RunName,
    db: Db = None,
    kind: Annotated[
        str | None,
        option("--kind", "KIND", "message, prompt, clause, tool, tool_result, chunk, memory, state or human."),
    ] = None,
    search: Annotated[str | None, option("--search", "TEXT", "Only those whose text contains this.")] = None,
) -> None:
    """List what an intervention can aim at in a run.

    \b
    Example:
      multiverse targets ticket-3 --db runs.db --kind clause
    """
    from typing import get_args

    from langgraph_multiverse.cli import parsing, resolve
    from langgraph_multiverse.cli.views import list_views
    from langgraph_multiverse.records.targets import TargetKind
    from langgraph_multiverse.records.withheld import read_runs
    from langgraph_multiverse.values.withholding import Withholder

    wanted = kind and parsing.one_of(kind, get_args(TargetKind), "--kind")
    base = resolve.find_run(resolve.open_reader(terminal, db), run)
    withhold = read_runs(Withholder(), base).rewritten
    listed = [
        each.model_copy(update=withhold({"text": each.text, "target": each.target}))
        for each in base.targets(wanted or None)
    ]
    found = [target for target in listed if (search or "").casefold() in target.text.casefold()]
    terminal.document(found)
    list_views.targets(terminal, found)


def shell(terminal: "Terminal", run: RunName, program: GraphFlags, policy: PolicyFlags, step: StepName = None) -> None:
    """Open a Python prompt inside a step's frozen state.

    Nothing done there alters the record. With --graph, the state has your own classes and branches can be replayed.

    \b
    Example:
      multiverse shell ticket-3 --db runs.db --step 5
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.repl import Shell

    reader = resolve.open_either(terminal, program)
    found = resolve.find_run(reader, run)
    session = Shell(terminal, reader, found, policy)
    session.interact(resolve.find_step(found, step or "-1").index)
    terminal.document(session.branches)
