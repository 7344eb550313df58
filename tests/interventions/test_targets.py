"""What a target picks, and how one that picks nothing is refused."""

import pytest
from langchain_core.messages import HumanMessage, SystemMessage

import langgraph_multiverse as lm
from tests.support.travel import Travel


@pytest.fixture
def travel():
    return Travel()


@pytest.fixture
def run(travel):
    travel.say("Refund Paris")
    travel.say("Refund Rome")
    return travel.say("Refund Paris")


def fares(run):
    return [call.response for call in run.calls if call.name == "get_fare"]


@pytest.mark.parametrize(
    ("target", "patched"),
    [
        ({}, [0, 1, 2]),
        ({"occurrence": 1}, [1]),
        ({"occurrence": -1}, [2]),
        ({"turn": 1}, [1]),
        ({"step": 8}, [1]),
        ({"call": "14.0"}, [2]),
        ({"text": "480"}, [0, 2]),
        ({"text": "480", "occurrence": 1}, [2]),
        ({"node": "tools", "call_kind": "tool"}, [0, 1, 2]),
    ],
)
async def test_a_target_picks_every_match_of_all_its_keys(travel, run, target, patched):
    pure = {"pure_tools": ["get_fare"]}
    other = await travel.branch(run, lm.ToolResultSubstitution(tool="get_fare", value="1 USD", **target), policy=pure)
    assert [turn for turn, fare in enumerate(fares(other)) if fare == "1 USD"] == patched


async def test_steps_calls_and_content_are_named_by_their_hashes_and_ids(travel, run):
    travel.mv.snapshot(run, at=8, name="second fare")
    call = run.steps[8].calls[0]
    targets = [
        {"step": run.steps[8].hash},
        {"step": run.steps[8]},
        {"tool_call_id": call.tool_call_id},
        {"artifact": next(item.hash for item in run.targets("tool_result") if item.id == call.id)},
        {"snapshot": "second fare"},
    ]
    for target in targets:
        other = await travel.branch(run, lm.ToolResultSubstitution(value="1 USD", **target))
        assert [fare == "1 USD" for fare in fares(other)] == [False, True, False], target


async def test_an_occurrence_tells_equal_messages_apart(travel, run):
    other = await travel.branch(run, lm.MessagePatch(role="user", text="Paris", occurrence=-1, value="Refund Oslo"))
    asked = [message.text for message in other.values["messages"] if message.type == "human"]
    assert asked == ["Refund Paris", "Refund Rome", "Refund Oslo"]


async def test_a_payload_is_applied_to_those_matches_that_it_fits(travel, run):
    other = await travel.branch(
        run, lm.MessagePatch(role="user", ops={"op": "replace_text", "old": "Rome", "new": "Bern"})
    )
    assert other.values["messages"][6].text == "Refund Bern"
    assert travel.mv.branches(run)[0].step == 6


async def test_nothing_before_the_fork_point_is_patched(travel, run):
    other = await travel.branch(run, lm.PromptPatch(value="New."), at=run.steps[9])
    prompts = [call.request["messages"][0]["content"] == "New." for call in other.calls if call.kind == "model"]
    assert prompts == [False] * 4 + [True] * 5


def test_the_fork_point_may_be_a_checkpoint(travel, run):
    snapshots = list(travel.graph.get_state_history({"configurable": {"thread_id": "trip"}}))[::-1]
    steps = [travel.mv.fork(run, at=snapshot).step for snapshot in snapshots[:9]]
    assert steps == [0, 1, 2, 3, 4, 5, 6, 6, 7]
    checkpoint_id = snapshots[3].config["configurable"]["checkpoint_id"]
    assert travel.mv.fork(run, at=checkpoint_id).checkpoint_id == checkpoint_id


async def test_an_intervention_that_did_not_fire_is_reported(travel, run):
    forced = lm.ModelResponseSubstitution(node="model", value="No.")
    other = await travel.branch(run, forced, lm.ToolResultSubstitution(tool="refund", value="x"))
    assert (other.trust.fired, other.trust.unfired) == ((0,), (1,))
    assert "unfired" in repr(other)


@pytest.mark.parametrize(
    ("intervention", "says"),
    [
        ({"kind": "tool_maks", "target": {"tool": "refund"}}, "Did you mean 'tool_mask'"),
        ({"kind": "tool_mask", "target": {"tol": "refund"}}, "Did you mean 'tool'"),
        ({"kind": "tool_mask", "target": {"tool": "refnd"}}, "Did you mean 'refund'"),
        ({"kind": "tool_mask", "target": {"tool": "refund", "pointer": "/a"}}, "cannot have 'pointer'"),
        ({"kind": "tool_mask", "target": {"tool": "refund"}, "value": 1}, "takes a target only"),
        ({"kind": "prompt_patch"}, "exactly one of"),
        ({"kind": "prompt_patch", "value": "a", "ops": [{"op": "remove", "path": ""}]}, "exactly one of"),
        ({"kind": "prompt_clause_mask", "target": {"text": "Always round down."}}, "Always round up."),
        ({"kind": "prompt_patch", "ops": [{"op": "replace_text", "old": "down", "new": ""}]}, "finds no 'down'"),
        ({"kind": "prompt_patch", "value": "a", "expectedBaseHash": "0" * 32}, "is stale"),
        ({"kind": "state_patch", "target": {"pointer": "messages"}, "value": 1}, "not a JSON pointer"),
        ({"kind": "state_mask", "target": {"node": "modle", "pointer": "/messages"}}, "Did you mean 'model'"),
        ({"kind": "context_mask", "target": {"role": "user", "occurrence": 3}}, "only 3 matches"),
        ({"kind": "context_mask", "target": {"role": "user", "step": 99}}, "steps 0 to 17"),
        ({"kind": "latency_or_error_injection", "value": {"error": "os.system"}}, "no built-in exception"),
        ({"kind": "memory_mask", "target": {"key": "diet"}}, "matches nothing"),
        ("tool_mask", "mapping with a 'kind'"),
    ],
)
def test_a_bad_intervention_is_refused_before_anything_is_stored(travel, run, intervention, says):
    with pytest.raises(lm.InterventionError, match=says):
        travel.mv.fork(run, intervention)
    assert travel.mv.branches(run) == []


def test_a_target_that_matches_only_before_the_fork_point_is_refused(travel, run):
    with pytest.raises(lm.InterventionError, match="only before the fork point"):
        travel.mv.fork(run, lm.ToolResultSubstitution(text="Rome", value="1"), at=12)


def test_a_run_lists_its_targets_with_hashes_that_fork_accepts(travel, run):
    makers = {
        "message": lambda **given: lm.MessagePatch(value="x", **given),
        "prompt": lambda **given: lm.PromptPatch(value="x", **given),
        "clause": lm.PromptClauseMask,
        "tool": lm.ToolMask,
        "tool_result": lambda **given: lm.ToolResultSubstitution(value="x", **given),
    }
    listed = [item for item in run.targets() if item.kind != "state"]
    for item in listed:
        travel.mv.fork(run, makers[item.kind](target=item.target, expected_base_hash=item.hash))
    assert {item.kind for item in listed} == set(makers)
    assert [item.id for item in run.targets("message")] == [message.id for message in run.values["messages"]]
    assert [item.text for item in run.targets("clause")] == ["You handle refunds.", "Always round up.", "Be brief."]


def test_a_kind_reads_the_same_in_any_spelling():
    spelled = {"Kind": "Tool-Result-Substitution", "target": {"toolCallId": "c1"}, "value": None}
    typed = lm.ToolResultSubstitution(tool_call_id="c1", value=None)
    assert lm.parse_intervention(spelled) == typed == lm.parse_intervention(typed.to_mapping())


def test_interventions_apply_to_a_request_outside_any_run():
    request = lm.ModelRequest([SystemMessage("One. Two."), HumanMessage("Hi")])
    fitting, other = lm.PromptClauseMask(text="One."), lm.PromptClauseMask(text="Three.")
    edited, fired = lm.apply_to_request([fitting, other], request)
    assert ([message.text for message in edited.messages], fired) == (["Two.", "Hi"], [fitting])
