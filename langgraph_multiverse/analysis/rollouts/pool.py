"""Several pieces of work at a time: in threads, or as tasks under an event loop."""

import asyncio
import concurrent.futures as futures
import contextvars
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin

K = TypeVar("K")
T = TypeVar("T")


class TaskPool(Generic[K, T]):
    """Pieces of work that are under way, each known by a key."""

    def __init__(self, size: int) -> None:
        self._pool = futures.ThreadPoolExecutor(size, thread_name_prefix="rollout")
        self._running: dict[Any, K] = {}

    @property
    def running(self) -> list[K]:
        """The keys of the pieces that `finished` has not returned yet."""
        return list(self._running.values())

    def start(self, key: K, work: Work[T]) -> Work[None]:
        """Begin a piece of work. The caller keeps the number that are under way within `size`."""
        self._running[(yield from twin(self._thread, _task, work))] = key

    def finished(self) -> Work[list[tuple[K, T]]]:
        """Wait for at least one piece. Its error, if it has one, is raised."""
        wait: Callable[..., Any] = futures.wait
        done, _ = yield from twin(wait, asyncio.wait, list(self._running), return_when=futures.FIRST_COMPLETED)
        sound = [future for future in done if future.exception() is None] or list(done)[:1]
        return [(self._running.pop(future), future.result()) for future in sound]

    def close(self) -> Work[None]:
        """Cancel the tasks, or wait for the threads, so that nothing runs on after the caller has left."""
        if self._running:
            yield from twin(futures.wait, _cancel, list(self._running))
        self._pool.shutdown(wait=False)

    def _thread(self, work: Work[T]) -> Any:
        return self._pool.submit(contextvars.copy_context().run, run_sync, work)


def each_at_once(
    items: Sequence[K],
    work: Callable[[K], Work[T]],
    size: int,
    report: Callable[[int], object],
    halt: Callable[[], object],
) -> Work[list[T]]:
    """The work's result for each item, `size` at a time. `report` is told how many are done.

    `halt` must make the pieces that are under way end soon. It is called after an error or Ctrl-C.
    """
    pool: TaskPool[int, T] = TaskPool(size)
    done: dict[int, T] = {}
    try:
        while len(done) < len(items):
            while len(pool.running) < size and (number := len(done) + len(pool.running)) < len(items):
                yield from pool.start(number, work(items[number]))
            done.update((yield from pool.finished()))
            report(len(done))
    except BaseException:
        halt()
        raise
    finally:
        yield from pool.close()
    return [done[number] for number in range(len(items))]


async def _task(work: Work[T]) -> Any:
    return asyncio.ensure_future(run_async(work))


async def _cancel(tasks: list[Any]) -> Any:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
