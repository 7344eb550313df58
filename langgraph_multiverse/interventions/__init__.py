"""Finding an intervention's target in a run, and making its edit.

Start at `kinds`, the table of what each kind of intervention edits. `binding` resolves one against a base run into a
`bound.BoundIntervention` and a `fork_point`, by trying it on the record in a `dry_run`.

The edits are plain functions of bindings, a location and a value, which a dry run and a replay both call: `requests`
for what goes to a model, `responses` for what calls take and give, `messages` for messages, and `states` for a state or
an input. Under them, `objects` applies a payload to the graph's own types, and `schemas` says which types a state
declares.
"""
