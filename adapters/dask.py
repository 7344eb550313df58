"""Rollouts on a Dask cluster: `mv.attribute(run, verifier, executor=DaskExecutor(client, "app:graph"))`."""

import uuid
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import BrokenExecutor, Executor, Future
from functools import partial
from typing import Any, TypeVar

from langgraph_multiverse import UsageError

try:
    import distributed
    from distributed.deploy.cluster import Cluster
except ImportError as error:
    raise ImportError('DaskExecutor needs Dask: pip install "langgraph-multiverse[dask]"') from error

T = TypeVar("T")


class DaskExecutor(Executor):
    """An executor that sends an analysis's rollouts to a Dask cluster.

    Runs each job at most once. Dask by itself would rerun a dead worker's jobs, and spend unbudgeted calls.

    `cluster` is a `Client`, a cluster or a scheduler's address. `graph` is the `module:attribute` under which the
    workers import the graph; by default, the one that holds it in this process.
    """

    def __init__(
        self,
        cluster: distributed.Client | Cluster | str,
        graph: str | None = None,
        **task_options: Any,
    ) -> None:
        if graph is not None and not (isinstance(graph, str) and all(graph.partition(":"))):
            raise UsageError(f'graph is an import path such as "app.agent:graph", not {graph!r:.80}.')
        self.graph = graph
        dask: Any = distributed
        self._owns_client = not isinstance(cluster, dask.Client)
        self.client: Any = dask.Client(cluster, set_as_default=False) if self._owns_client else cluster
        self._task_options = task_options
        self._jobs: dict[str, Future[Any]] = {}

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Send one job. Its future raises `BrokenExecutor` if its worker dies."""
        self._forget_finished()
        name = f"multiverse-{uuid.uuid4().hex}"
        job = partial(_rollout, name, partial(fn, *args, **kwargs))
        task = self.client.submit(job, pure=False, **self._task_options)
        future: Future[T] = Future()
        self._jobs[name] = future
        # Dask's own executor never settles a future whose result was lost with its worker, and failed when redone.
        task.add_done_callback(partial(_pass_on, future))
        future.add_done_callback(lambda _: task.cancel() if future.cancelled() else None)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Wait for the jobs or cancel them, and close the client if it was made here."""
        jobs = list(self._jobs.values())
        if wait and not cancel_futures:
            futures.wait([job for job in jobs if not job.done()])
        for job in jobs:
            job.cancel()
        self._forget_finished()
        if self._owns_client:
            self.client.close()

    def _forget_finished(self) -> None:
        for name, future in self._jobs.copy().items():
            if future.done() and self._jobs.pop(name, None) is not None:
                _started(name, self.client).clear()


def _pass_on(future: Future[Any], task: Any) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(task.result())
        except (distributed.KilledWorker, futures.CancelledError) as error:
            future.set_exception(BrokenExecutor(str(error)))
        except BaseException as error:
            future.set_exception(error)


def _started(name: str, client: Any = None) -> Any:
    dask: Any = distributed
    return dask.Event(name, client)


def _rollout(name: str, job: Callable[[], T]) -> T:
    started = _started(name)
    if started.is_set():
        raise BrokenExecutor("a Dask worker died during a rollout")
    started.set()
    return job()
