"""Every patch by which a replay gets between a graph and the outside. They do nothing outside a replay.

Start at `install`, which lists them; `wrapping` is how one is put in place. `supersteps` and `nodes` follow the graph.
`models`, `streams`, `text_models`, `tools` and `retrievers` each turn a call into a `PendingCall` for the responders,
and `model_bodies` stops a model that got past them. `side_threads` isolates a graph that a node runs on a thread of its
own, and `late_writes` silences one needless traceback.
"""
