"""Importing LangSmith's traces, from a server on loopback and from files."""

import json
from contextlib import closing

import pytest
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langsmith import tracing_context
from langsmith.utils import get_env_var

from langgraph_multiverse import (
    Multiverse,
    MultiverseError,
    MultiverseSaver,
    NotFoundError,
    NotRecordedError,
    ReplayPolicy,
    StorageError,
)
from tests.support.langsmith_server import KEY, LangSmith
from tests.support.models import ScriptedModel
from tests.support.shapes import SHAPES, assert_reproduces, record_shape
from tests.support.transcripts import DATA

WHY_NOT = {
    "cached_node": "node cache",
    "effects": "effect call",
    "many_turns_with_removals_and_settings": "today's run is failed",
    "paused_by_a_per_call_interrupt": "tool call get_fare",
    "pydantic_state": "no Python types",
    "semantic_search_in_the_store": "store read",
    "state_seeded_by_an_edit": "today's run is failed",
    "static_interrupts_and_an_edit": "update_state",
    "store_in_nodes_and_tools": "store read",
    "stream_left_half_read": "GeneratorExit",
    "time_travel": "does not make",
    "tool_that_calls_a_model_and_a_tool": "inside another call",
    "tools_with_commands_artifacts_and_injected_state": "artifact",
    "tuples_in_inputs_and_results": "effect call",
}


@pytest.fixture
def langsmith(monkeypatch):
    with closing(LangSmith()) as server:
        for name, value in {"ENDPOINT": server.api_url, "API_KEY": KEY, "PROJECT": "shop"}.items():
            monkeypatch.setenv(f"LANGSMITH_{name}", value)
        get_env_var.cache_clear()
        yield server
    get_env_var.cache_clear()


def traced(server, name, **options):
    client = server.client(auto_batch_tracing=True, **options)
    with tracing_context(enabled=True, client=client, project_name="shop"):
        world, mv, native = record_shape(name)
    client.flush()
    world.live.clear()
    return world, Multiverse(mv.engine.graph.copy({"checkpointer": MultiverseSaver(":memory:")})), mv, native


@pytest.mark.parametrize("name", SHAPES)
def test_a_traced_shape_gives_the_hash_of_its_recording_or_says_why_not(langsmith, name):
    world, _, mv, native = traced(langsmith, name)
    try:
        run = mv.import_run(list(langsmith.runs.values()))
        told = " ".join(map(str, run.differences))
    except MultiverseError as error:
        run, told = None, str(error)
    assert WHY_NOT[name] in told if name in WHY_NOT else run and run.root_hash == native.root_hash, told
    assert world.live == []


def test_a_trace_or_thread_is_read_by_its_url_or_id(langsmith):
    _, mv, _, native = traced(langsmith, "reused_tool_call_ids")
    first, last = (step.trace_id for step in native.steps if step.kind == "input")
    project = f"https://smith.example/o/{first[::-1]}/projects/p/{langsmith.runs[last]['session_id']}"
    for reference in (last, f"{project}/r/{native.calls[-1].trace_run_id}?trace_id={last}", f"{project}/t/t"):
        assert mv.import_run(reference).root_hash == native.root_hash
    assert mv.import_run("t", project="shop") == mv.run("t")
    assert {step.turn for step in mv.import_run(first).steps} == {0}
    assert langsmith.problems == []


def test_what_langsmith_lacks_or_refuses_is_a_clear_error(langsmith):
    _, mv, _, _ = traced(langsmith, "agent")
    with pytest.raises(NotFoundError, match="has no trace or thread 'absent'"):
        mv.import_run("absent", project="shop")
    with pytest.raises(NotFoundError, match="no LangSmith project 'absent'"):
        mv.import_run("t", project="absent")
    langsmith.fail(403, "POST /api/v2")
    with pytest.raises(StorageError, match="LANGSMITH_API_KEY"):
        mv.import_run("t", project="shop")


@pytest.mark.parametrize(("option", "told"), [("hide_inputs", "its input"), ("hide_outputs", "the output of")])
def test_what_was_masked_is_named(langsmith, option, told):
    _, mv, _, _ = traced(langsmith, "agent", **{option: True})
    with pytest.raises(NotRecordedError, match=f"lacks {told}.*masked"):
        mv.import_run("t", project="shop")


def test_a_later_trace_alone_gets_the_earlier_messages_as_input(langsmith):
    _, mv, _, native = traced(langsmith, "reused_tool_call_ids")
    run = mv.import_run(langsmith.trace(native.steps[-1].trace_id))
    assert [each.kind for each in run.differences] == ["lacking"]
    assert run.calls[-1].request_hash == native.calls[-1].request_hash


SAVED_AS = {
    "as it is": lambda rows: "\n".join(map(json.dumps, rows)).encode(),
    "windows": lambda rows: "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-16"),
    "array": lambda rows: json.dumps(rows[::-1], indent=2, ensure_ascii=False).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", ["genres_revenue", "revenue_by_country", "top_customers"])
def test_real_traces_import_replay_and_fork_however_they_were_saved(name, tmp_path):
    if not (source := DATA / "langsmith-traces" / f"{name}.jsonl").exists():
        pytest.skip(f"{source} is absent")
    rows = [json.loads(line) for line in source.read_text(encoding="utf-8").splitlines()]
    asked = next(row for row in rows if row.get("run_type") == "llm")
    offered = [each["function"] for each in asked["extra"]["invocation_params"]["tools"]]
    tools = [StructuredTool(name=f["name"], description=f["description"], args_schema=f["parameters"]) for f in offered]
    model, prompt = ScriptedModel(lambda request: "No."), asked["inputs"]["messages"][0][0]["kwargs"]["content"]
    mv = Multiverse(create_agent(model, tools, system_prompt=prompt, checkpointer=MultiverseSaver(":memory:")))
    run = mv.import_run(str(source))
    assert (run.status, run.differences) == ("completed", ())
    assert len(run.calls) == sum(row.get("run_type") in ("llm", "tool") for row in rows)
    for encode in SAVED_AS.values():
        (tmp_path / "trace.json").write_bytes(encode(rows))
        assert mv.import_run(tmp_path / "trace.json") == run
    assert_reproduces(mv.replay(run.thread_id), run)
    forked = mv.replay(mv.fork(run, at=len(run.steps) - 1, policy=ReplayPolicy(models="resample")))
    assert (forked.values["messages"][-1].text, model.live_calls) == ("No.", 1)
