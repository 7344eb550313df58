"""Work that outlasts a request: a branch's replay, an analysis or a repair."""

import logging
import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from langgraph_multiverse.advice import worded
from langgraph_multiverse.errors import LimitError, MultiverseError, NotFoundError
from langgraph_multiverse.records.analysis import Progress
from langgraph_multiverse.records.branch import Branch

logger = logging.getLogger("langgraph_multiverse")

MOST_RUNNING = 4
MOST_KEPT = 50


class JobStopped(BaseException):
    """Ends a job as Ctrl-C would, past every `except Exception` on its way."""


@dataclass
class Job:
    title: str
    thread_id: str
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    branch: Branch | None = None
    stubs: dict[str, Any] = field(default_factory=dict)
    """The results that the user has given for tool calls that are not on record."""
    earlier_replays: int = 0
    budget: int | None = None
    progress: Progress | None = None
    is_stopping: bool = False
    is_running: bool = True
    destination: str | None = None
    """The URL of what it made."""
    error: str | None = None
    blocked: str | None = None

    def carry_on(self) -> None:
        if self.is_stopping:
            raise JobStopped

    def report(self, progress: Progress) -> None:
        self.progress = progress
        self.carry_on()


class Jobs:
    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()

    def start(self, job: Job, work: Callable[[], str]) -> None:
        with self._lock:
            if len(self.running()) >= MOST_RUNNING:
                raise LimitError(f"{MOST_RUNNING} jobs are running, which is the limit. Wait for one, or stop it.")
            for old in [old for old in self._jobs.values() if not old.is_running][:-MOST_KEPT]:
                del self._jobs[old.id], self._threads[old.id]
            self._threads[job.id] = threading.Thread(target=_do, args=(job, work), daemon=True)
            self._threads[job.id].start()
            self._jobs[job.id] = job

    def get(self, id: str) -> Job:
        if id not in self._jobs:
            raise NotFoundError("This job is no longer known. What it made is with its run's branches and results.")
        return self._jobs[id]

    def running(self, thread_id: str | None = None) -> list[Job]:
        return [job for job in list(self._jobs.values()) if job.is_running and thread_id in (None, job.thread_id)]

    def stop(self, seconds: float) -> None:
        """Let the jobs store what they have paid for."""
        for job in (running := self.running()):
            job.is_stopping = True
        for job in running:
            self._threads[job.id].join(seconds)


def _do(job: Job, work: Callable[[], str]) -> None:
    try:
        job.destination = work()
    except JobStopped:
        pass
    except MultiverseError as error:
        trust = getattr(getattr(error, "run", None), "trust", None)
        job.error, job.blocked = worded(error, "console"), trust and trust.blocked
    except Exception as error:
        logger.exception("%s failed", job.title)
        job.error = f"{type(error).__name__}: {error}"
    finally:
        job.is_running = False
