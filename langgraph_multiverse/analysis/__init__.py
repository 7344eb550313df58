"""Questions about a run that are answered by redoing it many times. There is one module for each question.

- Why did it fail? `attribution` looks for the step, helped by `first_guess` and `decision_points`, or for the `causes`
  among its `inputs`, which `confirmation` then tests. `user_words` says what may never be masked.
- How is the blame shared? `shapley`. When was it lost? `drift`. Did its reasoning matter? `faithfulness`.
- Does a change help? `experiment`, from its `experiment_plan`, and `validation` for a fix.
- What would it need and cost? `preflight`, with its `forecast`.

Start at `analyse`, which checks the `options` and hands a question its `rollouts.sampler.Rollouts`. A `verifier` or a
`judge` says whether a run passes, also for `stored_runs`. `rollouts` draws the evidence, and `stats` weighs it.
"""
