"""Keeps LangGraph from logging a traceback for each step that outlasts a halted replay.

LangGraph saves a step's writes through the graph's thread pool, which a halt beside that step may have shut down by
then. Python logs the refusal. Nothing is lost that the replay wanted, so the traceback would only alarm.
"""

import logging
import threading
import weakref

from langgraph_multiverse.replay.state.replay import ReplayState

# The saving happens in the step's thread, but outside its context.
_thread = threading.local()


def note_step_of(replay: ReplayState) -> None:
    """This thread is about to run a step of `replay`."""
    _thread.replay = weakref.ref(replay)


def hide_late_writes() -> None:
    """Filter the log of `concurrent.futures`. Only that one refusal is dropped, and only in a halted replay."""
    logging.getLogger("concurrent.futures").addFilter(_is_worth_logging)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    replay = _thread.replay() if hasattr(_thread, "replay") else None
    if replay is None or replay.ending is None or replay.is_over or not record.exc_info:
        return True
    return not str(record.exc_info[1]).startswith("cannot schedule new futures")
