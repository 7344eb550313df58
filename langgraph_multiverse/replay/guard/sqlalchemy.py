"""SQLAlchemy. Its statements are stopped in the driver below it, so all that it needs is to take a stop calmly."""

from langgraph_multiverse.replay.guard.gates import Function, Patches
from langgraph_multiverse.replay.guard.scope import Stopped


def _except_stops(is_exit_exception: Function) -> Function:
    # SQLAlchemy closes a connection that a `BaseException` came through, and a database in memory goes with it.
    return lambda error: not isinstance(error, Stopped) and is_exit_exception(error)


PATCHES: Patches = {"sqlalchemy.util": {"is_exit_exception": _except_stops}}
