"""Whether today's graph does better or worse than an earlier version, on recorded runs."""
