"""What importing costs, beside a replay: `python -m benchmarks.importing [CONVERSATIONS]`."""

import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver

from langgraph_multiverse import Multiverse, MultiverseSaver, ReplayPolicy
from tests.support.postgres import new_database
from tests.support.transcripts import Player, conversations


def measure(conversation, stock, ours):
    """Import one conversation from a saver, or from its messages. Then replay it, and redo its last model call."""
    if stock:
        Player(conversation, stock).play()
    player = Player(conversation, ours)
    mv, began = Multiverse(player.graph), time.process_time()
    run = mv.import_run(player.thread_id, stock) if stock else mv.import_run(conversation["messages"])
    imported = time.process_time()
    replay = mv.replay(run.thread_id)
    seconds = {"import": imported - began, "replay": time.process_time() - imported}
    live = player.model_calls + player.tool_calls
    last = next(call for call in reversed(run.calls) if call.kind == "model")
    forked = mv.replay(mv.fork(run, at=last.step, policy=ReplayPolicy(models="resample")))
    has_forked = forked.status == "completed" and forked.cost.model_calls > 0
    return {**seconds, "faithful": replay.trust.faithful, "forked": has_forked, "live": live}


def main(limit=None):
    chosen, totals = conversations()[:limit], defaultdict(Counter)
    with (
        tempfile.TemporaryDirectory() as folder,
        SqliteSaver.from_conn_string(str(Path(folder, "stock.db"))) as sqlite,
        PostgresSaver.from_conn_string(new_database()) as postgres,
    ):
        postgres.setup()
        for name, stock in {"Messages": None, "`SqliteSaver`": sqlite, "`PostgresSaver`": postgres}.items():
            with MultiverseSaver(Path(folder, f"{len(totals)}.db")) as ours:
                measure(
                    {**chosen[0], "id": "warm-up"}
                    if stock
                    else {"id": "warm-up", "messages": chosen[0]["messages"][:3]},
                    stock,
                    ours,
                )
                for conversation in chosen:
                    totals[name].update(measure(conversation, stock, ours))
            total = totals[name]
            print(
                f"| {name} | {total['faithful']} of {len(chosen)} | {total['forked']} | {total['live']} | "
                f"{total['import']:.1f} s | {total['replay']:.1f} s | {total['import'] / total['replay']:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    print("| Source | Faithful | Forked | Live calls | Import | Replay | Ratio |")
    main(*map(int, sys.argv[1:]))
