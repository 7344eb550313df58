from contextlib import ExitStack

import pytest

from langgraph_multiverse import MultiverseSaver, demo
from tests.support.console import running


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda reader, **options: stack.enter_context(running(reader, **options))


@pytest.fixture
def shop(tmp_path):
    """The demo's agent, with two passing tickets and the failed `ticket-3`."""
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        mv = demo.graph(saver, seed=demo.SEED)
        assert [run.thread_id for run in demo.handle_tickets(mv)][-1] == "ticket-3"
        yield mv
