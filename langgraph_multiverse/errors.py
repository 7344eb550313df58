"""Every error that this package raises."""

from typing import Any

from langgraph_multiverse.advice import Advice, advice_of


class MultiverseError(Exception):
    """The base of all our errors. The message names the cause and the way out."""

    @property
    def advice(self) -> Advice:
        """The message, with its code and facts, and its wording for the command line and the console."""
        return advice_of(self)


class UsageError(MultiverseError, ValueError):
    """An argument, option or set-up that cannot work."""


class NotFoundError(MultiverseError, LookupError):
    """No such thread, branch, step, snapshot or result."""


class NotRecordedError(MultiverseError):
    """The thread has checkpoints, but the steps and calls needed here were not recorded."""


class InterventionError(MultiverseError, ValueError):
    """An intervention is malformed, or does not fit the run it is aimed at."""


class StaleFixError(InterventionError):
    """The prompt or tool that a saved fix was made for has changed."""


class SpecError(MultiverseError, ValueError):
    """A spec file cannot be read. The message gives the file and the place in it."""


class LimitError(MultiverseError):
    """Input past one of the stated limits of size or nesting."""


class StorageError(MultiverseError):
    """The database cannot be opened, read or written."""


class CorruptionError(StorageError):
    """Stored data does not match its hash."""


class FormatVersionError(StorageError):
    """A database or export was written in a newer format than this release reads."""


class ReplayError(MultiverseError):
    """A replay could not go on. `run` is the `Run` of the part that did run, or None."""

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run

    def __reduce__(self) -> tuple[Any, ...]:
        # The run reads lazily from an open database, so it stays in this process.
        return type(self), self.args


class DivergenceError(ReplayError):
    """The graph made a request that is not in the record, and the policy allows no live call."""


class BlockedCallError(ReplayError):
    """The graph was about to cause a side effect that the policy does not allow."""


class SandboxError(ReplayError):
    """The sandbox is not the world that the run saw, or could not be set up."""


class UnsupportedError(MultiverseError):
    """The installed LangGraph or LangChain lacks a part that this release relies on. The message names it."""
