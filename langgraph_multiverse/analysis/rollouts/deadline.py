"""Giving up on work that is still under way when the time is over."""

import asyncio
import contextvars
import threading
from concurrent import futures
from typing import TypeVar

from langgraph_multiverse.sync_async import Work, run_async, run_sync, twin

T = TypeVar("T")


class Overdue(Exception):
    """The time ran out before the work ended. Unlike `TimeoutError`, this is never the work's own."""


def within(seconds: float, work: Work[T]) -> Work[T]:
    """Do the work, or raise `Overdue` after so many seconds.

    Under an event loop, late work is cancelled. A thread cannot be, so it is left to end by itself.
    """
    return twin(_in_a_thread, _in_this_task, min(seconds, threading.TIMEOUT_MAX), work)


def _in_a_thread(seconds: float, work: Work[T]) -> T:
    result: futures.Future[T] = futures.Future()

    def finish() -> None:
        try:
            result.set_result(run_sync(work))
        except BaseException as error:
            result.set_exception(error)

    # A pool's thread would keep the process from exiting.
    threading.Thread(target=contextvars.copy_context().run, args=[finish], daemon=True).start()
    if not futures.wait([result], seconds).done:
        raise Overdue
    return result.result()


async def _in_this_task(seconds: float, work: Work[T]) -> T:
    try:
        async with asyncio.timeout(seconds) as limit:
            return await run_async(work)
    except TimeoutError:
        if limit.expired():
            raise Overdue from None
        raise
