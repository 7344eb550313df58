"""All output goes through here, so that no recorded text can drive the terminal."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import TextIO

from rich.console import Console
from rich.text import Text

from langgraph_multiverse.cli.views.wording import command_line
from langgraph_multiverse.render.formats import visible

Cell = str | tuple[str, str] | Text
"""Plain text, or text and its style. A `Text` must come from `styled`."""

_UNLIMITED = 1 << 30
_NARROWEST = 16


def styled(*parts: Cell, one_line: bool = False) -> Text:
    """Join pieces of text, with their control characters spelled out."""
    joined = Text()
    for part in parts:
        if isinstance(part, Text):
            joined.append_text(part)
        else:
            text, style = (part, "") if isinstance(part, str) else part
            text = visible(text)
            joined.append(text.replace("\n", "\\n").replace("\t", "\\t") if one_line else text, style)
    return joined


class _Console(Console):
    def __init__(self, file: TextIO) -> None:
        super().__init__(file=file, markup=False, emoji=False, highlight=False)

    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


class Terminal:
    """Where a command prints: its answer on standard output, and notes on standard error.

    Text is fitted to the window, and left whole in a pipe. Under --json, only `document` reaches stdout.
    """

    def __init__(self, stream: TextIO, *, as_json: bool = False) -> None:
        self.as_json = as_json
        self.stream = stream
        self.messages = _Console(sys.stderr)
        self.cleanup = ExitStack()
        """Closed when the command ends."""
        self.if_interrupted = ""
        self.db_flag: tuple[str, ...] = ()
        """What a suggested command must repeat to reach the same database."""
        self._console = _Console(stream)
        self.width = self._console.width if self._console.is_terminal else _UNLIMITED

    def document(self, value: object, *, exact: bool = False) -> None:
        """Under --json, print the command's one JSON document. Secrets are withheld, unless it is to be `exact`."""
        if self.as_json:
            from langgraph_multiverse.cli.views.documents import dumps

            print(dumps(value, exact=exact), file=self.stream, flush=True)

    def line(self, *parts: Cell) -> None:
        """One line that is never broken, such as a command to copy."""
        self._print([styled(*parts, one_line=True)])

    def text(self, *parts: Cell, indent: int = 0) -> None:
        """A paragraph, wrapped to the window."""
        self._print(Text(" " * indent) + line for line in self._wrapped(styled(*parts), indent))

    def heading(self, *parts: Cell) -> None:
        """A bold line, after an empty one."""
        title = styled(*parts, one_line=True)
        title.stylize_before("bold")
        self._print([Text(), title])

    def facts(self, rows: Iterable[tuple[str, Cell | None]], indent: int = 2) -> None:
        """Labels with values that wrap beside them. A row with no value is left out."""
        given = [(styled((label, "dim"), one_line=True), styled(value)) for label, value in rows if value]
        margin = indent + 2 + max((label.cell_len for label, _ in given), default=0)
        for label, value in given:
            first = Text(" " * indent) + label + " " * (margin - indent - label.cell_len)
            self._print(
                (Text(" " * margin) if n else first) + line for n, line in enumerate(self._wrapped(value, margin))
            )

    def table(
        self, header: Sequence[str], rows: Iterable[Sequence[Cell]], indent: int = 0, spare: Sequence[int] = ()
    ) -> None:
        """Rows in columns.

        Only the last column is ever cut, so ids can be copied. A title that starts with > aligns right.

        In a narrow window the `spare` columns are left out, in their order.
        """
        titles = [(title.lstrip(">"), "dim") for title in header]
        listed = [titles, *rows] if any(title for title, _ in titles) else rows
        cells = [[styled(cell, one_line=True) for cell in row] for row in listed]
        widths = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)][:-1]
        room = self.width - indent - sum(width + 2 for width in widths if width)
        for column in spare if cells else ():
            if room < _NARROWEST:
                room, widths[column] = room + widths[column] + 2, 0
        lines = []
        for *row, last in cells:
            for title, cell, width in zip(header, row, widths, strict=False):
                cell.align("right" if title.startswith(">") else "left", width)
            last.truncate(max(room, _NARROWEST), overflow="ellipsis")
            kept = (cell for cell, width in zip(row, widths, strict=True) if width)
            lines.append(Text(" " * indent) + Text("  ").join([*kept, last]))
        self._print(lines)

    def suggest(self, purpose: str, command: str, *arguments: object) -> None:
        """Offer the command to run next, on the same database."""
        self.line()
        self.line((f"{purpose}: ", "dim"), (command_line(command, *arguments, *self.db_flag), "cyan"))

    def note(self, *parts: Cell) -> None:
        """Print on standard error. Indented lines hold commands and data, so they are not broken."""
        for line in styled(*parts).split(allow_blank=True):
            self.messages.print(line, soft_wrap=line.plain[:1] == " " or not self.messages.is_terminal)

    def error(self, text: str) -> None:
        """Print an error's message on standard error."""
        self.note(("Error: ", "bold red"), text)

    def _wrapped(self, text: Text, indent: int) -> Iterable[Text]:
        if self.width == _UNLIMITED:
            return text.split(allow_blank=True)
        return text.wrap(self._console, max(self.width - indent, _NARROWEST), overflow="fold")

    def _print(self, lines: Iterable[Text]) -> None:
        if not self.as_json and (listed := list(lines)):
            for line in listed:
                line.rstrip()
            with self._console:
                for line in listed:
                    self._console.print(line, soft_wrap=True)
