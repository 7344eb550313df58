"""Branches are stored, replayed, forked again and talked to."""

import pickle

import pytest
from langchain_core.messages import AIMessage, RemoveMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph

import langgraph_multiverse as lm
from tests.support.travel import Travel

CHEAP = lm.ToolResultSubstitution(tool="get_fare", value="120 USD")
EXACT = lm.PromptClauseMask(text="Always round up.")


@pytest.fixture
def travel(tmp_path):
    return Travel(location=tmp_path / "runs.db")


@pytest.fixture
def run(travel):
    return travel.say("Refund Paris")


def test_a_fork_runs_nothing_and_makes_no_thread(travel, run):
    branch = travel.mv.fork(run, CHEAP, name="cheap")
    assert travel.model.live_calls == 3
    assert [thread.thread_id for thread in travel.saver.store.threads()] == ["trip"]
    assert (branch.base_run_id, branch.step, branch.isolates_cause) == ("trip", 2, True)


def test_a_branch_is_stored_and_can_be_replayed_again_and_again(travel, run, tmp_path):
    branch = travel.mv.fork(run, CHEAP, name="cheap", policy=lm.ReplayPolicy(stubs={"refund": "ok"}))
    reopened = Travel(location=tmp_path / "runs.db").mv
    assert reopened.branches("trip") == [branch] == [reopened.branch("cheap")]
    first, second = reopened.replay(branch), reopened.replay(branch)
    assert first.thread_id != second.thread_id
    assert first.values["messages"][-1].text == "Done: ok"
    assert travel.mv.replays(branch) == [first, second]
    assert travel.mv.run(first.thread_id).trust == first.trust


def test_a_stub_stays_in_its_process_and_is_asked_for_by_name(travel, run, tmp_path):
    def pretend(amount):
        return "ok"

    travel.mv.fork(run, CHEAP, policy=lm.ReplayPolicy(stubs={"refund": pretend}))
    assert travel.mv.replay(travel.mv.branches(run)[0]).status == "completed"
    reopened = Travel(location=tmp_path / "runs.db").mv
    with pytest.raises(lm.UsageError, match=r"the stub for refund \(pretend\)"):
        reopened.replay(reopened.branches("trip")[0])
    assert reopened.replay(reopened.branches("trip")[0], policy={"stubs": {"refund": pretend}}).status == "completed"


def test_a_stored_stub_is_found_again_in_the_policy_of_a_new_process(travel, run, tmp_path):
    travel.mv.fork(run, CHEAP, policy=travel.mv.engine.policy)
    reopened = Travel(location=tmp_path / "runs.db")
    reopened.mv.replay(reopened.mv.branches("trip")[0])
    assert reopened.stubbed == [("refund", 120)]


def test_a_branch_stands_on_the_run_as_it_was_forked(travel, run):
    branch = travel.mv.fork(run)
    travel.say("Refund Rome")
    assert travel.mv.replay(branch).root_hash == run.root_hash


def test_a_branch_of_a_branch_has_both_interventions_and_isolates_neither(travel, run):
    parent = travel.mv.fork(run, CHEAP)
    child = travel.mv.fork(parent, EXACT)
    other = travel.mv.replay(child)
    assert (child.parent_branch_id, child.interventions, child.isolates_cause) == (parent.id, (CHEAP, EXACT), False)
    assert other.trust.fired == (0, 1)


def test_a_replay_can_be_replayed_and_forked_in_its_turn(travel, run):
    double = lm.ToolResultSubstitution(tool="get_fare", ops={"op": "replace_text", "old": "0", "new": "00"})
    parent = travel.mv.fork(run, double, EXACT)
    other = travel.mv.replay(parent)
    travel.model.requests.clear()
    assert travel.mv.replay(other).root_hash == other.root_hash
    child = travel.mv.fork(other, lm.ToolResultSubstitution(tool="refund", value="declined"))
    last = travel.mv.replay(child)
    assert child.parent_branch_id == parent.id
    assert [message.text for message in last.values["messages"][2::2]] == ["4800 USD", "declined"]
    assert [request.system for request in travel.model.requests] == ["You handle refunds. Be brief."]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_conversation_goes_on_in_a_replay_under_its_branch(travel, run, is_async):
    other = travel.mv.replay(travel.mv.fork(run, CHEAP, EXACT))
    ran, config = list(travel.ran), {"configurable": {"thread_id": other.thread_id}}
    fed = {"messages": "Refund Rome"}
    state = await travel.mv.graph.ainvoke(fed, config) if is_async else travel.mv.graph.invoke(fed, config)
    assert [message.text for message in state["messages"][8::2]] == ["120 USD", "refunded"]
    assert travel.model.requests[-1].system == "You handle refunds. Be brief."
    assert travel.ran == ran
    longer = travel.mv.run(other.thread_id)
    assert (len(longer.steps), len(travel.mv.run("trip").steps)) == (12, 6)
    assert travel.mv.replay(longer).root_hash == longer.root_hash


def test_a_conversation_in_a_replay_runs_no_tool_that_the_policy_does_not_allow(travel, run):
    mv = lm.Multiverse(travel.graph)
    with pytest.raises(lm.BlockedCallError, match="get_fare"):
        mv.graph.invoke({"messages": "Refund Paris"}, {"configurable": {"thread_id": mv.replay(run).thread_id}})
    assert len(travel.ran) == 2


def test_a_late_fork_inherits_earlier_turns_with_their_states(travel, run):
    run = travel.say("Refund Rome")
    other = travel.mv.run(travel.mv.replay(travel.mv.fork(run, CHEAP, at=7)).thread_id)
    assert [step.hash for step in other.steps[:8]] == [step.hash for step in run.steps[:8]]
    assert other.cost.model_calls == 2
    assert [len(travel.mv.state(other, step, after=True)["messages"]) for step in other.steps] == list(range(1, 13))


def test_forks_replays_and_live_tool_calls_are_audited(travel, run):
    travel.mv.replay(travel.mv.fork(run, CHEAP, policy=lm.ReplayPolicy(stubs={}, live_tools=["refund"])))
    trail = travel.mv.audit(run)
    assert [entry["action"] for entry in trail] == ["fork", "replay", "live_tool"]
    assert [entry["previous"] for entry in trail[1:]] == [entry["hash"] for entry in trail[:-1]]
    assert travel.ran[-1] == ("refund", 120)


def test_an_unknown_thread_names_the_nearest(travel, run):
    with pytest.raises(lm.NotFoundError, match=r"no thread 'trap'.*Did you mean 'trip'"):
        travel.mv.run("trap")


def test_a_graph_on_another_checkpointer_is_told_which_to_use(travel):
    with pytest.raises(lm.UsageError, match=r"is on InMemorySaver.*checkpointer=MultiverseSaver"):
        lm.Multiverse(travel.graph.copy({"checkpointer": InMemorySaver()}))


def test_a_run_made_without_the_handler_is_told_how_to_record(travel):
    travel.graph.invoke({"messages": "Refund Paris"}, {"configurable": {"thread_id": "bare"}})
    with pytest.raises(lm.NotRecordedError, match="MultiverseCallbackHandler"):
        travel.mv.replay("bare")


def test_a_thread_is_replayed_from_where_its_recording_began(travel):
    travel.graph.invoke({"messages": "Refund Paris"}, {"configurable": {"thread_id": "trip"}})
    run = travel.say("Refund Rome")
    same = travel.mv.replay(run)
    assert (len(run.steps), same.root_hash, same.values) == (6, run.root_hash, run.values)


def test_a_turn_that_went_unrecorded_in_the_middle_stops_a_replay(travel, run):
    travel.graph.invoke({"messages": "Refund Oslo"}, {"configurable": {"thread_id": "trip"}})
    with pytest.raises(lm.NotRecordedError, match="ran without MultiverseCallbackHandler"):
        travel.mv.replay(travel.say("Refund Rome"))


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_replay_gives_messages_their_old_ids_so_that_later_turns_find_them(durability):
    class State(MessagesState):
        last_id: str

    def greet(state):
        message = AIMessage("Hello")
        return {"messages": [message, ("assistant", "Hello")], "last_id": message.id}

    graph = StateGraph(State).add_node(greet).add_edge(START, "greet").compile(lm.MultiverseSaver(":memory:"))
    mv, config = lm.Multiverse(graph), {"configurable": {"thread_id": "t"}}
    first = mv.graph.invoke({"messages": "Hi"}, config, durability=durability)["messages"]
    mv.graph.invoke({"messages": [RemoveMessage(id=m.id) for m in first[:2]]}, config, durability=durability)
    run = mv.run("t")
    same = mv.replay(run)
    assert same.root_hash == run.root_hash
    assert [m.id for m in same.values["messages"]] == [m.id for m in run.values["messages"]]


async def test_a_replays_stream_can_be_left_early(travel, run):
    chunks = travel.mv.stream_replay(run, stream_mode="updates")
    assert list(next(chunks)) == ["model"]
    chunks.close()
    chunks = travel.mv.astream_replay(run, stream_mode="updates")
    assert list(await anext(chunks)) == ["model"]
    await chunks.aclose()
    assert [replay.status for replay in travel.mv.replays(run)] == ["stopped", "stopped"]


def test_a_branch_can_be_replayed_by_its_id_or_name(travel, run):
    branch = travel.mv.fork(run, CHEAP, name="cheap")
    assert travel.mv.replay("cheap").branch_id == travel.mv.replay(branch.id).branch_id == branch.id


def test_a_run_survives_pickling_and_json_and_still_replays(travel, run):
    pickled, parsed = pickle.loads(pickle.dumps(run)), lm.Run.model_validate_json(run.model_dump_json())
    assert (pickled.values, pickled.steps) == (run.values, run.steps)
    assert parsed.model_dump() == run.model_dump()
    assert travel.mv.replay(pickled).root_hash == travel.mv.replay(parsed).root_hash == run.root_hash
