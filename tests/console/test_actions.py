import asyncio
import json
import threading

import pytest
from langgraph.graph import END, START, MessagesState, StateGraph

from langgraph_multiverse import Multiverse, MultiverseSaver, ToolResultSubstitution, demo
from langgraph_multiverse.console.jobs import Job
from langgraph_multiverse.console.web import LARGEST_BODY
from langgraph_multiverse.listing import results
from tests.support.shapes import record_shape
from tests.support.travel import Travel
from tests.support.waiting import PATIENCE, until


def finished(console, answer):
    assert answer.status_code == 200, answer.text
    job = console.workspace.jobs.get(answer.json()["url"].partition("=")[2])
    until(lambda: not job.is_running)
    return job


def fork(console, place, old, new):
    text = console.client.post("/api/editor", json={"place": place}).json()["text"]
    assert old in text
    return finished(console, console.client.post("/api/fork", json={"place": place, "text": text.replace(old, new)}))


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(
    ("place", "old", "new", "kind"),
    [
        ({"step": 0, "part": "input"}, "Paris", "Lisbon", "message_patch"),
        ({"step": 1, "part": "message", "position": 0}, "round up", "round down", "prompt_patch"),
        ({"step": 3, "part": "message", "position": 1}, "Paris", "Lisbon", "message_patch"),
        ({"step": 3, "part": "message", "position": 2}, "Looking up", "Checking", "message_patch"),
        ({"step": 3, "part": "message", "position": 3}, "480", "123", "message_patch"),
        ({"step": 1, "part": "response"}, "Paris", "Lisbon", "model_response_substitution"),
        ({"step": 2, "part": "request"}, "Paris", "Lisbon", "tool_args_patch"),
        ({"step": 2, "part": "response"}, "480", "123", "tool_result_substitution"),
        ({"step": 3, "part": "state", "pointer": "/messages/2/content"}, "480", "123", "state_patch"),
    ],
)
def test_an_edit_reaches_the_model_in_a_branch_and_no_tool_runs(serve, blocks, place, old, new, kind):
    travel = Travel(blocks=blocks)
    run = travel.say("Refund my trip to Paris")
    ran = list(travel.ran)
    job = fork(serve(travel.mv), {"id": "trip", **place}, old, new)
    assert job.error is None
    ((other,), (branch,)) = travel.mv.replays(run), travel.mv.branches(run)
    assert [each.kind for each in branch.interventions] == [kind]
    assert new in json.dumps(other.calls[-1].request["messages"])
    assert (travel.ran, travel.mv.run("trip"), other.trust.unfired) == (ran, run, ())


def test_an_input_given_as_a_bare_string_can_be_edited(serve):
    travel = Travel()
    travel.mv.graph.invoke({"messages": "Refund my trip to Paris"}, {"configurable": {"thread_id": "trip"}})
    fork(serve(travel.mv), {"id": "trip", "step": 0, "part": "input"}, "Paris", "Rome")
    assert travel.stubbed[0] == ("get_fare", "Rome")


def test_a_person_s_answer_can_be_edited(serve):
    _, mv, run = record_shape("dynamic_interrupts")
    asked = next(call for call in run.calls if call.kind == "human")
    fork(serve(mv), {"id": run.thread_id, "step": asked.step, "part": "response"}, asked.response, "never")
    assert mv.replays(run)[0].steps[asked.step].calls[0].response == "never"


def test_a_bad_edit_is_refused_before_anything_is_stored(serve, shop):
    client = serve(shop).client
    arguments = {"id": "ticket-3", "step": 6, "part": "request"}
    for body, status, words in [
        ({"place": arguments, "text": '{"amount": }'}, 400, "line 1, column 12"),
        ({"place": arguments, "text": "[" * 100_000}, 400, "nested too deeply"),
        ({"place": arguments, "text": "[1]"}, 400, "must be a mapping"),
        ({"place": arguments, "text": '{"order_id": "A-1043", "amount": 350}'}, 400, "Nothing has changed"),
        ({"place": {**arguments, "call": 4}, "text": "{}"}, 404, "no such request"),
        ({"place": {**arguments, "part": "state", "pointer": "x"}, "text": "{}"}, 404, "no such state"),
        ({"place": arguments}, 400, "text"),
        ([], 400, "JSON object"),
        ({"place": arguments, "text": "x" * LARGEST_BODY}, 413, "8 MiB"),
    ]:
        answer = client.post("/api/fork", json=body)
        assert (answer.status_code, words in answer.json()["error"]) == (status, True), answer.text[:300]
    assert shop.branches("ticket-3") == []


def test_an_analysis_keeps_to_the_budget_that_the_user_gave(serve, shop):
    console = serve(shop, verifier=demo.verifier, budget={"calls": 77, "seconds": 600})
    assert 'value="77"' in console.client.get("/start?id=ticket-3&task=drift").text
    job = finished(console, console.client.post("/api/analyse", json={"id": "ticket-3", "task": "drift", "budget": 9}))
    (found,) = results(shop, "ticket-3")
    assert job.destination == f"/result?id={found.id}" and 0 < found.data["cost"]["model_calls"] <= 9


def test_only_the_listed_analyses_can_be_started(serve, shop):
    asked = {"id": "ticket-3", "task": "resume", "budget": 1}
    assert "no analysis 'resume'" in serve(shop, verifier=demo.verifier).client.post("/api/analyse", json=asked).text
    assert "--verifier" in serve(shop).client.post("/api/analyse", json={**asked, "task": "repair"}).text


def test_a_stopped_analysis_keeps_what_it_paid_for(serve, shop, monkeypatch):
    is_rolling, may_go_on, report = threading.Event(), threading.Event(), Job.report

    def held_report(job, progress):
        is_rolling.set()
        may_go_on.wait(PATIENCE)
        report(job, progress)

    monkeypatch.setattr(Job, "report", held_report)
    console = serve(shop, verifier=lambda outputs: False)
    start = {"id": "ticket-3", "task": "drift", "budget": 1000}
    answer = console.client.post("/api/analyse", json=start)
    assert is_rolling.wait(PATIENCE)
    console.client.post("/api/stop", json={"job": answer.json()["url"].partition("=")[2]})
    may_go_on.set()
    job = finished(console, answer)
    assert (job.destination, job.error, results(shop, "ticket-3")) == (None, None, [])
    assert "goes on from them" in console.client.get(answer.json()["url"]).text
    finished(console, console.client.post("/api/analyse", json=start))
    assert results(shop, "ticket-3")[0].data["reused"] > 0


@pytest.mark.parametrize(
    ("recorded", "typed", "stored"),
    [
        ('{"fare": 480}', '{\n  "fare": 120\n}', '{"fare": 120}'),
        ('{"fare": 480}', "Error: 500", "Error: 500"),
        ('{"fare":480}', '{"fare":120}', '{"fare":120}'),
        ("fare\r\n480", "fare\n120", "fare\r\n120"),
    ],
)
def test_an_edit_changes_only_what_was_typed(serve, recorded, typed, stored):
    travel = Travel()
    travel.tools[0].func = lambda city: recorded
    run = travel.say("Refund my trip to Paris")
    console = serve(travel.mv)
    place = {"id": "trip", "step": 2, "part": "response"}
    finished(console, console.client.post("/api/fork", json={"place": place, "text": typed}))
    assert travel.mv.replays(run)[0].steps[2].calls[0].response == stored


def test_running_a_loaded_branch_does_not_approve_its_live_tools(serve, tmp_path):
    theirs, ours = Travel(), Travel()
    change = ToolResultSubstitution(tool="get_fare", value="9 USD")
    branch = theirs.mv.fork(theirs.say("Refund my trip to Paris"), change, policy={"live_tools": ["refund"]})
    ours.mv.load(theirs.mv.export("trip", tmp_path / "trip.json"))
    console = serve(Multiverse(ours.graph))
    job = finished(console, console.client.post("/api/replay", json={"branch": branch.id}))
    assert (job.blocked, ours.ran) == ("refund", [])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_stopped_branch_starts_no_further_steps(serve, is_async):
    is_recorded, is_inside, may_go_on, counted = threading.Event(), threading.Event(), threading.Event(), []

    def count(state):
        if is_recorded.is_set():
            counted.append(state)
            is_inside.set()
            may_go_on.wait(PATIENCE)
        return {"messages": [("ai", "again")]}

    async def acount(state):
        return count(state)

    builder = StateGraph(MessagesState).add_node("count", acount if is_async else count).add_edge(START, "count")
    builder.add_conditional_edges("count", lambda state: "count" if len(state["messages"]) < 15 else END)
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    asyncio.run(mv.graph.ainvoke({"messages": "go"}, {"configurable": {"thread_id": "t"}}))
    is_recorded.set()
    console = serve(mv)
    answer = console.client.post("/api/redo", json={"id": "t", "step": 1})
    assert is_inside.wait(PATIENCE)
    console.client.post("/api/stop", json={"job": answer.json()["url"].partition("=")[2]})
    may_go_on.set()
    assert (finished(console, answer).destination, len(counted)) == (None, 1)
    assert finished(console, console.client.post("/api/redo", json={"id": "t", "step": 1})).destination
