"""The list of commands, and the process around them."""

import io
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from langgraph_multiverse.cli.commands import analyse, branch, database, demo, find, fix, importing, inspect, share
from langgraph_multiverse.cli.commands.declaration import Command, Group, as_callback

SECTIONS: dict[str, list[Callable[..., int | None]]] = {
    "Try it": [demo.demo, demo.skill],
    "Find": [find.runs, find.label, find.triage],
    "Bring runs in": [importing.import_, importing.rebase],
    "Look": [inspect.show, inspect.branches, inspect.diff, inspect.targets, inspect.shell, share.serve],
    "Ask what if": [branch.replay, branch.fork, branch.snapshot, branch.resume, analyse.experiment],
    "Find the cause, and fix it": [
        analyse.attribute,
        analyse.shapley,
        analyse.faithfulness,
        analyse.drift,
        fix.repair,
        fix.validate,
        fix.export_fix,
    ],
    "Test a change": [find.backtest],
    "Share": [share.report, share.export, share.load, share.publish],
    "Keep the database": [database.migrate, database.verify, database.prune, database.audit],
}


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("langgraph-multiverse"))
        raise typer.Exit


def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version and exit.")] = False,
) -> None:
    """Replay, fork, blame and repair LangGraph runs.

    Start with `multiverse demo`. Each command has --help and --json.
    """
    if context.invoked_subcommand is None:
        print(context.get_help())


app = typer.Typer(
    cls=Group,
    callback=_root,
    invoke_without_command=True,
    add_completion=False,
    # Rich's help takes longer to import than all the rest, and its boxes get in the way of copying an example.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for section, functions in SECTIONS.items():
    for function in functions:
        app.command(function.__name__.rstrip("_").replace("_", "-"), cls=Command, rich_help_panel=section)(
            as_callback(function)
        )


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit. SIGTERM stops it as Ctrl-C does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        typer.main.get_command(app).main(arguments, prog_name="multiverse")
    finally:
        signal.signal(signal.SIGTERM, before)
