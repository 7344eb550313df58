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
    """The top-level graph's durability: a rollout saves only at a turn's end, and a stored replay after each step."""
    return "exit" if in_memory else "sync"


def of_subgraphs(invocation: Invocation) -> str:
    """The durability that the subgraphs of this invocation inherit."""
    if (invocation.input.settings or {}).get("durability") == "exit":
        return "exit"
    # Not "sync": a subgraph with `checkpointer=False` fails if it inherits that.
    return _SAVES_ITS_END if invocation.in_memory else "async"


def end_loop(invocation: Invocation, loop: Loop) -> None:
    """Save or skip the last checkpoint of a graph that has no task left. Nothing would read a rollout's very last."""
    if loop == invocation.top and invocation.in_memory and invocation.input.is_last and loop.holds_whole_state:
        loop.skip_exit_checkpoint()
    else:
        loop.save_end(_SAVES_ITS_END)
