"""A sandbox follows the record up to the fork point, and answers its tools from there on."""

import asyncio
import contextvars
import socket
import threading
import uuid
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import wrap_tool_call
from langchain_core.tools import ToolException, tool
from langgraph.config import get_config
from langgraph.types import Command, interrupt

from langgraph_multiverse import (
    BlockedCallError,
    InputPatch,
    ModelResponseSubstitution,
    Multiverse,
    MultiverseSaver,
    ReplayPolicy,
    Sandbox,
    SandboxError,
    UsageError,
    current_replay,
    effect,
)
from tests.support.bookings import Context, Desk, cancelled, query, status
from tests.support.models import ScriptedModel, call
from tests.support.shapes import World
from tests.support.waiting import PATIENCE


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def cancelling(desk):
    instead = {"tool_calls": [call("cancel", booking="K1")]}
    return desk.mv.fork(desk.run, ModelResponseSubstitution(step=desk.slip_step, value=instead))


def yielding(make):
    """A sandbox function from a function that makes its `Sandbox`."""

    @contextmanager
    def sandbox(run):
        yield make()

    return ReplayPolicy(sandbox=sandbox)


def chain(*actions, turns=({"log": [], "topic": "a"},)):
    """One node for each action, which is a function of the state."""
    world = World()
    nodes = [(f"n{i}", lambda state, act=act: {"log": [act(state)]}) for i, act in enumerate(actions)]
    return world.record(world.chain(*nodes), *turns)


def test_a_read_that_is_on_record_shows_what_the_branch_wrote(desk):
    replay = desk.mv.replay(cancelling(desk), policy=desk.policy)
    assert replay.values["messages"][-1].text.startswith("K1 is cancelled")
    assert [each.source for each in replay.calls if each.kind == "tool"] == ["recorded", "sandbox", "sandbox"]
    assert len(replay.trust.sandboxed) == 2 and not replay.trust.stale_tools
    assert status(desk.production) == "refunded"
    assert (desk.sandbox.opened, desk.sandbox.open) == (1, set())


def test_the_calls_before_the_fork_point_are_made_again_and_history_keeps_its_ids(desk):
    again = ModelResponseSubstitution(step=-1, value={"tool_calls": [call("get_booking", booking="K1")]})
    replay = desk.mv.replay(desk.mv.fork(desk.run, again), policy=desk.policy)
    results = [each.response for each in replay.calls if each.kind == "tool"]
    assert results == [*(each.response for each in desk.run.calls if each.kind == "tool"), "K1 is refunded"]


@pytest.mark.parametrize("awaited", [False, True])
def test_the_run_itself_replays_faithfully_in_a_sandbox(desk, awaited):
    mv = Multiverse(desk.mv.engine.graph, policy=desk.policy)
    replay = asyncio.run(mv.areplay(desk.run)) if awaited else mv.replay(desk.run)
    assert replay.trust.faithful and desk.model.live_calls == 0
    assert mv.score(replay, lambda world: status(world) == "refunded") == 1


def test_a_stored_branch_is_scored_in_a_world_that_is_built_again(desk):
    mv = Multiverse(desk.mv.engine.graph, policy=desk.policy)
    assert mv.score(mv.replay(cancelling(desk)), cancelled) == 1
    assert mv.score(desk.run, cancelled) == 0


def test_another_world_is_an_error_that_shows_both_before_any_paid_call(desk):
    query(desk.sandbox.backup, "UPDATE bookings SET status = 'pending'")
    for use in (
        lambda: desk.mv.attribute(desk.run, cancelled, policy=desk.policy),
        lambda: desk.mv.replay(cancelling(desk), policy=desk.policy),
    ):
        with pytest.raises(SandboxError, match=r"(?s)get_booking.*K1 is confirmed.*K1 is pending"):
            use()
    assert desk.model.live_calls == 0 and not desk.sandbox.open
    assert desk.mv.replay(cancelling(desk), policy=desk.with_sandbox(check=False)).status == "completed"


@pytest.mark.parametrize("as_stand_in", [False, True])
def test_code_that_still_uses_the_production_client_is_blocked(as_stand_in):
    with socket.create_server(("127.0.0.1", 0)) as server:
        host, port = server.getsockname()

        @tool
        def pay(amount: int) -> str:
            """Pay."""
            socket.create_connection((host, port)).close()
            return "paid"

        mv, run = chain(lambda state: pay.invoke({"amount": 5}))
        server.accept()[0].close()
        tools = {"pay": pay.func} if as_stand_in else ["pay"]
        with pytest.raises(BlockedCallError, match="outside its sandbox"):
            mv.replay(run, policy=yielding(lambda: Sandbox(tools)))
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
        assert mv.replay(run, policy=yielding(lambda: Sandbox(tools, allow=[f"{host}:{port}"]))).trust.faithful


@pytest.mark.parametrize("as_stand_in", [False, True])
@pytest.mark.parametrize("new_id", [lambda rows: str(uuid.uuid4()), lambda rows: len(rows) + 1])
def test_an_id_that_the_sandbox_made_up_stands_for_the_recorded_one(as_stand_in, new_id):
    holder = contextvars.ContextVar("rows", default=None)
    production = {}

    def book(city):
        rows = production if holder.get() is None else holder.get()
        rows[id := new_id(rows)] = city
        return {"booking_id": id, "created": datetime.now().isoformat()}

    def read(booking_id, note):
        return {"booking_id": booking_id, "city": (holder.get() or production).get(booking_id, "not found")}

    @contextmanager
    def sandbox(run):
        holder.set({1: "another customer's"})
        yield Sandbox({"book": book, "read": read} if as_stand_in else ["book", "read"])

    booking, reading = effect(book), effect(read)
    mv, run = chain(
        lambda state: booking("Oslo"),
        lambda state: reading(state["log"][0]["booking_id"], state["topic"]),
        turns=[{"log": [], "topic": "a"}],
    )
    replay = contextvars.copy_context().run(mv.replay, mv.fork(run, at=2), policy=ReplayPolicy(sandbox=sandbox))
    assert replay.values["log"] == run.values["log"] and replay.calls[-1].source == "sandbox"
    assert len(production) == 1


def test_parallel_calls_are_made_again_in_the_order_in_which_they_ended():
    slow_has_begun, fast_has_ended, made = threading.Event(), threading.Event(), []

    @tool
    def write(name: str) -> str:
        """Write."""
        if name == "slow":
            slow_has_begun.set()
        assert (fast_has_ended if name == "slow" else slow_has_begun).wait(PATIENCE)
        return "ok"

    @wrap_tool_call
    def note_end(request, handler):
        result = handler(request)
        fast_has_ended.set()
        return result

    model = ScriptedModel(
        lambda request: "Done." if request.results else [call("write", name=n) for n in ("slow", "fast")]
    )
    mv = Multiverse(create_agent(model, [write], middleware=[note_end], checkpointer=MultiverseSaver(":memory:")))
    mv.graph.invoke({"messages": "go"}, {"configurable": {"thread_id": "t"}})
    mv.replay("t", policy=yielding(lambda: Sandbox({"write": lambda name: made.append(name) or "ok"})))
    assert made == ["fast", "slow"]


def test_a_call_that_an_outage_stopped_is_not_made_again():
    outages, made = [ConnectionError("down")], []

    @effect
    def charge():
        if outages:
            raise outages.pop()
        return "charged"

    def retrying(state):
        try:
            return charge()
        except ConnectionError:
            return charge()

    mv, run = chain(retrying)
    assert mv.replay(
        run, policy=yielding(lambda: Sandbox({"charge": lambda: made.append(1) or "charged"}))
    ).trust.faithful
    assert made == [1]


@pytest.mark.parametrize("fork", [False, True])
def test_a_sub_agents_tools_run_in_the_sandbox(fork):
    real, copied = [], []

    @tool
    def note(text: str) -> str:
        """Note."""
        real.append(text)
        return "noted"

    def calling(name, answer):
        return ScriptedModel(lambda request: answer if request.results else call(name, text=request.last.text))

    helper = create_agent(calling("note", "Noted."), [note])

    @tool
    def delegate(text: str) -> str:
        """Hand over."""
        return helper.invoke({"messages": text})["messages"][-1].text

    mv = Multiverse(create_agent(calling("delegate", "Done."), [delegate], checkpointer=MultiverseSaver(":memory:")))
    for text in ("one", "two"):
        mv.graph.invoke({"messages": text}, {"configurable": {"thread_id": "t"}})
    of = mv.fork("t", InputPatch(turn=1, pointer="/messages", value="three")) if fork else "t"
    replay = mv.replay(of, policy=yielding(lambda: Sandbox({"note": lambda text: copied.append(text) or "noted"})))
    assert real == ["one", "two"] and copied == ["one", "three" if fork else "two"]
    assert replay.trust.faithful != fork


def test_a_call_inside_a_tool_that_is_served_whole_is_not_missed_in_silence():
    inner = effect(name="save")(lambda: "saved")
    outer = tool("outer", description="Outer")(lambda: inner())
    mv, run = chain(lambda state: outer.invoke({}))
    with pytest.raises(SandboxError, match=r"save.*Sandbox\(tools="):
        mv.replay(run, policy=yielding(lambda: Sandbox(["save"])))
    assert mv.replay(run, policy=yielding(lambda: Sandbox(["save", "outer"]))).trust.faithful


def test_a_tool_that_asks_first_asks_in_the_sandbox_too():
    done = []

    @tool
    def wire(amount: int) -> str:
        """Wire money."""
        done.append((interrupt(f"Wire {amount}?"), current_replay() is not None))
        return "wired"

    mv, run = chain(lambda state: wire.invoke({"amount": 5}), turns=[{"log": [], "topic": "a"}, Command(resume="yes")])
    assert mv.replay(run, policy=yielding(lambda: Sandbox(["wire"]))).trust.faithful
    assert done == [("yes", False), ("yes", True)]


def test_a_node_runs_in_the_sandbox_with_its_configurable():
    def save(state):
        rows = get_config()["configurable"].get("rows", production)
        rows.append(state["topic"])
        return len(rows)

    production, copy = [], []
    mv, run = chain(save, turns=[{"log": [], "topic": "a"}, {"topic": "b"}])
    branch = mv.fork(run, InputPatch(turn=1, pointer="/topic", value="c"))
    mv.replay(branch, policy=yielding(lambda: Sandbox(nodes=["n0"], configurable={"rows": copy})))
    assert (production, copy) == (["a", "b"], ["a", "c"])
    with pytest.raises(SandboxError, match="n0"):
        mv.replay(branch, policy=yielding(lambda: Sandbox(nodes=["n0"], configurable={"rows": ["old"]})))


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_sandbox_is_entered_and_left_in_one_place_and_its_context_variables_hold(awaited, is_async):
    variable, places = contextvars.ContextVar("variable", default="real"), []

    @contextmanager
    def sync_sandbox(run):
        places.append(asyncio.current_task() if is_async else threading.current_thread())
        token = variable.set("copy")
        yield Sandbox(["read"])
        variable.reset(token)
        places.append(asyncio.current_task() if is_async else threading.current_thread())

    @asynccontextmanager
    async def async_sandbox(run):
        with sync_sandbox(run) as made:
            await asyncio.sleep(0)
            yield made

    read = effect(name="read")(lambda: variable.get())
    mv, run = chain(lambda state: read())
    branch = mv.fork(run, at=0, policy=ReplayPolicy(sandbox=async_sandbox if is_async else sync_sandbox))
    replay = asyncio.run(mv.areplay(branch)) if awaited else mv.replay(branch)
    assert replay.values["log"] == ["copy"] and variable.get() == "real"
    assert len(places) == 2 and places[0] is places[1]


def test_ctrl_c_closes_every_sandbox(desk):
    def interrupt_soon(progress):
        if progress.cost.rollouts > 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        desk.mv.attribute(desk.run, cancelled, policy=desk.policy, progress=interrupt_soon, concurrency=8)
    assert desk.sandbox.opened > 4 and not desk.sandbox.open


async def test_cancelling_an_analysis_closes_every_sandbox(desk):
    def cancel_soon(progress):
        if progress.cost.rollouts > 3:
            task.cancel()

    task = asyncio.ensure_future(
        desk.mv.aattribute(desk.run, cancelled, policy=desk.policy, progress=cancel_soon, concurrency=8)
    )
    with pytest.raises(asyncio.CancelledError):
        await task
    assert desk.sandbox.opened > 4 and not desk.sandbox.open


@pytest.mark.parametrize("awaited", [False, True])
def test_the_guilty_step_of_a_conversation_is_found_with_a_sandbox_and_a_user(desk, awaited):
    options = {"policy": desk.policy, "seed": 1}
    if awaited:
        found = asyncio.run(desk.mv.aattribute(desk.run, cancelled, **options))
    else:
        found = desk.mv.attribute(desk.run, cancelled, **options)
    assert (found.verdict, found.culprit.index, found.undecided) == ("culprit", desk.slip_step, 0)
    assert found.cost.model_calls == desk.model.live_calls
    assert "cancel" in [each.name for each in found.passing.calls if each.source == "sandbox"]
    assert status(desk.production) == "refunded" and not desk.sandbox.open


def test_a_repair_is_confirmed_in_the_sandbox(desk):
    fix = desk.mv.repair(desk.run, cancelled, policy=desk.policy, scope="run")
    assert fix.verdict == "fixed" and "cancel" in fix.diff
    assert status(desk.production) == "refunded"


def breaking(**args):
    raise KeyError("K1")


@pytest.mark.parametrize("fault", ["stub", "stand-in", "set-up", "later set-up", "user"])
def test_an_exception_that_is_not_the_agents_leaves_rollouts_undecided(desk, fault):
    def failing_later(run):
        return breaking() if desk.sandbox.opened else desk.sandbox(run)

    stand_ins = {
        "get_booking": lambda booking: f"{booking} is confirmed",
        "refund": lambda booking: "",
        "cancel": breaking,
    }
    policy = {
        "stub": ReplayPolicy(stubs=stand_ins, user=desk.policy.user),
        "stand-in": desk.with_sandbox(tools=stand_ins, check=False),
        "set-up": ReplayPolicy(sandbox=lambda run: breaking()),
        "later set-up": ReplayPolicy(sandbox=failing_later),
        "user": ReplayPolicy(sandbox=desk.sandbox, user=breaking),
    }[fault]
    found = desk.mv.attribute(desk.run, lambda calls: any(each.name == "cancel" for each in calls), policy=policy)
    assert found.verdict == "inconclusive" and any("KeyError" in need for need in found.needs)


def test_a_tool_exception_from_a_stand_in_is_the_tools_own_failure(desk):
    def refusing(booking):
        raise ToolException("not allowed")

    policy = desk.with_sandbox(tools={"cancel": refusing})
    replay = desk.mv.replay(cancelling(desk), policy=policy)
    assert "not allowed" in replay.error and replay.trust.undecided is None


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ReplayPolicy(sandbox=Sandbox()), "give the function"),
        (lambda: ReplayPolicy(sandbox=contextmanager(lambda run: (yield))(None)), "uncalled"),
        (lambda: ReplayPolicy(sandbox=lambda: None), "one argument"),
        (lambda: Sandbox([breaking]), "list of names"),
        (lambda: Sandbox({"cancel": "ok"}), "must be a function"),
    ],
)
def test_a_sandbox_that_cannot_work_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()


def test_a_verifier_that_takes_the_world_needs_a_sandbox(desk):
    with pytest.raises(UsageError, match="sandbox="):
        desk.mv.attribute(desk.run, cancelled)


def test_a_live_tool_and_a_stub_can_tell_which_replay_they_are_in():
    seen = []
    look = effect(name="look")(lambda topic: seen.append(current_replay()) or topic)
    mv, run = chain(lambda state: look(state["topic"]))
    branch = mv.fork(run, InputPatch(pointer="/topic", value="b"))
    replays = [mv.replay(branch, policy=policy) for policy in ({"live_tools": "look"}, {"stubs": {"look": look}})]
    assert seen[0] is None
    assert [(each.id, each.base_thread_id, each.branch_id) for each in seen[1:]] == [
        (replay.thread_id, run.thread_id, branch.id) for replay in replays
    ]


def test_the_context_may_be_a_function_of_the_run_and_the_turn(desk):
    asked = []

    def context(run, turn):
        asked.append((run.thread_id, turn))
        return Context(desk.production)

    assert Multiverse(desk.mv.engine.graph, context=context).replay(desk.run).trust.faithful
    assert asked == [("t", 0), ("t", 1), ("t", 2)]


def test_the_simulator_is_shown_the_write_before_a_read_that_is_on_record(desk):
    def simulate(request):
        has_cancelled = '"tool": "cancel", "arguments"' in request.last.text
        return "K1 is cancelled" if has_cancelled else "Cancelled."

    mv = Multiverse(desk.mv.engine.graph, assistant=ScriptedModel(simulate))
    replay = mv.replay(cancelling(desk), policy=ReplayPolicy(simulator=True, user="recorded"))
    assert replay.values["messages"][-1].text.startswith("K1 is cancelled") and len(replay.trust.simulated) == 2
    with pytest.raises(BlockedCallError):
        mv.replay(cancelling(desk))
    with pytest.raises(UsageError, match="assistant="):
        desk.mv.replay(cancelling(desk), policy=ReplayPolicy(simulator=True))
