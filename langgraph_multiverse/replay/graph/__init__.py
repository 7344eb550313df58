"""Running the user's graph in a replay, on a checkpointer, a cache and a recorder of the replay's own."""
