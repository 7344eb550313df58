"""The list of commands, and the process around them."""

import io
import signal
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from langgraph_multiverse.cli import analysing, branching, fixing, keeping, looking, sharing, touring
from langgraph_multiverse.cli.declaring import Command, Group, as_callback

SECTIONS: dict[str, list[Any]] = {
    "Try it": [touring.demo],
    "Look": [looking.runs, looking.show, looking.branches, looking.diff, looking.targets, looking.shell, sharing.serve],
    "Ask what if": [branching.replay, branching.fork, branching.snapshot, branching.resume, analysing.experiment],
    "Find the cause, and fix it": [
        analysing.attribute,
        analysing.shapley,
        analysing.faithfulness,
        analysing.drift,
        fixing.repair,
        fixing.validate,
    ],
    "Share": [sharing.report, sharing.export, sharing.load, sharing.publish],
    "Keep the database": [keeping.migrate, keeping.verify, keeping.prune, keeping.audit],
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
        app.command(cls=Command, rich_help_panel=section)(as_callback(function))


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        typer.main.get_command(app).main(arguments, prog_name="multiverse")
    finally:
        signal.signal(signal.SIGTERM, before)
