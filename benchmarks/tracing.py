"""Finding a run by its trace, and publishing one: `python -m benchmarks.tracing`. LangSmith is a loopback server."""

import statistics
import tempfile
import time
from pathlib import Path
from uuid import uuid4

from langgraph_multiverse.adapters.langsmith import publish_comparison, trace_url
from langsmith import tracing_context

from langgraph_multiverse import Multiverse, MultiverseSaver
from langgraph_multiverse.journal.tracing import DOCUMENT
from tests.support.langsmith_server import LangSmith
from tests.support.transcripts import Player, joined
from tests.support.travel import Travel


def cpu(function, *args, **kwargs):
    """Of this thread, which leaves the server out."""
    began = time.thread_time()
    function(*args, **kwargs)
    return time.thread_time() - began


def lookups(smith, folder):
    travel, client = Travel(location=folder / "runs.db"), smith.client(auto_batch_tracing=True)
    with tracing_context(enabled=True, client=client):
        run = travel.say("Refund Paris")
    client.flush()
    url, store = trace_url(run, run.calls[-1], client), travel.saver.store
    print("| Threads | `mv.run(thread id)` | `mv.run(URL)` |\n|---:|---:|---:|")
    for size in (100, 100_000):
        # The other threads hold only their entry in the index.
        for number in range(store.count_threads(), size):
            store.put_document(DOCUMENT, str(uuid4()), f"other-{number}", [f"other-{number}"])
        by_id, by_url = (statistics.median(cpu(travel.mv.run, name) for _ in range(50)) for name in (run.id, url))
        print(f"| {store.count_threads():,} | {by_id * 1000:.1f} ms | {by_url * 1000:.1f} ms |")


def publishing(smith):
    print("\n| Messages | Spans | Requests | Publishing | Publishing again |\n|---:|---:|---:|---:|---:|")
    for length in (30, 300):
        player = Player(joined(length), MultiverseSaver(":memory:"))
        mv, client = Multiverse(player.graph), smith.client()
        player.play(graph=mv.graph)
        same, spans, requests = mv.replay(player.thread_id), len(smith.runs), len(smith.requests)
        first = cpu(publish_comparison, mv, player.thread_id, same, bool, client)
        sent = f"{len(smith.runs) - spans:,} | {len(smith.requests) - requests}"
        again = cpu(publish_comparison, mv, player.thread_id, same, bool, client)
        print(f"| {length} | {sent} | {first:.2f} s | {again:.2f} s |")


def main():
    smith = LangSmith()
    with tempfile.TemporaryDirectory() as folder:
        lookups(smith, Path(folder))
    publishing(smith)
    smith.close()
    assert smith.problems == []


if __name__ == "__main__":
    main()
