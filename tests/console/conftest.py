from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from langgraph_multiverse import MultiverseSaver, demo
from langgraph_multiverse.console import workspace
from tests.support.console import LAPTOP, chromium, running
from tests.support.waiting import PATIENCE

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(workspace, "LIST_SECONDS", PATIENCE)  # Or what a list holds would depend on the machine's load.
    with ExitStack() as stack:
        yield lambda reader, **options: stack.enter_context(running(reader, **options))


@pytest.fixture
def shop(tmp_path):
    """The demo's agent, with two passing tickets and the failed `ticket-3`."""
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        mv = demo.graph(saver, seed=demo.SEED)
        assert [run.thread_id for run in demo.handle_tickets(mv)][-1] == "ticket-3"
        yield mv


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error, a broken content policy or a request to another host."""
    problems = []
    with browser.new_context(viewport=LAPTOP) as context:
        context.set_default_timeout(1000 * PATIENCE)
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda said: "Content Security Policy" in said.text and problems.append(said.text))
        page.on("request", lambda to: to.url.startswith(("http://127.0.0.1:", "file:")) or problems.append(to.url))
        yield page
    assert problems == []
