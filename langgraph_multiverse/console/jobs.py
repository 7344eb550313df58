"""Work that outlasts a request: a branch's replay, an analysis or a repair."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from langgraph_multiverse.advice import worded
from langgraph_multiverse.errors import LimitError, MultiverseError, NotFoundError
from langgraph_multiverse.records.analysis import Progress
from langgraph_multiverse.records.branch import Branch

logger = logging.getLogger("langgraph_multiverse")

MOST_RUNNING = 4
"""Each job has rollouts of its own at once, so more would mostly meet the provider's rate limit."""
MOST_KEPT = 50


class JobStopped(BaseException):
    """Ends a job as Ctrl-C would, past every `except Exception` on its way."""


@dataclass
class Job:
    """A replay, analysis or upload that runs in the background."""

    title: str
    thread_id: str
    id: str = field(default_factory=lambda: secrets.token_hex(6))
    branch: Branch | None = None
    key: Hashable = None
    """While a job with the same key is running, this one is not started."""
    is_remote: bool = False
    """It only waits for another service, which cannot be hurried. To stop it is to stop waiting."""
    earlier_replays: int = 0
    budget: int | None = None
    progress: Progress | None = None
    is_stopping: bool = False
    is_running: bool = True
    destination: str | None = None
    """The URL of what it made."""
    error: str | None = None
    warning: str | None = None
    """What went wrong beside its work, which the user must see before going on to the destination."""
    blocked: str | None = None
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        """How long ago it began."""
        return time.monotonic() - self.began

    def stop(self) -> None:
        """Ask it to stop. Its work does, when it next reports."""
        self.is_stopping = True
        if self.is_remote:
            self.is_running = False

    def raise_if_stopped(self) -> None:
        """End the work here, if it has been asked to stop."""
        if self.is_stopping:
            raise JobStopped

    def report(self, progress: Progress) -> None:
        """Keep the latest progress for the job's page. It is what an analysis takes as `progress=`."""
        self.progress = progress
        self.raise_if_stopped()


class Jobs:
    """The jobs of one console, each in a thread of its own. They are kept in memory only."""

    def __init__(self) -> None:
        self._jobs: dict[str, Job] = {}
        self._threads: dict[str, threading.Thread] = {}
        self._lock = threading.Lock()

    def start(self, job: Job, work: Callable[[], str]) -> Job:
        """Run `work`, which gives the URL of what it made.

        Returns the job that does the work: this one, or an equal one that is running.
        """
        with self._lock:
            if same := self.running_with_key(job.key):
                return same
            if len(self.running()) >= MOST_RUNNING:
                raise LimitError(f"{MOST_RUNNING} jobs are running, which is the limit. Wait for one, or stop it.")
            for old in [old for old in self._jobs.values() if not old.is_running][:-MOST_KEPT]:
                del self._jobs[old.id], self._threads[old.id]
            self._threads[job.id] = threading.Thread(target=_do, args=(job, work), daemon=True)
            self._threads[job.id].start()
            self._jobs[job.id] = job
        return job

    def running_with_key(self, key: Hashable) -> Job | None:
        """The running job with this key, if there is one."""
        return next((job for job in self.running() if key is not None and job.key == key), None)

    def wait(self, job: Job, seconds: float) -> None:
        """Wait until a job has ended, or for so many seconds."""
        self._threads[job.id].join(seconds)

    def get(self, id: str) -> Job:
        """A job by its id."""
        if id not in self._jobs:
            raise NotFoundError("This job is no longer known. What it made is with its run's branches and results.")
        return self._jobs[id]

    def running(self, thread_id: str | None = None) -> list[Job]:
        """The jobs that are under way: all, or those about one thread."""
        return [job for job in list(self._jobs.values()) if job.is_running and thread_id in (None, job.thread_id)]

    def stop(self, seconds: float) -> None:
        """Stop all jobs, and wait so long for each to store what it has paid for."""
        for job in self.running():
            job.stop()
        for job in self.running():
            self.wait(job, seconds)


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
