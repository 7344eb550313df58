"""What a store holds, read without running anything: runs, branches, snapshots and diffs.

Start at `runs.History`, which reads a thread as a `Run`. `base_run` adds the indexes that a replay needs of one.
`branches` makes branches and snapshots, and `answers` keeps what a person typed for a branch's blocked call. `diff`
compares two runs, `finding` searches many, and `verdicts` keeps their labels and scores.
"""
