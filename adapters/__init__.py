"""Bridges to other tools. They use the public API only.

- `middleware` applies a saved fix to a live `create_agent`.
- `regression` replays an export as a test, and `pytest_plugin` makes a fixture of that.
- `server` and `server_store` record under the LangGraph server, and replay its threads outside it.
- `dask` runs rollouts on a cluster.
- `langsmith/` links to traces, publishes comparisons, and uses datasets and evaluators.
"""
