"""A typed result or answer is for one call, and the branch goes on from that call."""

import json
import re

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt

from langgraph_multiverse import BlockedCallError, MessagePatch, Multiverse, MultiverseSaver, UsageError
from langgraph_multiverse.console.answering import typed_value
from tests.console.test_actions import finished
from tests.console.test_views import text_of
from tests.support.models import ScriptedModel, call

T = {"configurable": {"thread_id": "t"}}


class Trips:
    """Its scripted model looks up the fare of each city that it is asked about, and names the cheapest."""

    def __init__(self, db=":memory:", *, at_once):
        self.ran = []

        @tool
        def fare(city: str):
            """The fare to a city."""
            self.ran.append(city)
            return {"Paris": 100, "Rome": 200}.get(city, 900)

        def script(request):
            cities, known = request.messages[0].text.split(" or "), request.results
            if len(known) == len(cities):
                return f"{min(zip(map(int, known), cities, strict=True))[1]} of {known}"
            return [call("fare", city=city) for city in (cities if at_once else [cities[len(known)]])]

        self.model = ScriptedModel(script)
        self.mv = Multiverse(create_agent(self.model, [fare], checkpointer=MultiverseSaver(db)))


def waiting_replay(client):
    given = re.search(r"""data-post="/api/answer" data-given='(.*?)'""", client.get("/branches?id=t").text)
    return json.loads(given[1])


@pytest.mark.parametrize("at_once", [False, True])
def test_a_typed_result_answers_one_call_and_is_kept(serve, tmp_path, at_once):
    trips = Trips(tmp_path / "runs.db", at_once=at_once)
    trips.mv.graph.invoke({"messages": "Paris or Rome"}, T)
    console = serve(trips.mv)
    edit = {"place": {"id": "t", "step": 0, "part": "input"}, "text": "Oslo or Rome or Riga"}
    assert finished(console, console.client.post("/api/fork", json=edit)).blocked == "fare"
    for _ in range(2):
        city = re.search(r"called fare\(city=.(\w+)", text_of(console.client.get("/branches?id=t")))[1]
        answer = {**waiting_replay(console.client), "text": {"Oslo": "300", "Riga": "400"}[city]}
        job = finished(console, console.client.post("/api/answer", json=answer))
    assert (
        job.error is None and trips.mv.replays("t")[-1].values["messages"][-1].text == "Rome of ['300', '200', '400']"
    )
    asked = [request.text for request in trips.model.requests]
    assert len(asked) == len(set(asked)) and sorted(trips.ran) == ["Paris", "Rome"]

    later = Trips(tmp_path / "runs.db", at_once=at_once)
    again = later.mv.replay(later.mv.branches("t")[0])
    assert (again.values["messages"][-1].text, later.model.live_calls) == ("Rome of ['300', '200', '400']", 1)
    assert len(again.trust.stubbed) == 2 and later.mv.replay(again).trust.faithful


def test_going_on_repeats_no_live_tool_and_an_answer_can_be_replaced_and_exported(tmp_path):
    ran = []

    @tool
    def hold(city: str):
        """Hold a seat."""
        ran.append(city)
        return "held"

    @tool
    def pay(city: str):
        """Pay for it."""
        return "paid"

    def script(request):
        done = len(request.results)
        return request.last.text if done == 2 else call(("hold", "pay")[done], city=request.messages[0].text)

    mv, other = (
        Multiverse(create_agent(ScriptedModel(script), [hold, pay], checkpointer=MultiverseSaver(":memory:")))
        for _ in range(2)
    )
    mv.graph.invoke({"messages": "Paris"}, T)
    with pytest.raises(BlockedCallError) as blocked:
        mv.replay(mv.fork("t", MessagePatch(role="user", value="Oslo"), policy={"live_tools": ["hold"]}))
    for value, said in (("declined", "declined"), ({"paid": True}, '{"paid": true}')):
        done = mv.replay(mv.answer(blocked.value.run, value))
        assert (done.values["messages"][-1].text, ran) == (said, ["Paris", "Oslo"])
    other.load(mv.export("t", tmp_path / "t.json"))
    assert other.replay(other.branches("t")[0]).values["messages"][-1].text == '{"paid": true}'
    with pytest.raises(UsageError, match="waits for no answer"):
        mv.answer(done, "more")


def test_a_branch_that_waits_at_a_question_is_answered(serve):
    model = ScriptedModel(lambda request: f"Pay {request.last.text}, try {len(model.requests)}?")

    def ask(state):
        return {"messages": [model.invoke(state["messages"])]}

    def approve(state):
        return {"messages": [("ai", repr(interrupt(state["messages"][-1].text)))]}

    builder = StateGraph(MessagesState).add_sequence([ask, approve]).add_edge(START, "ask")
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": "5"}, T)
    console = serve(mv)
    client = console.client
    job = finished(
        console, client.post("/api/fork", json={"place": {"id": "t", "step": 0, "part": "input"}, "text": "7"})
    )
    assert "It waits at a question Pay 7, try 2?" in text_of(client.get(job.destination))
    waiting = waiting_replay(client)
    assert "not valid JSON" in client.post("/api/answer", json={**waiting, "text": "{ok"}).text
    finished(console, client.post("/api/answer", json={**waiting, "text": '{"ok": true}'}))
    assert (mv.replays("t")[-1].values["messages"][-1].text, model.live_calls) == ("{'ok': True}", 2)
    assert mv.run("t").status == "interrupted"


@pytest.mark.parametrize(
    ("text", "value"), [("300", 300), ("10.50", "10.50"), ("true", True), ("yes", "yes"), ('"3"', "3"), ("NaN", "NaN")]
)
def test_what_is_typed_is_json_only_if_nothing_is_lost(text, value):
    assert typed_value(text) == value


def test_a_secret_in_an_answer_is_neither_shown_nor_exported(serve, tmp_path):
    trips, secret = Trips(at_once=True), "sk-" + "a1B2" * 8
    trips.mv.graph.invoke({"messages": "Paris"}, T)
    with pytest.raises(BlockedCallError) as blocked:
        trips.mv.replay(trips.mv.fork("t", MessagePatch(role="user", value="Oslo")))
    trips.mv.answer(blocked.value.run, secret)
    client = serve(trips.mv).client
    shown = [client.get(f"/{view}?id=t").text for view in ("branches", "report")]
    assert "Answered by hand" in shown[0] and secret not in "".join(shown)
    other = Trips(at_once=True).mv
    other.load(trips.mv.export("t", tmp_path / "t.json"))
    assert "withheld-" in other.branches("t")[0].answers[0].value
