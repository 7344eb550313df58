"""Turning a function into a command: shared groups of options, and help in sections."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from langgraph_multiverse.cli import exits

_JSON = Annotated[bool, typer.Option("--json", help="Print one JSON document instead of text.")]


def as_callback(function: Callable[..., int | None]) -> Callable[..., None]:
    """The function as Typer calls it, with its groups of flags spelled out and `--json` added.

    A command's first parameter gets the `Terminal`. One whose type is a dataclass stands for all its fields.
    """
    _, *own = inspect.signature(function).parameters.values()

    def callback(as_json: bool, **values: Any) -> None:
        from langgraph_multiverse.cli.running import run_command

        raise typer.Exit(run_command(lambda terminal: function(terminal, **_gathered(own, values)), as_json=as_json))

    flag = inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_JSON)
    parameters = [*_flattened(own), flag]
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    callback.__name__, callback.__doc__ = function.__name__, function.__doc__
    return callback


def _fields(parameter: inspect.Parameter) -> Iterable[inspect.Parameter]:
    kind = parameter.annotation
    is_group = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    return inspect.signature(kind).parameters.values() if is_group else ()


def _flattened(parameters: Iterable[inspect.Parameter]) -> Iterator[inspect.Parameter]:
    for parameter in parameters:
        yield from (
            _flattened(fields) if (fields := _fields(parameter)) else [parameter.replace(kind=parameter.KEYWORD_ONLY)]
        )


def _gathered(parameters: Iterable[inspect.Parameter], values: dict[str, Any]) -> dict[str, Any]:
    return {
        each.name: each.annotation(**_gathered(fields, values)) if (fields := _fields(each)) else values[each.name]
        for each in parameters
    }


def _write_sections(formatter: Any, rows: Iterable[tuple[str, tuple[str, str]]]) -> None:
    sections: dict[str, list[tuple[str, str]]] = {}
    for title, row in rows:
        sections.setdefault(title, []).append(row)
    for title, listed in sections.items():
        with formatter.section(title):
            formatter.write_dl(listed)


class Command(TyperCommand):
    """A command whose help lists its options in sections."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        """The usage line, with the arguments first."""
        return [*(str(each.metavar) for each in self.params if isinstance(each, TyperArgument)), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """Write the arguments, the command's own options, and then each shared section."""
        parameters = self.get_params(ctx)
        rows = [("Arguments", (f"{p.metavar}", f"{p.help}")) for p in parameters if isinstance(p, TyperArgument)]
        options = [
            (each.rich_help_panel or "Options", row)
            for each in parameters
            if isinstance(each, TyperOption) and (row := each.get_help_record(ctx))
        ]
        _write_sections(formatter, [*rows, *sorted(options, key=lambda row: row[0] != "Options")])


class Group(TyperGroup):
    """The top command, whose help lists the others in sections."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        """Write the commands by section, and then the exit codes."""
        width = max(map(len, self.commands))
        rows = (
            (getattr(command, "rich_help_panel", ""), (name.ljust(width), command.get_short_help_str(200)))
            for name, command in self.commands.items()
        )
        _write_sections(
            formatter, [*rows, *(("Exit codes", (str(code), text)) for code, text in exits.MEANINGS.items())]
        )
