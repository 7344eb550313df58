"""Logic written once, as a generator, and run either synchronously or on an event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")


class Twin(NamedTuple):
    """One operation in both of its forms."""

    sync: Callable[[], Any]
    awaitable: Callable[[], Awaitable[Any]]


Work: TypeAlias = Generator[Twin, Any, T]


def twin(
    sync: Callable[..., T], awaitable: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
) -> Work[T]:
    """Call whichever of two functions suits the caller: `result = yield from twin(f, af, x)`."""
    result: T = yield Twin(partial(sync, *args, **kwargs), partial(awaitable, *args, **kwargs))
    return result


def blocking(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Work[T]:
    """Call a function that waits on I/O; under an event loop it runs in a thread."""
    return twin(function, partial(asyncio.to_thread, function), *args, **kwargs)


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
