"""Lists of runs, branches, targets and audit entries, as text."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, get_args

from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.cli.views.wording import ago, local_time, need_rows, spent, toned
from langgraph_multiverse.listing import ListedRun, RunPage
from langgraph_multiverse.records.branch import Branch
from langgraph_multiverse.records.policy import ReplayPolicy
from langgraph_multiverse.records.run import Run
from langgraph_multiverse.records.targets import Targetable, TargetKind
from langgraph_multiverse.records.triage import Triage
from langgraph_multiverse.render.digests import compact, shorten
from langgraph_multiverse.render.formats import count
from langgraph_multiverse.values.withholding import Withholder


def runs(terminal: Terminal, page: RunPage) -> None:
    """Print a page of runs, and how to get the next."""
    rows = (
        (
            (run.thread_id, "bold"),
            _outcome(run),
            str(run.steps or ""),
            str(run.branches or ""),
            ago(run.updated),
            (shorten(run.error), "red") if run.error else run.task,
        )
        for run in page.runs
    )
    if page.runs:
        terminal.table(["thread", "status", ">steps", ">branches", ">updated", "task"], rows, spare=(3, 2, 4))
    elif not page.total:
        terminal.text("No runs.")
    if (end := page.offset + len(page.runs)) < page.total:
        terminal.note(f"{page.total - end:,} more of {count(page.total, 'run')}: --offset {end}, or --limit 0 for all.")
    elif page.total and not page.runs:
        terminal.note(f"--offset {page.offset} is past all {count(page.total, 'run')}.")


def _outcome(run: ListedRun) -> tuple[str, str]:
    if run.label:
        return (
            f"{run.status}, labelled {'passed' if run.label.passed else 'failed'}",
            "green" if run.label.passed else "red",
        )
    return (f"{run.status} after an error", "yellow") if run.errors and not run.error else toned(run.status)


def triage(terminal: Terminal, found: Triage) -> None:
    """Print the groups of failures, and the command that repairs the largest."""
    terminal.text(found.summary)
    if found.groups:
        summaries = Withholder()([group.summary for group in found.groups])
        rows = [
            (str(len(g.thread_ids)), (g.example, "bold"), said) for g, said in zip(found.groups, summaries, strict=True)
        ]
        terminal.table([">runs", "example", "what they share"], rows)
    terminal.facts([("spent", spent(found.cost)), *need_rows(found.needs)])
    for group in found.groups[:1]:
        guards = [word for guard in group.guards for word in ("--guard", guard)]
        terminal.suggest("Repair the largest group", "repair", group.example, *guards)


def branches(terminal: Terminal, base: Run, found: Sequence[Branch], replays: Mapping[Any, Sequence[str]]) -> None:
    """Print a run's branches. `replays` has the thread ids of each one's replays, by its id."""
    if not found:
        terminal.text(f"{base.thread_id} has no branches. `multiverse fork` makes one.")
    for position, each in enumerate(found):
        if position:
            terminal.line()
        branch(terminal, each, replays[each.id])


def branch(terminal: Terminal, found: Branch, replays: Sequence[str] = ()) -> None:
    """Print where a branch forks, what it changes, and its policy."""
    base = found.resumes.thread_id if found.resumes else found.base_run_id
    point = f"call {found.call}" if found.call else f"step {found.step}"
    terminal.line("Branch ", (found.name, "bold"), (f"  {found.id}", "dim"))
    terminal.facts(
        [
            ("forks", f"{base} before {point}"),
            ("parent", found.parent_branch_id),
            ("changes", "\n".join(shorten(str(each), 400) for each in found.interventions) or "nothing"),
            ("policy", _policy(found.policy)),
            ("replays", ", ".join(replays[-5:]) + (f" and {len(replays) - 5:,} earlier" if replays[5:] else "")),
        ]
    )


def _policy(policy: ReplayPolicy) -> str:
    stated = policy.to_mapping()
    names = {name: " ".join(stated[name]) for name in stated.keys() & {"live_tools", "pure_tools", "live_nodes"}}
    stubs = {
        f"stub {name}": getattr(stub, "name", None) or getattr(stub, "__name__", stub)
        for name, stub in policy.stubs.items()
    }
    return "\n".join(
        f"{name}: {shorten(compact(value))}" for name, value in (stated | names | stubs).items() if name != "stubs"
    )


def _pairs(fields: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={shorten(compact(value))}" for name, value in fields.items() if value not in (None, [], {})
    )


def targets(terminal: Terminal, found: Sequence[Targetable]) -> None:
    """Print what interventions can aim at, kind by kind, each with a target to copy."""
    if not found:
        terminal.text("No such targets.")
    for kind in get_args(TargetKind):
        if listed := [each for each in found if each.kind == kind]:
            terminal.line((kind, "bold"))
            width = len(str(listed[-1].step))
        for each in listed:
            lead = f"  step {each.step:<{width}}  "
            terminal.line((lead, "dim"), (json.dumps(each.target, ensure_ascii=False), "cyan"))
            if each.text and each.text != each.target.get("text"):
                said = f"{each.role}: {each.text}" if each.role else each.text
                terminal.table([""], [[shorten(said)]], indent=len(lead))


def audit(terminal: Terminal, entries: Sequence[Mapping[str, Any]]) -> None:
    """Print entries of the audit trail."""
    rows = [
        (
            local_time(datetime.fromisoformat(entry["time"])),
            entry["user"],
            (entry["action"], "bold"),
            entry["thread_id"] or "",
            _pairs(entry["details"]),
        )
        for entry in entries
    ]
    if rows:
        terminal.table(["time", "user", "action", "thread", "details"], rows, spare=(1,))
    else:
        terminal.text("No audit entries.")
