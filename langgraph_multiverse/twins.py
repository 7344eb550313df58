"""Logic written once, as a generator, and run either synchronously or on an event loop."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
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


def sleep(seconds: float) -> Work[None]:
    return twin(time.sleep, asyncio.sleep, seconds)


def complete(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Work[Any]:
    """Call a user's function, which may be sync or async whatever the caller is."""
    result = function(*args, **kwargs)
    if not inspect.isawaitable(result):
        return result

    async def awaited() -> Any:
        return await result

    return (yield Twin(lambda: _in_new_loop(awaited()), awaited))


def _in_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    # In a thread, because a sync caller may itself be under a running loop, as in a notebook.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(copy_context().run, asyncio.run, coroutine).result()


def on_a_loop(work: Work[T]) -> Work[T]:
    """The same work, done asynchronously even for a sync caller."""
    if (yield Twin(lambda: False, partial(asyncio.sleep, 0, True))):
        return (yield from work)
    result: list[T] = []

    def keeping() -> Work[None]:
        result.append((yield from work))

    items = iterate_async(keeping())
    done = object()
    with ThreadPoolExecutor(1) as pool:
        runner, context = asyncio.Runner(), copy_context()

        async def advance() -> Any:
            return await anext(items, done)

        try:
            while (item := pool.submit(runner.run, advance(), context=context).result()) is not done:
                yield Emit.of(item)
        finally:
            pool.submit(runner.close).result()
    return result[0]


def iterate_sync(work: Work[Any]) -> Iterator[Any]:
    try:
        while (item := run_sync(_until_emit(work))) is not None:
            yield item.sync()
    except GeneratorExit as exit:
        run_sync(_until_emit(work, exit))


async def iterate_async(work: Work[Any]) -> AsyncIterator[Any]:
    try:
        while (item := await run_async(_until_emit(work))) is not None:
            yield item.sync()
    except GeneratorExit as exit:
        # Thrown in, not closed, so that the work can await its own cleaning up.
        await run_async(_until_emit(work, exit))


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
