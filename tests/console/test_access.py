from urllib.parse import urlsplit

import httpx
import pytest

from langgraph_multiverse import Reader, UsageError
from langgraph_multiverse.console.server import ACTIONS, VIEWS, Console
from tests.support.waiting import PATIENCE, interrupt, interruptible


@pytest.fixture
def console(serve, shop):
    return serve(shop)


@pytest.fixture
def stranger(console):
    with httpx.Client(base_url=console.origin, trust_env=False, timeout=PATIENCE) as client:
        yield client


def test_nothing_answers_without_the_token(console, stranger):
    answers = [stranger.get(path) for path in (*VIEWS, "/static/console.js", "/nowhere", "/?token=", "/?token=é")]
    answers += [stranger.post(path, json={}) for path in ACTIONS]
    answers.append(stranger.get("/", headers={"Sec-Fetch-Site": "none", "Sec-Fetch-Dest": "document"}))
    answers.append(stranger.get("/api/runs", headers={"Authorization": "Bearer guess"}))
    assert {answer.status_code for answer in answers} == {401}
    assert not any(console.token in answer.text for answer in answers)
    assert not any("ticket" in answer.text or answer.cookies for answer in answers)


def test_the_printed_url_lets_a_client_with_a_cookie_jar_in_from_then_on(console, stranger):
    cookie = stranger.get(console.url()).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=Strict" in cookie
    assert [run["thread_id"] for run in stranger.get("/api/runs").json()["runs"]] == [f"ticket-{n}" for n in (3, 2, 1)]


@pytest.mark.parametrize("headers", [{"Sec-Fetch-Site": "none"}, {"User-Agent": "Mozilla/5.0 (Macintosh)"}])
def test_a_browser_gets_no_cookie(console, stranger, headers):
    answer = stranger.get(console.url(), headers=headers)
    assert (answer.status_code, answer.headers.get("set-cookie")) == (200, None)


def test_each_console_has_its_own_token_and_listens_on_loopback(serve, shop, console):
    other = serve(shop)
    assert urlsplit(other.origin).hostname == "127.0.0.1"
    assert console.client.get(f"{other.origin}/api/runs").status_code == 401


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "example.test"},
        {"Host": "127.0.0.1.example.test:80"},
        {"Origin": "http://example.test"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"},
    ],
)
def test_a_foreign_host_or_origin_is_refused_even_with_the_token(console, shop, headers):
    assert console.client.get("/api/runs", headers=headers).status_code == 403
    assert console.client.post("/api/redo", json={"id": "ticket-3", "step": 5}, headers=headers).status_code == 403
    assert shop.branches("ticket-3") == []


def test_the_printed_url_can_be_followed_from_a_notebook_or_through_a_tunnel(console, stranger):
    followed = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document", "Host": "localhost:9000"}
    assert stranger.get(console.url(), headers=followed).status_code == 200


def test_every_answer_forbids_inline_code_and_other_hosts(console, stranger):
    for answer in (console.client.get("/"), console.client.get("/nowhere"), stranger.get("/")):
        policy = answer.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy and "http" not in policy


def test_a_taken_port_and_other_mistakes_are_named(console, shop):
    with pytest.raises(UsageError, match="Choose another"):
        Console(shop, port=urlsplit(console.origin).port)
    with pytest.raises(UsageError, match="0 to 65535"):
        Console(shop, port=70_000)
    with pytest.raises(UsageError, match="Did you mean 'budget'"):
        Console(shop, port=0, budgte=3)
    with pytest.raises(UsageError, match=Reader.__name__):
        Console("runs.db", port=0)


def test_serve_prints_a_url_that_works_and_ends_quietly_on_ctrl_c(shop):
    program = "import sys, langgraph_multiverse as m, langgraph_multiverse.console as c\n"
    program += "c.serve(m.Reader.open(sys.argv[1]), port=0)"
    with interruptible(program, shop.saver.store.location) as server:
        page = httpx.get(server.stdout.readline().split()[-1], trust_env=False, timeout=PATIENCE)
        assert interrupt(server) == (0, "")
    assert "ticket-3" in page.text
