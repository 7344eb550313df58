import pytest

from tests.support.langsmith_server import LangSmith


@pytest.fixture
def smith():
    server = LangSmith()
    yield server
    server.close()
    assert server.problems == []
