"""Running a graph against its record."""
