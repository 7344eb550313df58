"""The guard: it stops code in a replay just before it reaches outside the process.

It protects against repeating a side effect by accident, and is no security boundary. It decides nothing itself: it
describes each `Action` to the current scope, which returns to allow it or raises to stop it.

Start at `scope`, the interface, and `gates`, by which a patch asks. `patches` installs one module for each way out:
`files`, `network`, `processes`, `sqlite`, `postgres`, `duckdb`, `grpc` and `sqlalchemy`. Each gives `PATCHES` for
functions, and some `EVENTS` for Python's audit hook. `threads` carries the scope into other threads, `scratch` says
which files may be written freely, and `allowlist` compares an action's `resources` with what a sandbox allows.
"""
