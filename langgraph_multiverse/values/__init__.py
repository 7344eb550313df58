"""Values as plain data: their hashes, and what in them is secret."""
