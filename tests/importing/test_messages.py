"""Importing a conversation from its messages alone."""

import asyncio
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.load import dumpd
from langchain_core.messages import AIMessage, convert_to_openai_messages, messages_to_dict
from langgraph.graph import MessagesState
from langgraph.store.memory import InMemoryStore

from langgraph_multiverse import DivergenceError, Multiverse, MultiverseSaver, ReplayPolicy, UsageError
from langgraph_multiverse.importing.files import read_items
from tests.support.shapes import World, assert_reproduces
from tests.support.transcripts import Player, conversations
from tests.support.travel import Travel

CHAT = [("user", "hi"), ("assistant", "hello"), ("user", "bye"), ("assistant", "goodbye")]
FORMS = {
    "objects": list,
    "openai": convert_to_openai_messages,
    "to_dict": messages_to_dict,
    "dumpd": dumpd,
    "model_dump": lambda messages: [each.model_dump() for each in messages],
}


@pytest.fixture(scope="module")
def native():
    travel = Travel()
    travel.say("Refund Paris")
    return travel.say("Refund Rome")


@pytest.mark.parametrize("form", FORMS)
def test_messages_in_any_form_give_the_run_that_a_recording_gives(native, form):
    travel = Travel()
    run = travel.mv.import_run(FORMS[form](native.values["messages"]))
    assert (run.root_hash, run.differences, run.imported_from) == (native.root_hash, (), "messages")
    assert_reproduces(travel.mv.replay(run.thread_id), run)
    assert (travel.ran, travel.model.requests, run.cost.model_calls) == ([], [], 0)


def test_a_conversation_is_imported_once_and_never_over_another_thread(native):
    travel, messages = Travel(), native.values["messages"]
    first = asyncio.run(travel.mv.aimport_run(messages))
    assert travel.mv.import_run(messages) == first
    assert len(travel.saver.store.threads()) == 1
    own = travel.say("Refund Oslo")
    with pytest.raises(UsageError, match="holds another run"):
        travel.mv.import_run(messages, thread_id=own.thread_id)
    assert travel.mv.run(own.thread_id) == own


@pytest.mark.parametrize("last", ["user", "tool"])
def test_real_conversations_import_replay_and_fork(last):
    conversation = next(each for each in conversations() if each["messages"][-1]["role"] == last)
    player = Player(conversation, MultiverseSaver(":memory:"))
    mv = Multiverse(player.graph)
    run = mv.import_run(conversation["messages"])
    assert [each.kind for each in run.differences] == ["lacking"]
    assert run.status == {"user": "completed", "tool": "stopped"}[last]
    assert_reproduces(mv.replay(run.thread_id), run)
    assert (player.model_calls, player.tool_calls) == (0, 0)
    branch = mv.fork(run, at=len(run.steps) - 1, policy=ReplayPolicy(models="resample"))
    assert (mv.replay(branch).status, player.model_calls) == ("completed", 1)


def test_a_system_prompt_that_is_not_todays_is_named():
    world = World()
    mv = Multiverse(world.agent(world.model(), [], system_prompt="Be brief."))
    [difference] = mv.import_run([("system", "Be long."), *CHAT]).differences
    assert (difference.kind, difference.steps) == ("request", (1, 3))
    assert "-system: Be long.\n  +system: Be brief." in difference.detail


def test_a_side_call_that_left_no_message_is_named_and_nothing_is_kept():
    world = World()
    model = world.model()

    def classify(state):
        model.invoke("Which topic?")

    graph = world.chain(classify, ("chat", lambda s: {"messages": [model.invoke(s["messages"])]}), state=MessagesState)
    with pytest.raises(DivergenceError, match="node 'classify' made a model call whose answer is no message"):
        Multiverse(graph).import_run(CHAT)
    assert (world.live, world.saver.store.threads()) == ([], [])


def test_a_message_that_a_node_writes_by_itself_is_not_served_to_the_model():
    world = World()
    model = world.model()
    nodes = (
        ("greet", lambda s: {"messages": [AIMessage("Wait.")]}),
        ("chat", lambda s: {"messages": [model.invoke("q")]}),
    )
    run = Multiverse(world.chain(*nodes, state=MessagesState)).import_run([CHAT[0], ("ai", "Wait."), CHAT[1]])
    assert (run.differences, [call.response["content"] for call in run.calls]) == ((), ["hello"])


def test_a_store_read_is_named():
    world = World()
    graph = world.chain(
        ("recall", lambda state, *, store: store.get(("users",), "ann")), state=MessagesState, store=InMemoryStore()
    )
    with pytest.raises(DivergenceError, match=r"node 'recall' made the store read get\(.*'ann'"):
        Multiverse(graph).import_run(CHAT)


def test_an_approval_is_not_guessed_but_can_be_given(native):
    travel = Travel()
    asking = [HumanInTheLoopMiddleware({"refund": True})]
    graph = create_agent(travel.model, travel.tools, middleware=asking, checkpointer=travel.saver)
    with pytest.raises(DivergenceError, match=r"asked .*refund.*has no answer"):
        Multiverse(graph).import_run(native.values["messages"])
    mv = Multiverse(graph, ReplayPolicy(human=lambda question: {"decisions": [{"type": "approve"}]}))
    run = mv.import_run(native.values["messages"])
    assert "`human` answered" in run.differences[0].summary
    assert_reproduces(mv.replay(run), run)


@pytest.mark.parametrize(
    ("source", "told"), [([], "nothing to import"), ([CHAT[0], {"a": 1}], "Item 1"), (3.5, "float")]
)
def test_what_is_no_conversation_is_refused(source, told):
    with pytest.raises(UsageError, match=told):
        Travel().mv.import_run(source)


def test_anthropics_messages_give_the_same_calls():
    used = {"type": "tool_use", "id": "a", "name": "get_fare", "input": {"city": "Paris"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "480 USD"}
    said = [("user", "Refund Paris"), ("assistant", [used]), ("user", [result]), ("assistant", "Done.")]
    run = Travel().mv.import_run([{"role": role, "content": content} for role, content in said])
    [fare] = (call for call in run.calls if call.kind == "tool")
    assert (fare.request, fare.response, run.differences) == ({"city": "Paris"}, "480 USD", ())


def test_an_import_that_was_cut_off_is_made_again():
    world, interrupts = World(), [KeyboardInterrupt]
    model = world.model()

    def chat(state):
        if len(state["messages"]) > 1 and interrupts:
            raise interrupts.pop()
        return {"messages": [model.invoke(state["messages"])]}

    mv = Multiverse(world.chain(chat, state=MessagesState))
    with pytest.raises(KeyboardInterrupt):
        mv.import_run(CHAT, thread_id="t")
    assert mv.run("t").incomplete
    run = mv.import_run(CHAT, thread_id="t")
    assert (len(run.calls), mv.run("t"), world.live) == (2, run, [])
    assert_reproduces(mv.replay("t"), run)


@given(st.lists(st.text(min_size=1), min_size=2, max_size=4), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_file_holds_the_same_items_as_an_array_or_as_lines(texts, encoding):
    items = [{"role": "user", "content": text} for text in texts]
    lines = "\r\n".join(json.dumps(item, ensure_ascii=False) for item in items)
    with tempfile.TemporaryDirectory() as folder:
        for text in (lines, json.dumps(items, indent=1)):
            (path := Path(folder, "chat.json")).write_bytes(text.encode(encoding))
            assert read_items(path) == items
