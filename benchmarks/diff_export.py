"""What diffing, exporting and loading cost as runs grow: `python -m benchmarks.diff_export`.

Recording the longest runs takes minutes. With MULTIVERSE_RECORDINGS set to a folder, they are kept there.
"""

import operator
import os
import tempfile
from itertools import groupby
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.messages import convert_to_messages
from langgraph.graph import END, START, StateGraph

from benchmarks.recording import cpu
from langgraph_multiverse import Multiverse, MultiverseSaver, Reader, effect
from tests.support.models import ScriptedModel
from tests.support.transcripts import Player, conversations, joined

WINDOW = 8


def agent(conversation, saver):
    """`create_agent`, turn by turn. Each request is the whole conversation, so recording is quadratic."""
    player = Player(conversation, saver)
    player.play(graph=Multiverse(player.graph).graph)


class Chat(TypedDict):
    messages: Annotated[list, operator.add]


def windowed(conversation, saver):
    """A step and a checkpoint for each message. The model is sent only the last few."""
    messages = convert_to_messages(conversation["messages"][1:])
    upcoming = iter(messages)
    model = ScriptedModel(lambda request: model.requests.clear() or next(upcoming))

    @effect
    def look_up(query):
        return next(upcoming)

    def route(state):
        said = len(state["messages"])
        return messages[said].type if said < len(messages) else END

    builder = StateGraph(Chat)
    builder.add_node("human", lambda state: {"messages": [next(upcoming)]})
    builder.add_node("ai", lambda state: {"messages": [model.invoke(state["messages"][-WINDOW:])]})
    builder.add_node("tool", lambda state: {"messages": [look_up(state["messages"][-1].tool_calls)]})
    for node in (START, "human", "ai", "tool"):
        builder.add_conditional_edges(node, route)
    config = {"configurable": {"thread_id": conversation["id"]}, "recursion_limit": 2 * len(messages)}
    # Only the first run is exported, and a diff reads no checkpoint but the last.
    durability = "exit" if conversation["id"] == "varied" else "sync"
    Multiverse(builder.compile(checkpointer=saver)).graph.invoke({"messages": []}, config, durability=durability)


def record(path, play, *played):
    if not path.exists():
        (partial := path.with_suffix(".partial")).unlink(missing_ok=True)
        with MultiverseSaver(partial) as saver:
            for conversation in played:
                play(conversation, saver)
        partial.rename(path)
    return path


def varied(conversation):
    """The conversation with a word added to every tenth message, and one turn in fifty left out."""
    messages, turn = conversation["messages"][:1], 0
    for position, message in enumerate(conversation["messages"][1:]):
        turn += message["role"] == "user"
        if turn % 50 != 2:
            messages.append(
                {**message, "content": f"{message['content'] or ''} Indeed."} if position % 10 == 4 else message
            )
    return {"id": "varied", "messages": messages}


def described(reader, a, b):
    diff = reader.diff(a, b)
    return str(diff), diff.state_patch


def costs(folder, scratch, play, length):
    """The least CPU seconds of each operation, each from a database that was just opened."""
    conversation = joined(length)
    path, export = (
        record(folder / f"{play.__name__}-{length}.db", play, conversation, varied(conversation)),
        scratch / "run.json",
    )
    samples = {"open both": [], "diff": [], "export": [], "load": []}
    for round in range(max(2, min(7, 5_000 // length))):
        reader, runs = Reader.open(path), []
        samples["open both"].append(cpu(runs.extend, map(reader.run, (conversation["id"], "varied"))))
        samples["diff"].append(cpu(described, reader, *runs))
        samples["export"].append(cpu(Reader.open(path).export, runs[0], export))
        samples["load"].append(cpu(Reader.open(scratch / f"{round}-{path.name}", create=True).load, export))
    return len(runs[0].values["messages"]), {name: min(times) for name, times in samples.items()}, export.stat().st_size


def real_pairs(folder):
    tasks = [list(group) for _, group in groupby(conversations(), lambda each: each["id"].rpartition("-")[0])]
    pairs = [pair for pair in tasks if len({each["reward"] for each in pair}) == 2]
    reader = Reader.open(record(folder / "real.db", agent, *(each for pair in pairs for each in pair)))
    return [cpu(described, reader, *(each["id"] for each in pair)) for pair in pairs]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("MULTIVERSE_RECORDINGS") or scratch)
        times = real_pairs(folder)
        print(f"{len(times)} real pairs, opened and diffed: {sum(times):.2f} s, the slowest {max(times) * 1e3:.0f} ms")
        for play, length in [(agent, 100), (agent, 1_000), (windowed, 100), (windowed, 1_000), (windowed, 10_000)]:
            messages, seconds, size = costs(folder, Path(scratch), play, length)
            cells = [f"{name} {time * 1e3:,.0f} ms ({time / messages * 1e6:.0f} µs)" for name, time in seconds.items()]
            cells.append(f"file {size:,} B ({size // messages} B)")
            print(f"{play.__name__}, {messages:,} messages: {', '.join(cells)}", flush=True)
        print("In brackets: per message.")


if __name__ == "__main__":
    main()
