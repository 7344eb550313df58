"""What a store holds, read without running anything: runs, branches, snapshots and diffs."""
