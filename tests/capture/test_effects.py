import asyncio
import os
from dataclasses import dataclass
from functools import partial

import httpx
import pytest
from pydantic import SecretStr

from langgraph_multiverse import BlockedCallError, InputPatch, Multiverse, MultiverseSaver, ReplayPolicy, effect
from langgraph_multiverse.exports import file_format
from tests.support.shapes import Turn, World, chain

OSLO = {"log": [], "topic": "Oslo"}
TO_ROME = InputPatch(pointer="/topic", value="Rome")
KEY, OTHER_KEY = "sk-first-0123456789abcdefghij", "sk-other-0123456789abcdefghij"
CODES = {"Oslo": "NOK", "Rome": "EUR"}


class Account:
    def __init__(self, name):
        self._name = name

    @effect
    def balance(self):
        return f"balance of {self._name}"

    @effect
    async def abalance(self):
        return f"balance of {self._name}"

    def unmarked(self):
        return f"balance of {self._name}"


class Savings(Account):
    pass


class Client:
    def __init__(self, key):
        self.key, self.requests, self.http = key, 0, httpx.Client(verify=False)

    @effect
    def rate(self, of):
        self.requests += 1
        return f"rate of {of}"


@dataclass
class Login:
    user: str
    password: str


@effect
def look_up(what=None, **options):
    return "found"


def closing_over(topic):
    return effect(lambda: f"about {topic}")()


def recorded(act, turn=OSLO):
    world = World()
    return world.record(world.chain(("act", lambda state: {"log": [act(state["topic"])]})), turn)


FROM_THE_DATA = {
    "self": lambda topic: Account(topic).balance(),
    "self, nested": lambda topic: Account({"in": [topic]}).balance(),
    "a bound method": lambda topic: effect(Account(topic).unmarked)(),
    "a partial": lambda topic: effect(name="cut")(partial(str.upper, topic))(),
    "a closure": closing_over,
    "an object": lambda topic: look_up(Account(topic)),
    "token": lambda topic: look_up(token=topic.upper()),
    "password": lambda topic: look_up(password=topic),
    "api_key": lambda topic: look_up(api_key=topic),
    "a SecretStr": lambda topic: look_up(SecretStr(topic)),
    "a header": lambda topic: look_up(headers={"Authorization": KEY, "X-City": topic}),
    "a nested secret": lambda topic: look_up([{"auth": ("ada", topic)}]),
    "a dataclass": lambda topic: look_up(Login("ada", topic)),
    "a URL's user": lambda topic: look_up(f"ftp://{topic}@example.test"),
}
CHOSEN_BY_THE_DATA = {
    "self, by a table": lambda topic: Account(CODES[topic]).balance(),
    "its class": lambda topic: (Account if topic == "Oslo" else Savings)("a").balance(),
    "token, by a table": lambda topic: look_up(token=CODES[topic]),
}
WAYS = FROM_THE_DATA | CHOSEN_BY_THE_DATA


@pytest.mark.parametrize("way", WAYS)
def test_an_effect_is_not_served_the_result_of_a_call_that_was_given_something_else(way):
    mv, run = recorded(WAYS[way])
    for same in (mv.replay(run), mv.replay(mv.fork(run, InputPatch(pointer="/log", value=["other"])))):
        assert (same.calls[0].source, same.trust.stale_tools) == ("recorded", ())
    for policy in (None, ReplayPolicy(pure_tools=[run.calls[0].name])):
        with pytest.raises(BlockedCallError, match="is not the recorded call's"):
            mv.replay(mv.fork(run, TO_ROME), policy=policy)


@pytest.mark.parametrize("way", WAYS)
def test_in_another_store_such_a_call_is_blocked_or_said_to_be_stale(way, tmp_path):
    mv, run = recorded(WAYS[way])
    elsewhere, _ = recorded(WAYS[way])
    elsewhere.saver.delete_thread("t")
    run = elsewhere.load(mv.export(run, tmp_path / "run.json"))
    same = elsewhere.replay(run)
    assert same.trust.faithful and not same.trust.stale_tools
    if way in FROM_THE_DATA:
        with pytest.raises(BlockedCallError):
            elsewhere.replay(elsewhere.fork(run, TO_ROME))
    else:
        assert elsewhere.replay(elsewhere.fork(run, TO_ROME)).trust.stale_tools == (run.calls[0].name,)


def test_calls_in_another_order_each_get_their_own_result():
    order = {"Oslo": "ab", "Rome": "ba"}
    mv, run = recorded(lambda topic: [Account(name).balance() for name in order[topic]])
    assert mv.replay(mv.fork(run, TO_ROME)).values["log"] == [["balance of b", "balance of a"]]


async def test_concurrent_calls_of_a_method_are_told_apart():
    names, seen = ["a", "b", "c"], []

    async def ask(state):
        seen[:] = await asyncio.gather(*(Account(name).abalance() for name in names))

    mv = Multiverse(World().chain(ask))
    await mv.graph.ainvoke(OSLO, {"configurable": {"thread_id": "t"}})
    names.reverse()
    assert (await mv.areplay("t")).trust.faithful and seen == [f"balance of {name}" for name in "cba"]


def test_code_that_now_uses_another_object_is_served_but_not_silently():
    names = ["a"]
    mv, run = recorded(lambda topic: Account(names[0]).balance())
    names[0] = "b"
    assert mv.replay(run).trust.stale_tools == ("balance",)


def test_a_client_and_its_key_block_no_branch(tmp_path):
    def graph(client):
        def ask(state):
            return {"log": [client.rate("USD"), client.rate("EUR"), look_up("fares", api_key=client.key)]}

        return Multiverse(chain(ask, checkpointer=MultiverseSaver(tmp_path / "runs.db")))

    graph(Client(KEY)).graph.invoke(OSLO, {"configurable": {"thread_id": "t"}})
    for key, stale in [(KEY, ()), (OTHER_KEY, ("rate", "look_up")), (None, ("rate", "look_up"))]:
        mv = graph(Client(key))
        same, other = mv.replay("t"), mv.replay(mv.fork("t", TO_ROME))
        assert same.trust.faithful and not same.trust.stale_tools
        assert (other.values["log"], other.trust.stale_tools) == (same.values["log"], stale)
        assert not mv.replay(mv.fork("t", TO_ROME), policy={"pure_tools": stale}).trust.stale_tools


def test_a_short_password_from_the_environment_is_a_credential(monkeypatch):
    monkeypatch.setenv("FARES_PASSWORD", "first")
    mv, run = recorded(lambda topic: look_up(password=os.environ["FARES_PASSWORD"]))
    monkeypatch.setenv("FARES_PASSWORD", "Rome")
    assert mv.replay(mv.fork(run, TO_ROME)).values["log"] == ["found"]


def test_a_stub_gets_what_it_names_and_no_key_that_it_does_not():
    mv, run = recorded(lambda topic: [Account(topic).balance(), look_up(token=topic, api_key=KEY, password="weak")])
    stubs = {"balance": lambda self: self._name, "look_up": lambda **args: args}
    assert mv.replay(mv.fork(run, TO_ROME), policy={"stubs": stubs}).values["log"] == [["Rome", {"token": "Rome"}]]


def test_resume_does_not_take_one_objects_call_for_anothers():
    names, outages = ["a"], [ConnectionError()]

    def pay(topic):
        found = [Account(topic.split()[int(name == "b")]).balance() for name in names]
        if outages:
            raise outages.pop()
        return found

    mv, run = recorded(pay, Turn({"log": [], "topic": "Oslo Rome"}, raises=ConnectionError))
    names.insert(0, "b")
    with pytest.raises(BlockedCallError, match=r"self\._name"):
        mv.resume(run)


def test_an_export_holds_no_secret_and_nothing_to_check_a_guess_against(tmp_path):
    def act(topic):
        url = "postgresql://ada:hunter2@example.test"
        return [Client("hunter2").rate("USD"), look_up((Login("ada", "hunter2"), url), password="hunter2")]

    marks = []
    for name in ("one.json", "other.json"):
        mv, run = recorded(act)
        assert b"hunter2" not in repr(file_format.decode(mv.export(run, tmp_path / name).read_bytes())).encode()
        marks.append({mark for call in run.tree.steps[-1].calls for mark in call.entry.extra["withheld"][1]})
    assert run.calls[1].request == {"what": [{"user": "ada"}, "postgresql://example.test"]}
    assert marks[0] and marks[0].isdisjoint(marks[1])


def test_an_argument_that_cannot_be_read_leaves_the_run_unchanged():
    class Unprintable:
        def __repr__(self):
            raise RuntimeError

    _, run = recorded(lambda topic: look_up(Unprintable()))
    assert run.values["log"] == ["found"] and run.incomplete
