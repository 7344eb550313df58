"""MultiverseSaver beside LangGraph's own savers: bytes, CPU in the saver, and the time to read the history.

python -m benchmarks.storage [--backend sqlite|postgres] [--only WORKLOAD ...]
    [--savers NAME ...] [--repeat N]

`stock` has plain reducers and `delta` has `DeltaChannel`s, on SqliteSaver or PostgresSaver. `multiverse` has
plain reducers, and `recorded` adds the callback handler. The savers take turns, and each figure is the best.
"""

import argparse
import asyncio
import gc
import operator
import random
import tempfile
import threading
import time
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, TypedDict

import psutil
import psycopg
from langchain.agents import AgentState
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.graph.message import _messages_delta_reducer
from langgraph.types import Send
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool

import langgraph_multiverse
from langgraph_multiverse.saver import MultiverseSaver
from langgraph_multiverse.store.db.database import is_postgres
from tests.support.postgres import new_database, server
from tests.support.transcripts import Player, conversations, joined

SAVERS = ("stock", "delta", "multiverse", "recorded")
METHODS = ("get_tuple", "put", "put_writes", "get_delta_channel_history")


def messages_channel(name):
    return DeltaChannel(_messages_delta_reducer) if name == "delta" else add_messages


def list_channel(name):
    if name == "delta":
        return DeltaChannel(lambda state, writes: [*state, *(item for write in writes for item in write)])
    return operator.add


def config(name, saver, thread_id):
    callbacks = [langgraph_multiverse.MultiverseCallbackHandler(saver)] if name == "recorded" else []
    return {"configurable": {"thread_id": thread_id}, "callbacks": callbacks, "recursion_limit": 10_000}


# A workload returns, for each thread, its graph, its config and its inputs.


def agents(name, saver, chosen):
    class DeltaState(AgentState):
        messages: Annotated[list, messages_channel(name)]

    options = {"state_schema": DeltaState} if name == "delta" else {}
    players = [Player(conversation, saver, **options) for conversation in chosen]
    return [(player.graph, config(name, saver, player.thread_id), player.inputs()) for player in players]


def attachment(name, saver):
    """A 5 MB value that never changes, through 50 steps."""
    fields = {"file": bytes, "notes": Annotated[list, list_channel(name)]}
    if name == "delta":
        fields["file"] = Annotated[bytes, DeltaChannel(lambda _, writes: writes[-1], bytes)]
    builder = StateGraph(TypedDict("State", fields))
    builder.add_node("read", lambda state: {"notes": [f"page {len(state['notes'])}"]})
    builder.add_edge(START, "read")
    builder.add_conditional_edges("read", lambda state: "read" if len(state["notes"]) < 50 else END)
    inputs = [{"file": random.Random(0).randbytes(5_000_000)}]
    return [(builder.compile(checkpointer=saver), config(name, saver, "attachment"), inputs)]


def fan_out(name, saver):
    """1,000 `Send`s, each with one real message and the same instructions."""
    prompt, *rest = [message["content"] or "" for message in joined(1100)["messages"]]
    builder = StateGraph(TypedDict("State", {"results": Annotated[list, list_channel(name)]}))
    builder.add_node("work", lambda task: {"results": [task["text"][:80]]})
    sends = [Send("work", {"instructions": prompt, "text": text}) for text in rest[:1000]]
    builder.add_conditional_edges(START, lambda state: sends)
    return [(builder.compile(checkpointer=saver), config(name, saver, "fan-out"), [{"results": []}])]


WORKLOADS = {
    "short": lambda name, saver: agents(name, saver, conversations()[:20]),
    "long": lambda name, saver: agents(name, saver, [joined(1000)]),
    "attachment": attachment,
    "fan-out": fan_out,
    "concurrent": lambda name, saver: agents(name, saver, conversations()),
}


@contextmanager
def opened(name, location):
    if name in ("multiverse", "recorded"):
        with MultiverseSaver(location) as saver:
            yield saver
    else:
        with (PostgresSaver if is_postgres(location) else SqliteSaver).from_conn_string(location) as saver:
            saver.setup()
            yield saver


@asynccontextmanager
async def aopened(name, location):
    if name in ("multiverse", "recorded"):
        async with MultiverseSaver(location) as saver:
            yield saver
    elif is_postgres(location):
        options = {"autocommit": True, "prepare_threshold": 0, "row_factory": dict_row}
        async with AsyncConnectionPool(location, kwargs=options, max_size=8, open=False) as pool:
            await (saver := AsyncPostgresSaver(pool)).setup()
            yield saver
    else:
        async with AsyncSqliteSaver.from_conn_string(location) as saver:
            await saver.setup()
            yield saver


def metered(saver):
    """A list that gains the CPU time of each call to the saver. Sync calls use no other thread."""
    spent, inside = [], threading.local()

    def meter(method):
        @wraps(method)
        def timed(*args, **kwargs):
            if getattr(inside, "busy", False):
                return method(*args, **kwargs)
            inside.busy, started = True, time.thread_time()
            try:
                return method(*args, **kwargs)
            finally:
                inside.busy = False
                spent.append(time.thread_time() - started)

        return timed

    for method in METHODS:
        setattr(saver, method, meter(getattr(saver, method)))
    return spent


def size_of(location):
    if not is_postgres(location):
        return sum(file.stat().st_size for file in Path(location).parent.iterdir())
    with psycopg.connect(location) as connection:
        sql = "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables"
        return int(connection.execute(sql).fetchone()[0])


def measure(workload, name, location):
    with opened(name, location) as saver:
        spent = metered(saver)
        threads = WORKLOADS[workload](name, saver)
        started = time.process_time()
        for graph, settings, inputs in threads:
            for turn in inputs:
                graph.invoke(turn, settings)
        result = {"process CPU s": time.process_time() - started, "saver CPU s": sum(spent)}
    with opened(name, location) as saver:  # A new saver, so that no cache is warm.
        threads = WORKLOADS[workload](name, saver)
        gc.collect()
        started = time.process_time()
        count = sum(1 for graph, settings, _ in threads for _ in graph.get_state_history(settings))
        result |= {"history CPU s": time.process_time() - started, "checkpoints": count}
    return result


def server_cpu(location):
    """The CPU seconds that our PostgreSQL has used, in its processes past and present."""
    if not is_postgres(location):
        return 0.0
    master = psutil.Process(int((server().folder / "data" / "postmaster.pid").read_text().split()[0]))
    total = sum(master.cpu_times()[:4])
    for child in master.children():
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total


async def measure_concurrent(name, location):
    """All threads at once on one event loop. The savers' own threads count, so this is the whole process."""

    async def play(graph, settings, inputs):
        for turn in inputs:
            await graph.ainvoke(turn, settings)

    async with aopened(name, location) as saver:
        threads = WORKLOADS["concurrent"](name, saver)
        turns = sum(len(inputs) for *_, inputs in threads)
        served, started, cpu = server_cpu(location), time.perf_counter(), time.process_time()
        await asyncio.gather(*(play(*thread) for thread in threads))
        seconds, cpu = time.perf_counter() - started, time.process_time() - cpu
        return {
            "process CPU s": cpu,
            "turns/s": turns / seconds,
            "CPU ms/turn": 1e3 * cpu / turns,
            "server CPU ms/turn": 1e3 * (server_cpu(location) - served) / turns,
        }


def once(workload, name, backend):
    with tempfile.TemporaryDirectory() as folder:
        location = f"{folder}/runs.db" if backend == "sqlite" else new_database()
        gc.collect()
        if workload == "concurrent":
            result = asyncio.run(measure_concurrent(name, location))
        else:
            result = measure(workload, name, location)
        return {"MB": size_of(location) / 1e6, **result}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--savers", nargs="+", choices=SAVERS, default=SAVERS)
    parser.add_argument("--repeat", type=int, default=3)
    options = parser.parse_args()
    for workload in options.only:
        rounds = [[once(workload, name, options.backend) for name in options.savers] for _ in range(options.repeat)]
        for name, results in zip(options.savers, zip(*rounds, strict=True), strict=True):
            best = {key: (max if key == "turns/s" else min)(result[key] for result in results) for key in results[0]}
            figures = "  ".join(f"{key} {figure:<8.4g}" for key, figure in best.items())
            print(f"{workload:11} {name:11} {figures}", flush=True)


if __name__ == "__main__":
    main()
