import asyncio

import pytest

from langgraph_multiverse.sync_async import Emit, complete, iterate_sync, on_a_loop, run_sync


async def running_loop():
    return asyncio.get_running_loop()


def test_a_sync_caller_gets_the_same_loop_each_time_so_that_clients_keep_their_connections():
    first, second = (run_sync(on_a_loop(complete(running_loop))) for _ in range(2))
    assert first is second
    assert not first.is_closed()


def test_sync_code_on_that_loop_can_wait_for_async_code():
    async def outer():
        return asyncio.get_running_loop(), run_sync(complete(running_loop))

    blocked, other = run_sync(complete(outer))
    assert blocked is not other


def test_errors_come_back_and_a_closed_stream_cleans_up():
    cleaned = []

    def work():
        try:
            yield Emit.of(1)
            raise KeyError
        finally:
            cleaned.append((yield from complete(running_loop)))

    with pytest.raises(KeyError):
        list(iterate_sync(on_a_loop(work())))
    stream = iterate_sync(on_a_loop(work()))
    assert next(stream) == 1
    stream.close()
    assert len(cleaned) == 2
