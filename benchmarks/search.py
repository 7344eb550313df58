"""How long a search of 10,000 conversations takes, and what the index adds to recording.

    python -m benchmarks.search [--backend sqlite|postgres] [--runs N]

The newest 100 are the real conversations, played turn by turn. The others hold the same messages, given as one input.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

from langgraph.graph import START, MessagesState, StateGraph

from langgraph_multiverse import Multiverse, MultiverseSaver, Reader
from langgraph_multiverse.capture.live import LiveRecorder
from langgraph_multiverse.journal.search_terms import SearchTerms
from tests.support.postgres import new_database
from tests.support.transcripts import Player, conversations

SEARCHES = {"a common word": {"text": "reservation"}, "no match": {"text": "zzzzzz"}}


def fill(location, runs):
    with MultiverseSaver(location) as saver:
        builder = StateGraph(MessagesState).add_node("reply", lambda state: None).add_edge(START, "reply")
        graph, real = Multiverse(builder.compile(checkpointer=saver)).graph, conversations()
        for number in range(runs - len(real)):
            said = [message["content"] or "" for message in real[number % len(real)]["messages"][1:]]
            graph.invoke(
                {"messages": "\n".join(said)}, {"configurable": {"thread_id": f"t{number}"}}, durability="exit"
            )
        for conversation in real:
            player = Player(conversation, saver)
            player.play(graph=Multiverse(player.graph).graph)


def search(location):
    for name, filters in SEARCHES.items():
        started = time.perf_counter()
        reader = Reader.open(location)
        with reader.saver:
            found = reader.runs(**filters, limit=25)
        python, started = time.perf_counter() - started, time.perf_counter()
        command = [sys.executable, "-m", "langgraph_multiverse", "runs", "--db", location, "-n", "25"]
        subprocess.run([*command, "--search", filters["text"]], check=True, capture_output=True)
        print(f"{name}: {len(found)} runs in {python:.2f} s, and {time.perf_counter() - started:.2f} s by command")


def recording(location):
    """Each conversation is recorded with the index and without, in turn. Its entry is written before the next."""
    ratios = []
    with MultiverseSaver(location) as saver:
        for number, conversation in enumerate(conversations()[:60]):
            seconds = {}
            for indexed in (True, False)[:: 1 if number % 2 else -1]:
                player = Player(conversation, saver)
                graph = Multiverse(player.graph).graph
                with ExitStack() as stack:
                    parts = [(LiveRecorder, "_index"), *((SearchTerms, n) for n in ("add", "add_turn", "add_entry"))]
                    for owner, name in [] if indexed else parts:
                        stack.enter_context(patch.object(owner, name, lambda *_, **__: None))
                    started = time.process_time()
                    player.play(f"cost-{number}-{indexed}", graph=graph)
                    saver.store.write_index()
                    seconds[indexed] = time.process_time() - started
            ratios.append(seconds[True] / seconds[False])
    print(f"The index adds a median of {median(ratios) - 1:.1%} to the CPU time of recording a conversation.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["sqlite", "postgres"], default="sqlite")
    parser.add_argument("--runs", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        location = new_database() if options.backend == "postgres" else f"{folder}/runs.db"
        fill(location, options.runs)
        search(location)
        recording(location)


if __name__ == "__main__":
    main()
