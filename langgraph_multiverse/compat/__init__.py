"""All that rests on private parts of LangGraph, LangChain or Python: names, a loop's attributes, the call stack.

When a new release of one of them breaks this package, the change belongs here. Start at `requirements`, which lists
what a replay needs and checks it before anything is patched; `upstream` reaches one name.

`checkpoints` has the little that the saver uses. `graphs` and `loops` are LangGraph's graph at rest and running,
`runnables` is LangChain's models and tools, `langsmith` its client, and `drivers` the database and network libraries
that the guard knows. `stack` tells whose code is running, and `patching` replaces a method.
"""
