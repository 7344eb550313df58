"""The calls that a graph makes in a replay, and the responders that answer them."""
