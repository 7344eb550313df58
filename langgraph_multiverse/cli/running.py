"""What happens around every command: its streams, its errors and its exit code."""

import gc
import importlib
import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import TextIO

from typer import Abort

from langgraph_multiverse.advice import worded
from langgraph_multiverse.cli import exits
from langgraph_multiverse.cli.terminal import Terminal
from langgraph_multiverse.errors import CorruptionError, MultiverseError, ReplayError
from langgraph_multiverse.render.formats import visible

DEBUG_SETTING = "MULTIVERSE_DEBUG"


def run_command(command: Callable[[Terminal], int | None], *, as_json: bool) -> int:
    """Run a command with a `Terminal`, and give its exit code. Whatever it raises becomes a message."""
    with _answer_stream(as_json) as stream, _visible_logs():
        terminal = Terminal(stream, as_json=as_json)
        try:
            load_quickly("langgraph_multiverse.reader")
            with terminal.cleanup:
                code = command(terminal)
            stream.flush()
        except BrokenPipeError:
            # Python flushes once more as it exits, and would complain.
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            return exits.CLOSED_PIPE
        except (KeyboardInterrupt, Abort):
            terminal.note(f"Stopped. {terminal.if_interrupted}".strip())
            return exits.INTERRUPTED
        except Exception as error:
            return _report(terminal, error)
    return code or exits.DONE


def load_quickly(module: str) -> None:
    """Import a large module. That makes many objects and no garbage, so the collector skips them, also at exit."""
    if module not in sys.modules:
        gc.disable()
        try:
            importlib.import_module(module)
            gc.freeze()
        finally:
            gc.enable()


def _report(terminal: Terminal, error: Exception) -> int:
    """Print an error, with its traceback only if it is a bug of ours. Returns the exit code."""
    from langgraph_multiverse.cli.user_code import users_error, users_line

    expected = isinstance(error, MultiverseError | OSError)
    is_bug = not expected and users_line(error) is None
    if is_bug or os.environ.get(DEBUG_SETTING):
        terminal.note("".join(traceback.format_exception(error)).rstrip())
    if is_bug:
        terminal.error("This was not expected. Please report it, with the traceback.")
        return exits.BUG
    terminal.error(worded(error, "cli") if expected else str(users_error("Your code", error)))
    return exits.NO if isinstance(error, ReplayError | CorruptionError) else exits.MISTAKE


@contextmanager
def _answer_stream(as_json: bool) -> Iterator[TextIO]:
    """Standard output. Under --json, whatever the user's graph or its subprocesses print goes to standard error."""
    stream = sys.stdout
    with ExitStack() as stack:
        if as_json and stream is sys.__stdout__:
            stream = stack.enter_context(open(os.dup(1), "w", encoding="ascii"))
            stack.callback(os.dup2, stream.fileno(), 1)
            os.dup2(2, 1)
        if as_json:
            stack.enter_context(redirect_stdout(sys.stderr))
        yield stream


class _VisibleLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(visible(self.format(record)), file=sys.stderr)


@contextmanager
def _visible_logs() -> Iterator[None]:
    before, logging.lastResort = logging.lastResort, _VisibleLog(logging.WARNING)
    try:
        yield
    finally:
        logging.lastResort = before
