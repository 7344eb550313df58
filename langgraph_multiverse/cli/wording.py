"""Small pieces of English, and the library's advice as it applies on a command line."""

import re
import shlex
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from langgraph_multiverse.records.run import Cost

_TONES = {
    "green": "completed passed passing fixed faithful held better",
    "red": "failed unreadable culprit systematic no_fix unfaithful lost never_likely breaks_guard worse",
    "yellow": "interrupted stopped unrecorded inconclusive undecided diffuse patched stub simulated",
}

_FLAGS = [
    (r"ReplayPolicy\(stubs=\{['\"]([\w.-]+)['\"]: [^}]*\}\)", r"--stub \1=RESULT"),
    (r"ReplayPolicy\(live_(tool|node)s=\[['\"]([\w.-]+)['\"]\]\)", r"--live-\1 \2"),
    (r"ReplayPolicy\(pure_tools=\[['\"]([\w.-]+)['\"]\]\)", r"--pure-tool \1"),
    (r"mv\.replay\(run, policy=ReplayPolicy\(models=\"(\w+)\"\)\)", r"--models \1"),
    (r"mv\.replay\(branch, policy=ReplayPolicy\(\.\.\.\)\)", "--stub, --simulator or --human"),
    (r"ReplayPolicy\(human=\.\.\.\)", "--human"),
    (r"Multiverse\(graph, context=\.\.\.\)", "--context"),
    (r"\bin live_tools or live_nodes\b", "with --live-tool or --live-node"),
    (r"\bin pure_tools\b", "with --pure-tool"),
    (r"\breference_outputs=(?=[ .,])", "--reference"),
    (r"\ballow=\"(\w+)\"", r"--allow \1"),
    (r"\bmin_rate=(?=[ .,])", "--min-rate"),
    (r"\b(candidate|step)s=(?=[ .,])", r"--\1"),
    (r"\b(allow|at|budget|guard|mask|proposer|repeats|rounds|scope|verifier)=(?=[ ,]|\.(?!\.))", r"--\1"),
    (r"\bmv\.(attribute|shapley|faithfulness|drift|repair|resume|export)\b(?!\()", r"`multiverse \1`"),
]


def in_flags(advice: str) -> str:
    for python, flag in _FLAGS:
        advice = re.sub(python, flag, advice)
    return advice


def counted(number: int, noun: str) -> str:
    plural = re.sub(r"(?<=ch)$", "e", re.sub(r"(?<=r)y$", "ie", noun)) + "s"
    return f"{number:,} {noun if number == 1 else plural}"


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}"


def ago(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    units = {"d": 86_400, "h": 3_600, "min": 60}
    return next((f"{seconds // size:.0f} {unit} ago" for unit, size in units.items() if seconds >= size), "just now")


def command_line(*words: object) -> str:
    return shlex.join(["multiverse", *map(str, words)])


def toned(word: str) -> tuple[str, str]:
    """A status, verdict or source, with its colour."""
    return word.replace("_", " "), next((tone for tone, words in _TONES.items() if word in words.split()), "")


def spent(cost: "Cost") -> str:
    rollouts = f" in {counted(cost.rollouts, 'rollout')}" if cost.rollouts else ""
    tokens = f", {counted(cost.tokens, 'token')}" if cost.tokens else ""
    return f"{counted(cost.model_calls, 'model call')}{rollouts}{tokens}, {cost.seconds:.1f} s"
