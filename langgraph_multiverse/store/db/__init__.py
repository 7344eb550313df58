"""SQLite and PostgreSQL behind one interface.

- `database` is the interface, and `sqlite` and `postgres` implement it.
- `schema` creates and checks the tables. `group_commit` lets writers share a transaction.
- `leases` tells which threads are running, by means of `file_locks` or `postgres_locks`.
"""
