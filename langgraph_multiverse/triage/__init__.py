"""Judging many runs, and grouping those that failed."""
