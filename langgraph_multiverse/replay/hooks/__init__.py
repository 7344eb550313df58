"""Every patch by which a replay gets between a graph and the outside. They do nothing outside a replay."""
