"""Drawing rollouts: several at a time, paid from one budget, judged and stored.

Start at `sampler.Rollouts`, which an analysis is given, and at `outcomes`, which defines an arm and an outcome.

- Before any draw: `checked_runs` replays each run, or its rebase (`rebasing`), and `analysed_run` makes its arms.
- Drawing: `drawing` takes outcomes from the `cache`, whose keys hold a `fingerprint` of the code, or has the `roller`
  make new ones in a `pool` or on `workers`, in an order that suits `prompt_caches`. `examples` stores a few whole.
- Judging: `scoring` applies the verifier, `likeness` tells where a rollout left the run, and `credibility` whether the
  evidence can be believed.
- Stopping: the `budget`, with `token_limits` and `deadline`, and `early_stop` where a verdict is out of reach.
"""
