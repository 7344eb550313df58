"""What recording, replaying and forking cost: `python -m benchmarks.recording`."""

import gc
import statistics
import tempfile
import time
from pathlib import Path

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, StateGraph
from typing_extensions import TypedDict

from langgraph_multiverse import Multiverse, MultiverseCallbackHandler, MultiverseSaver, StatePatch
from tests.support.transcripts import Player, joined


def cpu(function, *args, **kwargs):
    gc.collect()
    began = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - began


def conversation_costs(folder, length, rounds):
    """Median CPU seconds of each way to run one conversation. They take turns, so that noise hits all alike."""
    conversation = joined(length)
    samples = {"memory": [], "saver": [], "recorded": [], "replay": []}
    for round in range(rounds):
        samples["memory"].append(cpu(Player(conversation, InMemorySaver()).play))
        with MultiverseSaver(folder / f"plain-{length}-{round}.db") as saver:
            samples["saver"].append(cpu(Player(conversation, saver).play))
        with MultiverseSaver(folder / f"recorded-{length}-{round}.db") as saver:
            player = Player(conversation, saver)
            samples["recorded"].append(cpu(player.play, callbacks=[MultiverseCallbackHandler(saver)]))
            samples["replay"].append(cpu(Multiverse(player.graph).replay, player.thread_id))
    return {name: statistics.median(values) for name, values in samples.items()}


class Counter(TypedDict):
    count: int
    until: int


def counting_graph(saver):
    builder = StateGraph(Counter).add_node("count", lambda state: {"count": state["count"] + 1})
    builder.add_edge(START, "count")
    builder.add_conditional_edges("count", lambda state: "count" if state["count"] < state["until"] else "__end__")
    return builder.compile(checkpointer=saver)


def fork_costs(folder, steps, forks=300):
    """Milliseconds of the first fork of an opened run, of each later one, and bytes a fork."""
    path = folder / f"fork-{steps}.db"
    with MultiverseSaver(path) as saver:
        config = {"configurable": {"thread_id": "t"}, "recursion_limit": steps + 10}
        Multiverse(counting_graph(saver)).graph.invoke({"count": 0, "until": steps}, config)
    before = path.stat().st_size
    with MultiverseSaver(path) as saver:
        mv = Multiverse(counting_graph(saver))
        run = mv.run("t")
        patches = [StatePatch(step=1 + n * 7919 % steps, pointer="/count", value=n) for n in range(forks)]
        first = cpu(mv.fork, run, patches[0])
        later = cpu(lambda: [mv.fork(run, patch) for patch in patches[1:]]) / (forks - 1)
    return first * 1000, later * 1000, (path.stat().st_size - before) / forks


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        conversation_costs(folder, 10, 2)
        fork_costs(folder, 5, forks=3)
        print("| Messages | `InMemorySaver` | Our saver | With the handler | Handler adds | Replay |")
        print("|---|---|---|---|---|---|")
        for length, rounds in ((30, 31), (1000, 3)):
            took = conversation_costs(folder, length, rounds)
            added = took["recorded"] / took["saver"] - 1
            cells = [f"{took[name]:.3f} s" for name in ("memory", "saver", "recorded")]
            print(f"| {length:,} | {' | '.join(cells)} | {added:.0%} | {took['replay']:.3f} s |")
        print("\n| Steps | First fork | Each later fork | Bytes a fork |\n|---|---|---|---|")
        for steps in (10, 10_000):
            first, later, size = fork_costs(folder, steps)
            print(f"| {steps:,} | {first:.1f} ms | {later:.1f} ms | {size:.0f} |")


if __name__ == "__main__":
    main()
