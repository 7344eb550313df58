"""Who speaks next in a replay: the record, a simulated user or the caller."""
