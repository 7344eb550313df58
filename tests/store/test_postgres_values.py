"""Values are written into PostgreSQL's statements as text, on the main thread and on the saver's own."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_multiverse import MultiverseSaver
from langgraph_multiverse.errors import StorageError
from tests.support.postgres import new_database

AWKWARD = st.text(st.sampled_from("'\\%s?;é-$\n"))


@pytest.fixture(scope="module", params=["main thread", "worker"])
def read(request):
    with MultiverseSaver(new_database()) as saver, ThreadPoolExecutor(1) as pool:
        own = saver.store.shared.database.read
        yield own if request.param == "main thread" else lambda job: pool.submit(own, job).result()


@settings(deadline=None, max_examples=50)
@given(st.binary() | AWKWARD.map(str.encode), st.integers(-(2**63), 2**63 - 1), AWKWARD, st.sampled_from(["on", "off"]))
def test_every_value_comes_back_as_it_was_given(read, data, number, text, conforming):
    def job(session):
        session.query(f"SET LOCAL standard_conforming_strings = {conforming}; SELECT 1")
        return session.query("SELECT ?, 0-?, ?::text, ?", (data, number // 2, text, None))

    assert read(job) == [(data, -(number // 2), text, None)]


def test_a_statement_that_fails_is_explained_and_leaves_its_connection_usable(read):
    with pytest.raises(StorageError, match="division by zero"):
        read(lambda session: session.query("SELECT 1 / 0"))
    assert read(lambda session: session.query("SELECT 1")) == [(1,)]


def test_a_job_whose_connection_is_lost_runs_again(read):
    tries = []

    def job(session):
        tries.append(None)
        return session.query("SELECT 1" if tries[1:] else "SELECT pg_terminate_backend(pg_backend_pid())")

    assert read(job) == [(1,)] and len(tries) == 2
