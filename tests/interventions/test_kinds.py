"""Each kind's effect, seen in what the model or a tool really received."""

import time

import pytest
from langchain_core.messages import AIMessage

import langgraph_multiverse as lm
from tests.support.models import ScriptedModel, call
from tests.support.providers import Provider
from tests.support.travel import PROMPT, Travel, script

FORMS = [("agent", False, False), ("agent", True, True), ("hand", False, True), ("hand", True, False)]


@pytest.fixture(params=FORMS, ids=["agent-text-sync", "agent-blocks-async", "hand-text-async", "hand-blocks-sync"])
def travel(request):
    build, blocks, is_async = request.param
    return Travel(build, blocks=blocks, is_async=is_async)


@pytest.fixture
def run(travel):
    return travel.say("Refund my trip to Paris")


def texts(messages):
    return [message.text for message in messages]


async def test_a_context_mask_hides_a_message_from_the_model_but_not_from_state(travel, run):
    other = await travel.branch(travel.say("And now Rome"), lm.ContextMask(text="trip to Paris"), at=7)
    assert all("trip to Paris" not in request.text for request in travel.model.requests)
    assert travel.model.requests
    assert other.values["messages"][0].text == "Refund my trip to Paris"


async def test_a_message_patch_changes_the_message_once_and_keeps_its_id(travel, run):
    ops = [{"op": "replace_text", "old": "Paris", "new": "Paris or Lyon"}]
    other = await travel.branch(run, lm.MessagePatch(role="user", text="Paris", ops=ops))
    assert {request.messages[1].text for request in travel.model.requests} == {"Refund my trip to Paris or Lyon"}
    assert other.values["messages"][0].id == run.values["messages"][0].id
    assert travel.stubbed[0] == ("get_fare", "Lyon")


async def test_a_message_patch_finds_a_tool_result_by_its_id(travel, run):
    other = await travel.branch(run, lm.MessagePatch(message=run.values["messages"][2].id, value="7 USD"))
    assert travel.model.requests[0].last.text == other.values["messages"][2].text == "7 USD"
    assert travel.mv.branches(run)[0].step == 2


async def test_a_message_patch_reaches_a_system_prompt_that_is_not_in_state(travel, run):
    await travel.branch(run, lm.MessagePatch(role="system", ops={"op": "mask_span", "start": 0, "end": 20}))
    assert {request.system for request in travel.model.requests} == {"Always round up. Be brief."}


async def test_a_prompt_patch_replaces_the_prompt(travel, run):
    await travel.branch(run, lm.PromptPatch(value="Be exact."))
    assert {request.system for request in travel.model.requests} == {"Be exact."}


async def test_a_clause_mask_takes_one_clause_out_of_the_prompt(travel, run):
    other = await travel.branch(run, {"kind": "prompt_clause_mask", "target": {"text": "Always round up."}})
    assert {request.system for request in travel.model.requests} == {"You handle refunds. Be brief."}
    assert "round up" not in str(other.calls[0].request)


async def test_a_state_patch_bypasses_the_reducer(travel, run):
    patch = lm.StatePatch(step=3, pointer="/messages/2/content", value="9 USD")
    other = await travel.branch(run, patch)
    assert travel.model.requests[0].last.text == "9 USD"
    assert len(other.values["messages"]) == len(run.values["messages"])
    assert travel.mv.run(other.thread_id).values["messages"][2].text == "9 USD"


async def test_a_state_mask_blanks_text_and_keeps_the_structure(travel, run):
    await travel.branch(run, lm.StateMask(step=5, pointer="/messages"))
    seen = travel.model.requests[0].messages[1:]
    assert (texts(seen), [message.type for message in seen]) == ([""] * 5, ["human", "ai", "tool", "ai", "tool"])


@pytest.mark.parametrize(
    "target", [{"tool": "get_fare"}, {"call": "2.0"}, {"step": 2}, {"text": "Paris", "occurrence": 0}]
)
async def test_an_arguments_patch_changes_the_proposal_and_the_execution(travel, run, target):
    other = await travel.branch(run, lm.ToolArgsPatch(target=target, merge={"city": "Oslo"}))
    assert travel.stubbed[0] == ("get_fare", "Oslo")
    assert other.values["messages"][1].tool_calls[0]["args"] == {"city": "Oslo"}
    assert other.calls[0].source == "patched"


async def test_a_masked_tool_is_not_offered(travel, run):
    await travel.branch(run, lm.ToolMask(tool="get_fare"))
    assert [request.tool_names for request in travel.model.requests] == [["refund"]]


async def test_a_call_to_a_masked_tool_gets_an_error(travel, run):
    other = await travel.branch(run, lm.ToolMask(tool="refund"))
    assert other.values["messages"][4].status == "error"
    assert "refund is not a valid tool" in travel.model.requests[-1].last.text


@pytest.mark.parametrize("kind", ["tool_schema_patch", "tool_schema_edit"])
async def test_a_schema_patch_changes_what_the_model_is_told(travel, run, kind):
    await travel.branch(run, {"kind": kind, "target": {"tool": "get_fare"}, "merge": {"description": "In euros."}})
    assert [tool["function"]["description"] for tool in travel.model.requests[0].tools] == [
        "In euros.",
        "Pay money back.",
    ]


@pytest.mark.parametrize("payload", [{"value": "120 USD"}, {"ops": [{"op": "replace_text", "old": "48", "new": "12"}]}])
async def test_a_substituted_result_is_what_the_model_sees(travel, run, payload):
    other = await travel.branch(run, lm.ToolResultSubstitution(tool="get_fare", **payload))
    assert travel.model.requests[0].last.text == "120 USD"
    assert travel.stubbed == [("refund", 120)]
    assert [call.source for call in other.calls] == ["recorded", "patched", "live", "stub", "live"]


@pytest.mark.parametrize("kind", ["model_config_patch", "model_config_change"])
async def test_a_config_patch_changes_the_settings_of_the_live_call(travel, run, kind):
    await travel.branch(run, {"kind": kind, "merge": {"temperature": 0.25, "seed": 7}})
    assert [(r.params["temperature"], r.params["seed"]) for r in travel.model.requests] == [(0.25, 7)] * 3
    assert travel.model.temperature is None


async def test_another_model_gets_the_same_tools(travel, run):
    second = ScriptedModel(lambda request: f"I have {request.tool_names}")
    other = await travel.branch(run, lm.ModelConfigChange(value=second))
    assert other.values["messages"][-1].text == "I have ['get_fare', 'refund']"
    assert travel.model.requests == []


async def test_a_policy_override_resamples_only_the_matching_calls(travel, run):
    other = await travel.branch(run, lm.PolicyOverride(step=3, merge={"models": "resample"}), at=0)
    assert [call.source for call in other.calls] == ["recorded", "recorded", "live", "recorded", "recorded"]
    assert travel.model.live_calls == 1


async def test_an_input_patch_changes_what_the_graph_is_fed(travel, run):
    await travel.branch(run, lm.InputPatch(turn=0, pointer="/messages/0/content", value="Refund Bern"))
    assert travel.stubbed[0] == ("get_fare", "Bern")


async def test_an_injected_error_fails_the_call(travel, run):
    other = await travel.branch(run, lm.LatencyOrErrorInjection(tool="get_fare", value={"error": "TimeoutError"}))
    assert (other.status, other.error) == ("failed", "TimeoutError: injected TimeoutError")


async def test_an_injected_delay_makes_the_call_take_longer_and_changes_nothing_else(travel, run):
    began = time.monotonic()
    other = await travel.branch(run, lm.LatencyOrErrorInjection(tool="get_fare", value={"delay": 0.1}))
    assert time.monotonic() - began >= other.calls[1].duration >= 0.1
    assert other.root_hash == run.root_hash


@pytest.mark.parametrize(
    "payload",
    [
        {"value": AIMessage("", tool_calls=[call("refund", amount=5)])},
        {"value": {"tool_calls": [{"name": "refund", "args": {"amount": 5}}]}},
        {"ops": [{"op": "replace", "path": "/tool_calls/0/args/amount", "value": 5}]},
    ],
)
async def test_a_forced_answer_costs_no_live_call(travel, run, payload):
    await travel.branch(run, lm.ModelResponseSubstitution(step=3, **payload), policy={"models": "resample"})
    assert travel.stubbed == [("refund", 5)]
    assert travel.model.live_calls == 1


async def test_a_branch_goes_on_from_a_snapshot_of_another_run(travel, run):
    rome = travel.say("Refund Rome", "other")
    travel.mv.snapshot(rome, at=rome.steps[3], name="before refund")
    other = await travel.branch(run, lm.CheckpointResume(snapshot="before refund"), policy={"models": "resample"})
    assert [request.messages[1].text for request in travel.model.requests] == ["Refund Rome"] * 2
    assert other.root_hash == rome.root_hash
    assert travel.mv.replays(travel.mv.branches(run)[0]) == [other]


MASKS = [
    lm.ContextMask(tool="get_fare", step=5),
    lm.ContextMask(text="Looking up", step=5),
    lm.ContextMask(role="tool", step=5),
    lm.ContextMask(role="assistant", step=5),
    lm.MessagePatch(role="assistant", step=5, merge={"tool_calls": []}),
    lm.ToolArgsPatch(tool="get_fare", merge={"city": "Oslo"}),
    lm.ToolMask(tool="refund"),
    lm.ToolSchemaPatch(tool="refund", merge={"parameters": {"type": "object", "properties": {}}}),
    lm.PromptClauseMask(text=PROMPT),
]


@pytest.mark.parametrize("client", ["openai", "anthropic"])
def test_providers_accept_every_masked_or_patched_request(client):
    with Provider(script, unique=False) as provider:
        travel = Travel(model=getattr(provider, client)())
        run = travel.say("Refund my trip to Paris")
        for intervention in MASKS:
            other = travel.mv.replay(travel.mv.fork(run, intervention))
            assert (other.error, other.trust.fired) == (None, (0,)), intervention
            assert other.trust.live
        assert not provider.rejected


def test_a_model_of_another_provider_takes_over_with_the_tools():
    with Provider(script, unique=False) as provider:
        travel = Travel(model=provider.openai())
        run = travel.say("Refund my trip to Paris")
        other = travel.mv.replay(travel.mv.fork(run, lm.ModelConfigChange(value=provider.anthropic())))
    assert [message.response_metadata["model_provider"] for message in other.values["messages"][1::2]] == [
        "anthropic"
    ] * 3
    assert other.values["messages"][-1].text == "Done: refunded 480"
