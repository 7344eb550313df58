"""Logic written once, as a generator, and run either synchronously or on an event loop."""

import asyncio
import inspect
import os
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")


class Twin(NamedTuple):
    """One operation in both of its forms."""

    sync: Callable[[], Any]
    awaitable: Callable[[], Awaitable[Any]]


Work: TypeAlias = Generator[Twin, Any, T]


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
    def of(cls, item: Any) -> "Emit":
        return cls(lambda: item, partial(asyncio.sleep, 0, item))


class Abandoned(BaseException):
    """Thrown into work whose reader has stopped. Unlike `GeneratorExit`, it lets the work wait for its cleaning up."""


def sleep(seconds: float) -> Work[None]:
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
_loops_lock = threading.Lock()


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
    async def in_context() -> T:
        return await asyncio.create_task(coroutine, context=context)

    future = asyncio.run_coroutine_threadsafe(in_context(), _lasting_loop())
    try:
        return future.result()
    finally:
        future.cancel()  # On Ctrl-C.


def on_a_loop(work: Work[T]) -> Work[T]:
    """The same work, done asynchronously even for a sync caller."""
    if (yield Twin(lambda: False, partial(asyncio.sleep, 0, True))):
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


def iterate_sync(work: Work[Any]) -> Iterator[Any]:
    try:
        while (item := run_sync(_until_emit(work))) is not None:
            yield item.sync()
    except GeneratorExit:
        with suppress(Abandoned):
            run_sync(_until_emit(work, Abandoned()))


async def iterate_async(work: Work[Any]) -> AsyncGenerator[Any, None]:
    try:
        while (item := await run_async(_until_emit(work))) is not None:
            yield item.sync()
    except GeneratorExit:
        with suppress(Abandoned):
            await run_async(_until_emit(work, Abandoned()))


def _until_emit(work: Work[Any], thrown: BaseException | None = None) -> Work[Emit | None]:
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
