"""The ways of naming a PostgreSQL database that the stock saver takes, and the word about a missing handler."""

import pytest
from psycopg.conninfo import make_conninfo
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from langgraph_multiverse import Multiverse, MultiverseSaver, UsageError
from tests.support.bookings import build_graph
from tests.support.postgres import new_database
from tests.support.shapes import record_shape

HELLO, THREAD = {"messages": "Hello"}, {"configurable": {"thread_id": "t"}}


def records_and_replays(location):
    with MultiverseSaver(location) as saver:
        mv = Multiverse(build_graph(saver=saver))
        mv.graph.invoke(HELLO, THREAD)
        return mv.replay("t").trust.faithful and "hunter" not in repr(saver)


def test_a_string_of_keywords_names_a_database_and_its_password_is_not_shown():
    assert records_and_replays(make_conninfo(new_database(), password="a hunter's 2"))


@pytest.mark.parametrize("options", [{}, {"autocommit": True, "row_factory": dict_row, "prepare_threshold": 0}])
def test_a_pool_is_used_and_left_as_it_was(options):
    with ConnectionPool(new_database(), kwargs=options, min_size=1, max_size=1, open=True) as pool:
        assert records_and_replays(pool) and pool.get_stats()["requests_num"] > 3
        with pool.connection() as connection:
            assert connection.autocommit == bool(options) and connection.execute("SELECT 1").fetchone()
    with pytest.raises(UsageError, match="closed"):
        MultiverseSaver(pool)


async def test_an_async_pool_gives_its_address():
    async with AsyncConnectionPool(new_database(), kwargs={"autocommit": True}, min_size=1, open=False) as pool:
        assert records_and_replays(pool)


def test_a_graph_without_the_handler_is_told_so_once(caplog):
    mv = Multiverse(graph := build_graph())
    mv.graph.invoke(HELLO, THREAD)
    graph.get_state(THREAD)
    mv.replay("t")
    assert caplog.messages == []
    for name in ("bare", "other"):
        graph.invoke(HELLO, {"configurable": {"thread_id": name}})
    [said] = caplog.messages
    assert "'bare'" in said and "MultiverseCallbackHandler" in said


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_a_sub_agent_that_a_recorded_node_runs_on_a_thread_of_its_own_is_not_told_so(caplog, mode):
    record_shape("sub_agent_with_a_thread_of_its_own", mode, saver := MultiverseSaver(":memory:"))
    assert saver.get_tuple({"configurable": {"thread_id": "specialist"}}) is not None
    assert caplog.messages == []
