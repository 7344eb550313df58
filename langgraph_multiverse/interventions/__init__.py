"""Matching targets and applying payloads."""
