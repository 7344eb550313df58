"""The saver on large inputs: CPU time of each operation, and the peak memory of each case's own process.

python -m benchmarks.storage_scale [--backend sqlite|postgres] [--only CASE ...] [--scale FRACTION]
"""

import argparse
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import TypedDict

from langchain_core.messages import convert_to_messages
from langgraph.graph import END, START, StateGraph

from benchmarks.storage import size_of
from langgraph_multiverse import MultiverseCallbackHandler, MultiverseSaver
from tests.support.postgres import new_database
from tests.support.savers import noise, put, thread
from tests.support.transcripts import joined


@contextmanager
def timed(label, count=1):
    cpu, wall = time.process_time(), time.perf_counter()
    yield
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    print(f"  {label:34} {cpu / count * 1e3:10.2f} ms CPU {wall / count * 1e3:10.2f} ms wall", flush=True)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000


def threads(location, scale):
    count = int(100_000 * scale)
    with MultiverseSaver(location) as saver, ThreadPoolExecutor(16) as pool:

        def fill(first):
            for number in range(first, count, 16):
                put(saver, thread(f"User-{number}"), {"text": f"question {number} " * 10})

        with timed(f"write one of {count:,} threads", count):
            list(pool.map(fill, range(16)))
    print(f"  {size_of(location) / 1e6:.1f} MB")
    with timed("open"):
        saver = MultiverseSaver(location)
    with saver:
        for label, operation in {
            "read one thread": lambda: saver.get(thread("User-7")),
            "newest 50": saver.store.threads,
            "count": saver.store.count_threads,
            "delete one thread": lambda: saver.delete_thread("User-7"),
        }.items():
            with timed(label):
                operation()
        with timed("verify, for each thread", count):
            assert saver.store.verify().ok
        with timed("expire, for each thread", count):
            assert len(saver.store.expire(timedelta(0))) == count - 1


def messages(location, scale):
    for count in (int(1_000 * scale), int(10_000 * scale)):
        # The real conversations come round again in so long a thread, so each message is made distinct.
        said = convert_to_messages(
            {**message, "content": f"{message['content']} ({count} {number})", "id": str(number)}
            for number, message in enumerate(joined(count)["messages"])
        )
        print(f"  {len(said):,} messages")
        with MultiverseSaver(location) as saver:
            config = thread(count)
            for end in range(10, len(said) - 50, 10):
                config = put(saver, config, {"messages": said[:end]})
            with timed("put, with one more message", 50):
                for end in range(len(said) - 50, len(said)):
                    config = put(saver, config, {"messages": said[: end + 1]})
        with MultiverseSaver(location) as saver:
            for label in ("read in a new saver", "read again"):
                with timed(label):
                    read = saver.get(config)
                assert read["channel_values"]["messages"] == said
            with timed("verify"):
                assert saver.store.verify().ok
            with timed("copy the thread"):
                saver.copy_thread(count, "copy")
            with timed("prune"):
                saver.prune([count])
            saver.prune([count, "copy"], strategy="delete")


def value(location, scale):
    file = noise(int(50_000_000 * scale))
    with MultiverseSaver(location) as saver:
        with timed(f"put {len(file) / 1e6:.0f} MB"):
            config = put(saver, thread(), {"file": file})
        with timed("put it unchanged", 20):
            for step in range(20):
                config = put(saver, config, {"file": file, "step": step})
    with MultiverseSaver(location) as saver, timed("read in a new saver"):
        assert saver.get(config)["channel_values"]["file"] == file
    print(f"  {size_of(location) / 1e6:.1f} MB")


def steps(location, scale):
    """One thread, recorded, in turns of 100 steps that each write a new value."""

    class State(TypedDict):
        step: int
        text: str

    def work(state):
        return {"step": state["step"] + 1, "text": noise(200, state["step"]).hex()}

    builder = StateGraph(State).add_node(work).add_edge(START, "work")
    builder.add_conditional_edges("work", lambda state: "work" if state["step"] % 100 else END)
    with MultiverseSaver(location) as saver:
        graph = builder.compile(checkpointer=saver)
        config = {**thread(), "callbacks": [MultiverseCallbackHandler(saver)], "recursion_limit": 1000}
        tenth = int(10_000 * scale)
        for first in range(0, 10 * tenth, tenth):
            with timed(f"a step, up to step {first + tenth:,}", tenth):
                for step in range(first, first + tenth, 100):
                    graph.invoke({"step": step}, config)
            print(f"  peak memory so far {peak_megabytes()} MB")


CASES = {case.__name__: case for case in (threads, messages, value, steps)}


def run(name, location, scale):
    print(f"{name} (memory at the start {peak_megabytes()} MB)")
    CASES[name](location, scale)
    print(f"  peak memory {peak_megabytes()} MB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1)
    options = parser.parse_args()
    for name in options.only:
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as pool:
            location = f"{folder}/runs.db" if options.backend == "sqlite" else new_database()
            pool.apply(run, (name, location, options.scale))


if __name__ == "__main__":
    main()
