import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
from playwright.sync_api import expect

from tests.support.waiting import PATIENCE


@contextmanager
def neighbour(page=""):
    """Another local server. It keeps the path and the headers of each request in `received`."""

    class Recording(BaseHTTPRequestHandler):
        def do_GET(self):
            server.received.append((self.path, dict(self.headers)))
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f"<h1>Neighbour</h1>{page}".encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Recording) as server:
        server.received, server.origin = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def test_another_local_server_gets_nothing_that_opens_the_console(serve, shop, page):
    console = serve(shop)
    page.goto(console.url())
    page.get_by_role("link", name="ticket-3").click()
    expect(page.locator("#step h2")).to_have_text("Step 0 Input")
    with neighbour() as other, httpx.Client(trust_env=False, timeout=PATIENCE) as client:
        page.evaluate("url => location.assign(url)", f"{other.origin}/from-the-console")
        expect(page.get_by_role("heading")).to_have_text("Neighbour")
        for path in ("/", "/api/runs"):
            page.goto(other.origin + path)
        readable = page.evaluate("[document.cookie, document.referrer, name, {...localStorage}, {...sessionStorage}]")
        assert client.get(console.url()).is_success
        client.get(f"{other.origin}/from-a-cookie-jar")

    assert {path for path, _ in other.received} >= {"/from-the-console", "/", "/api/runs", "/from-a-cookie-jar"}
    for _, headers in other.received:
        again = {name: value for name, value in headers.items() if not name.startswith(("Host", "Sec-Fetch"))}
        answer = httpx.get(f"{console.origin}/api/runs", headers=again, trust_env=False, timeout=PATIENCE)
        assert answer.status_code == 401
    assert console.token not in repr([other.received, readable])
    assert page.context.cookies() == []


def test_a_view_can_be_reloaded_gone_back_to_and_opened_in_a_new_tab(serve, shop, page):
    console = serve(shop)
    page.goto(console.url())
    link = page.get_by_role("link", name="ticket-3")
    with page.context.expect_page() as opened:
        link.click(button="middle")
    expect(opened.value.locator("h1")).to_have_text("ticket-3")
    opened.value.close()

    link.click()
    page.locator('.row[data-step="5"]').click()
    expect(page.locator("#step h2")).to_have_text("Step 5 model")
    page.reload()
    expect(page.locator("#step h2")).to_have_text("Step 5 model")
    assert page.url == f"{console.origin}/run?id=ticket-3&step=5"
    page.go_back()
    expect(page.locator("h1")).to_have_text("Runs")


def test_a_browser_that_was_never_given_the_token_is_told_where_to_get_it(serve, shop, page):
    assert page.goto(f"{serve(shop).origin}/run?id=ticket-3").status == 401
    expect(page.get_by_text("Open the URL that")).to_be_visible()


def test_a_remembered_token_that_has_lapsed_is_tried_only_once(serve, shop, page):
    console = serve(shop)
    page.goto(console.url())
    page.evaluate("localStorage.token = 'of-an-earlier-console'")
    page.reload()
    expect(page.get_by_text("Open the URL that")).to_be_visible()
    page.goto(console.url())
    page.reload()
    expect(page.locator("h1")).to_have_text("Runs")


def test_a_link_from_another_site_opens_the_console_only_if_it_has_the_token(serve, shop, page):
    console = serve(shop)
    with neighbour(f"<a href='{console.url()}'>printed</a> <a href='{console.origin}/'>bare</a>") as other:
        page.goto(other.origin)
        page.get_by_role("link", name="printed").click()
        expect(page.locator("h1")).to_have_text("Runs")
        page.reload()
        expect(page.locator("h1")).to_have_text("Runs")
        page.goto(other.origin)
        page.get_by_role("link", name="bare").click()
        expect(page.get_by_text("Open the URL that")).to_be_visible()
