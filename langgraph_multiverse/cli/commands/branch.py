"""Commands that replay a run, branch from it, or go on with it."""

from typing import TYPE_CHECKING, Annotated

from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.options import Db, GraphFlags, PolicyFlags, RunName, VerifierFlags, argument, option

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal

RunOrBranch = Annotated[str, argument("RUN|BRANCH", "A thread id, a LangSmith trace, or a branch's id or name.")]
At = Annotated[str | None, option("--at", "STEP", "Just before this step, call or checkpoint.")]


def replay(
    terminal: "Terminal", of: RunOrBranch, program: GraphFlags, judge: VerifierFlags, policy: PolicyFlags
) -> int:
    """Run today's code against a record, or run a branch.

    A run replays with nothing live, and must do exactly what it did. A branch calls the model where its request is
    new. No tool runs for real unless it is named. Exits with 1 if the replay diverges, is blocked, or does not pass
    --verifier.

    \b
    Examples:
      multiverse replay ticket-3 --db runs.db --graph agent:graph
      multiverse replay "fresh fare" --db runs.db --graph agent:graph \\
        --stub refund=ok
    """
    from langgraph_multiverse.cli import replaying, resolve

    mv = resolve.open_multiverse(terminal, program)
    return replaying.replay(terminal, mv, resolve.run_or_branch(mv, of), policy, judge)


def fork(
    terminal: "Terminal",
    base: RunOrBranch,
    program: GraphFlags,
    policy: PolicyFlags,
    interventions: Annotated[
        list[str] | None, argument("[INTERVENTION]...", "Inline JSON, a JSON or YAML file, or - for standard input.")
    ] = None,
    name: Annotated[str | None, option("--name", "NAME", "What to call the branch.")] = None,
    at: At = None,
) -> None:
    """Make a branch: a run with something changed.

    It runs nothing, and needs no graph. `multiverse targets` lists what an intervention can aim at.

    \b
    Examples:
      multiverse fork ticket-3 fix.yaml --db runs.db
      multiverse fork ticket-3 --db runs.db --name "fresh fare" \\
        '{"kind": "tool_result_substitution", "tool": "get_fare", "value": 120}'
    """
    from langgraph_multiverse.cli import parsing, replaying, resolve
    from langgraph_multiverse.cli.views import list_views

    reader = resolve.open_either(terminal, program)
    found = resolve.run_or_branch(reader, base)
    stated = parsing.policy(policy, replaying.standing_policy(reader, found))
    branch = reader.fork(found, parsing.interventions(interventions), name=name, at=at, policy=stated)
    terminal.document(branch)
    list_views.branch(terminal, branch)
    terminal.suggest("Run it", "replay", branch.id, "--graph", program.graph or "MODULE:NAME")


def snapshot(
    terminal: "Terminal",
    run: RunName,
    name: Annotated[str, argument("NAME", "What to call it.")],
    db: Db = None,
    at: At = None,
) -> None:
    """Name a point in a run, for branches to start from.

    \b
    Example:
      multiverse snapshot ticket-3 "before refund" --db runs.db --at 6
    """
    from langgraph_multiverse.cli import resolve

    reader = resolve.open_reader(terminal, db)
    found = resolve.find_run(reader, run)
    made = reader.snapshot(found, at, name=name)
    place = f"just before step {made.step}" if made.step < len(found.steps) else "at the end"
    terminal.document(made)
    terminal.text(f"Snapshot {made.name!r} is {place} of {made.thread_id}.")


def resume(terminal: "Terminal", run: RunName, program: GraphFlags) -> int:
    """Go on with a thread that crashed or failed, for real.

    Calls that had finished are served from the record. New model and tool calls are live. Exits with 1 if the run
    fails again.

    \b
    Example:
      multiverse resume ticket-3 --db runs.db --graph agent:graph
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import progress, run_views

    mv = resolve.open_multiverse(terminal, program)
    before = resolve.find_run(mv, run)
    terminal.if_interrupted = "The finished calls are stored: the same command goes on from them."
    with progress.bar(terminal, "resuming"):
        after = mv.resume(before)
    terminal.document(after)
    if before.status == "completed" == after.status:
        terminal.text(f"{after.thread_id} had completed, so there was nothing to resume.")
    else:
        from langgraph_multiverse.records.withheld import withheld_run

        run_views.run(terminal, withheld_run(after), start=max(len(before.steps) - 1, 0))
    return exits.NO if after.status in ("failed", "stopped") else exits.DONE
