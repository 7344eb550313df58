"""What diffing, exporting and loading cost as runs grow: `python -m benchmarks.diff_export [MESSAGES...]`.

Recording the longest runs takes minutes. With MULTIVERSE_RECORDINGS set to a folder, they are kept there.
"""

import os
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from benchmarks.recording import cpu
from langgraph_multiverse import Multiverse, MultiverseSaver, Reader
from tests.support.transcripts import Player, conversations, joined


def record(path, *played):
    if not path.exists():
        with MultiverseSaver(partial := path.with_suffix(".partial")) as saver:
            for conversation in played:
                player = Player(conversation, saver)
                player.play(graph=Multiverse(player.graph).graph)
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


def costs(folder, scratch, length):
    """The least CPU seconds of each operation, each from a database that was just opened."""
    conversation = joined(length)
    path, export = record(folder / f"pair-{length}.db", conversation, varied(conversation)), scratch / "run.json"
    samples = {"open both": [], "diff": [], "export": [], "load": []}
    for round in range(max(2, min(7, 5_000 // length))):
        reader, runs = Reader.open(path), []
        samples["open both"].append(cpu(runs.extend, map(reader.run, (conversation["id"], "varied"))))
        samples["diff"].append(cpu(described, reader, *runs))
        samples["export"].append(cpu(Reader.open(path).export, runs[0], export))
        samples["load"].append(cpu(Reader.open(scratch / f"{length}-{round}.db", create=True).load, export))
    return len(runs[0].values["messages"]), {name: min(times) for name, times in samples.items()}, export.stat().st_size


def real_pairs(folder):
    tasks = [list(group) for _, group in groupby(conversations(), lambda each: each["id"].rpartition("-")[0])]
    pairs = [pair for pair in tasks if len({each["reward"] for each in pair}) == 2]
    reader = Reader.open(record(folder / "real.db", *(each for pair in pairs for each in pair)))
    return [cpu(described, reader, *(each["id"] for each in pair)) for pair in pairs]


def main(lengths):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(os.environ.get("MULTIVERSE_RECORDINGS") or scratch)
        times = real_pairs(folder)
        print(f"{len(times)} real pairs, opened and diffed: {sum(times):.2f} s, the slowest {max(times) * 1e3:.0f} ms")
        for length in lengths:
            messages, seconds, size = costs(folder, Path(scratch), length)
            cells = [f"{name} {time * 1e3:,.0f} ms ({time / messages * 1e6:.0f} µs)" for name, time in seconds.items()]
            print(f"{messages:>6,} messages: {', '.join(cells)}, file {size:,} B ({size // messages} B)", flush=True)
        print("In brackets: per message.")


if __name__ == "__main__":
    main([int(length) for length in sys.argv[1:]] or [100, 1_000, 10_000])
