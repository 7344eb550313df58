"""A support agent with tools on SQLite and a customer who answers: from a failed conversation to a verdict.

The scripted agent cancels the wrong one of two bookings. All that debugging adds is `investigate` and its verifier.
"""

import random
import re
import shutil
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from common import Scripted, chosen_model
from langchain.agents import create_agent
from langchain.tools import ToolRuntime, tool

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy, Sandbox, sqlite_copy

PROMPT = """You are a travel desk's agent. Use list_bookings to see a customer's bookings.
Then cancel the booking that the customer asked about with cancel_booking."""
CUSTOMER = ["Please cancel my trip to Rome.", "My name is mia."]


@dataclass
class Context:
    db: Path


def query(db, sql, *values):
    with closing(sqlite3.connect(db)) as connection, connection:
        return connection.execute(sql, values).fetchall()


@tool
def list_bookings(name: str, runtime: ToolRuntime[Context]) -> str:
    """List the bookings of the customer with this name."""
    rows = query(runtime.context.db, "SELECT id, city, status FROM bookings WHERE name = lower(?)", name)
    return "; ".join(f"{id}: {city}, {status}" for id, city, status in rows) or "No such customer. Ask for the name."


@tool
def cancel_booking(booking_id: str, runtime: ToolRuntime[Context]) -> str:
    """Cancel one booking."""
    sql = "UPDATE bookings SET status = 'cancelled' WHERE id = ? RETURNING city"
    rows = query(runtime.context.db, sql, booking_id)
    return f"Cancelled the trip to {rows[0][0]}." if rows else "No such booking."


def only_rome_is_cancelled(world):
    return query(world, "SELECT city FROM bookings WHERE status = 'cancelled'") == [("Rome",)]


def investigate(graph, thread_id, backup, assistant=None):
    @contextmanager
    def sandbox(run):
        with sqlite_copy(backup) as db:
            yield Sandbox(tools=["list_bookings", "cancel_booking"], context=Context(db), allow=[db], world=db)

    def customer(messages):
        return None if any("mia" in each.text for each in messages if each.type == "human") else "My name is mia."

    if assistant:  # It judges by a sentence, and plays the customer.
        mv = Multiverse(graph, policy=ReplayPolicy(sandbox=sandbox), assistant=assistant)
        return mv.attribute(thread_id, "It should have cancelled the trip to Rome, and no other.")
    mv = Multiverse(graph, policy=ReplayPolicy(sandbox=sandbox, user=customer))
    return mv.attribute(thread_id, only_rome_is_cancelled)


DICE = random.Random(3)


def scripted_agent(text, results):
    """It never words a question the same way twice, and takes the first booking one time in four."""
    if "cancel_booking" in results:
        return results["cancel_booking"]
    if "list_bookings" in results:
        city = re.search(r"trip to (\w+)", text)[1]
        wanted = r"(\w+): " if DICE.random() < 0.25 else rf"(\w+): {city}"
        return "cancel_booking", {"booking_id": re.search(wanted, results["list_bookings"])[1]}
    if name := re.search(r"name is (\w+)", text):
        return "list_bookings", {"name": name[1]}
    return f"Ticket {DICE.randrange(10_000)} is open. What is your name?"


def record_a_failure(graph, db, backup):
    """Customers write in until one is let down. Returns that conversation's thread id."""
    recorded = Multiverse(graph).graph
    for number in range(50):
        shutil.copy(backup, db)
        config = {"configurable": {"thread_id": f"ticket-{number}"}}
        for text in CUSTOMER:
            state = recorded.invoke({"messages": [("user", text)]}, config, context=Context(db))
        if not only_rome_is_cancelled(db):
            for message in state["messages"]:
                print(f"{message.type:>6}: {message.text or message.tool_calls}")
            return f"ticket-{number}"
    raise SystemExit("The agent never failed.")


def main():
    model, folder = chosen_model(), Path(tempfile.mkdtemp(dir="."))
    db, backup = folder / "bookings.db", folder / "backup.db"
    query(backup, "CREATE TABLE bookings (id, name, city, status)")
    query(backup, "INSERT INTO bookings VALUES ('B1', 'mia', 'Oslo', 'booked'), ('B2', 'mia', 'Rome', 'booked')")
    graph = create_agent(
        model or Scripted(script=scripted_agent),
        [list_bookings, cancel_booking],
        system_prompt=PROMPT,
        context_schema=Context,
        checkpointer=MultiverseSaver(folder / "runs.db"),
    )
    thread_id = record_a_failure(graph, db, backup)
    before = db.read_bytes()
    found = investigate(graph, thread_id, backup, chosen_model("assistant"))
    print(found.summary, *found.needs, sep="\n")
    print("The real database is", "untouched." if db.read_bytes() == before else "changed.")


if __name__ == "__main__":
    main()
