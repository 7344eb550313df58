"""Exit codes. `docs/cli.md` says which command gives which."""

DONE = 0
NO = 1
MISTAKE = 2
INCONCLUSIVE = 3
BUG = 70
INTERRUPTED = 130
CLOSED_PIPE = 141

MEANINGS = {
    DONE: "Done.",
    NO: "The answer is no: a replay diverged, there is no fix, data is damaged.",
    MISTAKE: "It could not be done. The message says why.",
    INCONCLUSIVE: "The evidence is too thin for a verdict.",
    INTERRUPTED: "Stopped by Ctrl-C. Finished work is kept.",
}


def of_verdict(verdict: str) -> int:
    """The exit code for a result's verdict."""
    return {"inconclusive": INCONCLUSIVE, "no_fix": NO, "worse": NO, "changed": NO}.get(verdict, DONE)
