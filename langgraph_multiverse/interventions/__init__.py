"""Matching targets and applying payloads. `kinds` is the table of what each kind of intervention is."""
