"""A support agent on a scripted model, whose tools keep bookings in SQLite and take the file from the context."""

import random
import shutil
import sqlite3
import tempfile
import uuid
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from langchain.agents import create_agent
from langchain.tools import ToolRuntime
from langchain_core.tools import tool

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy, Sandbox
from tests.support.models import ScriptedModel, call

TOOLS = ["get_booking", "cancel", "refund"]


@dataclass
class Context:
    db: Path


def query(db, sql, *values):
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(sql, values).fetchall()


def status(db, booking="K1"):
    return query(db, "SELECT status FROM bookings WHERE id = ?", booking)[0][0]


@tool
def get_booking(booking: str, runtime: ToolRuntime[Context]) -> str:
    """A booking's status."""
    return f"{booking} is {status(runtime.context.db, booking)}"


@tool
def cancel(booking: str, runtime: ToolRuntime[Context]) -> str:
    """Cancel a booking."""
    query(runtime.context.db, "UPDATE bookings SET status = 'cancelled' WHERE id = ?", booking)
    return f"Cancelled, receipt {uuid.uuid4()}"


@tool
def refund(booking: str, runtime: ToolRuntime[Context]) -> str:
    """Refund a booking."""
    query(runtime.context.db, "UPDATE bookings SET status = 'refunded' WHERE id = ?", booking)
    return f"Refunded, receipt {uuid.uuid4()}"


def cancelled(world):
    return status(world) == "cancelled"


def customer(messages):
    """Answers what the agent has just asked."""
    asked = messages[-1].text
    return "It is K1." if "Which booking" in asked else "Yes." if "Shall I" in asked else None


class Agent:
    """It asks which booking, reads it, asks whether to go on, and acts. With chance `slip` it refunds by mistake."""

    def __init__(self, slip=1.0, seed=0):
        self.slip, self.rng = slip, random.Random(seed)

    def __call__(self, request):
        said, last = f" ({self.rng.getrandbits(24):x})", request.last
        if last.type == "tool" and last.name == "get_booking":
            return f"{last.text}. Shall I go on?{said}" if "confirmed" in last.text else f"{last.text}.{said}"
        if last.type == "tool":
            return call("get_booking", booking="K1")
        if "K1" in last.text:
            return call("get_booking", booking="K1")
        if "Yes" in last.text:
            return call("refund" if self.rng.random() < self.slip else "cancel", booking="K1")
        return f"Which booking?{said}"


def build_graph(model=None, saver=None):
    model = model or ScriptedModel(Agent(slip=0.3, seed=random.random()))
    tools = [get_booking, cancel, refund]
    return create_agent(model, tools, context_schema=Context, checkpointer=saver or MultiverseSaver(":memory:"))


class Copies:
    """A sandbox function that copies a database, and counts its copies. It can be pickled."""

    def __init__(self, backup, **fields):
        self.backup, self.fields, self.opened, self.open = backup, fields, 0, set()

    @contextmanager
    def __call__(self, run):
        with tempfile.TemporaryDirectory(dir=self.backup.parent) as folder:
            db = Path(shutil.copy(self.backup, folder))
            self.opened += 1
            self.open.add(db)
            yield Sandbox(**{"tools": TOOLS, "context": Context(db), "allow": [db], "world": db, **self.fields})
            self.open.remove(db)


class Desk:
    """A recorded conversation of three turns in which the agent refunded. Afterwards it slips with chance 0.3."""

    def __init__(self, folder, slip=1.0, **options):
        self.production, backup = folder / "production.db", folder / "backup.db"
        query(self.production, "CREATE TABLE bookings AS SELECT 'K1' AS id, 'confirmed' AS status")
        shutil.copy(self.production, backup)
        self.agent = Agent(slip)
        self.model = ScriptedModel(self.agent)
        self.sandbox = Copies(backup)
        self.policy = ReplayPolicy(sandbox=self.sandbox, user=customer)
        self.mv = Multiverse(build_graph(self.model), **options)
        self.run = self.talk("t")
        self.agent.slip = 0.3
        self.slip_step = next(each.step for each in self.run.calls if each.name in ("refund", "cancel")) - 1

    def talk(self, thread_id):
        config = {"configurable": {"thread_id": thread_id}}
        for text in ("Please cancel my trip.", "It is K1.", "Yes."):
            self.mv.graph.invoke({"messages": [("user", text)]}, config, context=Context(self.production))
        self.model.requests.clear()
        return self.mv.run(thread_id)

    def with_sandbox(self, **fields):
        return self.policy.model_copy(update={"sandbox": Copies(self.sandbox.backup, **fields)})
