"""Judging many runs, and grouping those that failed.

Start at `triage`. `symptoms` is what can be seen of a run for free, and `grouping` finds those that set failures apart
from passes. Where none does, `mistakes` has the assistant name what went wrong.
"""
