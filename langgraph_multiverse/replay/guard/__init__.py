"""The guard: it stops code in a replay just before it reaches outside the process."""
