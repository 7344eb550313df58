"""The `multiverse` command. Its modules import the rest of the package late, so that `--help` is quick."""

from langgraph_multiverse.cli.main import main

__all__ = ["main"]
