"""Plain data: runs, steps, calls, policies, intervention specs and results. Nothing here reads a store or runs a graph.

- What happened: `run` (start here), `summary`, `origin`, `branch`, `diff`, `targets`.
- What people write: `interventions` with `intervention_keys` and `patch`, `policy`, `sandbox`, `experiment` with
  `experiment_schema`. `spec_file` reads them from YAML or JSON.
- What was found: `analysis`, `repair`, `validation`, `backtest`, `triage`.
- Showing them: `viewable`, `views`, `withheld`, `changes`, `files`.
- Beneath them all: `base`, `advised` and `in_process`.
"""
