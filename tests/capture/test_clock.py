import email.utils
import logging
import pickle
import random
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from random import choice
from time import time as imported_time
from uuid import uuid4 as imported_uuid4

import pytest
from langchain_core.tools import tool
from pydantic import BaseModel, Field

from langgraph_multiverse import DivergenceError, InputPatch, Multiverse, ReplayPolicy, Sandbox, effect, now, rng, uuid4
from tests.support.models import ScriptedModel
from tests.support.shapes import World, assert_reproduces, run_async

imported_now = datetime.now


class Ticket(BaseModel):
    id: uuid.UUID = Field(default_factory=uuid.uuid4)
    issued: datetime = Field(default_factory=lambda: datetime.now(UTC))


@dataclass
class Receipt:
    id: uuid.UUID = field(default_factory=uuid.uuid4)


class Moment(datetime):
    pass


OURS = {
    "now": lambda: now(),
    "now in a zone": lambda: now(timezone(timedelta(hours=2))),
    "uuid4": lambda: [uuid4(), uuid4()],
    "rng": lambda: [rng().random(), rng().random(), rng().sample(range(99), 9)],
}
UNMODIFIED = {
    "datetime.now": lambda: datetime.now(),
    "datetime.now(tz)": lambda: datetime.now(tz=UTC),
    "datetime.utcnow": lambda: datetime.utcnow(),
    "datetime.today": lambda: datetime.today(),
    "a subclass": lambda: Moment.now().isoformat(),
    "now imported earlier": lambda: imported_now(),
    "time.time": lambda: time.time(),
    "time.time_ns": lambda: time.time_ns(),
    "time imported earlier": lambda: imported_time(),
    "uuid.uuid4": lambda: uuid.uuid4(),
    "uuid4 imported earlier": lambda: imported_uuid4(),
    "pydantic defaults": lambda: dict(Ticket()),
    "dataclass defaults": lambda: Receipt().id,
    "random": lambda: [random.random(), random.randint(0, 10**30), random.gauss(0, 1), random.randbytes(9)],
    "shuffle": lambda: random.shuffle(cards := list(range(52))) or cards,
    "choice imported earlier": lambda: choice(range(10**9)),
    "a new generator": lambda: random.Random().random(),
    "many numbers": lambda: sum(random.random() for _ in range(5000)),
}


def record(*draws, mode="invoke", virtual_time=True, thread="t", world=None):
    world = world or World()
    nodes = [(f"n{i}", lambda state, draw=draw: {"log": [str(draw())]}) for i, draw in enumerate(draws)]
    return world.record(world.chain(*nodes), mode=mode, virtual_time=virtual_time, thread=thread)


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
@pytest.mark.parametrize("form", [*OURS, *UNMODIFIED])
async def test_a_drawn_value_is_fresh_in_a_run_and_the_same_in_its_replays(form, mode):
    draw = {**OURS, **UNMODIFIED}[form]
    mv, run = record(draw, draw, mode=mode, virtual_time=form in UNMODIFIED)
    assert len(set(run.values["log"])) == 2
    assert_reproduces(mv.replay(run), run)
    assert_reproduces(await mv.areplay(mv.fork(run, at=run.steps[-1])), run)


def test_outside_a_run_our_functions_are_the_real_ones():
    assert now().tzinfo is UTC and abs(now().timestamp() - time.time()) < 5
    assert uuid4().version == 4 and uuid4() != uuid4()
    assert rng().random() != rng().random()


LONG_AGO = 1e9


@pytest.fixture
def long_ago(monkeypatch):
    """Records a graph as if in 2001, with `virtual_time` off."""

    class Then(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.fromtimestamp(LONG_AGO, tz)

    def record_then(world, graph, *turns, **options):
        with monkeypatch.context() as patch:
            patch.setitem(globals(), "datetime", Then)
            for module in ("recorder", "frames"):
                patch.setattr(f"langgraph_multiverse.capture.{module}.wall_clock", lambda: LONG_AGO)
            return world.record(graph, *turns, **options)

    return record_then


@pytest.mark.parametrize("mode", ["invoke", "ainvoke"])
def test_todays_date_in_a_prompt_replays_years_later_by_default(mode, long_ago):
    world = World()
    model = world.model()
    graph = world.chain(("ask", lambda state: {"log": [model.invoke(f"It is {datetime.now():%F}").text, now()]}))
    mv, run = long_ago(world, graph, mode=mode)
    assert "2001" in model.requests[0].text
    assert_reproduces(replay := mv.replay(run), run)
    assert_reproduces(mv.replay(replay), run)


def test_code_that_reaches_outside_keeps_the_real_clock_by_default(long_ago):
    world, years = World(), {}

    def look(who):
        years[who] = datetime.now().year
        return "seen"

    live, boxed = (effect(lambda topic, name=name: look(name), name=name) for name in ("live", "boxed"))
    model = ScriptedModel(lambda request: look("model"))

    def node(state):
        years["library"] = int(email.utils.formatdate().split()[3])
        return {"log": [look("node"), live(state["topic"]), boxed(state["topic"]), model.invoke(state["topic"]).text]}

    @contextmanager
    def sandbox(run):
        yield Sandbox(tools=["boxed"])

    mv, run = long_ago(world, world.chain(node, ("signer", lambda state: {"log": [look("live node")]})), {"topic": "a"})
    policy = ReplayPolicy(live_tools=["live"], live_nodes=["signer"], sandbox=sandbox)
    mv.replay(mv.fork(run, InputPatch(pointer="/topic", value="b")), policy=policy)
    assert years == {"node": 2001, **dict.fromkeys(["library", "live", "boxed", "model", "live node"], now().year)}


def test_a_process_that_only_records_keeps_pythons_own_clock():
    program = """
import datetime, time
own = lambda: (time.time, time.strftime, vars(datetime.datetime)["now"], vars(datetime.date)["today"])
before = own()
from langgraph.graph import StateGraph
from langgraph_multiverse import Multiverse, MultiverseSaver
builder = StateGraph(dict).add_node("n", lambda state: {"at": time.time()}).set_entry_point("n")
mv = Multiverse(builder.compile(checkpointer=MultiverseSaver(":memory:")))
mv.graph.invoke({}, {"configurable": {"thread_id": "t"}})
assert mv.run("t").status == "completed" and own() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_each_step_has_its_recorded_time():
    before = now()
    _, run = record(now, now, virtual_time=False)
    first, second = (datetime.fromisoformat(text) for text in run.values["log"])
    assert before <= run.steps[1].time <= first <= run.steps[2].time <= second


def test_calendar_functions_replay_after_the_day_has_changed(monkeypatch):
    def calendar():
        return (
            date.today(),
            time.strftime("%F"),
            time.gmtime(),
            time.localtime(),
            time.ctime(),
            time.asctime(),
        )

    Multiverse(World().chain(("n", lambda state: None)), virtual_time=True)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 1e9)
        mv, run = record(calendar)
    assert time.strftime("%F") not in run.values["log"][0]
    assert_reproduces(mv.replay(run), run)


def test_past_the_record_the_clock_runs_on_from_the_recorded_time():
    world = World()

    def stamp(state):
        return {"log": [now() for _ in range(int(state["topic"]))]}

    mv, run = world.record(world.chain(stamp), {"topic": "1"})
    time.sleep(0.3)
    started = now()
    first, *later = mv.replay(mv.fork(run, InputPatch(pointer="/topic", value="3"))).values["log"]
    assert first == run.values["log"][0]
    assert first <= later[0] <= later[1] <= first + (now() - started) + timedelta(seconds=0.2)


def test_a_step_that_the_base_run_never_took_goes_on_from_the_recorded_time():
    world = World()
    _, run = record(now, world=world)
    time.sleep(0.3)
    started = now()
    today = world.chain(("n0", lambda state: {"log": [str(now())]}), ("new", lambda state: {"log": [now()]}))
    recorded, new = Multiverse(today).replay(run).values["log"]
    assert timedelta(0) <= new - datetime.fromisoformat(recorded) <= now() - started + timedelta(seconds=0.2)


def test_a_served_tools_draws_do_not_shift_those_of_its_node():
    @tool
    def stamp() -> str:
        """Draw some values."""
        return f"{time.time()} {uuid.uuid4()} {random.random()} {rng().random()}"

    mv, run = record(lambda: [stamp.invoke({}), stamp.func(), stamp.invoke({}), stamp.func()])
    assert_reproduces(mv.replay(run), run)


def test_libraries_and_other_threads_keep_the_real_clock():
    seen = []

    def look():
        with ThreadPoolExecutor(1) as pool:
            seen.append((logging.makeLogRecord({}).created, pool.submit(lambda: time.time()).result()))
        return time.time()

    mv, run = record(look)
    started = time.time()
    replay = mv.replay(run)
    assert replay.values == run.values
    assert min(seen[1]) >= started and replay.checkpoint_id > run.checkpoint_id


def test_the_stand_ins_behave_like_the_originals():
    record(time.time)

    class Holder:
        clock = time.time

    assert isinstance(Holder().clock(), float) and type(datetime.now()) is datetime
    assert type(Moment.now()) is Moment and type(date.today()) is date
    for function in (time.time, random.random, random.choice, uuid.uuid4):
        assert pickle.loads(pickle.dumps(function)) is function
    assert pickle.loads(pickle.dumps(datetime.now))().year == date.today().year
    assert pickle.loads(pickle.dumps(random.Random(1))).random() == random.Random(1).random()


def test_a_seed_set_before_the_run_gives_the_numbers_that_it_always_gave():
    random.seed(7)
    mv, run = record(lambda: [random.random() for _ in range(3)])
    # LangGraph draws from the same generator, in steps of one 32-bit word.
    expected = []
    for skipped in range(200):
        (seeded := random.Random(7)).getrandbits(32 * skipped)
        expected.append(str([seeded.random() for _ in range(3)]))
    assert run.values["log"][0] in expected
    assert_reproduces(mv.replay(run), run)


def test_a_seed_set_in_a_node_decides_its_numbers_in_a_branch_too():
    def roll(state):
        random.seed(state["topic"])
        return {"log": [random.random(), random.random()]}

    world = World()
    graph = world.chain(roll)
    mv, run = world.record(graph, {"topic": "a"}, virtual_time=True)
    expected = random.Random("a")
    assert run.values["log"] == [expected.random(), expected.random()]
    assert (
        mv.replay(mv.fork(run, InputPatch(pointer="/topic", value="b"))).values["log"][0] == random.Random("b").random()
    )


@pytest.mark.parametrize("mode", ["invoke", "ainvoke", "stream"])
def test_a_stochastic_model_keeps_real_randomness_when_resampled(mode):
    model, world = ScriptedModel(lambda request: str(random.random())), World()

    def ask(state):
        text = next(model.stream("q")).text if mode == "stream" else model.invoke("q").text
        return {"log": [text, random.random()]}

    async def aask(state):
        return {"log": [(await model.ainvoke("q")).text, random.random()]}

    graph = world.chain(aask if mode == "ainvoke" else ask)
    mv, run = world.record(graph, mode="ainvoke", virtual_time=True)
    branch = mv.fork(run, at=0, policy=ReplayPolicy(models="resample"))
    logs = [run.values["log"], *(run_async(mv.areplay(branch)).values["log"] for _ in range(2))]
    assert [len(set(column)) for column in zip(*logs, strict=True)] == [3, 1]


@pytest.mark.parametrize("draw", [lambda: uuid.uuid4(), lambda: time.time()])
def test_a_divergence_that_looks_like_a_time_or_an_id_suggests_the_option(draw):
    model = World().model()
    mv, run = record(lambda: model.invoke(f"Request {draw()} came in.").text, virtual_time=False)
    with pytest.raises(DivergenceError, match="virtual_time=True"):
        mv.replay(run)
