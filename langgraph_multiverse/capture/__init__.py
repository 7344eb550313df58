"""Recording a graph's run, and reading the record back as Merkle steps."""
