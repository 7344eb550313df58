"""Running a graph against its record.

Start at `runner.run_replay`, the one driver. It takes a `Plan` (what to replay), a `Start` (from where), a
`GraphTarget` (on which graph and thread), responders (who answers a call) and a turn source (who speaks next).

The ways in each put those five together:
- `engine`: `mv.replay`, into a stored thread. It also holds what all replays of one graph share.
- `rollouts`: replays in memory, for analyses.
- `resume`: going on for real after a crash.
- `recorded_graph` and `conversation`: `mv.graph`, and further turns in a replay's thread.

The driver's parts, in the order in which a call meets them:
- `turns/` says what the graph is fed, and `graph/` invokes a copy of it.
- `hooks/` catches each node, model, tool and retriever, and `guard/` all else that would reach outside.
- `calls/` answers what the hooks caught.
- `state/` is what all of these share.

Beside them, `sandbox` opens a replay's own world, `generated_ids` compares that with the record, `assistant` builds the
models that judge or simulate, and `error_messages` words every refusal.
"""
