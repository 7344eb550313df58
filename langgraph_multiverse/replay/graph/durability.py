"""When a replay's graphs save their checkpoints.

It can change what runs. A node that is run again, after an interrupt or a failure, calls its subgraphs again. One
that had completed returns at once if it saved that, and under `durability="exit"` it has not. So subgraphs follow
the base run, while the top-level graph saves as suits the replay.
"""

from langgraph_multiverse.compat.loops import Loop
from langgraph_multiverse.replay.state.invocation import Invocation


class _Exit(str):
    """`"exit"`, as an object that a loop can be known by."""


_SAVES_ITS_END = _Exit("exit")


def of_graph(*, in_memory: bool) -> str:
    return "exit" if in_memory else "sync"


def of_subgraphs(invocation: Invocation) -> str:
    if (invocation.input.settings or {}).get("durability") == "exit":
        return "exit"
    # Not "sync": a subgraph with `checkpointer=False` fails if it inherits that.
    return _SAVES_ITS_END if invocation.in_memory else "async"


def end_loop(invocation: Invocation, loop: Loop) -> None:
    """A graph has no task left."""
    if loop == invocation.top and invocation.in_memory and invocation.input.is_last and loop.holds_whole_state:
        loop.skip_exit_checkpoint()
    else:
        loop.save_end(_SAVES_ITS_END)
