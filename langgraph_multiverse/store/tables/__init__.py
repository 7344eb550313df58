"""What the tables hold, and how each kind of row is written and read within one transaction.

- `log`: a thread's rows, in order. `checkpoints`, `transcripts` and `journal` are the kinds of record in them.
- `segments` and `blobs`: the small and the large parts of values, at which those records point.
- `documents`: small records that are found by id. `index`, for searching runs, is one kind.
- `threads`: the list of threads. `audit`: the audit trail.
"""
