"""Finding, validating and minimising a fix. Start at `search.py`.

- `search` is a repair of one or more runs, and `run_search` the stages for one of them.
- `candidates/` makes candidates. `mask_stages` and `mask_trials` search among masks.
- `pipeline` takes each candidate through `rules`, screens, `minimise`, the guards and the confirmation.
- `evaluator` draws the rollouts for those, `probe` at one decision only, and `sequential` says when to stop.
- `changes` and `wording` read a fix as text, and `summaries` words the result.
- `fix_file`, `export` and `preferences` put a fix to work.
"""
