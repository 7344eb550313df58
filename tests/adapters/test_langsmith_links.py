from contextlib import contextmanager
from uuid import uuid4

import pytest
from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever
from langchain_core.tracers import LangChainTracer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph_multiverse.adapters.langsmith import LangSmithError, trace_url
from langsmith import traceable, tracing_context
from openevals.exact import exact_match

from langgraph_multiverse import (
    ModelResponseSubstitution,
    Multiverse,
    MultiverseSaver,
    NotFoundError,
    NotRecordedError,
    Reader,
    ToolResultSubstitution,
    UsageError,
)
from tests.support.langsmith_server import TENANT
from tests.support.providers import Provider
from tests.support.travel import Travel, script

CHEAP = ToolResultSubstitution(tool="get_fare", value="120 USD")
TRIP = {"configurable": {"thread_id": "trip"}}


@pytest.fixture
def tracing(smith):
    client = smith.client(auto_batch_tracing=True)

    @contextmanager
    def traced():
        with tracing_context(enabled=True, client=client, project_name="refunds"):
            yield
        client.flush()

    return traced


def spans_of(smith, run, run_type):
    return [span for span in smith.trace(run.steps[-1].trace_id) if span["run_type"] == run_type]


def test_each_step_and_call_keeps_the_id_of_its_span(smith, tracing):
    with tracing():
        run = Travel().say("Refund Paris")
    assert [smith.runs[step.trace_run_id]["name"] for step in run.steps[1:]] == [s.node for s in run.steps[1:]]
    assert [smith.runs[call.trace_run_id]["run_type"] for call in run.calls] == ["llm", "tool", "llm", "tool", "llm"]
    assert {smith.runs[step.trace_run_id]["trace_id"] for step in run.steps} == {run.steps[0].trace_id}


def test_a_tracer_in_the_config_counts_as_tracing(smith):
    travel, client = Travel(), smith.client(auto_batch_tracing=True)
    tracer = LangChainTracer(project_name="by hand", client=client)
    travel.mv.graph.invoke({"messages": "Refund Paris"}, {**TRIP, "callbacks": [tracer]})
    client.flush()
    step = travel.mv.run("trip").steps[1]
    assert (step.trace_project, smith.runs[step.trace_run_id]["name"]) == ("by hand", "model")


def test_the_url_of_a_call_leads_back_to_its_step_with_nothing_sent(smith, tracing, tmp_path):
    travel = Travel(location=tmp_path / "runs.db")
    with tracing():
        travel.say("Refund Rome")
        run = travel.say("Refund Paris")
    call, [project] = run.calls[-2], smith.sessions
    url = trace_url(run, call, smith.client())
    assert url.startswith(f"{smith.url}/o/{TENANT}/projects/p/{project}/r/{call.trace_run_id}?")
    assert trace_url(run, call.id, smith.client()) == url
    last_turn = trace_url(run, client=smith.client())
    smith.requests.clear()
    reader = Reader.open(tmp_path / "runs.db")
    assert [reader.traced(each)[1].index for each in (url, last_turn)] == [call.step, 6]
    assert reader.run(url) == run
    assert smith.requests == []


@pytest.mark.parametrize(
    "form",
    [
        "{trace}",
        " {TRACE}\n",
        "https://smith.example/o/{other}/projects/p/{other}?peek={span}&peeked_trace={trace}",
        "https://smith.example/o/{other}/projects/p/{other}/r/{trace}?poll=true",
    ],
)
def test_a_trace_is_forked_in_one_step(tracing, form):
    travel = Travel()
    with tracing():
        step = travel.say("Refund Paris").steps[2]
    given = form.format(trace=step.trace_id, TRACE=step.trace_id.upper(), span=step.trace_run_id, other=uuid4())
    branch = travel.mv.fork(given, CHEAP)
    assert (branch.base_run_id, travel.mv.branches(given)) == ("trip", [branch])
    assert travel.mv.traced(given)[1].index == (2 if "peek" in form else 0)


def test_the_trace_of_a_turn_that_time_travel_left_behind_finds_that_turn(tracing):
    travel = Travel()
    with tracing():
        first = travel.say("Refund Rome")
        abandoned = travel.say("Refund Paris")
        back = {"configurable": {"thread_id": "trip", "checkpoint_id": first.checkpoint_id}}
        travel.mv.graph.invoke({"messages": "Refund Oslo"}, back)
    assert travel.mv.run(abandoned.steps[-1].trace_id) == abandoned != travel.mv.run("trip")


def test_a_trace_around_several_threads_asks_which_is_meant(smith, tracing):
    travel = Travel()
    with tracing():
        one, other = traceable(lambda: (travel.say("Refund Rome", "a"), travel.say("Refund Paris", "b")), name="both")()
    assert smith.runs[one.steps[0].trace_id]["name"] == "both"
    with pytest.raises(UsageError, match="'a', 'b'"):
        travel.mv.run(one.steps[0].trace_id)
    assert travel.mv.run(trace_url(other, client=smith.client())) == other


def test_the_trace_of_a_deleted_thread_is_not_found(tracing):
    travel = Travel()
    with tracing():
        run = travel.say("Refund Paris")
    travel.saver.delete_thread("trip")
    with pytest.raises(NotFoundError, match="LangSmith trace"):
        travel.mv.run(run.steps[0].trace_id)


def test_an_untraced_run_has_no_link_and_no_index(smith):
    travel = Travel()
    run = travel.say("Refund Paris")
    with pytest.raises(NotRecordedError, match="was not traced"):
        trace_url(run, 1, smith.client())
    assert (smith.requests, travel.saver.store.documents("trace")) == ([], [])


def test_a_link_that_cannot_be_looked_up_says_why(smith, tracing):
    with tracing():
        run = Travel().say("Refund Paris")
    with pytest.raises(LangSmithError, match="refused the API key"):
        trace_url(run, client=smith.client("wrong"))
    with pytest.raises(NotFoundError, match="no step or call '99'"):
        trace_url(run, 99, smith.client())
    smith.sessions.clear()
    with pytest.raises(NotFoundError, match="'refunds'"):
        trace_url(run, client=smith.client())


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_branch_is_traced_with_its_origin_and_pays_only_for_live_calls(smith, tracing, is_async):
    travel = Travel(is_async=is_async)
    run = travel.say("Refund Paris")
    with tracing():
        other = await travel.branch(run, CHEAP)
    metadata = smith.runs[other.steps[0].trace_id]["extra"]["metadata"]
    assert {key: value for key, value in metadata.items() if key.startswith("multiverse_")} == {
        "multiverse_base_run": "trip",
        "multiverse_branch": other.branch_id,
        "multiverse_replay": other.thread_id,
        "multiverse_fork_step": 2,
        "multiverse_interventions": [{"kind": "tool_result_substitution", "target": {"tool": "get_fare"}}],
    }
    assert [call.source for call in other.calls] == ["recorded", "patched", "live", "stub", "live"]
    assert all(f"multiverse:{call.source}" in smith.runs[call.trace_run_id]["tags"] for call in other.calls)
    billed = [span["extra"]["metadata"]["usage_metadata"]["total_tokens"] for span in spans_of(smith, other, "llm")]
    assert billed[0] == 0 < sum(billed) == other.cost.tokens
    assert other.values["messages"][1].usage_metadata == run.values["messages"][1].usage_metadata
    assert travel.mv.run(other.steps[0].trace_id) == other


def test_a_served_answer_holds_no_usage_in_any_of_the_places_where_a_provider_puts_it(smith, tracing):
    with Provider(script) as provider:
        travel = Travel(model=provider.openai())
        run = travel.say("Refund Paris")
        with tracing():
            same = travel.mv.replay(run)
    sent = [span["outputs"]["generations"][0][0]["message"]["kwargs"] for span in spans_of(smith, same, "llm")]
    assert [(m["usage_metadata"]["total_tokens"], "token_usage" in m["response_metadata"]) for m in sent] == [
        (0, False)
    ] * 3
    assert same.values["messages"][1].response_metadata["token_usage"]["total_tokens"] > 0


class Shelf(BaseRetriever):
    def _get_relevant_documents(self, query):
        return [Document("30 days")]


def test_retrievals_and_substituted_streams_are_tagged_too(smith, tracing):
    model = Travel().model

    def answer(state):
        Shelf().invoke("policy")
        return {"messages": "".join(chunk.text for chunk in model.stream("fare"))}

    builder = StateGraph(MessagesState).add_node(answer).add_edge(START, "answer")
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": "hello"}, TRIP)
    with tracing():
        other = mv.replay(mv.fork("trip", ModelResponseSubstitution(value="forced")))
    [retrieval], [stream] = spans_of(smith, other, "retriever"), spans_of(smith, other, "llm")
    assert "multiverse:recorded" in retrieval["tags"]
    assert ("multiverse:patched" in stream["tags"], stream["extra"]["metadata"]["usage_metadata"]["total_tokens"]) == (
        True,
        0,
    )


def test_rollouts_and_their_verifier_are_traced_only_if_asked(smith, tracing):
    travel = Travel()
    run = travel.say("Refund Paris")

    def verifier(outputs):
        return exact_match(outputs=outputs["messages"][-1].text, reference_outputs="never")

    with tracing():
        found = travel.mv.attribute(run, verifier, budget=20)
    assert (found.cost.rollouts > 0, smith.runs) == (True, {})
    with tracing():
        found = travel.mv.attribute(run, verifier, budget=20, trace=True, reuse=False)
    roots = [span for span in smith.runs.values() if span["id"] == span["trace_id"]]
    assert [root["extra"]["metadata"]["multiverse_base_run"] for root in roots] == ["trip"] * found.cost.rollouts
