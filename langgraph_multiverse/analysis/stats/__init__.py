"""Statistics, as functions of plain numbers. Nothing here runs a graph."""
