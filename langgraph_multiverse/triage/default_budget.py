"""A triage's default budget, which the console shows before it loads the analyses."""

MOST_CALLS = 2_000


def default_calls(runs: int) -> int:
    """Two calls a run, one to judge it and one to read it, up to `MOST_CALLS`."""
    return min(2 * runs, MOST_CALLS)
