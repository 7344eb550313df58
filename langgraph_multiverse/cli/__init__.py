"""The `multiverse` command."""
