"""Rollouts, and what they say about a failure."""
