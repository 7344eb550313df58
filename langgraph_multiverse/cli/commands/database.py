"""Commands that look after a database."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.options import Db, argument, option
from langgraph_multiverse.render.formats import count

if TYPE_CHECKING:
    from langgraph_multiverse.cli.terminal import Terminal


def migrate(
    terminal: "Terminal",
    source: Annotated[str, argument("SOURCE", "The database of a SqliteSaver or PostgresSaver. It is only read.")],
    target: Annotated[str | None, argument("[TARGET]", "Where to copy it, if not to --db. It may be SOURCE.")] = None,
    db: Db = None,
) -> None:
    """Copy every thread of a stock LangGraph saver.

    The copy is checked. Run it again to copy what the source has gained since.

    \b
    Example:
      multiverse migrate checkpoints.sqlite runs.db
    """
    from langgraph_multiverse import migrate as migration
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import progress

    terminal.if_interrupted = "What was copied is kept: the same command copies the rest."
    with progress.bar(terminal, "migrating") as advance:
        done = migration.migrate(
            source,
            target or resolve.required_db(db),
            serde=resolve.with_encryption(None),
            progress=lambda done, total: advance(f"{done:,} of {count(total, 'thread')}", done, total),
        )
    terminal.document(done)
    earlier = f" {count(done.already_there, 'checkpoint')} had been copied before." if done.already_there else ""
    terminal.text(
        f"Copied and checked {count(done.checkpoints, 'checkpoint')} and {count(done.writes, 'write')} "
        f"of {count(done.threads, 'thread')}.{earlier}"
    )


def verify(terminal: "Terminal", db: Db = None) -> int:
    """Check everything in a database against its hashes.

    Exits with 1 if something is damaged.

    \b
    Example:
      multiverse verify --db runs.db
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import progress

    store = resolve.open_reader(terminal, db).saver.store
    with progress.bar(terminal, "verifying"):
        found = store.verify()
    terminal.document({"ok": found.ok, **vars(found)})
    sizes = {"thread": found.threads, "checkpoint": found.checkpoints, "blob": found.blobs}
    checked = ", ".join(count(number, noun) for noun, number in sizes.items())
    terminal.text(f"Checked {checked} and {count(found.audit_entries, 'audit entry')}.")
    for problem in found.problems:
        terminal.text(problem, indent=2)
    terminal.text(
        ("No damage.", "green") if found.ok else (f"Damaged: {count(len(found.problems), 'problem')}.", "red")
    )
    return exits.DONE if found.ok else exits.NO


def prune(
    terminal: "Terminal",
    older_than: Annotated[str, option("--older-than", "AGE", "Such as 30d. The units are s, min, h, d and w.")],
    db: Db = None,
    dry_run: Annotated[bool, option("--dry-run", None, "List the threads, and delete nothing.")] = False,
    yes: Annotated[bool, option("--yes -y", None, "Do not ask. Only a terminal is ever asked.")] = False,
) -> int:
    """Delete old threads, and give their space back.

    A thread goes, with its branches and replays, once nothing has been written to any of them for that long.

    \b
    Example:
      multiverse prune --db runs.db --older-than 30d
    """
    from langgraph_multiverse.cli import parsing, resolve
    from langgraph_multiverse.cli.views import progress

    age, store = parsing.age(older_than), resolve.open_reader(terminal, db).saver.store
    if not (dry_run or yes) and sys.stdin.isatty() and (doomed := store.expire(age, dry_run=True)):
        question = f"Delete {len(doomed):,} of {count(store.count_threads(), 'thread')}?"
        if not typer.confirm(question, err=True):
            terminal.document({"dry_run": True, "threads": doomed})
            terminal.text("Nothing was deleted.")
            return exits.NO
    with progress.bar(terminal, "pruning"):
        names = store.expire(age, dry_run=dry_run)
    terminal.document({"dry_run": dry_run, "threads": names})
    for name in names if dry_run else ():
        terminal.line(name)
    terminal.text(f"{'Would delete' if dry_run else 'Deleted'} {count(len(names), 'thread')}.")
    return exits.DONE


def audit(
    terminal: "Terminal",
    run: Annotated[str | None, argument("[THREAD]", "Only this thread's entries, even if it was deleted.")] = None,
    db: Db = None,
) -> None:
    """List who forked, replayed and repaired what.

    \b
    Example:
      multiverse audit ticket-3 --db runs.db
    """
    from langgraph_multiverse.cli import resolve
    from langgraph_multiverse.cli.views import list_views

    reader = resolve.open_reader(terminal, db)
    entries = reader.saver.store.audit_trail(run) or reader.audit(run)
    terminal.document(entries)
    list_views.audit(terminal, entries)
