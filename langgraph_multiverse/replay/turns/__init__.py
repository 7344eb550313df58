"""Who speaks next in a replay: the record, a simulated user or the caller.

Start at `source`, the interface. `recorded` feeds the base run's turns, with `questions` to match its answers to
interrupts. Once `replies` finds that the agent has said something else, `user` takes over.
"""
