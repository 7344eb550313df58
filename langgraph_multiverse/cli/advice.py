"""The library's advice names Python arguments. On a command line, it names the flags that give them.

`tests/cli/test_advice.py` fails when the library's wording and these rules part.
"""

import re

FLAGS = {
    **{name: f"--{name}" for name in ("allow", "among", "answer", "at", "budget", "guard", "mask", "proposer")},
    **{name: f"--{name}" for name in ("rounds", "verifier")},
    "candidates": "--candidate",
    "min_rate": "--min-rate",
    "reference_outputs": "--reference",
    "steps": "--step",
}
"""Advice names a keyword with nothing after its `=`, which tells it from a recorded call's argument."""

_NAME = r"""['"]([\w.-]+)['"]"""
RULES = {
    rf"ReplayPolicy\(stubs=\{{{_NAME}: [^}}]*\}}\)": r"--stub \1=RESULT",
    rf"ReplayPolicy\((live|pure)_(tool|node)s=\[{_NAME}\]\)": r"--\1-\2 \3",
    rf"mv\.replay\(run, policy=ReplayPolicy\(models={_NAME}\)\)": r"--models \1",
    r"mv\.replay\(branch, policy=ReplayPolicy\(\.\.\.\)\)": "--stub, --simulator or --human",
    r"ReplayPolicy\(human=\.\.\.\)": "--human",
    r"Multiverse\(graph, context=\.\.\.\)": "--context",
    r"or a store, as adapters\.server\.local\(graph, saver, store=\.\.\.\)": "as --server URL",
    r"\bin live_tools or live_nodes\b": "with --live-tool or --live-node",
    r"\bin pure_tools\b": "with --pure-tool",
    rf"(?<![\w(])(?<!, )(allow|scope)={_NAME}": r"--\1 \2",
    r"\bwith trusted=True\b": "with --trusted",
    r"`?\bmv\.(shapley|drift|repair|export)\b(?!\()`?": r"`multiverse \1`",
    **{rf"\b{keyword}=(?=[ ,:]|\.(?![.\d]))": flag for keyword, flag in FLAGS.items()},
}


def in_flags(advice: str) -> str:
    for python, flag in RULES.items():
        advice = re.sub(python, flag, advice)
    return advice
