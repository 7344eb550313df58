import json
import socket
from datetime import UTC, datetime, timedelta

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt
from langgraph_multiverse.adapters.langsmith import LangSmithError, publish_comparison, publishing
from langsmith.anonymizer import create_anonymizer

from langgraph_multiverse import (
    BlockedCallError,
    Multiverse,
    MultiverseSaver,
    PromptClauseMask,
    Reader,
    ToolResultSubstitution,
    UsageError,
    demo,
)
from langgraph_multiverse.capture import frames, recorder
from tests.support.langsmith_server import KEY, TENANT
from tests.support.models import ScriptedModel, call
from tests.support.travel import Travel

CHEAP = ToolResultSubstitution(tool="get_fare", value="120 USD")
WHOLE = {"datasets": 1, "examples": 1, "sessions": 2, "runs": 24, "feedback": 4, "comparisons": 1}


def refunds_120(calls):
    return any(each.name == "refund" and each.request == {"amount": 120} for each in calls)


@pytest.fixture
def travel(tmp_path):
    travel = Travel(location=tmp_path / "runs.db")
    travel.run = travel.say("Refund Paris")
    travel.fork = travel.mv.fork(travel.run, CHEAP, name="cheap")
    travel.other = travel.mv.replay(travel.fork)
    travel.publish = lambda client: publish_comparison(travel.mv, travel.run, [travel.other], refunds_120, client)
    return travel


def test_a_comparison_has_an_example_experiments_scores_and_a_url_and_runs_nothing(smith, travel):
    before = travel.model.live_calls, len(travel.ran), len(travel.stubbed)
    done = travel.publish(smith.client())
    base, cheap = done.experiments
    assert smith.counts() == WHOLE
    assert (travel.model.live_calls, len(travel.ran), len(travel.stubbed)) == before
    assert smith.examples[str(done.example_ids[0])]["inputs"]["messages"][0]["content"] == "Refund Paris"
    assert smith.comparisons[str(done.id)]["experiment_ids"] == [str(base.id), str(cheap.id)]
    assert done.url == (
        f"{smith.url}/o/{TENANT}/datasets/{done.dataset_id}/compare"
        f"?selectedSessions={base.id}%2C{cheap.id}&comparativeExperiment={done.id}"
    )
    assert {
        (f["key"], f["session_id"], f["score"], f.get("comparative_experiment_id")) for f in smith.feedback.values()
    } == {
        ("refunds_120", str(base.id), 0, None),
        ("refunds_120", str(cheap.id), 1, None),
        ("ranked_refunds_120", str(base.id), 0, str(done.id)),
        ("ranked_refunds_120", str(cheap.id), 1, str(done.id)),
    }
    root, *below = smith.trace(cheap.run_ids[0])
    assert (root["reference_example_id"], root["outputs"]["messages"][-1]["content"]) == (
        str(done.example_ids[0]),
        "Done: refunded",
    )
    assert [span["name"] for span in below[:5]] == ["__start__", "model", "scripted", "tools", "get_fare"]
    usage = [span["extra"]["metadata"]["usage_metadata"]["total_tokens"] for span in below if span["run_type"] == "llm"]
    assert usage[0] == 0 < sum(usage) == travel.other.cost.tokens


def test_patched_requests_are_published_as_they_were_sent(smith, travel):
    masked = travel.mv.replay(travel.mv.fork(travel.run, PromptClauseMask(text="Always round up.")))
    done = publish_comparison(travel.mv, travel.run, masked, client=smith.client())
    prompts = [
        {span["inputs"]["messages"][0]["content"] for span in smith.trace(each.run_ids[0]) if span["run_type"] == "llm"}
        for each in done.experiments
    ]
    assert prompts == [{"You handle refunds. Always round up. Be brief."}, {travel.model.requests[-1].system}]
    assert (prompts[0] != prompts[1], smith.feedback) == (True, {})


def test_publishing_again_writes_nothing_even_without_the_graph(smith, travel, tmp_path):
    first = travel.publish(smith.client())
    smith.requests.clear()
    assert publish_comparison(Reader.open(tmp_path / "runs.db"), "trip", None, refunds_120, smith.client()) == first
    assert publish_comparison(travel.mv, "trip", ["cheap", travel.fork], refunds_120, smith.client()) == first
    assert {request.split()[0] for request in smith.requests} == {"GET"}


def test_a_further_branch_adds_only_its_own_experiment(smith, travel):
    first = travel.publish(smith.client())
    travel.mv.replay(travel.mv.fork(travel.run, ToolResultSubstitution(tool="get_fare", value="7 USD"), name="cheap"))
    second = publish_comparison(travel.mv, travel.run, verifier=refunds_120, client=smith.client())
    assert second.experiments[:2] == first.experiments
    assert (second.experiments[2].scores, len(smith.runs)) == ((0,), 36)


def test_a_changed_verifier_corrects_its_scores(smith, travel):
    for score in (0.2, 1 / 3):
        publish_comparison(travel.mv, travel.run, None, lambda outputs, score=score: score, smith.client())
    assert [each["score"] for each in smith.feedback.values() if each["key"] == "verifier"] == [0.3333] * 2


@pytest.mark.parametrize("applied", [False, True])
def test_a_publish_cut_off_at_any_request_is_reported_and_can_be_finished(smith, travel, monkeypatch, applied):
    monkeypatch.setattr(publishing, "SPANS_A_REQUEST", 7)
    travel.publish(smith.client())
    for cut in range(len(smith.requests)):
        for table in WHOLE:
            getattr(smith, table).clear()
        smith.fail(500, skip=cut, applied=applied)
        try:
            travel.publish(smith.client())
        except LangSmithError as error:
            assert "500" in str(error)
        else:
            assert applied and smith.counts() == WHOLE, cut  # Each retry was told that its request had arrived.
        smith.recover()
        travel.publish(smith.client())
        assert smith.counts() == WHOLE, cut


def test_an_upload_left_unfinished_for_a_day_is_begun_again(smith, travel):
    smith.fail(500, "PATCH /sessions")
    with pytest.raises(LangSmithError):
        travel.publish(smith.client())
    smith.recover()
    for project in smith.sessions.values():
        project["start_time"] = (datetime.now(UTC) - timedelta(days=3)).isoformat()
    travel.publish(smith.client())
    assert smith.counts() == WHOLE


@pytest.mark.parametrize("request_line", ["GET /datasets", "POST /platform", "POST /runs", "POST /feedback"])
@pytest.mark.parametrize(("status", "said"), [(401, "API key"), (429, "limit"), (503, "503")])
def test_a_refusal_is_an_error_that_says_why_and_loses_nothing(smith, travel, request_line, status, said):
    smith.fail(status, request_line)
    with pytest.raises(LangSmithError, match=said) as raised:
        travel.publish(smith.client())
    assert KEY not in str(raised.value)
    assert travel.mv.replays(travel.fork) == [travel.other]


def test_passing_failures_are_retried(smith, travel):
    smith.fail(429, "POST /runs", times=1)
    smith.fail(500, "POST /sessions", times=1, applied=True)
    smith.fail(404, "POST /feedback", times=1)
    travel.publish(smith.client())
    assert smith.counts() == WHOLE


def test_an_outage_is_an_error(smith, travel):
    with socket.socket() as unanswered:  # It keeps its port, which a closed server would leave to another test's.
        unanswered.bind(("127.0.0.1", 0))
        smith.api_url = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        with pytest.raises(LangSmithError, match="could not be reached"):
            travel.publish(smith.client())


def test_without_a_key_nothing_is_sent(smith, travel, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LANGSMITH_ENDPOINT", smith.api_url)
    with pytest.raises(LangSmithError, match="no LangSmith API key"):
        travel.publish(None)
    assert smith.requests == []
    monkeypatch.setenv("LANGSMITH_API_KEY", KEY)
    travel.publish(None)
    assert smith.counts() == WHOLE


def test_the_clients_masking_holds_and_its_sampling_drops_nothing(smith, travel):
    anonymizer = create_anonymizer([{"pattern": "Paris", "replace": "<city>"}])
    client = smith.client(anonymizer=anonymizer, tracing_sampling_rate=0.0, auto_batch_tracing=True)
    travel.publish(client)
    sent = json.dumps([getattr(smith, table) for table in WHOLE])
    assert ("Paris" in sent, "<city>" in sent, smith.counts()) == (False, True, WHOLE)
    assert client.tracing_sample_rate == 0


def test_several_base_runs_share_the_columns_of_their_branch_names(smith):
    travel = Travel()
    runs = [travel.say(f"Refund {'x' * (number % 9 + 1)}", f"trip-{number}") for number in range(55)]
    others = [travel.mv.replay(travel.mv.fork(run, CHEAP, name="cheap")) for run in runs]
    done = publish_comparison(
        travel.mv, runs, others[::-1], refunds_120, smith.client(), reference_outputs=lambda run: run.id
    )
    assert [(each.label, sum(each.scores)) for each in done.experiments] == [("base", 0), ("cheap", 55)]
    for thread_id, run_id in zip(done.experiments[1].thread_ids, done.experiments[1].run_ids, strict=True):
        example = smith.examples[smith.runs[str(run_id)]["reference_example_id"]]
        assert example["outputs"] == {"output": travel.mv.run(thread_id).base_thread_id}
    smith.requests.clear()
    publish_comparison(travel.mv, runs, None, refunds_120, smith.client(), reference_outputs=lambda run: run.id)
    assert smith.requests.count("GET /feedback") == 4  # Two pages for each experiment.
    assert {request.split()[0] for request in smith.requests} == {"GET"}


def test_a_repair_is_published_beside_the_run_that_it_mends(smith):
    mv = demo.graph(seed=demo.SEED)
    *_, failed = demo.handle_tickets(mv)
    fix = mv.repair(failed, demo.verifier, seed=0, concurrency=1)
    base, fixed = publish_comparison(mv, fix, verifier=demo.verifier, client=smith.client()).experiments
    assert (base.thread_ids, base.scores, fixed.scores) == ((failed.thread_id,), (0,), (1,))
    assert smith.sessions[str(fixed.id)]["extra"]["metadata"]["multiverse_pass_rate"] == fix.rate.value


def test_an_experiment_is_published_with_its_control_and_its_measured_rates(smith, travel):
    dear = {"name": "dear", "interventions": [ToolResultSubstitution(tool="get_fare", value="900 USD")]}
    hypotheses = [{"name": "low", "interventions": [CHEAP]}, dear]
    bases = [travel.run.id, travel.say("Refund Rome", "second").id]
    result = travel.mv.experiment({"base_runs": bases, "hypotheses": hypotheses, "repetitions": 2}, refunds_120)
    done = publish_comparison(travel.mv, result, verifier=refunds_120, client=smith.client())
    scores = {each.label: each.scores for each in done.experiments}
    assert scores == {"base": (0, 0), "control": (0, 0), "low": (1, 1), "dear": (0, 0)}
    rollouts = smith.sessions[str(done.experiments[2].id)]["extra"]["metadata"]["multiverse_rollouts"]
    assert rollouts == {"passes": 4, "fails": 0, "undecided": 0}


def test_a_blocked_replay_is_published_as_undecided(smith, travel):
    with pytest.raises(BlockedCallError) as raised:
        Multiverse(travel.graph).replay(travel.fork)
    done = publish_comparison(travel.mv, travel.run, {"blocked": raised.value.run}, refunds_120, smith.client())
    assert (done.experiments[1].label, done.experiments[1].scores) == ("blocked", (None,))
    assert [(each["key"], each.get("score")) for each in smith.feedback.values()] == [
        ("refunds_120", 0),
        ("refunds_120", None),
    ]


def test_an_old_run_with_a_sub_agent_and_a_long_wait_keeps_its_tree(smith, monkeypatch):
    helper = create_agent(ScriptedModel(lambda request: "found"), [])

    @tool
    def research(topic: str):
        """Ask the helper."""
        return helper.invoke({"messages": topic})["messages"][-1].text + interrupt("go on?")

    model = ScriptedModel(lambda request: "done" if request.results else call("research", topic="fares"))
    mv = Multiverse(create_agent(model, [research], checkpointer=MultiverseSaver(":memory:")))
    now = frames.wall_clock
    for days, fed in ((40, {"messages": "hello"}), (10, Command(resume="yes"))):
        for module in (frames, recorder):
            monkeypatch.setattr(module, "wall_clock", lambda days=days: now() - days * 86_400)
        mv.graph.invoke(fed, {"configurable": {"thread_id": "old"}})
    monkeypatch.undo()
    run = mv.run("old")
    for experiment in publish_comparison(mv, run, mv.replay(run), client=smith.client()).experiments:
        trace = smith.trace(experiment.run_ids[0])
        assert len(trace) == 1 + len(run.steps) + len(run.calls)
        assert max(span["dotted_order"].count(".") for span in trace) == 3


def test_a_state_that_is_no_mapping_and_a_failed_run_are_published(smith):
    builder = StateGraph(int).add_node("invert", lambda number: 12 // number).add_edge(START, "invert")
    mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke(3, {"configurable": {"thread_id": "good"}})
    with pytest.raises(ZeroDivisionError):
        mv.graph.invoke(0, {"configurable": {"thread_id": "bad"}})
    good, bad = publish_comparison(mv, "good", "bad", lambda number: number == 4, smith.client()).experiments
    assert (smith.runs[str(good.run_ids[0])]["outputs"], good.scores, bad.scores) == ({"output": 4}, (1,), (0,))
    assert "ZeroDivisionError" in smith.runs[str(bad.run_ids[0])]["error"]


def test_mistakes_are_refused_before_anything_is_sent(smith, travel):
    lone, client = travel.say("Refund Rome", "lone"), smith.client()
    for base, others, verifier, said in [
        (lone, None, None, "nothing to compare"),
        ([], None, None, "no base run"),
        (lone, travel.mv.fork(lone, CHEAP), None, "no replay"),
        ([lone, travel.say("Refund Oslo", "third")], travel.other, None, "not a replay of any"),
        (travel.run, travel.other, lambda outputs: "yes", "must return a bool"),
    ]:
        with pytest.raises(UsageError, match=said):
            publish_comparison(travel.mv, base, others, verifier, client)
    assert smith.requests == []
