"""Logic written once, as a generator, and run either synchronously or on an event loop.

A `Work[T]` is a generator that yields a `Twin` wherever it would wait, and returns a `T`. It calls other work with
`yield from`. `run_sync` drives it by calling each twin's sync form, and `run_async` by awaiting the other, and either
sends the result back or throws the exception in. Work that streams also yields `Emit`s, and is driven by `iterate_sync`
or `iterate_async`.
"""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, AbstractContextManager, suppress
from contextvars import Context, Token, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

from langgraph_multiverse.os_fork import module_lock

T = TypeVar("T")


class Twin(NamedTuple):
    """One operation in both of its forms."""

    sync: Callable[[], Any]
    awaitable: Callable[[], Awaitable[Any]]


Work: TypeAlias = Generator[Twin, Any, T]


_IS_AWAITED = Twin(lambda: False, partial(asyncio.sleep, 0, True))
"""Yielded to learn which kind of driver runs the work."""


def twin(sync: Callable[..., T], awaitable: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> Work[T]:
    """Call whichever of two functions suits the caller: `result = yield from twin(f, af, x)`."""
    result: T = yield Twin(partial(sync, *args, **kwargs), partial(awaitable, *args, **kwargs))
    return result


def blocking(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Work[T]:
    """Call a function that waits on I/O; under an event loop it runs in a thread."""
    return twin(function, partial(asyncio.to_thread, function), *args, **kwargs)


class Emit(Twin):
    """Not an operation but an item for whoever iterates over the work."""

    @classmethod
    def of(cls, item: object) -> "Emit":
        """Hand this item to the reader."""
        return cls(lambda: item, partial(asyncio.sleep, 0, item))


class Abandoned(BaseException):
    """Thrown into work whose reader has stopped. Unlike `GeneratorExit`, it lets the work wait for its cleaning up."""


def sleep(seconds: float) -> Work[None]:
    """Wait, without blocking an event loop."""
    return twin(time.sleep, asyncio.sleep, seconds)


def complete(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Work[Any]:
    """Call a user's function, which may be sync or async whatever the caller is."""
    result = function(*args, **kwargs)
    if not inspect.isawaitable(result):
        return result

    async def awaited() -> Any:
        return await result

    return (yield Twin(lambda: _wait_for(awaited(), copy_context()), awaited))


_loops: dict[tuple[int, asyncio.AbstractEventLoop | None], asyncio.AbstractEventLoop] = {}
_loops_lock = module_lock()


def _lasting_loop() -> asyncio.AbstractEventLoop:
    """A loop in a thread of its own. It is never closed, because clients keep their connections between calls."""
    # A caller that is on one of these loops blocks it, and so needs the next.
    running = asyncio._get_running_loop()
    with _loops_lock:
        key = os.getpid(), running if running in _loops.values() else None
        if key not in _loops:
            _loops[key] = asyncio.new_event_loop()
            threading.Thread(target=Context().run, args=[_loops[key].run_forever], daemon=True).start()
        return _loops[key]


def _wait_for(coroutine: Coroutine[Any, Any, T], context: Context) -> T:
    """Run a coroutine to its end for a sync caller."""

    async def in_context() -> T:
        return await asyncio.create_task(coroutine, context=context)

    future = asyncio.run_coroutine_threadsafe(in_context(), _lasting_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # On Ctrl-C.


def on_a_loop(work: Work[T]) -> Work[T]:
    """The same work, done asynchronously even for a sync caller."""
    if (yield _IS_AWAITED):
        return (yield from work)
    result: list[T] = []

    def keeping() -> Work[None]:
        result.append((yield from work))

    items, done, context = iterate_async(keeping()), object(), copy_context()

    async def advance() -> Any:
        return await anext(items, done)

    async def close() -> None:
        await items.aclose()

    try:
        while (item := _wait_for(advance(), context)) is not done:
            yield Emit.of(item)
    except Abandoned:
        _wait_for(close(), context)
        raise
    return result[0]


class Entered:
    """A user's context manager, which may be sync or async whatever the caller is.

    It is entered and left in one thread or one task, as connections and task groups need. The context variables that
    it sets hold for the caller meanwhile. It is told of no exception, so that it cleans up even without a `finally`.
    """

    def __init__(self) -> None:
        self._close: Callable[[], Work[Any]] | None = None
        self._tokens: list[Token[Any]] = []

    def open(self, manager: AbstractContextManager[T] | AbstractAsyncContextManager[T]) -> Work[T]:
        """Enter the manager, and give its value."""
        if isinstance(manager, AbstractContextManager) and not (yield _IS_AWAITED):
            value = manager.__enter__()
            self._close = partial(complete, manager.__exit__, None, None, None)
            return value
        holder, before = _Holder(manager), copy_context()
        self._close = partial(complete, holder.close)
        value, context = yield from complete(holder.open)
        changed = (
            variable for variable in context if variable not in before or before[variable] is not context[variable]
        )
        self._tokens = [variable.set(context[variable]) for variable in changed]
        return value

    def close(self) -> Work[None]:
        """Leave the manager, if it was entered."""
        while self._tokens:
            with suppress(ValueError):  # A stream may be read from one task after another.
                (token := self._tokens.pop()).var.reset(token)
        if self._close:
            yield from self._close()


class _Holder:
    """The task that stays inside a context manager."""

    def __init__(self, manager: AbstractContextManager[Any] | AbstractAsyncContextManager[Any]) -> None:
        self._manager = manager
        self._release = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    async def open(self) -> tuple[Any, Context]:
        """Start the task. Gives the manager's value, and the context as entering left it."""
        entered: asyncio.Future[tuple[Any, Context]] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._hold(entered))
        either: list[asyncio.Future[Any]] = [entered, self._task]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        if not entered.done():
            task, self._task = self._task, None
            task.result()
        return entered.result()

    async def close(self) -> None:
        """Let the task leave the manager, and wait for that even if this one is cancelled."""
        self._release.set()
        if self._task:
            try:
                await asyncio.shield(self._task)
            except asyncio.CancelledError:
                await asyncio.wait([self._task])
                raise

    async def _hold(self, entered: asyncio.Future[tuple[Any, Context]]) -> None:
        manager = self._manager
        if isinstance(manager, AbstractAsyncContextManager):
            entered.set_result((await manager.__aenter__(), copy_context()))
            try:
                await self._release.wait()
            finally:
                await manager.__aexit__(None, None, None)
            return
        context, thread = copy_context(), ThreadPoolExecutor(1)
        entering = thread.submit(context.run, manager.__enter__)
        try:
            entered.set_result((await asyncio.shield(asyncio.wrap_future(entering)), context.copy()))
            await self._release.wait()
        finally:
            # Queued behind the entry, it runs even if this task was cancelled during that.
            leaving = thread.submit(lambda: entering.exception() or context.run(manager.__exit__, None, None, None))
            thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(leaving))


def iterate_sync(work: Work[Any]) -> Iterator[Any]:
    """Run work in this thread, and give the items that it emits."""
    try:
        while (item := run_sync(_until_emit(work))) is not None:
            yield item.sync()
    except GeneratorExit:
        with suppress(Abandoned):
            run_sync(_until_emit(work, Abandoned()))


async def iterate_async(work: Work[Any]) -> AsyncGenerator[Any, None]:
    """Run work on the event loop, and give the items that it emits."""
    try:
        while (item := await run_async(_until_emit(work))) is not None:
            yield item.sync()
    except GeneratorExit:
        with suppress(Abandoned):
            await run_async(_until_emit(work, Abandoned()))


def _until_emit(work: Work[Any], thrown: BaseException | None = None) -> Work[Emit | None]:
    """The work up to its next item, which is the result. None if it ends first."""
    try:
        operation = work.throw(thrown) if thrown else next(work)
        while not isinstance(operation, Emit):
            try:
                result = yield operation
            except BaseException as error:
                operation = work.throw(error)
            else:
                operation = work.send(result)
    except StopIteration:
        return None
    return operation


def run_sync(work: Work[T]) -> T:
    """Run work to its end in this thread."""
    try:
        operation = next(work)
        while True:
            try:
                result = operation.sync()
            except BaseException as error:
                operation = work.throw(error)
            else:
                operation = work.send(result)
    except StopIteration as stop:
        value: T = stop.value
        return value


async def run_async(work: Work[T]) -> T:
    """Run work to its end on the event loop."""
    try:
        operation = next(work)
        while True:
            try:
                result = await operation.awaitable()
            except BaseException as error:
                operation = work.throw(error)
            else:
                operation = work.send(result)
    except StopIteration as stop:
        value: T = stop.value
        return value
