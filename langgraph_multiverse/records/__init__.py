"""Plain data: runs, steps, calls, policies, intervention specs and results."""
