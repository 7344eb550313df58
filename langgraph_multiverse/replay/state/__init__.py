"""What is known of a replay while it runs. The hooks, the responders and the turn source all report here.

Start at `replay.ReplayState`, one for each replay, and `step.StepReplay`, one for each running step. The first owns the
rest: the `matcher` of recorded calls, the latest `invocation`, its `limits`, `clock`, `finishing_order` and
`state_patches`, and the notes for its `trust`. `scopes` says whose code is running, and `one_decision` ends a rollout
of one step.

Four exceptions end things early. `Stop` is a reason to end, which is noted and is no error. `Halt` carries any ending
out of the graph, and `NodeStopped` leaves one node's code. Those two are the guard's `Stopped`.
"""
