"""Making a run of any record, by running today's graph on its inputs and serving it the record's answers.

Start at `importer`, which does that for any `source.Source`. It is a replay with parts of its own: `turns` feeds the
inputs, `in_order` answers the calls that `matching` pairs, and `differences` compares the result.

`detection` tells which source a caller gave:
- `messages`: a list of messages, or one from `files`.
- `checkpoints`: a thread of any checkpointer, or by its location of a `stock` one.
- `traces`: LangSmith's `spans`, from `files` or from `langsmith_api`.
- `rebase`: one of our own runs, which today's code no longer replays.
"""
