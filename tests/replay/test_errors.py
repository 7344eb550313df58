"""A served call raises an exception that handlers treat as they did the recorded one."""

import json

import httpx
import openai
import pytest
import requests
from langchain_core.tools import tool
from openai.types.chat import ChatCompletion
from pydantic import BaseModel, ValidationError, field_validator

from langgraph_multiverse import Multiverse, effect
from langgraph_multiverse.journal.failures import describe, rebuild
from tests.support.models import call
from tests.support.shapes import World, assert_reproduces

SECRET = "hunter2hunter2hunter2hunter2"


class Seat(BaseModel):
    row: int
    letter: str = "A"

    @field_validator("letter")
    @classmethod
    def _known(cls, letter):
        raise ValueError("no such seat")


def raising(error, cause=None):
    def fail():
        raise error from cause

    return fail


def request():
    url = f"https://me:{SECRET}@shop.test/hooks/{SECRET}?sig={SECRET}"
    return httpx.Request("POST", url, headers={"Authorization": SECRET, "X-Mine": SECRET}, content=SECRET)


def rate_limited():
    headers = {"Retry-After": "7", "Set-Cookie": SECRET, "X-Session": SECRET}
    response = httpx.Response(429, headers=headers, json={"why": "slow"}, request=request())
    raise openai.RateLimitError("Slow down", response=response, body=None)


def refused():
    response = requests.Response()
    response.status_code, response.headers["x-ratelimit-reset"] = 403, "60"
    response.request = requests.Request(
        "GET", "https://shop.test/a", {"X-Mine": SECRET}, params={"k": SECRET}
    ).prepare()
    raise requests.HTTPError("Refused", response=response)


def too_long():
    choice = {"index": 0, "finish_reason": "length", "message": {"role": "assistant", "content": "Half of"}}
    completion = ChatCompletion(id="c", created=1, model="m", object="chat.completion", choices=[choice])
    raise openai.LengthFinishReasonError(completion=completion)


def by_kind(error):
    seen = [error.message]
    try:
        raise error
    except* KeyError as group:
        seen.append(repr(group.exceptions))
    except* OSError as group:
        seen.append(group.exceptions[0].exceptions[0].errno)
    return seen


CASES = {
    "validation": (
        lambda: Seat(row="x", letter="Z"),
        lambda e: [isinstance(e, ValidationError), e.title, e.error_count(), str(e.errors(include_context=False))],
    ),
    "group": (raising(ExceptionGroup("both", [KeyError("a"), ExceptionGroup("io", [OSError(2, "gone")])])), by_kind),
    "cause": (
        raising(RuntimeError("failed"), KeyError("fare")),
        lambda e: [type(e.__cause__) is KeyError, e.__cause__.args[0]],
    ),
    "headers": (rate_limited, lambda e: [e.response.headers["retry-after"], e.response.json(), e.request.url.host]),
    "requests": (refused, lambda e: [e.response.headers["X-RateLimit-Reset"], e.request.method]),
    "request": (
        raising(httpx.ConnectError("down", request=request())),
        lambda e: [e.request.method, e.request.url.host],
    ),
    "completion": (too_long, lambda e: [e.completion.choices[0].message.content]),
}


@pytest.mark.parametrize("fail, look", CASES.values(), ids=CASES)
def test_a_handler_finds_what_it_found_in_the_run_and_no_secret_is_kept(fail, look, tmp_path):
    world, act = World(), effect(fail, name="act")

    def node(state):
        try:
            act()
        except Exception as error:
            return {"log": look(error)}

    mv, run = world.record(world.chain(node))
    assert run.status == "completed"
    assert_reproduces(mv.replay(run), run)
    assert SECRET not in repr([getattr(entry, "error", None) for entry in run.tree.entries])
    mv.export(run, tmp_path / "run.json")
    other = Multiverse(World().chain(node))
    assert other.replay(other.load(tmp_path / "run.json")).values == run.values


def test_a_tool_that_raises_a_validation_error_in_a_stock_agent_replays():
    @tool
    def book(row: str) -> str:
        """Book a seat."""
        return str(Seat(row=row))

    world = World()
    mv, run = world.record(world.agent(world.model(call("book", row="x")), [book]), {"messages": "go"})
    assert run.status == "completed"
    assert_reproduces(mv.replay(run), run)


@pytest.mark.parametrize(
    "linked",
    ["{", "7", [[0, "__cause__", ["Popen", "x", "x", ["subprocess:Popen"], {}]]], [[1, "", []]], [[0, "__class__", 1]]],
)
def test_stored_links_of_any_shape_build_nothing_but_exceptions(linked):
    described = describe(KeyError("a"))
    described[4]["_linked"] = linked if isinstance(linked, str) else json.dumps(linked)
    error = rebuild(described)
    assert type(error) is KeyError and isinstance(error.__cause__, Exception | None)


def test_an_error_that_is_its_own_cause_is_described():
    error = ValueError("again")
    error.__cause__ = error
    assert str(rebuild(describe(error)).__cause__) == "again"
