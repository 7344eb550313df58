"""A run as one portable file, and such a file back into a store."""
