"""Statistics, as functions of plain numbers. Nothing here runs a graph.

- Rates and their differences: `statistics` has the intervals, `comparison` tests an arm against its control, and
  `paired` two versions over many runs.
- The step that lost a run: `search` chooses rollouts by its `beliefs` about the success `curves` that fit the
  `samples`, and confirms a suspect by `betting`.
- The inputs behind a failure: `groups` and `mask_search`.
- Shapley values: `coalitions`.
"""
