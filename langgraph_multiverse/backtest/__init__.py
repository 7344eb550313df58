"""Whether today's graph does better or worse than an earlier version, on recorded runs.

Start at `backtest`. Each of the two `versions` first goes through every run on its recorded answers, for free, and
`changes` finds where they differ. Only the runs that reach a change cost live calls: `outcomes` compares whole rollouts
if there is a verifier, and `decisions` compares single answers if there is none. Both draw their rollouts through
`sampling`, under one budget.
"""
