"""Replay, fork, blame and repair LangGraph runs."""
