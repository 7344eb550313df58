"""Recording a graph's run: the callback handler, effects, the memory store and the clock."""
