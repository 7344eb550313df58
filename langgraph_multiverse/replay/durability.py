"""When a replay's graphs save their checkpoints.

It can change what runs. A node that is run again, after an interrupt or a failure, calls its subgraphs again. One
that had completed returns at once if it saved that, and under `durability="exit"` it has not. So subgraphs follow
the base run, while the top-level graph saves as suits the replay.
"""

from typing import Any

from langgraph_multiverse.compat.loops import save_now


class _Exit(str):
    """`"exit"`, as an object that a loop can be known by."""


_SAVES_ITS_END = _Exit("exit")


def of_graph(*, in_memory: bool) -> str:
    return "exit" if in_memory else "sync"


def of_subgraphs(recorded: str | None, *, in_memory: bool) -> str:
    # Not "sync": a subgraph with `checkpointer=False` fails if it inherits that.
    return "exit" if recorded == "exit" else _SAVES_ITS_END if in_memory else "async"


def end_loop(loop: Any) -> None:
    if loop.durability is _SAVES_ITS_END and loop.status == "done":
        save_now(loop)
