"""What each field of a `ReplayPolicy` lets a replay do, and what it does without them."""

import pickle

import pytest
from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.tools import tool
from langgraph.config import get_store
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from langgraph_multiverse import (
    BlockedCallError,
    DivergenceError,
    InputPatch,
    Multiverse,
    MultiverseError,
    MultiverseSaver,
    ReplayPolicy,
    StatePatch,
    ToolArgsPatch,
    ToolResultSubstitution,
    effect,
)
from tests.support.models import ScriptedModel, call
from tests.support.shapes import FARE, HELLO, Turn, World, assert_reproduces, delegating, record_shape

OSLO = {"log": [], "topic": "Oslo"}
TO_ROME = InputPatch(turn=0, pointer="/topic", value="Rome")


@pytest.fixture
def world():
    return World()


def graph_of(world, *actions, **options):
    """One node for each action, which is a function of the topic."""
    nodes = [(f"n{i}", lambda state, act=act: {"log": [act(state["topic"])]}) for i, act in enumerate(actions)]
    return world.chain(*nodes, **options)


def record(world, *actions, turns=(OSLO,), **options):
    mv, run = world.record(graph_of(world, *actions, **options), *turns)
    world.live.clear()
    return mv, run


def asking(model, prompt=None):
    return lambda topic: model.invoke(prompt or topic).text


def test_a_changed_prompt_is_a_divergence_that_shows_both_requests(world):
    model = world.model()
    _, run = record(world, asking(model), asking(model, "Quote the old fare."))
    today = Multiverse(graph_of(world, asking(model), asking(model, "Quote the new fare.")))
    with pytest.raises(DivergenceError) as raised:
        today.replay(run)
    assert all(text in str(raised.value) for text in ("old fare", "new fare", "n1", "ReplayPolicy"))
    assert raised.value.run.values["log"] == run.values["log"][:1]
    assert str(pickle.loads(pickle.dumps(raised.value))) == str(raised.value)
    assert world.live == []


@pytest.mark.parametrize("change", [{"temperature": 1.0}, {"model": "larger"}])
def test_changed_model_settings_are_a_divergence(world, change):
    _, run = record(world, asking(world.model()))
    with pytest.raises(DivergenceError):
        Multiverse(graph_of(world, asking(world.model(**change)))).replay(run)


def test_a_divergence_is_not_swallowed_by_fallbacks_or_handlers(world):
    def careful(topic):
        try:
            return world.model().with_fallbacks([world.model()]).with_retry().invoke(topic).text
        except BaseException:
            return "carried on"

    mv, run = record(world, careful)
    with pytest.raises(DivergenceError):
        mv.replay(mv.fork(run, TO_ROME), policy=ReplayPolicy(models="recorded"))


def test_a_replay_whose_code_makes_fewer_calls_is_not_faithful(world):
    model = world.model()
    _, run = record(world, lambda topic: model.invoke(topic) and "same")
    assert not Multiverse(graph_of(world, lambda topic: "same")).replay(run).trust.faithful


def test_a_branch_reuses_matching_model_calls_and_makes_the_others_live(world):
    model = world.model()
    mv, run = record(world, asking(model), asking(model, "fixed"))
    replay = mv.replay(mv.fork(run, TO_ROME))
    assert [each.source for each in replay.calls] == ["live", "recorded"]
    assert (replay.cost.model_calls, world.live, replay.trust.faithful) == (1, ["model"], False)
    assert replay.cost.tokens == replay.calls[0].tokens > 0


def test_resampling_is_live_from_the_fork_point_on(world):
    model = world.model()
    mv, run = record(world, asking(model), asking(model), asking(model))
    branch = mv.fork(run, at=run.steps[2], policy=ReplayPolicy(models="resample"))
    logs = [mv.replay(branch).values["log"] for _ in range(2)]
    assert [len({*texts}) for texts in zip(run.values["log"], *logs, strict=True)] == [1, 3, 3]


@pytest.fixture(params=["tool", "effect"])
def refund(request, world):
    def refund(city: str) -> str:
        """Refund a ticket."""
        return world.touch(f"refund {city}")

    return tool(refund).invoke if request.param == "tool" else effect(refund)


def test_an_unrecorded_action_is_blocked_with_the_way_out(world, refund):
    mv, run = record(world, refund)
    with pytest.raises(BlockedCallError) as raised:
        mv.replay(mv.fork(run, TO_ROME))
    assert all(text in str(raised.value) for text in ("refund", "Rome", "Oslo", "stubs", "live_tools"))
    assert (raised.value.run.trust.blocked, world.live) == ("refund", [])


def test_a_stub_comes_before_live_which_comes_before_the_simulator(world, refund):
    mv, run = record(world, refund)
    branch = mv.fork(run, TO_ROME)
    options = {"simulator": ScriptedModel(lambda request: "invented")}
    simulated = mv.replay(branch, policy=ReplayPolicy(**options))
    assert (simulated.values["log"], simulated.calls[0].source, world.live) == (["invented"], "simulated", [])
    options["live_tools"] = ["refund"]
    assert mv.replay(branch, policy=ReplayPolicy(**options)).calls[0].source == "live"
    options["stubs"] = {"refund": lambda city: f"stubbed {city}"}
    stubbed = mv.replay(branch, policy=ReplayPolicy(**options))
    assert (stubbed.values["log"], stubbed.calls[0].source) == (["stubbed Rome"], "stub")
    assert world.live == ["refund Rome"]


def test_a_recorded_action_is_served_even_if_it_may_run_live(world, refund):
    mv, run = record(world, refund)
    assert_reproduces(mv.replay(run, policy=ReplayPolicy(live_tools=["refund"], stubs={"refund": "no"})), run)
    assert world.live == []


def test_a_second_identical_action_is_not_answered_by_the_first_ones_record(world, refund):
    _, run = record(world, refund)
    with pytest.raises(BlockedCallError):
        Multiverse(graph_of(world, lambda topic: [refund(topic), refund(topic)])).replay(run)


def test_a_tool_result_after_a_changed_action_is_stale_unless_the_tool_is_pure(world):
    refund, balance = world.tool("refund"), world.tool("balance")
    mv, run = record(world, refund.invoke, lambda topic: balance.invoke("account"))
    branch = mv.fork(run, TO_ROME, policy=ReplayPolicy(stubs={"refund": "ok"}))
    stale = mv.replay(branch)
    assert (stale.values["log"][1], stale.trust.stale_tools) == (run.values["log"][1], ("balance",))
    assert mv.replay(branch, policy=ReplayPolicy(pure_tools=["balance"])).trust.stale_tools == ()
    stubbed = mv.replay(branch, policy=ReplayPolicy(stubs={"refund": "ok", "balance": "0"}))
    assert (stubbed.values["log"], stubbed.trust.stale_tools) == (["ok", "0"], ())
    mv.replay(branch, policy=ReplayPolicy(live_tools=["balance"]))
    assert world.live == ["balance(account)"]


def test_a_tool_is_not_served_for_other_injected_state():
    world, mv, run = record_shape("tools_with_commands_artifacts_and_injected_state")
    world.live.clear()
    proposal = [step for step in run.steps if step.node == "model"][1]
    with pytest.raises(BlockedCallError, match="ticket"):
        mv.replay(mv.fork(run, StatePatch(step=proposal, pointer="/seat", value="1A")))
    assert world.live == []


def test_a_recorded_tool_is_served_when_a_branch_reaches_it_by_a_longer_route(world):
    def script(request):
        if request.results == ["busy"]:
            return call("wait", city="Oslo")
        return {0: FARE, 1: call("book", city="Oslo")}.get(len(request.results) - ("busy" in request.results))

    graph = world.agent(world.model(script=script), [world.tool(name) for name in ("get_fare", "wait", "book")])
    mv, run = world.record(graph, HELLO)
    branch = mv.fork(run, ToolResultSubstitution(tool="get_fare", value="busy"))
    replay = mv.replay(branch, policy=ReplayPolicy(stubs={"wait": "ok"}))
    assert [each.source for each in replay.calls if each.kind == "tool"] == ["patched", "stub", "recorded"]


def test_a_sub_agent_is_entered_for_changed_arguments_and_its_tools_follow_the_policy(world):
    inner = create_agent(
        world.model(script=lambda request: not request.results and call("get_fare", city=request.last.text)),
        [world.tool()],
    )
    graph = world.agent(world.model(call("delegate", question="Oslo")), [delegating(world, inner)])
    mv, run = world.record(graph, HELLO)
    world.live.clear()
    branch = mv.fork(run, ToolArgsPatch(tool="delegate", merge={"question": "Rome"}))
    with pytest.raises(BlockedCallError, match="get_fare"):
        mv.replay(branch)
    assert "9 EUR" in mv.replay(branch, policy=ReplayPolicy(stubs={"get_fare": "9 EUR"})).values["messages"][2].text
    assert set(world.live) == {"model"}


def test_resampling_never_runs_a_tool_just_because_it_calls_a_model():
    world, mv, run = record_shape("tool_that_calls_a_model_and_a_tool")
    world.live.clear()
    mv.replay(mv.fork(run, at=0, policy=ReplayPolicy(models="resample")))
    assert world.live == ["model", "model"]


def test_a_changed_retrieval_is_live_in_a_branch_and_a_divergence_when_recorded(world):
    retriever = world.retriever()
    mv, run = record(world, retriever.invoke)
    with pytest.raises(DivergenceError, match="Rome"):
        mv.replay(mv.fork(run, TO_ROME), policy=ReplayPolicy(models="recorded"))
    assert world.live == []
    assert mv.replay(mv.fork(run, TO_ROME)).calls[0].source == "live"


def contents(store):
    return {item.key: item.value["text"] for item in store.search(("notes",))}


def note(key, text):
    get_store().put(("notes",), key, {"text": text})


def read(key):
    item = get_store().get(("notes",), key)
    return item and item.value["text"]


def test_store_reads_are_served_and_writes_stay_in_the_overlay(world):
    store = InMemoryStore()
    store.put(("notes",), "diet", {"text": "vegan"})
    actions = lambda _: read("diet"), lambda city: note("city", city), lambda _: contents(get_store())
    mv, run = record(world, *actions, store=store)
    store.put(("notes",), "diet", {"text": "changed since"})
    store.delete(("notes",), "city")
    assert_reproduces(mv.replay(run), run)
    assert mv.replay(mv.fork(run, TO_ROME)).values["log"] == [
        "vegan",
        None,
        {"diet": "vegan", "city": "Rome"},
    ]
    assert contents(store) == {"diet": "changed since"}


def test_an_unrecorded_store_read_does_not_see_the_runs_later_writes(world):
    store = InMemoryStore()
    store.put(("notes",), "Paris", {"text": "always there"})
    store.put(("notes",), "Bern", {"text": "before"})
    mv, run = record(world, read, lambda _: note("Rome", "later"), lambda _: note("Bern", "later"), store=store)
    for city, seen in {"Rome": None, "Paris": "always there", "Bern": "before"}.items():
        assert mv.replay(mv.fork(run, InputPatch(pointer="/topic", value=city))).values["log"][0] == seen


def test_a_branch_does_not_see_a_write_that_only_the_base_run_made(world):
    mv, run = record(
        world,
        lambda city: note(city, "x"),
        lambda _: [read("Oslo"), contents(get_store())],
        store=InMemoryStore(),
    )
    assert mv.replay(mv.fork(run, TO_ROME)).values["log"][1] == [None, {"Rome": "x"}]


def test_a_served_tools_store_write_reaches_the_overlay_only(world):
    @tool
    def remember(runtime: ToolRuntime) -> str:
        """Keep a note."""
        runtime.store.put(("notes",), "Rome", {"text": world.touch("remember")})
        return "kept"

    store, inner = InMemoryStore(), create_agent(world.model(call("remember")), [remember])
    mv, run = record(world, lambda _: inner.invoke(HELLO) and None, read, store=store)
    written = contents(store)["Rome"]
    store.delete(("notes",), "Rome")
    assert mv.replay(mv.fork(run, TO_ROME)).values["log"][1] == written
    assert (contents(store), world.live) == ({}, [])


def test_a_store_held_by_the_node_itself_is_not_written_again(world):
    store = InMemoryStore()
    mv, run = record(world, lambda city: store.put(("notes",), "city", {"text": city}), store=store)
    mv.replay(mv.fork(run, TO_ROME))
    assert contents(store) == {"city": "Oslo"}


def test_a_yes_never_approves_another_question(world):
    mv, run = record(world, lambda city: interrupt(f"Fly to {city}?"), turns=[OSLO, Command(resume="yes")])
    branch = mv.fork(run, TO_ROME)
    waiting = mv.replay(branch)
    assert (waiting.status, waiting.values["log"]) == ("interrupted", [])
    answered = mv.replay(branch, policy=ReplayPolicy(human=lambda question: f"not {question}"))
    assert (answered.status, answered.values["log"]) == ("completed", ["not Fly to Rome?"])


def test_an_equal_question_gets_the_recorded_answer_in_a_changed_branch(world):
    mv, run = record(world, str, lambda city: interrupt("Go on?"), turns=[OSLO, Command(resume="yes")])
    assert mv.replay(mv.fork(run, TO_ROME)).values["log"] == ["Rome", "yes"]


def test_later_turns_are_fed_again_and_flagged_after_a_divergence(world):
    mv, run = record(world, asking(world.model()), turns=[OSLO, {"topic": "Bern"}, {"topic": "Riga"}])
    assert mv.replay(run).trust.turns_after_divergence == ()
    replay = mv.replay(mv.fork(run, TO_ROME))
    assert replay.values["log"][1:] == run.values["log"][1:]
    assert replay.trust.turns_after_divergence == (1, 2)


def test_later_removals_and_edits_find_their_messages_in_a_changed_branch():
    _, mv, run = record_shape("many_turns_with_removals_and_settings")
    replay = mv.replay(mv.fork(run, at=0, policy=ReplayPolicy(models="resample")))
    assert replay.status == "completed"
    assert [message.type for message in replay.values["messages"]] == [m.type for m in run.values["messages"]]
    assert replay.values["messages"][-1].text == "corrected"


def test_secrets_in_the_configuration_are_not_fed_again(world):
    seen = []

    def look(state, config):
        seen.append({key: config["configurable"].get(key) for key in ("user", "api_key", "auth_token")})

    settings = {"user": "ada", "api_key": "hunter2", "auth_token": "hunter2"}
    mv, run = world.record(world.chain(look), Turn(OSLO, settings))
    mv.replay(run)
    assert seen == [settings, {"user": "ada", "api_key": None, "auth_token": None}]


def test_drift_stop_ends_the_run_at_the_first_miss(world):
    model = world.model()
    mv, run = record(world, asking(model, "fixed"), asking(model))
    replay = mv.replay(mv.fork(run, TO_ROME, policy=ReplayPolicy(drift="stop")))
    assert (replay.status, replay.values["log"], world.live) == ("stopped", run.values["log"][:1], [])


@pytest.mark.parametrize(
    ("limit", "calls"), [({"max_model_calls": 2}, 2), ({"max_tokens": 1}, 1), ({"max_steps": 2}, 2)]
)
def test_a_limit_stops_the_run(world, limit, calls):
    mv, run = record(world, *[asking(world.model())] * 4)
    assert mv.replay(mv.fork(run, TO_ROME, policy=ReplayPolicy(**limit))).status == "stopped"
    assert len(world.live) == calls


def test_the_graphs_own_exception_is_an_outcome(world):
    mv, run = record(world, lambda city: {"Oslo": 1}[city])
    replay = mv.replay(mv.fork(run, TO_ROME))
    assert replay.status == "failed" and "KeyError" in replay.error


def test_policies_override_each_other_field_by_field(world):
    fare = world.tool()
    mv, run = record(world, fare.invoke, asking(world.model()))
    mv = Multiverse(graph_of(world, fare.invoke, asking(world.model())), policy=ReplayPolicy(stubs={"get_fare": "a"}))
    branch = mv.fork(run, TO_ROME, policy=ReplayPolicy(drift="continue", max_model_calls=0))
    assert mv.replay(branch).values["log"] == ["a"]
    replay = mv.replay(branch, policy=ReplayPolicy(stubs={"get_fare": "b"}))
    assert (replay.values["log"], replay.status) == (["b"], "stopped")


def test_a_stored_branch_names_the_function_that_it_needs(tmp_path):
    def cheap_fare(city):
        return "1 EUR"

    with MultiverseSaver(tmp_path / "runs.db") as saver:
        world = World(saver)
        mv, run = record(world, world.tool().invoke)
        mv.fork(run, TO_ROME, policy=ReplayPolicy(stubs={"get_fare": cheap_fare}))
    del mv, cheap_fare
    with MultiverseSaver(tmp_path / "runs.db") as saver:
        world = World(saver)
        mv = Multiverse(graph_of(world, world.tool().invoke))
        [branch] = mv.branches(mv.run("t"))
        with pytest.raises(MultiverseError, match="cheap_fare"):
            mv.replay(branch)
        assert mv.replay(branch, policy=ReplayPolicy(stubs={"get_fare": "2 EUR"})).values["log"] == ["2 EUR"]
