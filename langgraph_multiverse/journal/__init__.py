"""The record of a thread: its entries, the tree that they form, and the Merkle steps read from it.

Start at `entries`, which is all that is recorded. On the way in, `sinks` take entries and keep their values. On the way
out:
- `timeline` picks the entries that lead to a checkpoint, and adds those of `edits`, which no callback reports.
- `tree` nests them as turns, steps and calls, and gives each its address.
- `merkle` hashes that tree into the public `Run`, and `under_way` marks one that is still going.

Values that need a form of their own are in `requests` (to models), `failures` with `error_attributes` (exceptions) and
`tuples`. `state` reads a checkpoint's state, and `message_ids` gives a replay's messages their old ids. `search_terms`
and `tracing` are how a run is found: by its words, and by its LangSmith trace.
"""
