"""A console on a free loopback port, and a real Chromium to look at it."""

import shutil
import threading
from contextlib import contextmanager

import httpx
import pytest
from playwright.sync_api import sync_playwright

from langgraph_multiverse.console.server import Console
from tests.support.waiting import PATIENCE

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
LAPTOP = {"width": 1280, "height": 800}
MARKUP = (
    "<script>window.obeyed=1</script><img src=/none onerror='window.obeyed=1'>"
    '"><b id=obeyed>{{ 7*7 }}</b></textarea></title></style>\x1b[31m\u202e'
)


@contextmanager
def running(reader, **options):
    """The console's `client` carries its token. One rollout at a time rolls a seeded model's dice in one order."""
    console = Console(reader, port=0, concurrency=1, **options)
    thread = threading.Thread(target=console.run, daemon=True)
    thread.start()
    headers = {"Authorization": f"Bearer {console.token}"}
    try:
        with httpx.Client(base_url=console.origin, headers=headers, timeout=PATIENCE, trust_env=False) as client:
            console.client = client
            yield console
    finally:
        console.stop()
        thread.join(PATIENCE)


@contextmanager
def chromium():
    if (path := shutil.which("chromium")) is None:
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS, timeout=1000 * PATIENCE)
        yield browser
        browser.close()
