"""Bridges to other tools. They use the public API only."""
