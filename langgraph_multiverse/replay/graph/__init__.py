"""Running the user's graph in a replay, on a checkpointer, a cache and a recorder of the replay's own.

Start at `invoker`, which copies the graph and feeds it one turn at a time. `nodes` is what happens around each node,
and `unfinished_steps` ends those that the base run never finished. `recorder` writes the replay's own record. The rest
is what the copy is given: `savers`, `durability`, `node_cache`, `context` and `tracing`.
"""
