"""Who speaks once the agent has said something that is not on record."""

import json

import pytest
from langchain_core.messages import HumanMessage
from langgraph.types import Command, interrupt

from langgraph_multiverse import (
    InputPatch,
    ModelResponseSubstitution,
    Multiverse,
    Reader,
    ReplayError,
    ReplayPolicy,
    ToolResultSubstitution,
    UsageError,
)
from tests.support.bookings import Desk, cancelled, customer
from tests.support.models import ScriptedModel
from tests.support.shapes import World

BIRTHDAY = ModelResponseSubstitution(step=1, value="What is your date of birth?")


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def said(run):
    return [message.text for message in run.values["messages"] if message.type == "human"]


def replayed(desk, user, intervention=BIRTHDAY):
    policy = ReplayPolicy(sandbox=desk.sandbox, user=user)
    return desk.mv.replay(desk.mv.fork(desk.run, intervention), policy=policy)


def playing_the_user(request):
    """A scripted user model, which reads the conversation that it is shown."""
    now = json.loads(request.last.text.split("The conversation now:\n")[1].split("\n")[0])
    return customer([HumanMessage(now[-1]["agent"])]) or "[END]"


@pytest.mark.parametrize("wrap", [str, HumanMessage, lambda text: {"messages": [("user", text)]}])
def test_the_user_answers_what_the_agent_asked_and_the_conversation_may_grow(desk, wrap):
    async def user(messages):
        text = "1 May." if "birth" in messages[-1].text else customer(messages)
        return text and wrap(text)

    replay = replayed(desk, user)
    assert said(replay) == ["Please cancel my trip.", "1 May.", "It is K1.", "Yes."]
    assert (replay.trust.simulated_turns, replay.trust.turns_after_divergence) == ((1, 2, 3), ())
    assert Multiverse(desk.mv.engine.graph).replay(replay.thread_id).trust.faithful


def test_a_user_is_given_what_it_names_and_may_end_the_conversation(desk):
    given = {}
    replay = replayed(desk, lambda **everything: given.update(everything))
    assert said(replay) == ["Please cancel my trip."] and replay.status == "completed"
    assert given["run"] == desk.run and given["outputs"]["messages"] == given["messages"]
    assert given["recorded"] == [{"messages": [("user", "It is K1.")]}, {"messages": [("user", "Yes.")]}]


def test_while_the_replies_are_as_recorded_so_are_the_users_turns(desk):
    reply = desk.run.steps[5].calls[0].response["content"]
    same_reply = [
        ToolResultSubstitution(step=4, value="K1 is confirmed, seat 3"),
        ModelResponseSubstitution(step=5, value=reply),
    ]
    asked = []
    replay = replayed(desk, lambda messages: asked.append(len(messages)), same_reply)
    assert said(replay) == said(desk.run) and asked == [len(replay.values["messages"])]


def test_without_a_user_a_replay_feeds_the_recorded_turns_and_says_so(desk):
    replay = replayed(desk, None)
    assert said(replay) == said(desk.run) and replay.trust.turns_after_divergence == (1, 2)


def test_without_a_user_no_verdict_rests_on_a_turn_that_answers_something_else(desk):
    spec = {"base_run_id": "t", "hypotheses": [{"interventions": [BIRTHDAY]}], "repetitions": 3}
    policy = ReplayPolicy(sandbox=desk.sandbox)
    found = desk.mv.experiment(spec, cancelled, policy=policy)
    assert found.undecided == 6 and "user=" in found.needs[0] and desk.model.live_calls <= 4
    assert desk.mv.experiment(spec, cancelled, policy=policy.model_copy(update={"user": "recorded"})).undecided == 0


def test_a_model_plays_the_recorded_user_and_is_paid_for(desk):
    user = ScriptedModel(playing_the_user)
    replay = replayed(desk, user, ModelResponseSubstitution(step=1, value="Which booking, please?"))
    assert said(replay) == said(desk.run) and "It is K1." in user.requests[0].last.text
    assert (
        replay.cost.model_calls
        == desk.model.live_calls + user.live_calls
        == desk.mv.run(replay.thread_id).cost.model_calls
    )


def test_the_assistant_plays_the_user_within_the_budget_and_the_result_says_so(tmp_path):
    assistant = ScriptedModel(playing_the_user)
    desk = Desk(tmp_path, assistant=assistant)
    found = desk.mv.attribute(desk.run, cancelled, policy=ReplayPolicy(sandbox=desk.sandbox), budget=60)
    assert assistant.live_calls and found.cost.model_calls == desk.model.live_calls + assistant.live_calls <= 60
    assert found.model_roles == ("user",) and "played the user" in found.summary
    assistant.requests.clear()
    assert desk.mv.replay(desk.run).trust.faithful and not assistant.live_calls


def test_a_user_who_never_stops_or_who_raises_ends_the_replay(desk):
    assert "had not ended" in replayed(desk, lambda: "Hello?").trust.undecided
    with pytest.raises(ReplayError, match="ZeroDivisionError") as raised:
        replayed(desk, lambda: 1 / 0)
    assert said(raised.value.run) == ["Please cancel my trip."]


def test_text_goes_where_the_recorded_input_has_it_and_a_recorded_approval_answers_an_equal_question():
    world = World()
    graph = world.chain(
        ("echo", lambda state: {"log": [interrupt("Sure?") if state["topic"] == "pay" else state["topic"]]})
    )
    mv, run = world.record(graph, {"log": [], "topic": "hi"}, {"topic": "pay"}, Command(resume="yes"))
    turns = iter(["wait", "pay", None])
    replay = mv.replay(
        mv.fork(run, InputPatch(turn=0, pointer="/topic", value="hello")), policy={"user": lambda: next(turns)}
    )
    assert replay.values["log"] == ["hello", "wait", "yes"]


def test_a_user_whose_parameters_cannot_be_filled_is_refused():
    with pytest.raises(UsageError, match=r"'history' cannot be filled.*messages"):
        ReplayPolicy(user=lambda history: None)


def test_a_file_does_not_choose_the_model_that_plays_the_user(desk, tmp_path):
    branch = desk.mv.fork(desk.run, BIRTHDAY, policy=ReplayPolicy(user="openai:elsewhere"))
    other = Reader.open(tmp_path / "other.db", create=True)
    other.load(desk.mv.export(desk.run, tmp_path / "run.json"))
    assert "trusted=True" in other.branch(branch.id).policy.user.name


def test_a_model_that_speaks_as_the_agent_gives_no_verdict_and_costs_little(tmp_path):
    parrot = ScriptedModel(lambda request: json.loads(request.last.text.splitlines()[-3])[-1]["agent"])
    desk = Desk(tmp_path)
    found = desk.mv.attribute(desk.run, cancelled, policy=ReplayPolicy(sandbox=desk.sandbox, user=parrot))
    assert found.verdict == "inconclusive" and "spoke as the agent" in found.needs[0]
    assert found.cost.model_calls <= 50


def test_a_model_that_never_ends_leaves_after_twice_the_recorded_turns_and_two(desk):
    replay = replayed(desk, ScriptedModel(lambda request: "Hello?"))
    assert (len(said(replay)), replay.trust.undecided) == (8, None)
